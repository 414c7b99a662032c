"""Small tables with a known signal."""

import numpy as np

QUICK = {"hidden_layer_sizes": (32,), "n_networks": 1, "max_iter": 30, "random_state": 0}


def numbers(rows=400, seed=0):
    """Four columns, and a noiseless target of the first two."""
    x = np.random.default_rng(seed).standard_normal((rows, 4))
    return x, x[:, 0] + np.abs(x[:, 1])


def classes(rows=400, seed=0):
    """The same columns, and which of the first three is largest."""
    x, _ = numbers(rows, seed)
    return x, x[:, :3].argmax(1)
