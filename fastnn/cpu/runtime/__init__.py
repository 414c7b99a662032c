"""Threads and memory, and the compiled loop that runs a routine of kernels on them."""
