"""Counter-based randomness: shuffles and dropout masks that are the same on every device."""

import math

import numpy as np

from fastnn.formulas.elementary import formula

IN_ORDER = -1  # the key of no shuffle at all; any other key is in [0, 2**63)
_ROUNDS = 6


@formula
def _mix64(z: np.uint64) -> np.uint64:
    """The finalizer of SplitMix64."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@formula
def _mix32(z: np.uint32) -> np.uint32:
    """Wellons's lowbias32. The casts keep the products in 32 bits, so that they vectorize."""
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(16))) * np.uint32(0x7FEB352D))
    z = np.uint32(np.uint32(z ^ (z >> np.uint32(15))) * np.uint32(0x846CA68B))
    return np.uint32(z ^ (z >> np.uint32(16)))


@formula
def shuffle_grid(count: int) -> tuple[int, int]:
    """The height and width of a nearly square grid with at least `count` cells."""
    width = int(math.sqrt(np.float64(count))) + 1
    return (count + width - 1) // width, width


@formula
def scramble(position: int, height: int, width: int, key: int) -> int:
    """A permutation of the grid's cells: a Feistel network that shifts rows and columns in turn."""
    row = np.int64((np.float64(position) + 0.5) * (1.0 / np.float64(width)))  # vectorizes; // won't
    y, x = np.uint32(row), np.uint32(position - row * width)
    rows, columns = np.uint32(height), np.uint32(width)
    secret = _mix64(np.uint64(key))
    for _ in range(_ROUNDS):
        secret = _mix64(secret + np.uint64(0x9E3779B97F4A7C15))
        step = np.uint64(_mix32(np.uint32(x + np.uint32(secret)))) * np.uint64(rows)
        y = np.uint32(y + np.uint32(step >> np.uint64(32)))
        y, x = x, (np.uint32(y - rows) if y >= rows else y)
        rows, columns = columns, rows
    return int(np.int64(y) * width + np.int64(x))


@formula
def shuffled(position: int, count: int, key: int) -> int:
    """Where a random permutation of `range(count)` sends `position`. It needs no memory."""
    if key == IN_ORDER:
        return position
    height, width = shuffle_grid(count)
    position = scramble(position, height, width, key)
    while position >= count:  # the grid's few spare cells lead on to real ones
        position = scramble(position, height, width, key)
    return position


def drop_threshold(probability: float) -> int:
    """The `threshold` of `keeps` that drops a value with this probability."""
    return min(round(probability * 2**32), 2**32 - 1)


@formula
def row_key(noise: int, block: int, row: int) -> np.uint64:
    """The key of one row's dropout mask in one block. `row` counts within the batch."""
    stream = _mix64(_mix64(np.uint64(noise)) + np.uint64(block))
    return _mix64(stream + np.uint64(row) * np.uint64(0x9E3779B97F4A7C15))


@formula
def keeps(key: np.uint64, column: int, threshold: int) -> bool:
    """Whether dropout keeps this column of the row with `key`."""
    stride = np.uint32(key >> np.uint64(32)) | np.uint32(1)
    counter = np.uint32(np.uint32(key) + np.uint32(np.uint32(column) * stride))
    return bool(_mix32(counter) >= np.uint32(threshold))
