"""The kernels of `BatchWhitening`."""
