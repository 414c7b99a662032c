"""Turns numbers of any scale, with gaps and outliers, into inputs that a network learns well from.

scikit-learn has no piecewise-linear encoding, and one call of any of its transformers takes longer
than a whole prediction may, so this part has kernels of its own.
"""

import numpy as np
from scipy import sparse

from fastnn.cpu.kernels import tables
from fastnn.sklearn.reading import Matrix

_SAMPLE_ROWS, _SAMPLE_VALUES = 1 << 14, 1 << 22  # what quantiles are taken from, at most
_TAILS = (0.25, 0.05, 0.01)  # the first of these ranges that has a width gives the scale
_MOST_BINS, _MOST_RAMPS = 16, 512  # for one column, and for all, unless the user says
_ROWS_PER_RAMP = 4
_SPARSE = 1 / 8  # up to this share of stored values, it pays to visit only those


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
        self.sample = dense(matrix[chosen].astype(np.float64, copy=False))
        if sparse.issparse(matrix):
            ends = [matrix.nanmin(0).toarray().ravel(), matrix.nanmax(0).toarray().ravel()]
        else:
            ends = [np.fmin.reduce(matrix), np.fmax.reduce(matrix)]
        low, high = np.nan_to_num(np.array(ends, np.float64))
        self._sorted = self.sample.T.copy()
        self._sorted.sort()
        self._last = np.maximum(np.count_nonzero(~np.isnan(self.sample), axis=0) - 1, 0)
        np.fmax(self._sorted[:, 0], low, out=self._sorted[:, 0])  # for a sample of nothing but NaN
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
        return self._sorted[np.arange(len(self._last)), np.rint(q * self._last).astype(int)]


class NumberEncoder:
    """Gives three kinds of features, side by side.

    1. Each column, robustly scaled and softly clipped (Holzmüller et al., 2024).
    2. A ramp across each of its quantile bins (Gorishniy et al., 2022).
    3. Whether it is missing, if it ever was. A missing value is otherwise the median.

    `idle` lists the features that stayed 0 from row to row. `typical` has the first two kinds for
    a row that others differ little from: the medians, or with no ramps or gaps, zeros.
    """

    def __init__(self, numbers: Matrix, bins: int | None) -> None:
        spread, (rows, columns) = Distribution(numbers), numbers.shape
        self.idle = np.flatnonzero(spread.constant & (rows > 1))
        self.gaps = np.unique((numbers != numbers).nonzero()[1])
        if bins is None:
            affordable = min(_MOST_RAMPS, rows // _ROWS_PER_RAMP)
            bins = min(_MOST_BINS, affordable // max(int(np.sum(~spread.constant)), 1))
        self._coding = _coding(spread, bins)
        self.width = _width(self._coding) + len(self.gaps)
        self._one_each = self.width == columns
        typical = np.zeros(columns) if self._one_each else spread.median
        self.typical = _features(typical[None], self._coding)[0]

    def write(self, numbers: Matrix, out: np.ndarray) -> None:
        """Fills the start of each row. Only finished features are cast to the dtype of `out`."""
        if self.keeps_sparse(numbers):
            out[:, : self.width] = self.typical.astype(out.dtype)
            rows = np.repeat(np.arange(len(out)), np.diff(numbers.indptr))
            values, columns = numbers.data[: len(rows)], numbers.indices[: len(rows)]
            out[rows, columns] = self.stored(values, columns)
            return
        numbers = dense(numbers)
        tables.encode(numbers, self._coding, out)
        if len(self.gaps):
            out[:, self.width - len(self.gaps) : self.width] = np.isnan(numbers[:, self.gaps])

    def keeps_sparse(self, numbers: Matrix) -> bool:
        """Whether its features are `typical` in each row, but for a few, which `stored` gives."""
        if isinstance(numbers, np.ndarray) or not self._one_each:
            return False
        return numbers.nnz <= _SPARSE * numbers.shape[0] * self.width

    def stored(self, values: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The features of some values of a sparse matrix, which lie in these `columns`."""
        coding = tables.Coding(*(each.take(columns) for each in self._coding[:2]))
        return _features(values[None], coding)[0]


def _coding(spread: Distribution, bins: int) -> tables.Coding:
    plain = tables.Coding(spread.median, 1 / spread.scale)
    if bins < 2:
        return plain
    quantiles = np.array([spread.quantile(q) for q in np.linspace(0, 1, bins + 1)])
    with np.errstate(over="ignore"):  # which the clipping undoes
        edges = ((quantiles - plain.centers) * plain.factors).clip(-tables.FAR, tables.FAR).T
    widths = np.diff(edges)
    kept = widths > 1e-9
    kept &= kept.sum(1, keepdims=True) > 1  # a lone ramp would repeat the column
    if not kept.any():
        return plain
    coding = plain._replace(
        edges=np.cumsum([0, *kept.sum(1)], dtype=np.int64),
        starts=edges[:, :-1][kept],
        slopes=tables.RAMP_HEIGHT / widths[kept],
        means=np.zeros(kept.sum()),
    )
    return coding._replace(means=_features(spread.sample, coding)[:, len(edges) :].mean(0))


def _width(coding: tables.Coding) -> int:
    return len(coding.centers) + (0 if coding.starts is None else len(coding.starts))


def _features(numbers: np.ndarray, coding: tables.Coding) -> np.ndarray:
    out = np.empty((len(numbers), _width(coding)))
    tables.encode(numbers, coding, out)
    return out
