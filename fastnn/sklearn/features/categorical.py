"""Turns columns of labels into a bounded number of features, however many levels they have.

One call of a scikit-learn transformer takes longer than a whole prediction may, so what they learn
is kept as tables to look up.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from fastnn.pickles import PlainState
from fastnn.sklearn.features.distribution import padded
from fastnn.sklearn.reading import Labels
from fastnn.sklearn.stored import Stored

_MOST_LEVELS = 64  # that a column gives a feature each
_FEWEST_ROWS = 3  # of a level in a column with more; rarer ones are pooled
_MOST_FLAGS = 1024  # of a column, when its levels come one by one and so have no mean targets
_MOST_WAITING = 4096  # rare levels that are counted until they have enough rows
_SMOOTHING = 5.0  # a level's mean target is shrunk as if by this many average rows
_MISSING, _OTHER, _FIRST = range(3)  # codes; the levels follow, commonest first
_NO_FLAG = -1


class Categories(NamedTuple):
    """For each row, the flag that each column sets, and the crowded columns' mean targets."""

    flags: np.ndarray
    means: np.ndarray


class _Column(Stored):
    """A code for each level, and a flag for each of the commonest codes.

    `shares` has the part of the training `rows` that set each flag.
    """

    def __init__(self, labels: Labels) -> None:
        found, order = pd.factorize(labels.codes[labels.codes >= 0])
        counts = np.bincount(found)
        self.crowded, ranks = len(counts) > _MOST_LEVELS, np.argsort(-counts, kind="stable")
        kept = order[ranks[counts[ranks] >= _FEWEST_ROWS] if self.crowded else ranks]
        codes = {labels.levels[level]: code for code, level in enumerate(kept, _FIRST)}
        self._codes, self.size = codes, _FIRST + len(kept)
        common = np.where(np.arange(self.size) < _FIRST + _MOST_LEVELS, range(self.size), _OTHER)
        counts = np.bincount(common[self.codes(labels)], minlength=self.size)
        self.flags = np.where(counts, np.cumsum(counts > 0) - 1, _NO_FLAG)[common].astype(np.int16)
        self.shares, self.rows = counts[counts > 0] / counts.sum(), len(labels.codes)
        self._waiting: dict[Any, int] = {}

    def codes(self, labels: Labels) -> np.ndarray:
        known = [self._codes.get(level, _OTHER) for level in labels.levels]
        return np.array([*known, _MISSING])[labels.codes]

    def extended(self, labels: Labels) -> Self:
        """A column in which each of these rows sets a flag. The old flags keep their numbers."""
        codes, waiting = self._admitted(labels)
        size = self.size + len(codes)
        new = self.replaced(size=size, _waiting=waiting, rows=self.rows + len(labels.codes))
        new._codes = self._codes | codes if codes else self._codes
        new.flags, found = padded(self.flags, size, _NO_FLAG).astype(np.int16), new.codes(labels)
        unflagged = np.unique(found[new.flags[found] == _NO_FLAG])
        width = len(self.shares) + len(unflagged)
        new.flags[unflagged] = np.arange(len(self.shares), width)
        counts = np.bincount(new.flags[found], minlength=width)
        new.shares = (padded(self.shares, width) * self.rows + counts) / new.rows
        return new

    def _admitted(self, labels: Labels) -> tuple[dict[Any, int], dict[Any, int]]:
        """The codes of the levels that now get one, and the rows of those that still wait."""
        counts = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:].tolist()
        unknown = [(n, x) for n, x in zip(counts, labels.levels) if n and x not in self._codes]
        are_identifiers = len(unknown) == len(labels.codes) > 2 * _MOST_LEVELS
        if not unknown or are_identifiers:  # which more passes over the same rows must not admit
            return {}, self._waiting
        codes: dict[Any, int] = {}
        waiting, few = dict(self._waiting), self.size - _FIRST + len(unknown) <= _MOST_LEVELS
        for rows, level in sorted(unknown, key=lambda pair: -pair[0]):
            rows += waiting.pop(level, 0)
            if len(self.shares) + len(codes) >= _MOST_FLAGS:
                break
            if rows >= _FEWEST_ROWS or (few and not self.crowded):
                codes[level] = self.size + len(codes)
            else:
                waiting[level] = rows
        return codes, dict(list(waiting.items())[-_MOST_WAITING:])

    def carried(self, old: "_Column", weight: np.ndarray) -> np.ndarray:
        """Gives each new flag the weights that its level has had so far."""
        flags, codes = np.unique(self.flags, return_index=True)
        codes = codes[flags >= len(old.shares)]
        before = old.flags[np.where(codes < old.size, codes, _OTHER)]
        mix = np.einsum("ij,j->i", weight, old.shares)[:, None]
        return np.hstack([weight, np.where(before == _NO_FLAG, mix, weight[:, before])])

    def names(self, column: str) -> list[str]:
        levels = {code: level for level, code in self._codes.items()}
        levels |= {_MISSING: "missing", _OTHER: "other"}
        flags, codes = np.unique(self.flags, return_index=True)
        return [f"{column}_{levels[code]}" for code in codes[flags != _NO_FLAG].tolist()]


class CategoryEncoder(Stored):
    """One-hot features for each column's commonest levels, and mean targets if it has more."""

    def fit_pack(self, columns: list[Labels], targets: np.ndarray | None) -> Categories:
        """`targets` is `(rows, a few)` and of about unit scale. No row's features see its own."""
        self._columns = [_Column(labels) for labels in columns]
        self._means: list[tuple[int, np.ndarray]] = []  # a column, and a mean for each of its codes
        flags, means = self.pack(columns)
        if crowded := [i for i, column in enumerate(self._columns) if column.crowded]:
            codes = np.column_stack([self._columns[i].codes(columns[i]) for i in crowded])
            parts = [] if targets is None else [self._learn(crowded, codes, t) for t in targets.T]
            means = np.hstack([means, *parts], dtype=means.dtype)
        self._measure()
        return Categories(flags, means)

    def _measure(self) -> None:
        self._starts = np.cumsum([0, *(len(column.shares) for column in self._columns)])
        self.width = int(self._starts[-1]) + len(self._means)

    def extended(self, columns: list[Labels]) -> Self:
        """An encoder for these rows as well, which may have more columns."""
        known = [column.extended(labels) for column, labels in zip(self._columns, columns)]
        new = self.replaced(_columns=[*known, *map(_Column, columns[len(known) :])])
        new._means = [(i, padded(table, known[i].size, table[_OTHER])) for i, table in self._means]
        new._measure()
        return new

    def carried(self, old: "CategoryEncoder", weight: np.ndarray) -> np.ndarray:
        """From weights of `(outputs, old.width)` to those of `(outputs, width)`."""
        *parts, means = np.split(weight, old._starts[1:], axis=1)
        flags = np.hstack([*map(_Column.carried, self._columns, old._columns, parts)])
        return np.hstack([padded(flags, self._starts[-1]), means])

    def names(self, columns: list[str]) -> list[str]:
        """A name for each feature, from those of the columns."""
        names = [
            name for each, column in zip(self._columns, columns) for name in each.names(column)
        ]
        crowded = len({i for i, _ in self._means})
        means = (f"{columns[i]}_mean{n // crowded + 1}" for n, (i, _) in enumerate(self._means))
        return [*names, *means]

    def sources(self) -> np.ndarray:
        """The column that each feature comes from."""
        flags = np.arange(len(self._columns)).repeat(np.diff(self._starts))
        return np.array([*flags, *(column for column, _ in self._means)], np.intp)

    def plain(self) -> PlainState:
        return super().plain() | {"_columns": [column.plain() for column in self._columns]}

    @classmethod
    def from_plain(cls, state: PlainState) -> Self:
        return super().from_plain(
            state | {"_columns": [*map(_Column.from_plain, state["_columns"])]}
        )

    def _learn(self, crowded: list[int], codes: np.ndarray, target: np.ndarray) -> np.ndarray:
        folds = KFold(shuffle=True, random_state=0)
        encoder = TargetEncoder(target_type="continuous", smooth=_SMOOTHING, cv=folds)
        cross_fitted = encoder.set_output(transform="default").fit_transform(codes, target)
        for i, seen, means in zip(crowded, encoder.categories_, encoder.encodings_):
            table = np.full(self._columns[i].size, encoder.target_mean_)
            table[seen] = means
            self._means.append((i, table))
        return cross_fitted

    def pack(self, columns: list[Labels]) -> Categories:
        codes = [column.codes(labels) for column, labels in zip(self._columns, columns)]
        flags = np.array([column.flags[found] for column, found in zip(self._columns, codes)])
        means = np.array([table[codes[i]] for i, table in self._means], np.float32)
        return Categories(flags.T, means.reshape(-1, len(codes[0])).T)

    def write(self, categories: Categories, out: np.ndarray) -> None:
        """Fills `(rows, width)`. A level with no flag is the training rows' mix of the others."""
        (flags, means), starts = categories, self._starts
        out[:, : starts[-1]], out[:, starts[-1] :] = 0, means
        out[np.arange(len(out))[:, None], starts[:-1] + np.maximum(flags, 0)] = 1
        for i in np.flatnonzero((flags == _NO_FLAG).any(0)):
            out[flags[:, i] == _NO_FLAG, starts[i] : starts[i + 1]] = self._columns[i].shares
