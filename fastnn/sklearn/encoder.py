"""The transformer from a table to a network's inputs."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastnn.pickles import PlainState
from fastnn.sklearn.categorical import Categories, CategoryEncoder
from fastnn.sklearn.described import TableEstimator
from fastnn.sklearn.numeric import NumberEncoder
from fastnn.sklearn.reading import Matrix, Reader

_BLOCK_VALUES = 1 << 18  # encoded at a time, so that the temporaries stay in the cache

_PARTS: dict[str, Any] = {
    "_reader": Reader,
    "numbers_": NumberEncoder,
    "categories_": CategoryEncoder,
}


class Packed(NamedTuple):
    """A checked table, in about its own memory: its raw numbers, and what its labels come to."""

    numbers: Matrix
    categories: Categories | None

    @property
    def rows(self) -> int:
        return self.numbers.shape[0]

    def take(self, rows: np.ndarray | slice) -> "Packed":
        labelled = self.categories and Categories(*(part[rows] for part in self.categories))
        return Packed(self.numbers[rows], labelled)

    def pieces(self, rows: int) -> Iterator[tuple[slice, "Packed"]]:
        for start in range(0, self.rows, rows):
            where = slice(start, start + rows)
            yield where, self.take(where) if self.rows > rows else self


class TableEncoder(TransformerMixin, TableEstimator):
    """From a frame, an array or a sparse matrix to a dense matrix of features of about unit scale.

    `n_bins` is the number of quantile bins of each number; None chooses it from their count. The
    `y` of `fit` is optional: columns of about unit scale, whose means encode crowded categories.

    Attributes:
        n_features_out_: the width of the result.
    """

    def __init__(self, n_bins: int | None = None) -> None:
        self.n_bins = n_bins

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learns how to encode `(rows, columns)`."""
        self.fit_pack(X, y)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """`fit`, and then features in which no row sees its own `y`."""
        return self.expand(self.fit_pack(X, y))

    def transform(self, X: Any) -> np.ndarray:
        """From `(rows, columns)` to float64 of `(rows, n_features_out_)`."""
        check_is_fitted(self)
        return self.expand(self.pack(X))

    def fit_pack(self, X: Any, y: Any = None, rows: np.ndarray | None = None) -> Packed:
        """`fit`, then `pack`, on these `rows` of `X`. `y` has those rows only."""
        self._reader, read = Reader.fitted(X)
        numbers, labels = read if rows is None else read.take(rows)
        self.numbers_ = NumberEncoder(numbers, self.n_bins)
        self.categories_, self.n_features_out_ = None, self.numbers_.width
        if not labels:
            return Packed(numbers, None)
        self.categories_ = CategoryEncoder()
        targets = None if y is None else np.reshape(y, (numbers.shape[0], -1))
        categories = self.categories_.fit_pack(labels, targets)
        self.n_features_out_ += self.categories_.width
        return Packed(numbers, categories)

    def pack(self, X: Any) -> Packed:
        """The first half of `transform`, which makes nothing dense."""
        numbers, labels = self._reader.read(X)
        return Packed(numbers, self.categories_.pack(labels) if self.categories_ else None)

    @property
    def kinds_(self) -> list[Any]:
        """What each column is read as."""
        return list(self._fitted_reader().kinds)

    @property
    def n_features_in_(self) -> int:
        """The number of columns that `fit` had."""
        return self._fitted_reader().width

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The `(columns,)` names of the frame that `fit` had, if all were text."""
        names = self._fitted_reader().names
        if names is None or not all(isinstance(name, str) for name in names):
            raise AttributeError("feature_names_in_ needs a table whose names are all text")
        return np.array(names, object)

    def _fitted_reader(self) -> Reader:
        check_is_fitted(self)
        return self._reader

    def _plain(self) -> PlainState:
        state = super()._plain()
        return state | {name: state[name].plain() for name in _PARTS if state.get(name)}

    def _set_plain(self, state: PlainState) -> None:
        parts = {
            name: cls.from_plain(state[name]) for name, cls in _PARTS.items() if state.get(name)
        }
        super()._set_plain(state | parts)

    def expand(self, packed: Packed, dtype: Any = np.float64) -> np.ndarray:
        """The dense features of what `pack` gave, or of some of its rows."""
        out = np.empty((packed.rows, self.n_features_out_), dtype)
        self.write(packed, out)
        return out

    def write(self, packed: Packed, out: np.ndarray) -> None:
        """`expand`, into a contiguous matrix."""
        direct = self.numbers_.keeps_sparse(packed.numbers)  # which has no large temporaries
        block = packed.rows if direct else self.rows_in(_BLOCK_VALUES)
        for where, (numbers, categories) in packed.pieces(block):
            self.numbers_.write(numbers, out[where])
            if self.categories_ and categories:
                self.categories_.write(categories, out[where, self.numbers_.width :])

    def rows_in(self, values: int) -> int:
        """How many rows have about this many features in all."""
        return max(1, values // self.n_features_out_)
