"""The kernels of each kind of norm, with the activation and dropout that follow one."""
