"""Vectors, pointers and other intrinsics for the CPU's kernels, and the compiling of those."""
