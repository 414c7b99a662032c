"""The reading of each column, decided once."""

from typing import Any, Self

import pandas as pd

from fastnn.sklearn.reading import columns
from fastnn.sklearn.reading.columns import Columns, Kind


class Reader:
    """It never changes. `names` is None for a table that has none, and `width` counts columns."""

    def __init__(self, kinds: list[Kind], names: list[Any] | None) -> None:
        self.kinds, self.names, self.width = kinds, names, len(kinds)

    @classmethod
    def fitted(cls, X: Any) -> tuple[Self, Columns]:
        """Decides how to read each column of `X`, and reads it."""
        table = columns.as_table(X)
        names = table.columns.tolist() if isinstance(table, pd.DataFrame) else None
        reader = cls(columns.kinds_of(table), names)
        return reader, reader.read(table)

    def read(self, X: Any) -> Columns:
        """A level that the reader knows comes in the spelling that it first had."""
        table = columns.as_table(X)
        if table.shape[1] != self.width:
            raise ValueError(f"X has {table.shape[1]} features, but {self.width} are expected")
        return columns.read(table, None if set(self.kinds) == {Kind.NUMBER} else self.kinds)

    def extended(self, X: Any) -> tuple[Self, Columns]:
        """Reads more training rows, and gives a reader that knows their levels too."""
        return self, self.read(X)

    @property
    def number_names(self) -> list[str]:
        """A name for each column of `Columns.numbers`."""
        counts = [{Kind.DATE: 4, Kind.CATEGORY: 0}.get(kind, 1) for kind in self.kinds]
        return [f"x{i}_{part}" for i, count in enumerate(counts) for part in range(count)]

    @property
    def label_names(self) -> list[str]:
        """A name for each of `Columns.labels`."""
        labelled = Kind.CATEGORY, Kind.NUMERAL
        return [f"x{i}" for i, kind in enumerate(self.kinds) if kind in labelled]

    def summary(self) -> pd.DataFrame:
        """A row for each column, which says how it is read."""
        return pd.DataFrame({"kind": [kind.value for kind in self.kinds]}, self.names)

    def plain(self) -> dict[str, Any]:
        return {"kinds": [kind.value for kind in self.kinds], "names": self.names}

    @classmethod
    def from_plain(cls, state: dict[str, Any]) -> Self:
        return cls([Kind(value) for value in state["kinds"]], state["names"])
