"""The range that each number had in training, and the way back into it from beyond."""

from typing import Self

import numpy as np

from fastnn.sklearn.features.distribution import Distribution, dense, padded
from fastnn.sklearn.reading import Matrix
from fastnn.sklearn.stored import Stored

_TAIL = 0.05  # at each end of a column; what lies between is its core
_FENCE = 5  # a training value more cores than this from the core is a stray one
_REACH = 5  # a trend goes on for at most this many ranges, and then stays level
_TOLERANCE = 0.25  # and only until its standard error is about this, in the target's units
_BLOCK_VALUES = 1 << 18
_NO_ROWS = np.arange(0)


class Ranges(Stored):
    """`ends` is `(2, columns)`: the least and the greatest value.

    Stray training values do not stretch a range. The networks have learned what they mean, and so
    are trusted with a value that is nearer to those than to the range. A column with a core of no
    width, such as a rare flag, has no bounds.
    """

    def __init__(self, spread: Distribution, rows: int, *matrices: Matrix) -> None:
        """`spread` is of a sample of all `rows`. That and `matrices` hold the extremes."""
        sample, width = spread.sample, len(spread.median)
        low, high = spread.quantile(_TAIL), spread.quantile(1 - _TAIL)
        with np.errstate(over="ignore"):
            margin = _FENCE * (high - low)
            bounded = np.flatnonzero(~spread.rare & np.isfinite((1 + 4 * _REACH) * margin))
            fences = np.array([low - margin, high + margin])[:, bounded]
        self._bounded, self._fences = bounded, fences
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
        outer = np.array([(values < middle).sum(0), (values > middle).sum(0)]) - 1
        self._support = np.ones((2, width))  # the rows in each half of the range
        self._support[:, bounded] = np.maximum(outer * rows / len(sample), 1)
        self._without_zero = np.flatnonzero((self.ends[0] > 0) | (self.ends[1] < 0))

    def extended(self, numbers: Matrix) -> Self:
        """The ranges with more rows, and with the same cores."""
        if not len(rows := self.beyond(numbers)):
            return self
        ends, strays, bounded = self.ends.copy(), self._strays.copy(), self._bounded
        found = _extremes([numbers[rows], self._known()], bounded, *self._fences)
        spans = self._spans.copy()
        spans[:, bounded] += abs(found[0] - ends[:, bounded])
        ends[:, bounded], strays[:, bounded] = found
        return self.replaced(ends=ends, _strays=strays, _spans=spans)

    def reviewed(self, spread: Distribution, rows: int, numbers: Matrix) -> Self:
        """The ranges with more rows, which may have more columns, and with new cores."""
        return type(self)(spread, rows, numbers, padded(self._known(), numbers.shape[1], np.nan))

    def _known(self) -> np.ndarray:
        """Four rows that stand for the extremes of all rows so far."""
        extremes = np.vstack([self.ends, self._strays])
        return np.where(np.isinf(extremes), np.nan, extremes)

    def beyond(self, numbers: Matrix) -> np.ndarray:
        """The rows that have a value outside its range."""
        if not len(self._bounded):
            return _NO_ROWS
        if isinstance(numbers, np.ndarray):
            outside = (numbers < self.ends[0]) | (numbers > self.ends[1])
            return np.flatnonzero(outside.any(1)) if np.count_nonzero(outside) else _NO_ROWS
        stored = np.flatnonzero(np.isfinite(self.ends[0]).take(numbers.indices, mode="clip"))
        values, (low, high) = (
            numbers.data[stored],
            self.ends.take(numbers.indices[stored], 1, mode="clip"),
        )
        rows = numbers.indptr.searchsorted(stored[(values < low) | (values > high)], "right") - 1
        if len(self._without_zero):
            zeros = dense(numbers[:, self._without_zero]) == 0
            rows = np.append(rows, np.flatnonzero(zeros.any(1)))
        return np.unique(rows) if len(rows) else rows

    @property
    def trusted(self) -> np.ndarray:
        """`(2, columns)`: from where on a value is nearer to the stray ones than to the range."""
        return self.ends / 2 + self._strays / 2

    def reach(self, noise: float) -> np.ndarray:
        """`(2, columns)`: how far a trend goes on below and above the range.

        `noise` is the error of a prediction. A slope has about that, over the root of its rows.
        """
        with np.errstate(over="ignore"):
            sure = _TOLERANCE / 2 * np.sqrt(self._support) / max(noise, 1e-9)
            return np.minimum(sure, _REACH) * (self.ends[1] - self.ends[0])

    def line(self, numbers: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `edge`, the `inner` point and the `(rows,)` ratios that `linear.trend` defines."""
        (least, most), (below, above) = self.trusted, self.reach(noise)
        known = (numbers <= least) | (numbers >= most)
        edge = np.where(known, numbers, numbers.clip(*self.ends))
        with np.errstate(over="ignore"):
            excess = np.nan_to_num((numbers - edge).clip(-below, above))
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
