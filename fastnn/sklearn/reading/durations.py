"""Durations and times of day, as objects or in text, in seconds."""

import dataclasses
import datetime
import math
import re
from typing import Any

import numpy as np
import pandas as pd

from fastnn.sklearn.reading.cells import are_few
from fastnn.sklearn.reading.columns import Kind
from fastnn.sklearn.reading.formats import Format, Parsed

_CLOCK = re.compile(
    r"((?P<days>-?\d{1,6}) days?,? \+?|(?P<sign>-))?(?P<first>\d{1,3}):(?P<second>[0-5]\d)"
    r"(:(?P<third>[0-5]\d))?([.,](?P<fraction>\d+))?\s?((?P<noon>[ap])\.?m\.?)?",
    re.IGNORECASE,
)
_PERIOD = re.compile(r"-?P(-?\d+D)?(T(\d+H)?(\d+M)?([\d.]+S)?)?(?<=[DHMS])|-?\d{1,5} days?")
_SECOND = np.timedelta64(1, "s")


@dataclasses.dataclass(frozen=True)
class Durations(Format):
    """Seconds.

    Attributes:
        of_day: whether they are times of day.
        short: what "12:30" is, "h:mm" or "m:ss", once there has been text.
    """

    of_day: bool = False
    short: str | None = None

    dtype_kinds = "m"

    def kind(self, labelled: bool) -> Kind:
        return Kind.TIME_TEXT if labelled else Kind.TIME if self.of_day else Kind.DURATION

    def expand(self, values: np.ndarray) -> list[np.ndarray]:
        return [values / _SECOND if values.dtype.kind == "m" else values]

    def one(self, cell: Any) -> tuple[float] | None:
        value = _seconds(cell, self.short)
        return (value,) if value == value else None

    def parse(self, cells: list[Any], counts: np.ndarray, learning: bool) -> Parsed:
        if not learning:
            return Parsed(np.array([_seconds(cell, self.short) for cell in cells]), self)
        short = self.short or _short_form(cells)
        values = np.array([_seconds(cell, short) for cell in cells])
        spans = any(isinstance(cell, datetime.timedelta) or "day" in str(cell) for cell in cells)
        of_day = not (spans or short == "m:ss" or np.any((values < 0) | (values > 86_400)))
        return Parsed(values, Durations(of_day, short))

    def __str__(self) -> str:
        return self.short or ""


def _short_form(cells: list[Any]) -> str | None:
    """Hours end at 24 and minutes have no decimals, so "45:30" and "2:30.5" have minutes first."""
    texts = (cell for cell in cells if isinstance(cell, str))
    clocks = list(filter(None, map(_CLOCK.fullmatch, texts)))
    short = [int(c["first"]) > 24 or bool(c["fraction"]) for c in clocks if not c["third"]]
    return None if not clocks else "h:mm" if are_few(sum(short), len(short)) else "m:ss"


def _seconds(cell: Any, short: str | None) -> float:
    if isinstance(cell, pd.Timedelta | np.timedelta64):
        return float(getattr(cell, "asm8", cell) / _SECOND)
    if isinstance(cell, datetime.time):
        cell = datetime.timedelta(0, cell.second, cell.microsecond, 0, cell.minute, cell.hour)
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    if not isinstance(cell, str):
        return math.nan
    if _PERIOD.fullmatch(cell):
        return pd.to_timedelta(cell, errors="coerce").total_seconds()
    found = _CLOCK.fullmatch(cell)
    if not found:
        return math.nan
    first, second, third = (int(found[field] or 0) for field in ("first", "second", "third"))
    if found["noon"]:
        if not 1 <= first <= 12:
            return math.nan
        first = first % 12 + 12 * (found["noon"] in "pP")
    elif not found["third"] and (short == "m:ss" or found["fraction"]):
        first, second, third = 0, first, second
    whole = 86_400 * int(found["days"] or 0) + 3600 * first + 60 * second + third
    scale = 10 ** len(found["fraction"] or "")
    return (-1 if found["sign"] else 1) * (whole * scale + int(found["fraction"] or 0)) / scale
