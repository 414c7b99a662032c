"""Turns numbers of any scale, with gaps and outliers, into inputs that a network learns well from.

scikit-learn has no piecewise-linear encoding, and one call of any of its transformers takes longer
than a whole prediction may, so this part has kernels of its own.
"""

from typing import Any, ClassVar, Self

import numpy as np

from fastnn.cpu.kernels import tables
from fastnn.pickles import PlainState
from fastnn.sklearn.features.distribution import (
    FEWEST_VALUES,
    Distribution,
    Reservoir,
    dense,
    padded,
    serves,
)
from fastnn.sklearn.features.ranges import Ranges
from fastnn.sklearn.reading import Matrix
from fastnn.sklearn.stored import Stored

_MOST_BINS, _MOST_RAMPS = 16, 512  # for one column, and for all, unless the user says
_ROWS_PER_RAMP = 4
_SPARSE = 1 / 8  # up to this share of stored values, it pays to visit only those


class NumberEncoder(Stored):
    """Gives three kinds of features, side by side.

    1. Each column, robustly scaled and softly clipped (Holzmüller et al., 2024). One that outgrows
       its scale comes once more in a new one, since no weight could undo the old clipping.
    2. A ramp across each of its quantile bins (Gorishniy et al., 2022).
    3. Whether it is missing, if it ever was. A missing value is otherwise the median.

    `idle` lists the features that stayed 0 from row to row. `typical` has the first two kinds for
    a row that others differ little from: the medians, or with no ramps or gaps, zeros. With no
    `ranges`, predictions level off beyond the training rows.
    """

    parts: ClassVar[dict[str, Any]] = {"_reservoir": Reservoir, "ranges": Ranges}

    def __init__(self, numbers: Matrix, bins: int | None) -> None:
        reservoir = Reservoir().extended(numbers)
        self._reservoir: Reservoir | None = reservoir
        self.ranges: Ranges | None = Ranges(Distribution(reservoir.values), reservoir.rows, numbers)
        self.gaps = _gaps(numbers)
        self._start(numbers, bins)

    def _start(self, numbers: Matrix, bins: int | None) -> None:
        spread, (rows, self.columns) = Distribution(numbers), numbers.shape
        self.idle = np.flatnonzero(spread.constant & (rows > 1))
        if bins is None:
            affordable = min(_MOST_RAMPS, rows // _ROWS_PER_RAMP)
            bins = min(_MOST_BINS, affordable // max(int(np.sum(~spread.constant)), 1))
        self._coding = _coding(spread, bins)
        self._sources = np.arange(self.columns)  # the column of each feature of the first kind
        self._measure()

    def _measure(self) -> None:
        self.width = _width(self._coding) + len(self.gaps)
        self._one_each = self.width == self.columns
        typical = np.zeros(self.columns) if self._one_each else self._coding.centers
        self.typical = _features(typical[None], self._coding)[0]

    def plain(self) -> PlainState:
        return super().plain() | {"_coding": list(self._coding)}

    @classmethod
    def from_plain(cls, state: PlainState) -> Self:
        return super().from_plain(state | {"_coding": tables.Coding(*state["_coding"])})

    def extended(self, numbers: Matrix, bins: int | None, settled: bool) -> Self:
        """An encoder for these rows as well, which may have more columns.

        Until a network has `settled` on the features, a scale is replaced instead of added to.
        """
        reservoir, columns = (self._reservoir or Reservoir()).extended(numbers), numbers.shape[1]
        new = self.replaced(_reservoir=reservoir, columns=columns)
        if len(gaps := _gaps(numbers)):
            new.gaps = np.append(self.gaps, np.setdiff1d(gaps, self.gaps))
        if columns > self.columns:
            added = np.arange(self.columns, columns)
            new._add_scales(added, Distribution(numbers[:, added]), slice(None))
        if reservoir.due or columns > self.columns:
            spread = Distribution(reservoir.values)
            new.ranges = self.ranges and self.ranges.reviewed(spread, reservoir.rows, numbers)
            stale = ~spread.constant & ~new._served(spread)
            if not settled and len(new._sources) == columns and (stale.any() or bins):
                new._start(reservoir.values, bins)
            elif (stale := stale & ~spread.rare & (spread.counts >= FEWEST_VALUES)).any():
                new._add_scales(np.flatnonzero(stale), spread, stale)
        elif self.ranges:
            new.ranges = self.ranges.extended(numbers)
        if new._coding is not self._coding or len(new.gaps) > len(self.gaps):
            new._measure()
        return new

    def _served(self, spread: Distribution) -> np.ndarray:
        """Whether each column has a scale that suits `spread`."""
        (centers, factors, *_), sources = self._coding, self._sources
        best = (1 / factors).clip(spread.scale[sources], spread.largest_scale[sources])
        suits = serves(centers, 1 / factors, spread.median[sources], best)
        return np.bincount(sources, suits, self.columns) > 0

    def _add_scales(self, sources: np.ndarray, spread: Distribution, which: Any) -> None:
        centers, factors, edges, *_ = self._coding
        self._sources = np.append(self._sources, sources)
        self._coding = self._coding._replace(
            centers=np.append(centers, spread.median[which]),
            factors=np.append(factors, 1 / spread.scale[which]),
            edges=None if edges is None else padded(edges, len(self._sources) + 1, edges[-1]),
        )

    def differs(self, old: "NumberEncoder") -> bool:
        return self.width != old.width or self._coding.starts is not old._coding.starts

    def carried(self, old: "NumberEncoder", weight: np.ndarray) -> np.ndarray:
        """From weights of `(outputs, old.width)` to those of `(outputs, width)`."""
        scales, ramps, gaps = np.split(weight, [len(old._sources), _width(old._coding)], axis=1)
        if self._coding.starts is not old._coding.starts:  # other bins
            ramps = ramps[:, :0]
        widths = len(self._sources), _width(self._coding) - len(self._sources), len(self.gaps)
        return np.hstack([*map(padded, (scales, ramps, gaps), widths)])

    def names(self, columns: list[str]) -> list[str]:
        """A name for each feature, from those of the columns."""
        names, counts = [], [0] * self.columns
        for source in self._sources:
            counts[source] += 1
            names.append(columns[source] + (f"_scale{counts[source]}" * (counts[source] > 1)))
        ramps = [] if self._coding.edges is None else np.diff(self._coding.edges)
        names += [f"{name}_ramp{i + 1}" for name, count in zip(names, ramps) for i in range(count)]
        return names + [f"{columns[column]}_missing" for column in self.gaps]

    def check(self) -> None:
        """Raises unless the kernel would stay within its arrays, as for one from a file."""
        coding, scales = self._coding, len(self._sources)
        ramps = 0 if coding.edges is None else len(coding.starts)
        arrays = [*coding[:2], *(() if coding.edges is None else coding[3:])]
        sound = all(
            each.dtype == np.float64 and each.shape == (size,)
            for each, size in zip(arrays, (scales, scales, ramps, ramps, ramps))
        )
        if (edges := coding.edges) is not None:
            sound &= edges.dtype == np.int64 and edges.shape == (scales + 1,)
            sound &= bool(edges.min() >= 0 and edges.max() <= ramps)
        if not sound or self.width != scales + ramps + len(self.gaps) or scales < self.columns:
            raise ValueError("the arrays of its encoder do not fit each other")

    def sources(self) -> np.ndarray:
        """The column that each feature comes from."""
        edges = self._coding.edges
        ramps = self._sources.repeat(0 if edges is None else np.diff(edges))
        return np.concatenate([self._sources, ramps, self.gaps]).astype(np.intp)

    @property
    def ramps(self) -> slice:
        """Where they are among the features."""
        return slice(len(self._sources), _width(self._coding))

    def write(self, numbers: Matrix, out: np.ndarray) -> None:
        """Fills the start of each row. Only finished features are cast to the dtype of `out`."""
        if self.keeps_sparse(numbers):
            out[:, : self.width] = self.typical.astype(out.dtype)
            rows = np.repeat(np.arange(len(out)), np.diff(numbers.indptr))
            values, columns = numbers.data[: len(rows)], numbers.indices[: len(rows)]
            out[rows, columns] = self.stored(values, columns)
            return
        numbers = dense(numbers)
        repeats = len(self._sources) > self.columns
        tables.encode(numbers[:, self._sources] if repeats else numbers, self._coding, out)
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


def _gaps(numbers: Matrix) -> np.ndarray:
    """The columns that have a missing value."""
    if isinstance(numbers, np.ndarray):
        return np.flatnonzero(np.isnan(numbers).any(0))
    return np.unique(numbers.indices[np.isnan(numbers.data)])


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
