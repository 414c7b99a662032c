"""The kernels of each kind of norm."""
