"""What the formats of numbers, dates and durations have in common."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastnn.sklearn.reading.cells import has_digits, is_placeholder
from fastnn.sklearn.reading.columns import Kind

FEWEST_DISTINCT = 16  # values, with fewer of which a column does as well as a category


class Doubt(NamedTuple):
    """A cell with several readings, each with the code that converts a column to it.

    The code is for pandas and then for Polars, and has `{}` for the column.
    """

    cell: str
    choices: dict[str, tuple[str, str]]


class AmbiguityError(ValueError):
    def __init__(self, doubt: Doubt) -> None:
        self.doubt = doubt

    def advice(self, name: Any, polars: bool) -> str:
        column = f"pl.col({name!r})" if polars else f"X[{name!r}]"
        line = "X = X.with_columns({})" if polars else column + " = {}"
        lines = [
            f"    {line.replace('{}', code[polars].replace('{}', column))}  # {meaning}"
            for meaning, code in self.doubt.choices.items()
        ]
        return "\n".join(
            [
                f"column {name!r} is ambiguous: {self.doubt.cell!r} has more than one reading, and "
                "the other cells do not settle which. Convert it with one of these lines, or make "
                "it categorical if it holds codes:",
                *lines,
            ]
        )


class Parsed(NamedTuple):
    """A value for each cell, or NaN or NaT, and the format with whatever those cells settled.

    `codes` says that the cells may just as well be labels.
    """

    values: np.ndarray
    format: "Format"
    doubt: Doubt | None = None
    codes: bool = False


class Format:
    """The base of the ways from cells to numbers. They are frozen dataclasses of plain fields."""

    dtype_kinds: ClassVar[str]  # of the vectors that hold such values already
    parts: ClassVar[tuple[str, ...]] = ("",)  # how the names of its numbers end

    def kind(self, labelled: bool) -> Kind:
        """Of a column in this format, which may be read as labels too."""
        raise NotImplementedError

    def parse(self, cells: list[Any], counts: np.ndarray, learning: bool) -> Parsed:
        """Reads distinct cells of any type, which are in `counts` rows each."""
        raise NotImplementedError

    def expand(self, values: np.ndarray) -> list[np.ndarray]:
        """A vector of numbers for each of `parts`."""
        raise NotImplementedError

    def one(self, cell: Any) -> Sequence[float] | None:
        """`parse` and `expand` for one cell, without NumPy. None if the cell needs those."""
        raise NotImplementedError

    def may_hide_a_value(self, cell: str) -> bool:
        """Whether something may be lost with a cell that it cannot read."""
        return has_digits(cell) and not is_placeholder(cell)

    def __str__(self) -> str:
        """How its text looks."""
        raise NotImplementedError
