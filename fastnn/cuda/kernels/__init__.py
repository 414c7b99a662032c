"""The kernels, each with the code that launches it."""
