"""Turns a plan into launches: a matrix for each tensor, and kernels for each operation."""
