"""Lets a call skip its Python, if one with arguments of the same form went before it.

Checks and choices depend on the arguments' forms, and never on the data in their arrays. So the
first call of a form is recorded. Its arrays' addresses are `Address`es, which show by their type
where they end up among the kernels' arguments. A later call only allocates its results, writes the
new addresses to those places, and runs the kernels.
"""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

# From a call's arguments, and its `out` if it has one, to its result.
Recording = Callable[[Any, Any], Any]
Builder = Callable[[Any], Any]

_KEPT_FORMS, _KEPT_BYTES = 8192, 1 << 28  # of all recordings' workspaces together
_bytes_kept = 0


class Address(int):
    """One that lies `offset` bytes into `owner`, which will be elsewhere next time."""

    owner: Any
    offset: int

    def __new__(cls, value: int, owner: Any, offset: int = 0) -> "Address":
        self = super().__new__(cls, value)
        self.owner, self.offset = owner, offset
        return self

    def __add__(self, more: int) -> "Address":
        return Address(int(self) + int(more), self.owner, self.offset + int(more))

    __radd__ = __add__


class Place(NamedTuple):
    """Value number `position` of some arguments is `offset` bytes into `owner`."""

    position: int
    owner: Any
    offset: int


def places(values: Iterable[Any], start: int = 0) -> list[Place]:
    return [Place(i, v.owner, v.offset) for i, v in enumerate(values, start) if type(v) is Address]


def builder(result: Any, of_array: Callable[[Any], Builder]) -> Builder:
    """A function that makes the like of `result`: its tuples and constants, around new arrays."""
    if isinstance(result, tuple):
        new, kind, parts = tuple.__new__, type(result), [builder(item, of_array) for item in result]
        return lambda given: new(kind, [part(given) for part in parts])
    return of_array(result) if hasattr(result, "strides") else lambda _: result


@functools.lru_cache(_KEPT_FORMS)
def idle(*form: Hashable) -> list[Any]:
    """What is kept for a form and not in use. A thread pops one, and appends it afterwards."""
    return []


def count_bytes(size: int) -> None:
    """Notes the workspace of one more that is kept. Past a limit, all are dropped."""
    global _bytes_kept
    _bytes_kept += size
    if _bytes_kept > _KEPT_BYTES:
        idle.cache_clear()
        _bytes_kept = size
