"""Fast feed-forward neural networks on Numba kernels."""

__version__ = "0.1.0"
