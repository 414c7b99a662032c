"""The reading of each column of a table, decided once and kept."""

import contextlib
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from fastnn.sklearn.reading import deciding, foreign, tables
from fastnn.sklearn.reading import names as naming
from fastnn.sklearn.reading.cells import Cells
from fastnn.sklearn.reading.column_reading import Past, Read, Reading
from fastnn.sklearn.reading.columns import Columns, Kind, Labels, Matrix, Table
from fastnn.sklearn.reading.formats import AmbiguityError
from fastnn.sklearn.reading.numbers import Numbers

_NUMBERS, _FLAGS = Reading(Numbers()), Reading(Numbers(flags=True))
_REALS = frozenset([float, int, bool])


class Reader:
    """It never changes. `names` is None for a table that has none, and `width` counts columns.

    Attributes:
        kinds: what each column is read as.
    """

    def __init__(
        self, readings: list[Reading], names: list[Any] | None, rows: int, missing: np.ndarray
    ) -> None:
        """`missing` counts, for each column, the gaps among the `rows` of training."""
        self.names, self.width = names, len(readings)
        self.kinds = [reading.kind for reading in readings]
        self._readings, self._rows, self._missing = readings, rows, missing
        self._direct = [reading.takes_numbers_as_they_are for reading in readings]
        self._all_direct = all(self._direct)

    @classmethod
    def fitted(cls, X: Any) -> tuple[Self, Columns]:
        """Decides how to read each column of `X`, and reads it."""
        table = tables.as_table(X)
        names, (rows, width) = tables.names_of(table), table.shape
        if (matrix := tables.real_matrix(table)) is not None:
            _refuse_infinity(matrix, names)
            missing = _gaps(matrix)
            if names is None or missing.max() < rows:
                dense = isinstance(matrix, np.ndarray)
                flags = deciding.are_flags(matrix) if dense else [False] * width
                readings = [_FLAGS if each else _NUMBERS for each in flags]
                return cls(readings, names, rows, missing), Columns(matrix, [])
        return cls([Reading()] * width, names, 0, np.zeros(width, int))._learned(table, None)

    def read(self, X: Any) -> Columns:
        """A level that the reader knows comes in the spelling that it first had."""
        table, positions = self._matched(X)
        if table.shape[0] == 1 and (row := tables.first_row(table)) is not None:
            columns = self._one(row if positions is None else [row[i] for i in positions])
            if columns:
                return columns
        if (matrix := self._at_once(table, positions)) is not None:
            return Columns(matrix, [])
        reads = []
        for reading, position, past in self._columns(positions):
            with _blaming(table, position, reading):
                reads.append(reading.read(Cells(tables.column_of(table, position)), past))
        return self._gathered(reads, table.shape[0])

    def extended(self, X: Any) -> tuple[Self, Columns]:
        """Reads more training rows, and gives a reader that knows their levels too.

        An empty column may get a reading, and one of labels may gain numbers. The names of the
        numbers and labels that there were stay, but for those of the empty column.
        """
        table, positions = self._matched(X)
        if (matrix := self._at_once(table, positions)) is None:
            return self._learned(table, positions)
        reader = copy.copy(self)
        reader._rows, reader._missing = self._rows + table.shape[0], self._missing + _gaps(matrix)
        return reader, Columns(matrix, [])

    def _matched(self, X: Any) -> tuple[Table, list[int] | None]:
        """The table, and where the columns are in it, unless all are in place."""
        table = tables.as_table(X)
        given = tables.names_of(table)
        return table, naming.positions(self.names, self.width, given, table.shape[1])

    def _at_once(self, table: Table, positions: list[int] | None) -> Matrix | None:
        matrix = tables.real_matrix(table) if self._all_direct and positions is None else None
        if matrix is not None:
            _refuse_infinity(matrix, self.names)
        return matrix

    def _columns(self, positions: list[int] | None) -> Iterator[tuple[Reading, int, Past]]:
        names, missing = self.names or range(self.width), self._missing.tolist()
        pasts = (Past(name, self._rows, gaps) for name, gaps in zip(names, missing))
        return zip(self._readings, positions or range(self.width), pasts)

    def _learned(self, table: Table, positions: list[int] | None) -> tuple[Self, Columns]:
        readings, reads, rows = [], [], table.shape[0]
        for reading, position, past in self._columns(positions):
            with _blaming(table, position, reading):
                reading, read = reading.learned(Cells(tables.column_of(table, position)), past)
            readings.append(reading)
            reads.append(read)
        missing = self._missing + [read.missing for read in reads]
        reader = type(self)(readings, self.names, self._rows + rows, missing)
        return reader, reader._gathered(reads, rows)

    def _gathered(self, reads: list[Read], rows: int) -> Columns:
        vectors = [vector for read in reads for vector in read.numbers]
        matrix = np.array(vectors, np.float64).reshape(-1, rows).T
        names = zip(self.names or range(self.width), reads)
        _refuse_infinity(matrix, [name for name, read in names for _ in read.numbers])
        return Columns(matrix, [read.labels for read in reads if read.labels])

    def _one(self, row: Sequence[Any]) -> Columns | None:
        """One row in plain Python, which is many times faster. None if a cell needs more care."""
        numbers: list[float] = []
        labels: list[Labels] = []
        if self._all_direct and _REALS.issuperset(map(type, row)):
            numbers += row
        else:
            for reading, direct, cell in zip(self._readings, self._direct, row):
                if direct and type(cell) in _REALS:
                    numbers.append(cell)
                elif not reading.add_one(cell, numbers, labels):
                    return None
        if math.inf in numbers or -math.inf in numbers:
            return None
        try:
            return Columns(np.array([numbers], np.float64), labels)
        except OverflowError:
            return None

    @property
    def _text_names(self) -> list[str]:
        named = self.names if naming.are_text(self.names) else None
        return naming.distinct(named or (f"x{i}" for i in range(self.width)))

    @property
    def number_names(self) -> list[str]:
        """A name for each column of `Columns.numbers`: its column's, with an ending for a part."""
        names, result = self._text_names, []
        for name, reading in zip(names, self._readings):
            result += [name] if reading.parts else []
            if len(reading.parts) > 1:
                result += naming.distinct((name + part for part in reading.parts[1:]), names)
        return result

    @property
    def label_names(self) -> list[str]:
        """A name for each of `Columns.labels`."""
        return [name for name, each in zip(self._text_names, self._readings) if each.levels]

    def sources(self) -> tuple[list[int], list[int]]:
        """The column that each of `Columns.numbers`, and each of its labels, comes from."""
        numbers = [i for i, reading in enumerate(self._readings) for _ in reading.parts]
        return numbers, [i for i, reading in enumerate(self._readings) if reading.levels]

    def summary(self) -> pd.DataFrame:
        """A row for each column: its kind, the format of its text, its levels and its gaps."""
        columns = {
            "kind": [kind.value for kind in self.kinds],
            "format": [str(each.format or "") for each in self._readings],
            "levels": pd.array([e.levels and e.levels.count for e in self._readings], "Int64"),
            "missing": self._missing / (self._rows or np.nan),
        }
        return pd.DataFrame(columns, pd.Index(self.names or range(self.width), tupleize_cols=False))

    def plain(self) -> dict[str, Any]:
        """Lists, dicts, text and numbers. A name of any other type is kept as text."""
        return {
            "names": self.names and [_plain_name(name) for name in self.names],
            "readings": [reading.plain() for reading in self._readings],
            "rows": self._rows,
            "missing": self._missing.tolist(),
        }

    @classmethod
    def from_plain(cls, state: dict[str, Any]) -> Self:
        readings = [Reading.from_plain(each) for each in state["readings"]]
        names = state["names"] and [_name_from_plain(name) for name in state["names"]]
        return cls(readings, names, state["rows"], np.array(state["missing"], int))


def _plain_name(name: Any) -> Any:
    if isinstance(name, tuple):
        return [_plain_name(part) for part in name]
    name = name.item() if isinstance(name, np.str_ | np.number) else name
    return name if type(name) in (str, int, float, bool) else str(name)


def _name_from_plain(name: Any) -> Any:
    return tuple(map(_name_from_plain, name)) if isinstance(name, list) else name


def _gaps(matrix: Matrix) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return np.isnan(matrix).sum(0)
    return np.bincount(matrix.indices[np.isnan(matrix.data)], minlength=matrix.shape[1])


def _refuse_infinity(numbers: Matrix, names: Sequence[object] | None) -> None:
    stored = numbers if isinstance(numbers, np.ndarray) else numbers.data
    if np.count_nonzero(np.isinf(stored)):
        rows, columns = (abs(numbers) == np.inf).nonzero()
        name = int(columns[0]) if names is None else names[columns[0]]
        raise ValueError(
            f"X has infinity at row {rows[0]}, column {name!r}; write NaN for a missing value"
        )


@contextlib.contextmanager
def _blaming(table: Table, position: int, reading: Reading) -> Iterator[None]:
    """Puts a column's name in the errors that reading it raises."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        names = tables.names_of(table)
        name = position if names is None else names[position]
        if isinstance(error, AmbiguityError):
            raise ValueError(error.advice(name, foreign.is_polars(table, "DataFrame"))) from None
        how = "" if reading.kind is Kind.EMPTY else f" as {reading.kind.value}"
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"column {name!r} cannot be used{how}: {error}") from None
