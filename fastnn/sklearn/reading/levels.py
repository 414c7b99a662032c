"""Says which labels are the same level.

A level is known by text, its name. A cell has the level of its own spelling if that was seen in
training. Otherwise it has one that differs only in case, in the spaces around it, or in how it
spells a number or a flag: one with the same `_key`.
"""

import dataclasses
import datetime
import decimal
import math
import re
import unicodedata
from collections.abc import Hashable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastnn.cache import lazy
from fastnn.sklearn.reading.cells import Cells, decoded, is_placeholder
from fastnn.sklearn.reading.columns import Labels
from fastnn.sklearn.reading.numbers import FLAGS, readings

_FLAGS: dict[Any, float] = {**FLAGS, 0: 0.0, 1: 1.0}
_MOST_SINGLES = 1000  # in a column with more levels, one that is in a single row is not kept
_NULL = re.compile(r"\s*(\?|#?n/?a|nan|null)\s*", re.IGNORECASE)
_NUMERIC = re.compile(r"[-+.,\d][-+.,\deE]*")
_WHOLE = re.compile(r"([-+]?[0-9]{1,200})(\.0*)?")


def _name(cell: Any) -> str:
    if isinstance(cell, str | bytes):
        return str.__str__(decoded(cell))
    if isinstance(cell, bool | np.bool_):
        return str(cell)
    if isinstance(cell, Integral):
        return str(int(cell))
    if isinstance(cell, Real | decimal.Decimal) and math.isfinite(cell):
        exact: Any = cell
        return str(int(exact) if exact == int(exact) else float(exact))
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return str(cell)


def _key(name: str) -> Hashable:
    """Whole numbers stay exact, since identifiers have more digits than a float."""
    text = name.strip()
    if _NUMERIC.fullmatch(text):
        if whole := _WHOLE.fullmatch(text):
            return int(whole[1])
        point, comma, unit = readings(text)
        if not unit and point == point and (comma != comma or comma == point or "." in text):
            return point
        if not unit and comma == comma and point != point:
            return comma
    return unicodedata.normalize("NFC", text.casefold())


@dataclasses.dataclass(frozen=True)
class Levels:
    """The levels of one column.

    Attributes:
        names: of the levels that training had, the commonest first.
        count: of those levels, with the ones too rare to keep. None if that is unknown.
        nulls: whether training had a null. If not, a null is its placeholder, such as "?".
        exact: whether `names` are cells of any type, which only equal cells match.
    """

    names: list[Any] = dataclasses.field(default_factory=list)
    count: int | None = 0
    nulls: bool = False
    exact: bool = False

    @lazy
    def known(self) -> frozenset[Any]:
        return frozenset(self.names)

    @lazy
    def _by_key(self) -> dict[Hashable, str]:
        return {_key(name): name for name in reversed(self.names)}

    @lazy
    def _by_flag(self) -> dict[float, str]:
        """Empty unless the column has nothing but flags: "F" beside "M" is not false."""
        levels = {key: name for key, name in self._by_key.items() if not is_placeholder(name)}
        flags = all(key in _FLAGS for key in levels)
        return {_FLAGS[key]: name for key, name in levels.items()} if flags else {}

    @lazy
    def null(self) -> str | None:
        """The level of a null. One library reads "NA" in a file as null, and another as text."""
        marks = [] if self.nulls or self.exact else list(filter(_NULL.fullmatch, self.names))
        return marks[0] if len(marks) == 1 else None

    def one(self, cell: Any) -> Any:
        """The level, known or new, of a cell that is not null. None if it stands for a gap."""
        if self.exact:
            return cell
        name = cell if type(cell) is str else _name(cell)
        if name in self.known:
            return name
        if name.strip() in self.known:
            return name.strip()
        key = _key(name)
        level = self._by_key.get(key) or (key in _FLAGS and self._by_flag.get(_FLAGS[key]))
        return level or (self.null if is_placeholder(name) else name)

    def read(self, cells: Cells) -> Labels:
        codes, levels = cells.labels
        return _merged(codes, [*map(self.one, levels), self.null])

    def learned(self, cells: Cells) -> tuple["Levels", Labels]:
        """Reads training rows. Spellings that stand side by side in them are different levels."""
        codes, given = cells.labels
        labels = _merged(codes, [*(given if self.exact else self._named(given)), self.null])
        nulls = self.nulls or bool(labels.codes.min() < 0)
        counts = np.bincount(labels.codes + 1, minlength=len(labels.levels) + 1)[1:]
        new = np.flatnonzero([level not in self.known for level in labels.levels])
        if not len(new) and nulls == self.nulls:
            return self, labels
        count = None if self.count is None else self.count + len(new)
        if len(self.names) + len(new) > _MOST_SINGLES:
            new = new[counts[new] > 1]
        names = [labels.levels[i] for i in new[np.argsort(-counts[new], kind="stable")]]
        return Levels(self.names + names, count, nulls, self.exact), labels

    def _named(self, cells: list[Any]) -> list[str | None]:
        names = [cell if type(cell) is str else _name(cell) for cell in cells]
        written = [isinstance(cell, str | bytes) for cell in cells]
        if not all(written):  # a number has no spelling of its own, and joins the text that has
            texts = Levels([name for name, text in zip(names, written) if text], nulls=True)
            names = [
                name if text else texts.one(name) or name for name, text in zip(names, written)
            ]
        if self.names:
            here = set(names)
            like = [self.one(name) for name in names]
            names = [new if not old or old in here else old for new, old in zip(names, like)]
        return [name if name.strip() else self.null for name in names]


def _merged(codes: np.ndarray, levels: list[Any]) -> Labels:
    """`levels` may repeat or be None, and its last is that of code -1."""
    if levels[-1] is not None and codes.min() >= 0:
        levels[-1] = None
    places = {None: -1}
    moved = [places.setdefault(level, len(places) - 1) for level in levels]
    return Labels(np.array(moved)[codes], list(places)[1:])
