"""How one column is read, and what the user is told when its cells do not fit that."""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fastnn.sklearn.reading import deciding
from fastnn.sklearn.reading.cells import (
    FLOATS,
    WHOLE_NUMBERS,
    Cells,
    are_few,
    has_digits,
    is_null,
    is_placeholder,
)
from fastnn.sklearn.reading.columns import Kind, Labels
from fastnn.sklearn.reading.dates import Dates
from fastnn.sklearn.reading.durations import Durations
from fastnn.sklearn.reading.formats import FEWEST_DISTINCT, AmbiguityError, Format, Parsed
from fastnn.sklearn.reading.levels import Levels
from fastnn.sklearn.reading.numbers import Numbers

_FORMATS: dict[str, Any] = {"numbers": Numbers, "dates": Dates, "durations": Durations}
_LABELS = str, bytes, *WHOLE_NUMBERS, *FLOATS, pd.Interval
_PRESENT, _ABSENT = np.broadcast_to(0, 1), np.broadcast_to(-1, 1)  # the codes of one row
_MOST_UNREAD = 256  # cells that are remembered
_FEW_LEVELS = 64
_CHANCE = 1e-6
_ROWS_TO_BE_NEW, _ROWS_TO_BE_LOST = 100, 5  # in fewer, most of a column may be so by chance


class Past(NamedTuple):
    """A column's name, and how many rows training had and missed. 0 rows is unknown."""

    name: Any
    rows: int
    missing: int

    def is_surprised(self, missing: int, rows: int) -> bool:
        """Whether rows like those of training would hardly ever have so many gaps."""
        rate = (self.missing + 1) / (self.rows + 2)
        return missing >= _ROWS_TO_BE_LOST and special.bdtrc(missing - 1, rows, rate) < _CHANCE

    def tell(self, message: str) -> None:
        warnings.warn(f"column {self.name!r} {message}", stacklevel=2)


class Read(NamedTuple):
    """One column's vectors of numbers, and its labels."""

    numbers: list[np.ndarray]
    labels: Labels | None

    @property
    def missing(self) -> int:
        """The rows that have no number, or no label if it has only labels."""
        only_labels = None if self.numbers else self.labels
        gaps = only_labels.codes < 0 if only_labels else np.isnan(self.numbers[0])
        return int(np.count_nonzero(gaps))


@dataclasses.dataclass(frozen=True)
class Reading:
    """A column has a `format`, `levels` or both. With neither it is empty: a number always missing.

    Attributes:
        unread: cells of training that the format cannot read, and so are known to be missing.
        open: whether more rows may yet show that its labels are numbers or dates.
    """

    format: Format | None = None
    levels: Levels | None = None
    unread: list[str] = dataclasses.field(default_factory=list)
    open: bool = False

    @property
    def kind(self) -> Kind:
        if self.format:
            return self.format.kind(self.levels is not None)
        return Kind.CATEGORY if self.levels else Kind.EMPTY

    @property
    def parts(self) -> tuple[str, ...]:
        """How the names of its numbers end."""
        return self.format.parts if self.format else () if self.levels else ("",)

    @property
    def takes_numbers_as_they_are(self) -> bool:
        return isinstance(self.format, Numbers) and self.format.unit != "%" and not self.levels

    def read(self, cells: Cells, past: Past) -> Read:
        labels = self.levels.read(cells) if self.levels else None
        if self.levels and labels:
            _check_levels(self.levels, labels, past)
        if self.format:
            return Read(self._numbers(self.format, cells, past, False)[1], labels)
        if labels:
            return Read([], labels)
        if cells.rows >= _ROWS_TO_BE_NEW:
            filled = [not is_placeholder(cell) for cell in cells.distinct]
            if 2 * cells.counts[filled].sum() > cells.rows:
                past.tell("was empty in training, so its values are not used")
        return Read([np.full(cells.rows, np.nan)], None)

    def add_one(self, cell: Any, numbers: list[float], labels: list[Labels]) -> bool:
        """`read` for one cell, onto those of its row. False if it may have something to tell."""
        null = is_null(cell)
        if self.levels:
            if not (null or isinstance(cell, _LABELS)):
                return False
            level = self.levels.null if null else self.levels.one(cell)
            labels.append(Labels(_ABSENT, []) if level is None else Labels(_PRESENT, [level]))
        if self.format and not null:
            if values := self.format.one(cell):
                numbers += values
                return True
            if not is_placeholder(cell):
                return False
        numbers += [math.nan] * len(self.parts)
        return True

    def learned(self, cells: Cells, past: Past) -> tuple["Reading", Read]:
        """Reads training rows. An empty reading is decided by them, and any other is kept."""
        if not self.format and not self.levels:
            return _first(cells, past)
        levels, labels = self.levels.learned(cells) if self.levels else (None, None)
        reading = dataclasses.replace(self, levels=levels)
        if self.open and levels and labels and levels is not self.levels:
            reading = reading._reconsidered([*dict.fromkeys(levels.names + labels.levels)])
        if not reading.format:
            return reading, Read([], labels)
        reading, numbers = reading._numbers(reading.format, cells, past, True)
        return reading, Read(numbers, labels)

    def _reconsidered(self, names: list[str]) -> "Reading":
        """Once it has had enough levels to tell, it gains a format if they have one."""
        if len(names) < FEWEST_DISTINCT:
            return self
        if parsed := deciding.decided(Cells(np.array(names, object))).parsed:
            return Reading(parsed.format, self.levels)
        return Reading(None, self.levels, open=len(names) < _FEW_LEVELS)

    def _numbers(
        self, format: Format, cells: Cells, past: Past, training: bool
    ) -> tuple["Reading", list[np.ndarray]]:
        if (typed := cells.typed) is not None:
            if typed.dtype.kind in format.dtype_kinds:
                if isinstance(format, Numbers) and format.unit == "%" and not pd.isna(typed).all():
                    past.tell(
                        "had percentages in training, and now has numbers; 0.5 is read as 50%"
                    )
                return self, format.expand(typed)
            if not pd.isna(typed).all():
                raise TypeError(f"it now has dtype {cells.values.dtype}")
        parsed = format.parse(cells.distinct, cells.counts, learning=False)
        if parsed.doubt:
            raise AmbiguityError(parsed.doubt)
        self._check_losses(cells, parsed, past)
        reading = self._with(cells, parsed) if training else self
        return reading, format.expand(cells.spread(parsed.values))

    def _with(self, cells: Cells, parsed: Parsed) -> "Reading":
        lost = np.flatnonzero(pd.isna(parsed.values))
        commonest = lost[np.argsort(-cells.counts[lost], kind="stable")[:_MOST_UNREAD]]
        unread = dict.fromkeys([*self.unread, *(str(cells.distinct[i]) for i in commonest)])
        return dataclasses.replace(self, format=parsed.format, unread=[*unread][:_MOST_UNREAD])

    def _check_losses(self, cells: Cells, parsed: Parsed, past: Past) -> None:
        """Tells of a cell with digits that cannot be read, and of a column that is mostly lost."""
        lost = [(str(cells.distinct[i]), i) for i in np.flatnonzero(pd.isna(parsed.values))]
        if levels := self.levels:
            lost = [(cell, i) for cell, i in lost if levels.one(cell) not in levels.known]
        if not lost:
            return
        unread = set(self.unread)
        new = [cell for cell, _ in lost if cell not in unread and not is_placeholder(cell)]
        rows = int(cells.counts[[i for _, i in lost]].sum())
        mostly = 2 * rows > cells.rows
        # Labels that are only partly numbers go on having others.
        untidy = self.levels and (self.levels.exact or any(map(has_digits, unread)))
        shown = [] if untidy else [cell for cell in new if has_digits(cell)]
        if not shown and mostly and ((new and not untidy) or past.is_surprised(rows, cells.rows)):
            shown = new or [lost[0][0]]
        if shown:
            past.tell(_losses(parsed.format, shown[0], rows, cells.rows))

    def plain(self) -> dict[str, Any]:
        state: dict[str, Any] = {"unread": self.unread, "open": self.open}
        parts = {name: self.format for name, cls in _FORMATS.items() if type(self.format) is cls}
        for name, part in (parts | {"levels": self.levels}).items():
            if dataclasses.is_dataclass(part):
                fields = dataclasses.fields(part)
                state[name] = {field.name: getattr(part, field.name) for field in fields}
        return state

    @classmethod
    def from_plain(cls, state: dict[str, Any]) -> "Reading":
        format = next((kind(**state[key]) for key, kind in _FORMATS.items() if key in state), None)
        levels = Levels(**state["levels"]) if "levels" in state else None
        return cls(format, levels, state.get("unread", []), state.get("open", False))


def _first(cells: Cells, past: Past) -> tuple[Reading, Read]:
    if (typed := cells.typed) is not None and not pd.isna(typed).all():
        format = deciding.typed_format(typed)
        return Reading(format), Read(format.expand(typed), None)
    parsed, labelled = deciding.decided(cells)
    if not parsed and not labelled:
        return Reading(), Read([np.full(cells.rows, np.nan)], None)
    levels, labels = Levels().learned(cells) if labelled else (None, None)
    unread = pd.isna(parsed.values) if parsed else np.ones(len(cells.distinct), bool)
    stray = None if cells.declared else deciding.stray_measure(cells, unread)
    if not parsed:
        if stray:
            past.tell(
                f"is read as categories, from which little can be learned: cells such as {stray!r} "
                "are in no known format. Convert it if it holds numbers or dates"
            )
        undecided = not cells.declared and len(cells.distinct) < _FEW_LEVELS
        return Reading(None, levels, open=undecided), Read([], labels)
    if not labelled:
        lost = (str(cells.distinct[position]) for position in np.flatnonzero(unread))
        stray = next(filter(parsed.format.may_hide_a_value, lost), None)
    if stray:
        past.tell(_losses(parsed.format, stray, cells.counts[unread].sum(), cells.rows))
    numbers = parsed.format.expand(cells.spread(parsed.values))
    return Reading(None, levels)._with(cells, parsed), Read(numbers, labels)


def _losses(format: Format, cell: str, lost: int, rows: int) -> str:
    kind = format.kind(False).value + (f" ({format})" if str(format) else "")
    return (
        f"is read as {kind}, but cells such as {cell!r} cannot be; "
        f"{lost} of its {rows} rows are taken as missing"
    )


def _check_levels(levels: Levels, labels: Labels, past: Past) -> None:
    """Tells if most rows are unseen, in a column whose levels were few and came again and again."""
    rows, count = len(labels.codes), levels.count
    if rows < _ROWS_TO_BE_NEW or count is None or count > _FEW_LEVELS or 0 < past.rows < 2 * count:
        return
    unseen = np.array([*(level not in levels.known for level in labels.levels), False])
    new, filled = int(unseen[labels.codes].sum()), np.count_nonzero(labels.codes >= 0)
    if 2 * new > filled and not are_few(new, rows):
        past.tell(
            f"has levels that training did not have in {new} of its {rows} rows, such as "
            f"{labels.levels[unseen.argmax()]!r}; training had {levels.names[:3]}"
        )
