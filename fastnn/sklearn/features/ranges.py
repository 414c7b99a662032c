"""The range that each number had in training, and the way back into it from beyond."""

from typing import Self

import numpy as np

from fastnn.sklearn.features.distribution import Distribution, Reservoir, dense
from fastnn.sklearn.reading import Matrix
from fastnn.sklearn.stored import Stored

_TAIL = 0.05  # at each end of a column; what lies between is its core
_FENCE = 5  # a training value more cores than this from the core is a stray one
_REACH = 5  # a trend goes on for this many ranges, and then stays level
_BLOCK_VALUES = 1 << 18
_NO_ROWS = np.arange(0)


class Ranges(Stored):
    """`ends` is `(2, columns)`: the least and the greatest value.

    Stray training values do not stretch a range. The networks have learned what they mean, and so
    are trusted with a value that is nearer to those than to the range. A column with a core of no
    width, such as a rare flag, has no bounds.
    """

    def __init__(self, sample: np.ndarray, *matrices: Matrix) -> None:
        """`sample` gives the cores. It and `matrices` hold the extremes."""
        spread, (_, width) = Distribution(sample), sample.shape
        low, high = spread.quantile(_TAIL), spread.quantile(1 - _TAIL)
        with np.errstate(over="ignore"):
            margin = _FENCE * (high - low)
            bounded = np.flatnonzero(~spread.rare & np.isfinite((1 + 4 * _REACH) * margin))
            fences = (low - margin)[bounded], (high + margin)[bounded]
        unbounded = np.array([[-np.inf], [np.inf]]).repeat(width, 1)
        self.ends, self._strays, self._spans = unbounded, unbounded.copy(), np.ones((2, width))
        ends, strays = _extremes([sample, *matrices], bounded, *fences)
        # The way back ends at a value that training had, at least half of the range away.
        values, middle = np.vstack([sample[:, bounded], ends]), ends[0] / 2 + ends[1] / 2
        backs = (
            values.min(0, where=values >= middle, initial=np.inf),
            values.max(0, where=values <= middle, initial=-np.inf),
        )
        self.ends[:, bounded], self._strays[:, bounded] = ends, strays
        self._spans[:, bounded] = abs(ends - backs).clip(None, ends[1] - ends[0])
        self._without_zero = np.flatnonzero((self.ends[0] > 0) | (self.ends[1] < 0))

    def extended(self, reservoir: Reservoir, numbers: Matrix) -> Self:
        """The ranges with more rows, which may have more columns."""
        width, known = numbers.shape[1], self.ends.shape[1]
        if width == known and not reservoir.due and not len(self.beyond(numbers)):
            return self
        extremes = np.full((4, width), np.nan)
        extremes[:, :known] = np.vstack([self.ends, self._strays])
        extremes[np.isinf(extremes)] = np.nan
        return type(self)(reservoir.values, numbers, extremes)

    def beyond(self, numbers: Matrix) -> np.ndarray:
        """The rows that have a value outside its range."""
        if isinstance(numbers, np.ndarray):
            outside = (numbers < self.ends[0]) | (numbers > self.ends[1])
            return np.flatnonzero(outside.any(1)) if np.count_nonzero(outside) else _NO_ROWS
        low, high = self.ends.take(numbers.indices, 1, mode="clip")
        outside = (numbers.data < low) | (numbers.data > high)
        rows = numbers.indptr.searchsorted(np.flatnonzero(outside), "right") - 1
        if len(self._without_zero):
            zeros = dense(numbers[:, self._without_zero]) == 0
            rows = np.append(rows, np.flatnonzero(zeros.any(1)))
        return np.unique(rows) if len(rows) else rows

    def line(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `edge`, the `inner` point and the `(rows,)` ratios that `linear.trend` defines."""
        (low, high), trusted = self.ends, self.ends / 2 + self._strays / 2
        known = (numbers <= trusted[0]) | (numbers >= trusted[1])
        edge = np.where(known, numbers, numbers.clip(low, high))
        with np.errstate(over="ignore"):
            reach = _REACH * (high - low)
            excess = np.nan_to_num((numbers - edge).clip(-reach, reach))
        ratio = (abs(excess) / np.where(excess < 0, *self._spans)).max(1)
        return edge, edge - excess / np.where(ratio > 0, ratio, 1)[:, None], ratio


def _extremes(
    matrices: list[Matrix], columns: np.ndarray, low: np.ndarray, high: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For these columns, the outermost values from `low` to `high`, and the innermost others."""
    least = above = np.full(len(columns), np.inf)
    most = below = -least
    step = max(1, _BLOCK_VALUES // max(len(columns), 1))
    for matrix in matrices if len(columns) else []:
        for start in range(0, matrix.shape[0], step):
            x = dense(matrix[start : start + step][:, columns]).astype(np.float64, copy=False)
            least = np.minimum(least, x.min(0, where=x >= low, initial=np.inf))
            most = np.maximum(most, x.max(0, where=x <= high, initial=-np.inf))
            below = np.maximum(below, x.max(0, where=x < low, initial=-np.inf))
            above = np.minimum(above, x.min(0, where=x > high, initial=np.inf))
    return np.array([least, most]), np.array([below, above])
