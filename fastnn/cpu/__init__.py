"""The CPU back end: vectorized Numba kernels, and the compiled loop that runs them on threads."""
