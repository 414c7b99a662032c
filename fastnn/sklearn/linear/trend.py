"""Carries a trend on beyond the training range.

A network's features level off out there, so it is not asked. For a row `x` beyond the ranges, it is
asked at `edge`, the nearest point within them, and at `inner`, further back on the line from `x`
through `edge`. The output then goes on along that line:

    f(x) = f(edge) + ratio * (f(edge) - f(inner)),   where x - edge = ratio * (edge - inner)

That is exact for a linear function, follows the slope on its own side of a curve and in its own
row's categories, and is flat where the function was.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.features.distribution import dense
from fastnn.sklearn.targets import Target

_BLOCK_VALUES = 1 << 19


class Lines(NamedTuple):
    """Some `rows` of a table. `points` has the edge of each, and then the inner point of each."""

    rows: np.ndarray
    points: Packed
    ratio: np.ndarray

    def outputs(self, at_points: np.ndarray, target: Target) -> np.ndarray:
        """From `(..., 2 * rows)` to `(..., rows)`."""
        edge, inner = at_points[..., : len(self.rows)], at_points[..., len(self.rows) :]
        return edge + target.onward(self.ratio * (edge - inner))


def beyond(encoder: TableEncoder, packed: Packed) -> np.ndarray:
    """The rows that need a line."""
    ranges = encoder.numbers_.ranges
    return ranges.beyond(packed.numbers) if ranges else np.arange(0)


def lines(encoder: TableEncoder, packed: Packed, rows: np.ndarray, noise: float) -> Iterator[Lines]:
    """The lines of these rows, a block at a time. The less `noise`, the further they go."""
    ranges, step = encoder.numbers_.ranges, encoder.rows_in(_BLOCK_VALUES)
    if not ranges:
        return
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        numbers, categories = packed.take(np.concatenate([block, block]))
        edge, inner, ratio = ranges.line(dense(numbers[: len(block)]), noise)
        points = np.concatenate([edge, inner])
        points = points if isinstance(numbers, np.ndarray) else sparse.csr_array(points)
        yield Lines(block, Packed(points, categories), ratio)
