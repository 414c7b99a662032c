"""What is known of the values in each column, from all rows at once or from a stream of them."""

from typing import Self

import numpy as np
from scipy import sparse

from fastnn.sklearn.reading import Matrix
from fastnn.sklearn.stored import Stored

FEWEST_VALUES = 32  # that can show a scale to be wrong
_SAMPLE_ROWS, _SAMPLE_VALUES = 1 << 14, 1 << 22  # what quantiles are taken from, at most
_TAILS = (0.25, 0.05, 0.01)  # the first of these ranges that has a width gives the scale
_FEWEST_OTHERS = 8  # or a small sample would show a spread in some of many sparse columns
_KEPT_ROWS, _KEPT_VALUES = 512, 1 << 19  # by a `Reservoir`
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_GROWTH = 1.25  # of the rows so far, from one review of the scales to the next


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


class Distribution:
    """Each column's quantiles, median and scale, in float64. NaN is left out.

    The scale is above 0. A `constant` column has no spread to give one, and gets its own size. A
    `rare` one has the same value in nine rows of ten. Where a quartile is the median, any scale up
    to `largest_scale` is as good.
    """

    def __init__(self, matrix: Matrix) -> None:
        rows, width = matrix.shape
        size = min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // max(width, 1), 16))
        chosen = np.random.default_rng(0).choice(rows, size, False) if rows > size else slice(None)
        self.sample = dense(matrix[chosen].astype(np.float64, copy=False))
        if sparse.issparse(matrix):
            ends = [matrix.nanmin(0).toarray().ravel(), matrix.nanmax(0).toarray().ravel()]
        else:
            ends = [np.fmin.reduce(matrix), np.fmax.reduce(matrix)]
        low, high = np.nan_to_num(np.array(ends, np.float64))
        self._sorted = self.sample.T.copy()
        self._sorted.sort()
        self.counts = np.count_nonzero(~np.isnan(self.sample), axis=0)
        self._last = np.maximum(self.counts - 1, 0)
        np.fmax(self._sorted[:, 0], low, out=self._sorted[:, 0])  # for a sample of nothing but NaN
        self.median = self.quantile(0.5)
        noise = 4 * np.spacing(abs(self.median))  # as between 0.3 and 0.1 + 0.2
        with np.errstate(over="ignore"):
            spreads = [self.quantile(1 - tail) - self.quantile(tail) for tail in _TAILS]
            spreads.append(np.nan_to_num(high - low))
        varies = [spread > np.maximum(noise, 1e-290) for spread in spreads]
        self.scale = np.select(varies, spreads, np.maximum(abs(self.median), 1))
        others = np.count_nonzero((self.sample < self.median) | (self.sample > self.median), axis=0)
        self.constant = ~varies[-1]
        self.rare = ~varies[1] | (others < np.minimum(self.counts / 2, _FEWEST_OTHERS))
        tied = (self.quantile(0.25) == self.median) | (self.quantile(0.75) == self.median)
        self.largest_scale = np.where(tied, np.maximum(self.scale, spreads[-1]), self.scale)

    def quantile(self, q: float) -> np.ndarray:
        """A value that each column really has."""
        return self._sorted[np.arange(len(self._last)), np.rint(q * self._last).astype(int)]


def serves(
    center: np.ndarray, scale: np.ndarray, best_center: np.ndarray, best_scale: np.ndarray
) -> np.ndarray:
    """Where a network learns about as well in these units as in the best ones."""
    with np.errstate(over="ignore"):
        near = abs(best_center - center) <= scale
        return near & (best_scale <= 2 * scale) & (scale <= 4 * best_scale)


class Reservoir(Stored):
    """`values` is a uniform sample of each column of all the `rows` so far, of a bounded size.

    It is `due` whenever the rows have grown by a quarter. Each column is then sorted by itself, so
    that a fitted estimator does not keep its training rows.
    """

    def __init__(self) -> None:
        self.values, self.rows, self.due, self._reviewed = np.empty((0, 0)), 0, False, 0

    def extended(self, matrix: Matrix) -> Self:
        """`matrix` may have more columns than before."""
        (count, width), old = matrix.shape, self.values
        size = max(min(_KEPT_VALUES // max(width, 1), _KEPT_ROWS), FEWEST_VALUES, len(old))
        rows, values, room = self.rows + count, padded(old, width, np.nan), size - len(old)
        if room:
            values = np.vstack([values, dense(matrix[:room])])
        # Vitter's algorithm R, in which each row's draw is a hash of its number.
        counts = np.arange(self.rows + room + 1, rows + 1, dtype=np.uint64)
        slots = (counts * _GOLDEN >> 11) % counts
        if len(kept := (slots < size).nonzero()[0]):
            values = values.copy()
            values[slots[kept]] = dense(matrix[room + kept])
        if rows < _GROWTH * self._reviewed:
            return self.replaced(values=values, rows=rows, due=False)
        return self.replaced(values=np.sort(values, 0), rows=rows, due=True, _reviewed=rows)


def padded(array: np.ndarray, width: int, value: float = 0.0) -> np.ndarray:
    """`array`, with `value` along its last axis up to `width`."""
    if array.shape[-1] == width:
        return array
    more = np.full((*array.shape[:-1], width - array.shape[-1]), value, array.dtype)
    return np.concatenate([array, more], -1)
