"""Decides from a whole column whether it holds numbers, dates or durations, labels, or both.

A format is the column's if it reads all but a few rows, not counting placeholders. If it reads less
but most of the distinct cells, or if they may be codes, the column is read as labels as well, so
that nothing is lost either way.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fastnn.sklearn.reading.cells import Cells, are_few, is_placeholder
from fastnn.sklearn.reading.dates import Dates
from fastnn.sklearn.reading.durations import Durations
from fastnn.sklearn.reading.formats import FEWEST_DISTINCT, AmbiguityError, Format, Parsed
from fastnn.sklearn.reading.numbers import TRUTHS, Numbers

_PROBED = 256  # distinct cells, which rule a format out before all are tried in it
_SEASON = re.compile(r"\d\d(\d\d)[-/](\d\d)")
# Dates and amounts, whether or not any format reads them.
_MEASURE = re.compile(
    r"(\w+,? )?(\d\d?([-/.])\d\d?\3\d{4}|\d{4}([-/.])\d\d?\4\d\d?|\d\d?\.? [^\W\d]+\.? \d{4})\b.*"
    r"|[<>~≤≥]?=? ?[-+$€£]*\d+([,. ]\d{3})*[.,]\d+ ?[^\d.]{0,12}"
)


class Decision(NamedTuple):
    """`parsed` is None for labels alone. With neither, the column is empty."""

    parsed: Parsed | None
    labelled: bool


def typed_format(values: np.ndarray) -> Format:
    if values.dtype.kind in "mM":
        return Dates() if values.dtype.kind == "M" else Durations()
    return Numbers(flags=bool(are_flags(values)))


def are_flags(values: np.ndarray) -> np.ndarray:
    """For each column, whether it has nothing but 0 and 1."""
    return ((values == 0) | (values == 1) | (values != values)).all(0)


def decided(cells: Cells) -> Decision:
    """For a column that is not of one dtype."""
    distinct = cells.distinct
    meant = ~np.fromiter(map(is_placeholder, distinct), bool, len(distinct))
    if not meant.any():
        states = len(set(distinct) - {""}) + (cells.counts.sum() < cells.rows or "" in distinct)
        return Decision(None, states > 1)
    for format in _candidates(cells, np.flatnonzero(meant)):
        parsed = format.parse(distinct, cells.counts, learning=True)
        decision = _judged(cells, parsed, meant)
        if decision and parsed.doubt:
            if cells.declared:
                break
            raise AmbiguityError(parsed.doubt)
        if decision:
            return decision
    return Decision(None, True)


def _candidates(cells: Cells, meant: np.ndarray) -> Iterator[Format]:
    if len(meant) > _PROBED:
        meant = np.random.default_rng(0).choice(meant, _PROBED, replace=False)
    probe = [cells.distinct[position] for position in meant]
    if all(str(cell).lower() in TRUTHS for cell in probe):
        if not cells.declared and len({*map(str, probe)}) == len({str(c).lower() for c in probe}):
            yield Numbers(flags=True)
        return
    formats: list[Format] = [Numbers(), Dates(), Durations()]
    unread = [
        pd.isna(format.parse(probe, cells.counts[meant], True).values).mean() for format in formats
    ]
    best = int(np.argmin(unread))
    if unread[best] < 0.75 and not _are_seasons(probe):
        yield formats[best]


def _are_seasons(cells: list[Any]) -> bool:
    """Such as "2010-11" and "2011-12", which are no months."""
    found = [_SEASON.fullmatch(str(cell)) for cell in cells]
    return all(each and (int(each[1]) + 1) % 100 == int(each[2]) for each in found)


def _judged(cells: Cells, parsed: Parsed, meant: np.ndarray) -> Decision | None:
    """None if it does better as labels alone."""
    read, numeric = ~pd.isna(parsed.values), isinstance(parsed.format, Numbers)
    if isinstance(parsed.format, Numbers) and parsed.format.flags:
        return Decision(parsed, False)
    values, share = len(pd.unique(parsed.values[read])), read.sum() / meant.sum()
    many = values >= FEWEST_DISTINCT and share >= 1 / 2
    if numeric and cells.declared:
        return Decision(parsed, True) if many and not parsed.codes else None
    if parsed.codes:
        return Decision(parsed, True) if many else None
    rows, lost = cells.counts[read].sum(), cells.counts[meant & ~read].sum()
    if rows > lost and are_few(lost, rows + lost):
        return Decision(parsed, numeric and _has_homonyms(cells, read, values))
    return Decision(parsed, True) if many or share >= 2 / 3 else None


def _has_homonyms(cells: Cells, read: np.ndarray, values: int) -> bool:
    """Whether more than a few cells spell a value that another does, as versions 1.1 and 1.10."""
    texts = {str(cell) for cell, known in zip(cells.distinct, read.tolist()) if known}
    return len(texts) - values > values / 200


def stray_measure(cells: Cells, unread: np.ndarray) -> str | None:
    """One of the `unread` distinct cells, if many are dates or amounts too rare to be levels."""
    rare = np.flatnonzero(unread & (cells.counts < 3))
    if len(rare) < FEWEST_DISTINCT or are_few(cells.counts[rare].sum(), cells.rows):
        return None
    probe = [str(cells.distinct[position]) for position in rare[:: len(rare) // _PROBED + 1]]
    found = [cell for cell in probe if _MEASURE.fullmatch(cell)]
    return found[0] if 2 * len(found) > len(probe) else None
