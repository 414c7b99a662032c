"""What reading a table gives."""

import enum
from typing import Any, NamedTuple

import numpy as np

Matrix = Any  # a NumPy matrix, or a CSR one
Table = Any  # a Matrix of any dtype, or a frame of pandas, Polars or Arrow

REAL = "biuf"  # the kinds of dtype that hold real numbers


class Kind(enum.Enum):
    """What a column is read as. Text that only may be numbers or dates is a category as well."""

    NUMBER = "numbers"
    DATE = "dates"
    DURATION = "durations"
    TIME = "times of day"
    CATEGORY = "categories"
    NUMERAL = "text that spells numbers"
    DATE_TEXT = "text that spells dates"
    TIME_TEXT = "text that spells times"
    EMPTY = "empty"


class Labels(NamedTuple):
    """Each row's position among the distinct, hashable `levels`, or -1 if its label is missing."""

    codes: np.ndarray
    levels: list[Any]


class Columns(NamedTuple):
    """`numbers` is finite or NaN."""

    numbers: Matrix
    labels: list[Labels]

    def take(self, rows: np.ndarray) -> "Columns":
        labels = [Labels(codes[rows], levels) for codes, levels in self.labels]
        return Columns(self.numbers[rows], labels)
