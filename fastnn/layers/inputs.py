"""Layers that learn how to read the inputs."""

__all__: list[str] = []
