"""The transformer from a table to a network's inputs."""

import collections
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from fastnn.pickles import PlainState
from fastnn.sklearn.described import TableEstimator
from fastnn.sklearn.features.categorical import Categories, CategoryEncoder
from fastnn.sklearn.features.distribution import padded
from fastnn.sklearn.features.numeric import NumberEncoder
from fastnn.sklearn.features.order import Order
from fastnn.sklearn.reading import Columns, Matrix, Reader
from fastnn.sklearn.stored import with_live_parts, with_plain_parts

_BLOCK_VALUES = 1 << 18  # encoded at a time, so that the temporaries stay in the cache

_PARTS: dict[str, Any] = {
    "_reader": Reader,
    "_order": Order,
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
        n_features_in_: the number of columns that `fit` had.
        feature_names_in_: their names, if all were text.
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

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """A distinct name for each of the `n_features_out_`, which starts with its column's."""
        reader = self._fitted_reader()
        if input_features is not None:
            given, known = list(input_features), getattr(self, "feature_names_in_", None)
            if known is not None and given != list(known):
                raise ValueError("input_features is not equal to feature_names_in_")
            if len(given) != reader.width:
                raise ValueError(
                    "input_features should have length equal to number of features "
                    f"({reader.width}), got {len(given)}"
                )
            reader = copy.copy(reader)
            reader.names = [*map(str, given)]
        numbers, labels = (self._order or Order.of(reader)).names(reader)
        names = self.numbers_.names(numbers)
        names += self.categories_.names(labels) if self.categories_ else []
        return np.array(_distinct(names), object)

    def fit_pack(self, X: Any, y: Any = None, rows: np.ndarray | None = None) -> Packed:
        """`fit`, then `pack`, on these `rows` of `X`. `y` has those rows only."""
        reader, read = Reader.fitted(X)
        numbers, labels = read if rows is None else read.take(rows)
        self._read_by(reader)
        self._reader = reader
        self._order: Order | None = None
        self.numbers_ = NumberEncoder(numbers, self.n_bins)
        self.categories_ = CategoryEncoder() if labels else None
        targets = None if y is None else np.reshape(y, (numbers.shape[0], -1))
        categories = self.categories_.fit_pack(labels, targets) if self.categories_ else None
        return Packed(numbers, categories)

    def extended(self, X: Any, rows: np.ndarray | None, settled: bool) -> tuple[Self, Packed]:
        """An encoder that has been fitted to these `rows` of `X` as well, and its `pack` of them.

        It keeps each feature that there was, unless no network has `settled` on them yet.
        """
        new = object.__new__(type(self))
        new.__dict__.update(vars(self))
        new._reader, read = self._reader.extended(X)
        if new._reader.kinds != self._reader.kinds:
            order = self._order or Order.of(self._reader)
            new._order = order.following(self._reader, new._reader)
        numbers, labels = read = new._ordered(read if rows is None else read.take(rows))
        new.numbers_ = self.numbers_.extended(numbers, self.n_bins, settled)
        if self.categories_:
            new.categories_ = self.categories_.extended(labels)
        elif labels:
            new.categories_ = CategoryEncoder()
            new.categories_.fit_pack(labels, None)
        return new, new._packed(read)

    def differs(self, old: "TableEncoder") -> bool:
        """Whether the weights for the features of `old`, which it extends, must be `carried`."""
        return self.n_features_out_ != old.n_features_out_ or self.numbers_.differs(old.numbers_)

    def carried(self, old: "TableEncoder", weight: np.ndarray) -> np.ndarray:
        """From `(outputs, features)` for `old` to the weights that do the same with this one."""
        numbers, categories = np.split(weight, [old.numbers_.width], axis=1)
        numbers = self.numbers_.carried(old.numbers_, numbers)
        return np.hstack([numbers, self.carried_categories(old, categories)])

    def carried_categories(self, old: "TableEncoder", weight: np.ndarray) -> np.ndarray:
        """`carried`, for just the features of `categories_`."""
        if self.categories_ and old.categories_:
            return self.categories_.carried(old.categories_, weight)
        return padded(weight, self.n_features_out_ - self.numbers_.width)

    def pack(self, X: Any) -> Packed:
        """The first half of `transform`, which makes nothing dense."""
        return self._packed(self._ordered(self._reader.read(X)))

    def _ordered(self, read: Columns) -> Columns:
        return self._order.applied(read) if self._order else read

    def _packed(self, read: Columns) -> Packed:
        categories = self.categories_.pack(read.labels) if self.categories_ else None
        return Packed(read.numbers, categories)

    @property
    def n_features_out_(self) -> int:
        """The width of the result."""
        return self.numbers_.width + (self.categories_.width if self.categories_ else 0)

    @property
    def kinds_(self) -> list[Any]:
        """What each column is read as."""
        return list(self._fitted_reader().kinds)

    def _fitted_reader(self) -> Reader:
        check_is_fitted(self)
        return self._reader

    def _plain(self) -> PlainState:
        return with_plain_parts(super()._plain(), _PARTS)

    def _set_plain(self, state: PlainState) -> None:
        super()._set_plain(with_live_parts(state, _PARTS))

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

    def _check(self) -> None:
        """Raises unless the kernels would stay within their arrays, as for one from a file."""
        self.numbers_.check()
        numbers = self._order.numbers if self._order else self._reader.sources()[0]
        if len(numbers) != self.numbers_.columns or self.n_features_out_ < self.numbers_.width:
            raise ValueError("its encoder does not fit the columns that it reads")

    def sources(self, numbers: np.ndarray | None = None) -> np.ndarray:
        """The table's column that each feature comes from, or -1 for one that no longer has any.

        With `numbers`, those columns of `Packed.numbers` stand in for the features of `numbers_`.
        """
        order, (parts, labels) = self._order or Order.of(self._reader), self._reader.sources()
        numbers = self.numbers_.sources() if numbers is None else numbers
        found = np.array([*parts, -1])[np.array(order.numbers, np.intp)][numbers]
        if not self.categories_:
            return found
        return np.append(found, np.array(labels)[order.labels][self.categories_.sources()])

    def rows_in(self, values: int) -> int:
        """How many rows have about this many features in all."""
        return max(1, values // self.n_features_out_)


def _distinct(names: list[str]) -> list[str]:
    """A name that is taken, as by a column "a_b" and the level "b" of "a", gets a number."""
    counts: collections.Counter[str] = collections.Counter()
    result = []
    for name in names:
        while counts[name]:
            counts[name] += 1
            name = f"{name}_{counts[name]}"
        counts[name] = 1
        result.append(name)
    return result
