"""Numbers in text: either decimal mark, separators of thousands, signs and units.

Each cell is read twice, with a decimal point and with a decimal comma. Most have one reading, or
the same in both. They settle the mark for those that have two, such as "1,234".
"""

import collections
import dataclasses
import decimal
import math
import re
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from fastnn.sklearn.reading.cells import FEW, FLOATS, WHOLE_NUMBERS, are_few
from fastnn.sklearn.reading.columns import REAL, Kind
from fastnn.sklearn.reading.formats import FEWEST_DISTINCT, Doubt, Format, Parsed

TRUTHS = {"true": 1.0, "false": 0.0}
FLAGS = TRUTHS | dict.fromkeys(["t", "yes", "y", "on"], 1.0)
FLAGS |= dict.fromkeys(["f", "no", "n", "off"], 0.0)

_CURRENCY = r"(?:[A-Z]{0,2}\$|[£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY)"
_POINT_CURRENCIES = "$", "£", "¥", "₹"  # whose amounts have a decimal point
_PLAIN = re.compile(r"[-+]?(?![1-9][0-9]{0,2}\.[0-9]{3}$)[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]{1,3})?")
_BARE = re.compile(r"(-?)([0-9][0-9.,]{0,40}[0-9])")
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)\s?(?P<before>{_CURRENCY}?)\s?(?P<late>-?)"
    r"(?P<digits>[.,]?[0-9]([0-9.,' ]*[0-9])?)(?P<exponent>([eE][-+]?[0-9]{1,3})?)"
    rf"\s?(?P<after>%|{_CURRENCY}|(°|[^\W\d_])[^\d,;]{{0,11}}|)(?P<last>-?)"
)
_GROUPED = re.compile(r"[^\w+-]\d{3}(?!\d)")
_TYPOGRAPHY = str.maketrans("\u2212\u2013\u2019\xa0\u202f\u2009", "--'   ")
_TYPOGRAPHY |= {full_width: full_width - 0xFEE0 for full_width in range(0xFF01, 0xFF5F)}
_REALS: Any = *FLOATS, *WHOLE_NUMBERS, decimal.Decimal, Real
_NO_NUMBER = math.nan, math.nan, ""


def _digits(mark: str, other: str) -> re.Pattern[str]:
    """Thousands are in threes, or in India in twos before the last three."""
    grouped = rf"[1-9]\d{{0,2}}(?P<by>[{other}' ])\d{{3}}((?P=by)\d{{3}})*"
    return re.compile(rf"(\d*|{grouped}|[1-9]\d?({other}\d\d)+{other}\d{{3}})({mark}\d+)?")


_WITH_DECIMAL_POINT, _WITH_DECIMAL_COMMA = _digits(r"\.", ","), _digits(",", r"\.")


def readings(cell: Any) -> tuple[float, float, str]:
    """Its value with a decimal point, that with a decimal comma, and its unit."""
    if not isinstance(cell, str):
        real = isinstance(cell, _REALS) and not isinstance(cell, np.timedelta64)
        return (float(cell), float(cell), "") if real else _NO_NUMBER
    if _PLAIN.fullmatch(cell):
        value = float(cell)
        return (value, math.nan if "." in cell else value, "") if abs(value) < 1e308 else _NO_NUMBER
    if bare := _BARE.fullmatch(cell):
        return *_by_each_mark(bare[1], bare[2], ""), ""
    text = cell.translate(_TYPOGRAPHY)
    owed = text.startswith("(") and text.endswith(")")  # as accountants write it
    found = _AMOUNT.fullmatch(text[1:-1] if owed else text)
    if not found or (found["before"] and found["after"]):
        return _NO_NUMBER
    signs = "-" * owed + found["sign"] + found["late"] + found["last"]
    if len(signs) > 1:
        return _NO_NUMBER
    unit = found["before"] or found["after"]
    exponent = int(found["exponent"][1:] or 0) - 2 * (unit == "%")
    point, comma = _by_each_mark(signs, found["digits"], f"e{exponent}")
    return _NO_NUMBER if math.isinf(point) or math.isinf(comma) else (point, comma, unit)


def _by_each_mark(sign: str, digits: str, exponent: str) -> tuple[float, float]:
    bare, point, comma = digits.replace(" ", "").replace("'", ""), math.nan, math.nan
    if _WITH_DECIMAL_POINT.fullmatch(digits):
        point = float(sign + bare.replace(",", "") + exponent)
    if _WITH_DECIMAL_COMMA.fullmatch(digits):
        comma = float(sign + bare.replace(".", "").replace(",", ".") + exponent)
    return point, comma


def _is_symbol(unit: str) -> bool:
    return unit == "%" or re.fullmatch(_CURRENCY, unit) is not None


@dataclasses.dataclass(frozen=True)
class Numbers(Format):
    """Numbers and flags.

    Attributes:
        mark: the decimal mark, once a cell has settled it.
        unit: what stands beside the numbers, such as "$", "%" or "kg".
        flags: whether all were 0 or 1, which words such as "yes" then stand for.
        exact: whether only what `pd.to_numeric` takes is a number.
    """

    mark: str | None = None
    unit: str = ""
    flags: bool = False
    exact: bool = False

    dtype_kinds = REAL

    def kind(self, labelled: bool) -> Kind:
        return Kind.NUMERAL if labelled else Kind.NUMBER

    def expand(self, values: np.ndarray) -> list[np.ndarray]:
        return [values]

    def one(self, cell: Any) -> tuple[float] | None:
        if not isinstance(cell, str):
            value = readings(cell)[0]
            return (value,) if math.isfinite(value) and self.unit != "%" else None
        if self.exact:
            return None
        if self.flags and cell.lower() in FLAGS:
            return (FLAGS[cell.lower()],)
        point, comma, unit = readings(cell)
        if point != point or comma != comma or point == comma:
            value = comma if point != point else point
        elif self.mark:
            value = point if self.mark == "." else comma
        else:
            value = point if "." in cell else math.nan
        fits = unit == self.unit or (not unit and self.unit != "%")
        return (value,) if fits and value == value else None

    def parse(self, cells: list[Any], counts: np.ndarray, learning: bool) -> Parsed:
        if self.exact:
            values = pd.to_numeric(np.fromiter(cells, object), errors="coerce").astype(np.float64)
            return Parsed(np.where(np.isfinite(values), values, np.nan), self)
        both = np.fromiter(map(readings, cells), "f8, f8, O", len(cells))
        point, comma, units = (both[field] for field in ("f0", "f1", "f2"))
        unit = self.unit or _usual_unit(units[~(np.isnan(point) & np.isnan(comma))], learning)
        strange = (units != unit) & ((units != "") | ((unit == "%") & (point != 0)))
        point[strange] = comma[strange] = np.nan
        mark, doubt = _mark(cells, counts, point, comma, self.mark, unit)
        first, second = (comma, point) if mark == "," else (point, comma)
        values = np.where(np.isnan(first), second, first)
        if self.flags:
            for position in np.flatnonzero(np.isnan(values)):
                values[position] = FLAGS.get(str(cells[position]).lower(), np.nan)
        settled = dataclasses.replace(self, mark=mark, unit=unit)
        return Parsed(values, settled, doubt, learning and _may_be_codes(cells, values, unit))

    def __str__(self) -> str:
        mark = {".": "decimal point", ",": "decimal comma", None: ""}[self.mark]
        return ", ".join(filter(None, [mark, self.unit and f"in {self.unit}"]))


def _mark(
    cells: list[Any],
    counts: np.ndarray,
    point: np.ndarray,
    comma: np.ndarray,
    known: str | None,
    unit: str,
) -> tuple[str | None, Doubt | None]:
    """The decimal mark, if anything says which it is, and a doubt if a cell depends on a guess."""
    votes = {
        ".": counts[np.isnan(comma) & ~np.isnan(point)].sum(),
        ",": counts[np.isnan(point) & ~np.isnan(comma)].sum(),
    }
    mark = known or max(votes, key=votes.__getitem__)
    support, against = votes[mark], sum(votes.values()) - votes[mark]
    torn = np.flatnonzero((point < comma) | (point > comma))  # the cells with two readings
    if not len(torn):
        return known or (mark if support > against else None), None
    rows, doubt = counts[torn].sum(), _doubt(cells[torn[0]])
    harmless = rows <= FEW * (support - against)  # the mark is disputed, but few cells depend on it
    if known:
        return known, None if harmless or against <= FEW * (support + rows) else doubt

    # Whole numbers up to 999 beside others with three more digits are thousands, since decimals
    # would not all have three places. It takes many cells to say so of the usual decimal point.
    separators = {"," if "," in cells[position] else "." for position in torn}
    whole = abs(point[(point == comma) & [isinstance(cell, str) for cell in cells]])
    thousands = 100 <= whole.max(initial=0) < 1000 and support <= FEW * rows
    if thousands and separators == {","}:
        return ".", None
    if thousands and separators == {"."}:
        return (",", None) if len(torn) >= FEWEST_DISTINCT else (None, doubt)
    if support:
        return mark, None if harmless or (
            support > against and are_few(against, support)
        ) else doubt
    return (".", None) if unit in _POINT_CURRENCIES or separators == {"."} else (None, doubt)


def _usual_unit(units: np.ndarray, learning: bool) -> str:
    """After training, a unit could change what the numbers mean. A currency's sign cannot."""
    counts = collections.Counter(units.tolist())
    unit = max(counts.keys() - {""}, key=lambda each: (counts[each], each), default="")
    if not _is_symbol(unit):
        return unit if learning and counts[unit] >= max(FEWEST_DISTINCT, len(units) / 2) else ""
    return unit if unit != "%" or (learning and 2 * counts[unit] >= len(units)) else ""


def _may_be_codes(cells: list[Any], values: np.ndarray, unit: str) -> bool:
    """Whole numbers may be, unless they have a currency, or separators and differ in length."""
    read = ~np.isnan(values)
    if _is_symbol(unit) or np.any(values[read] != np.rint(values[read])):
        return False
    texts = [cell for cell, known in zip(cells, read.tolist()) if known and isinstance(cell, str)]
    return not any(map(_GROUPED.search, texts)) or len(set(map(len, texts))) == 1


def _doubt(cell: str) -> Doubt:
    choices = {}
    for mark, value in zip(".,", readings(cell)[:2]):
        pandas = rf"{{}}.astype(str).str.replace(r'[^-\d{mark}]', '', regex=True)"
        polars = rf"{{}}.str.replace_all(r'[^-\d{mark}]', '')"
        point = ".str.replace(',', '.')" if mark == "," else ""
        choices[f"if it is {value:.10g}"] = (
            f"pd.to_numeric({pandas}{point}, errors='coerce')",
            f"{polars}{point}.cast(pl.Float64, strict=False)",
        )
    return Doubt(cell, choices)
