"""Turns a plan into routines: a matrix for each tensor, and kernels for each operation."""
