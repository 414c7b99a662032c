"""Dates, as objects or in text, and the four numbers that stand for one."""

import collections
import dataclasses
import datetime
from typing import Any

import numpy as np
import pandas as pd

from fastnn.sklearn.reading import date_formats
from fastnn.sklearn.reading.cells import are_few
from fastnn.sklearn.reading.columns import Kind
from fastnn.sklearn.reading.date_formats import ISO, Layout, layout_of, shape_of
from fastnn.sklearn.reading.formats import Doubt, Format, Parsed

_DAY = 86_400_000_000  # microseconds
_EPOCH = datetime.date(1970, 1, 1).toordinal()
_SHOWN = 3  # formats
_ORDERS = {"dmy": "day", "mdy": "month", "ymd": "year"}


@dataclasses.dataclass(frozen=True)
class Dates(Format):
    """Dates, with or without a time.

    Attributes:
        orders: of day, month and year, such as "dmy", for each separator whose order is settled.
        seen: the commonest formats. Any other that has one reading is read too.
    """

    orders: dict[str, str] = dataclasses.field(default_factory=dict)
    seen: list[str] = dataclasses.field(default_factory=list)

    dtype_kinds = "M"
    parts = "", "_day_of_year", "_weekday", "_time_of_day"

    def kind(self, labelled: bool) -> Kind:
        return Kind.DATE_TEXT if labelled else Kind.DATE

    def expand(self, values: np.ndarray) -> list[np.ndarray]:
        """Days since 1970, the day of the year, the weekday and the time of day, all in UTC."""
        instants = values.astype("datetime64[us]", copy=False)
        days, day = instants.astype("datetime64[D]"), np.timedelta64(1, "D")
        return [
            (instants - np.datetime64(0, "D")) / day,
            (days - days.astype("datetime64[Y]")) / day,
            np.where(np.isnat(days), np.nan, (days.astype(np.int64) + 3) % 7),
            (instants - days) / day,
        ]

    def one(self, cell: Any) -> tuple[float, ...] | None:
        if isinstance(cell, str):
            layout = layout_of(shape_of(cell))
            format = layout and self._format(layout)
            moment = date_formats.instant(cell, format) if format else None
        else:
            moment = _moment(cell)
        if moment is None:
            return None
        day, seconds = moment.toordinal(), 3600 * moment.hour + 60 * moment.minute + moment.second
        time = 1_000_000 * seconds + moment.microsecond
        new_year = datetime.date(moment.year, 1, 1).toordinal()
        return (
            float((day - _EPOCH) * _DAY + time) / _DAY,
            day - new_year,
            (day - 1) % 7,
            time / _DAY,
        )

    def _format(self, layout: Layout) -> str | None:
        if layout.separator:
            return layout.formats.get(self.orders.get(layout.separator, ""))
        return next(iter(layout.formats.values()))

    def parse(self, cells: list[Any], counts: np.ndarray, learning: bool) -> Parsed:
        values = np.full(len(cells), None, "datetime64[us]")
        shapes = collections.defaultdict(list)
        for position, cell in enumerate(cells):
            shapes[shape_of(cell) if isinstance(cell, str) else None].append(position)
        if objects := shapes.pop(None, None):
            values[objects] = [_moment(cells[position]) for position in objects]
        groups = collections.defaultdict(list)
        for shape, positions in shapes.items():
            if layout := layout_of(shape):
                groups[layout.separator].append((layout, positions))
        orders, doubt = dict(self.orders), None
        used: collections.Counter[str] = collections.Counter()
        for separator, group in groups.items():
            where = [position for _, positions in group for position in positions]
            tried = [orders.get(separator, "")] if separator in (*orders, "") else [*_ORDERS]
            options = {order: _tried(cells, group, order) for order in tried}
            order, torn = _chosen(options, counts[where])
            values[where] = options[order]
            if torn:
                doubt = _doubt(cells[where[torn[0]]], torn[1])
            elif len(options) > 1 and _is_settled(order, options):
                orders[separator] = order
            for layout, positions in group:
                read = int(counts[positions][~np.isnat(values[positions])].sum())
                used[_format_in(layout, order)] += read
        seen = dict.fromkeys([*self.seen, *(format for format, _ in (+used).most_common())])
        return Parsed(values, Dates(orders, [*seen][:_SHOWN]), doubt)

    def may_hide_a_value(self, cell: str) -> bool:
        """Nothing is lost with a day that never was, such as "2023-02-29"."""
        if layout := layout_of(shape_of(cell)):
            usual = [*layout.formats.values()][:2]  # the day first and the month first
            return any(date_formats.instant(cell, format) for format in usual)
        return super().may_hide_a_value(cell)

    def __str__(self) -> str:
        return ", ".join(self.seen).replace(ISO, "ISO 8601")


def _moment(cell: Any) -> datetime.datetime | None:
    """In UTC, with no zone."""
    if isinstance(cell, pd.Period):
        cell = cell.start_time
    elif isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    if isinstance(cell, pd.Timestamp):
        cell = cell.to_pydatetime(warn=False)
    if isinstance(cell, datetime.datetime):
        return date_formats.in_utc(cell)
    if isinstance(cell, datetime.date):
        return datetime.datetime(cell.year, cell.month, cell.day)
    return None


def _format_in(layout: Layout, order: str) -> str:
    return layout.formats.get(order, "") if order else next(iter(layout.formats.values()))


def _tried(cells: list[Any], group: list[tuple[Layout, list[int]]], order: str) -> np.ndarray:
    """The instants of the cells of some layouts, if they are in this order."""
    parts = []
    for layout, positions in group:
        if format := _format_in(layout, order):
            parts.append(date_formats.instants([cells[position] for position in positions], format))
        else:
            parts.append(np.full(len(positions), None, "datetime64[us]"))
    return np.concatenate(parts)


def _chosen(
    options: dict[str, np.ndarray], counts: np.ndarray
) -> tuple[str, tuple[int, list[str]] | None]:
    """The order that reads most rows. If others have as good a claim, a cell and all such orders.

    An order is ruled out by the rows that it cannot read, unless those that only it can read are
    more than a few beside them.
    """
    read = {order: ~np.isnat(values) for order, values in options.items()}
    rows = {order: counts[read[order]].sum() for order in options}
    if len(rows) > 1 and _is_year_last(options["ymd"], rows):
        del rows["ymd"]
    best = max(rows, key=rows.__getitem__)
    rivals, cell = [], 0
    for order in rows:
        wins, losses = (counts[read[a] & ~read[b]].sum() for a, b in [(order, best), (best, order)])
        beaten = losses > wins and are_few(wins, losses)
        torn = np.flatnonzero(read[best] & read[order] & (options[best] != options[order]))
        if not beaten and (len(torn) or wins):
            rivals.append(order)
            cell = torn[0] if len(torn) else np.flatnonzero(read[order] & ~read[best])[0]
    return best, (cell, [best, *rivals]) if rivals else None


def _is_year_last(year_first: np.ndarray, rows: dict[str, int]) -> bool:
    """Most dates like "25/03/24" may have the year first, but then have more years than days."""
    others, dates = max(rows["dmy"], rows["mdy"]), pd.DatetimeIndex(year_first).dropna()
    return are_few(rows["ymd"] - others, others) and dates.day.nunique() <= dates.year.nunique()


def _is_settled(order: str, options: dict[str, np.ndarray]) -> bool:
    """Dates such as "01/01/2024" read the same in any order, and so say nothing of it."""
    return order == "ymd" or not np.array_equal(options["dmy"], options["mdy"], equal_nan=True)


def _doubt(cell: str, orders: list[str]) -> Doubt:
    layout = layout_of(shape_of(cell))
    formats = {order: _format_in(layout, order) for order in orders} if layout else {}
    choices = {
        f"if the {_ORDERS[order]} is first": (
            f"pd.to_datetime({{}}, format={format!r}, errors='coerce')",
            f"{{}}.str.to_datetime({format.replace('.%f', '%.f')!r}, strict=False)",
        )
        for order, format in formats.items()
        if format
    }
    return Doubt(cell, choices)
