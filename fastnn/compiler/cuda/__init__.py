"""Inline PTX and other intrinsics for the GPU's kernels, and the compiling of those."""
