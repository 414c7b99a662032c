"""fastnn's shuffles and dropout masks, from their definitions, in Python's integers and NumPy."""

import math

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15


def _splitmix(z):
    z = np.array(z, np.uint64, ndmin=1)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        z = (z ^ z >> np.uint64(shift)) * np.uint64(factor)
    return z


def _lowbias(z):
    z = z.astype(np.uint32)
    for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
        z = (z ^ z >> np.uint32(shift)) * np.uint32(factor)
    return z


def shuffle(count, key):
    """Six Feistel rounds on a nearly square grid, repeated until a cell is below `count`."""
    width = math.isqrt(count) + 1
    sides = [-(-count // width), width]
    y, x = np.divmod(np.arange(math.prod(sides), dtype=np.uint64), np.uint64(width))
    secret = _splitmix(key)
    for side in map(np.uint64, 3 * sides):
        secret = _splitmix(secret + np.uint64(GOLDEN))
        y, x = x, (y + (_lowbias(x + secret) * side >> np.uint64(32))) % side
    cells = (y * np.uint64(width) + x).astype(int)
    order = cells[:count].copy()
    while (spare := order >= count).any():
        order[spare] = cells[order[spare]]
    return order


def mask(shape, rate, noise, salt):
    """What dropout multiplies a batch by."""
    rows, columns = (np.arange(n, dtype=np.uint64) for n in shape)
    keys = _splitmix(_splitmix(_splitmix(noise) + np.uint64(salt)) + rows * np.uint64(GOLDEN))
    counters = keys[:, None] + columns * (keys[:, None] >> np.uint64(32) | np.uint64(1))
    return (_lowbias(counters) >= round(rate * 2**32)) / (1 - rate)


def salts(layers):
    """For each layer's key, how many runs of Linear, norm, activation, Dropout came before its."""
    found, runs = {}, -1

    def visit(layers, prefix):
        nonlocal runs
        before = math.inf
        for i, layer in enumerate(layers):
            kind = type(layer).__name__
            if kind == "Residual":
                visit(layer.layers, f"{prefix}{i}.")
                before = math.inf
            elif not hasattr(layer, "std"):
                rank = {"Linear": 0, "Dropout": 3}.get(kind, 1 + hasattr(layer, "evaluate"))
                runs, before = runs + (rank <= before), rank
                found[f"{prefix}{i}."] = runs

    visit(layers, "")
    return found
