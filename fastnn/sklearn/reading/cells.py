"""One column, either as a vector of one dtype or as its distinct cells."""

import re
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from fastnn.cache import lazy
from fastnn.sklearn.reading.columns import REAL, Labels

# What people, spreadsheets and databases write for no value, in lower case.
_PLACEHOLDER = re.compile(
    r"#(div/0|value|ref|num|name)[!?]|[\W_]*+(n[./]?a|nan|nat|null|nil|none|missing|unknown)?[\W_]*"
)
_NUMBERS = "boolean", "decimal", "floating", "integer", "mixed-integer-float"
_DIGIT = re.compile(r"\d")

FEW = 0.05  # the share of a column's rows that may be slips of the hand
FLOATS, WHOLE_NUMBERS = (float, np.floating), (int, np.integer, np.bool_)


def are_few(part: float, whole: float) -> bool:
    return part <= max(1, FEW * whole)


def decoded(cell: Any) -> Any:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell


def has_digits(cell: Any) -> bool:
    return _DIGIT.search(str(cell)) is not None


def is_placeholder(cell: Any) -> bool:
    return isinstance(cell, str) and _PLACEHOLDER.fullmatch(cell.lower()) is not None


def is_null(cell: Any) -> bool:
    return (
        cell != cell
        if isinstance(cell, FLOATS)
        else cell is None or cell is pd.NA or cell is pd.NaT
    )


class Cells:
    """Text is only ever looked at once for each distinct cell.

    Attributes:
        declared: whether its dtype says that it holds categories.
    """

    def __init__(self, values: Any) -> None:
        if values.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        self.values: Any = (
            np.asarray(values) if isinstance(values.dtype, pd.SparseDtype) else values
        )
        self.rows, self.declared = len(values), isinstance(values, pd.Categorical)

    @lazy
    def typed(self) -> np.ndarray | None:
        """A vector of real numbers, of instants in UTC or of durations, if that is all it holds."""
        values, dtype = self.values, self.values.dtype
        if isinstance(dtype, pd.PeriodDtype):
            return np.asarray(values.to_timestamp())
        if isinstance(dtype, pd.DatetimeTZDtype):
            return np.asarray(values.tz_convert(None))
        if dtype.kind in REAL and not isinstance(values, np.ndarray):
            return values.to_numpy(np.float64, na_value=np.nan)
        if dtype.kind in REAL + "mM":
            return np.asarray(values)
        if isinstance(values, np.ndarray) and dtype.kind == "O":
            inferred = infer_dtype(values, skipna=True)
            if inferred == "complex":
                raise ValueError("Complex data not supported")
            if inferred in _NUMBERS:
                return np.where(pd.isna(values), np.nan, values).astype(np.float64)
        return None

    @lazy
    def labels(self) -> Labels:
        """The distinct cells, as they are."""
        try:
            codes, levels = pd.factorize(self.values)
        except TypeError as error:
            raise TypeError(f"the argument must be a string, a number or a date; {error}") from None
        return Labels(codes, (pd.Index(levels) if levels.dtype.kind in "mM" else levels).tolist())

    @lazy
    def distinct(self) -> list[Any]:
        """The same, with bytes as text, and text without the spaces around it."""
        cells = map(decoded, self.labels.levels)
        return [cell.strip() if isinstance(cell, str) else cell for cell in cells]

    @lazy
    def counts(self) -> np.ndarray:
        """The rows that have each distinct cell."""
        return np.bincount(self.labels.codes + 1, minlength=len(self.labels.levels) + 1)[1:]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """From a value for each distinct cell to one for each row."""
        return np.append(values, np.array([None], values.dtype))[self.labels.codes]
