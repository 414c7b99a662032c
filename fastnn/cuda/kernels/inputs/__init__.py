"""Kernels for the layers that learn how to read the inputs."""
