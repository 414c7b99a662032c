"""Turns numbers of any scale, with gaps and outliers, into inputs that a network learns well from.

scikit-learn has no piecewise-linear encoding, and one call of any of its transformers takes longer
than a whole prediction may, so this part is plain NumPy.
"""

import numpy as np
from scipy import sparse

from fastnn.sklearn.columns import Matrix

_SAMPLE_ROWS, _SAMPLE_VALUES = 1 << 14, 1 << 22  # what quantiles are taken from, at most
_TAILS = (0.25, 0.05, 0.01)  # the first of these ranges that has a width gives the scale
_MOST_BINS, _MOST_RAMPS = 16, 512  # for one column, and for all, unless the user says
_ROWS_PER_RAMP = 4
_REACH = 3.0  # soft clipping keeps a scaled value within this
_FAR = 1e100  # beyond which its square could overflow
_RAMP_HEIGHT = 0.25  # low, so that a network starts from the smooth fit and then refines it


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


class Distribution:
    """Each column's quantiles, median and scale, in float64. NaN is left out.

    The scale is above 0. A `constant` column has no spread to give one, and gets its own size.
    """

    def __init__(self, matrix: Matrix) -> None:
        rows, width = matrix.shape
        size = min(_SAMPLE_ROWS, max(_SAMPLE_VALUES // max(width, 1), 16))
        chosen = np.random.default_rng(0).choice(rows, size, False) if rows > size else slice(None)
        self.sample = dense(matrix[chosen]).astype(np.float64)
        if sparse.issparse(matrix):
            ends = [matrix.nanmin(0).toarray().ravel(), matrix.nanmax(0).toarray().ravel()]
        else:
            ends = [np.fmin.reduce(matrix), np.fmax.reduce(matrix)]
        low, high = np.nan_to_num(np.array(ends, np.float64))
        self._sorted = np.sort(self.sample, axis=0)
        self._last = np.maximum(np.count_nonzero(~np.isnan(self.sample), axis=0) - 1, 0)
        np.fmax(self._sorted[0], low, out=self._sorted[0])  # for a sample of nothing but NaN
        self.median = self.quantile(0.5)
        noise = 4 * np.spacing(abs(self.median))  # as between 0.3 and 0.1 + 0.2
        with np.errstate(over="ignore"):
            spreads = [self.quantile(1 - tail) - self.quantile(tail) for tail in _TAILS]
            spreads.append(np.nan_to_num(high - low))
        varies = [spread > np.maximum(noise, 1e-290) for spread in spreads]
        self.scale = np.select(varies, spreads, np.maximum(abs(self.median), 1))
        self.constant = ~varies[-1]

    def quantile(self, q: float) -> np.ndarray:
        """A value that each column really has."""
        return self._sorted[np.rint(q * self._last).astype(int), np.arange(len(self._last))]


class NumberEncoder:
    """Gives three kinds of features, side by side.

    1. Each column, robustly scaled and softly clipped (Holzmüller et al., 2024).
    2. A ramp across each of its quantile bins (Gorishniy et al., 2022).
    3. Whether it is missing, if it ever was. A missing value is otherwise the median.

    `idle` lists the features that stayed 0 from row to row.
    """

    def __init__(self, numbers: Matrix, bins: int | None) -> None:
        spread = Distribution(numbers)
        self.median, self.factor = spread.median, 1 / spread.scale
        self.idle = np.flatnonzero(spread.constant & (numbers.shape[0] > 1))
        self.gaps = np.unique((numbers != numbers).nonzero()[1])
        if bins is None:
            affordable = min(_MOST_RAMPS, numbers.shape[0] // _ROWS_PER_RAMP)
            bins = min(_MOST_BINS, affordable // max(int(np.sum(~spread.constant)), 1))
        levels = np.linspace(0, 1, max(bins, 1) + 1)
        edges = self._scaled(np.array([spread.quantile(q) for q in levels])).T
        widths = np.diff(edges)
        kept = widths > 1e-9
        kept &= kept.sum(1, keepdims=True) > 1  # a lone ramp would repeat the column
        self.sources = kept.nonzero()[0]
        self.slopes = _RAMP_HEIGHT / widths[kept]
        self.starts = edges[:, :-1][kept]
        self.means = self._ramps(self._scaled(spread.sample)).mean(0)
        self.width = len(self.median) + len(self.sources) + len(self.gaps)

    def write(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fills `(rows, width)`. Only finished features are cast to its dtype."""
        scaled = self._scaled(numbers)
        plain, ramped = len(self.median), self.width - len(self.gaps)
        if ramped > plain:
            np.subtract(self._ramps(scaled), self.means, out=out[:, plain:ramped])
        if ramped < self.width:
            out[:, ramped:] = np.isnan(numbers[:, self.gaps])
        np.divide(scaled, np.sqrt(1 + scaled * scaled * _REACH**-2), out=out[:, :plain])

    def _scaled(self, numbers: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # which the clipping below undoes
            scaled = (numbers - self.median) * self.factor
        scaled[np.isnan(scaled)] = 0
        return np.minimum(np.maximum(scaled, -_FAR, out=scaled), _FAR, out=scaled)

    def _ramps(self, scaled: np.ndarray) -> np.ndarray:
        ramps = scaled.take(self.sources, axis=1)
        ramps -= self.starts
        ramps *= self.slopes
        return np.minimum(np.maximum(ramps, 0, out=ramps), _RAMP_HEIGHT, out=ramps)
