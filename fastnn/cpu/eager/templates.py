"""Keeps the routine of an op, so that a call on arrays of the same form only writes addresses.

Building a routine takes Python longer than a small op takes to run.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import Matrix, Strided, address
from fastnn.cpu.runtime import team
from fastnn.cpu.runtime.routine import Routine

_KEPT, _ALL_BYTES = 8192, 1 << 28  # forms, and all their workspaces; past those, it starts afresh
_KEPT_BYTES = 1 << 21  # of workspace; an op that needs more has time to build its routine
# Array i stands at this address while a routine is built. No pointer, size or float64 is so large
# and yet so small: as a float64 it would be under 1e-280.
_SPACING_BITS, _FIRST = 50, 1 << 6


class Argument(NamedTuple):
    """An array as a builder sees it: its form, and a stand-in for its address."""

    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> Matrix:
        """A contiguous array, with all axes but the first as one."""
        return Matrix(self.address, math.prod(self.shape[1:]))

    @property
    def strided(self) -> Strided:
        return Strided(self.address, *(stride // self.dtype.itemsize for stride in self.strides))


_NO_ARRAY = Argument(0, None, (), ())
Builder = Callable[..., Routine]
Arrays = tuple[np.ndarray | None, ...]


class Template:
    """A routine, and the places in it where the arrays' addresses go."""

    def __init__(self, build: Builder, arrays: Arrays, options: tuple[Hashable, ...]) -> None:
        arguments = [
            _NO_ARRAY
            if a is None
            else Argument(_FIRST + i << _SPACING_BITS, a.dtype, a.shape, a.strides)
            for i, a in enumerate(arrays)
        ]
        self.build, self._routine = build, build(arguments, *options).finish()
        code, space = self._routine.code, self._routine.space
        self.places = [
            (address(code) + 8 * i, (word >> _SPACING_BITS) - _FIRST, word % (1 << _SPACING_BITS))
            for i, word in enumerate(code.ravel().tolist())
            if 0 <= (word >> _SPACING_BITS) - _FIRST < len(arrays)
        ]
        self.packed_places = native.packed(self.places)
        self.job, self.parts = self._routine.sweeping(0, 1, 1), space.parts
        self.worth_keeping = space.bytes < _KEPT_BYTES
        _count(space.bytes * self.worth_keeping)


@functools.lru_cache(_KEPT)
def idle(*key: Hashable) -> list[Any]:
    """What is kept under a key and not in use. A thread pops one, and appends it afterwards."""
    return []


_bytes_kept = 0


def _count(size: int) -> None:
    global _bytes_kept
    _bytes_kept += size
    if _bytes_kept > _ALL_BYTES:
        idle.cache_clear()
        _bytes_kept = size


# While there is a tape, it gets each template that runs with its arrays, to keep for itself.
tape = contextvars.ContextVar[list[tuple[Template, Arrays]] | None]("tape", default=None)


def run(build: Builder, arrays: Arrays, *options: Hashable) -> None:
    """Runs the routine of `build(arguments, *options)` on `arrays`, of which any may be None.

    None has more than `native.MOST_AXES` axes.
    """
    kept = idle(build, native.describe(*arrays), options, team.get_num_threads())
    try:
        template = kept.pop()
    except IndexError:
        template = Template(build, arrays, options)
    native.bind(template.packed_places, *arrays)
    team.run(template.job, template.parts)
    if (taken := tape.get()) is not None:
        taken.append((template, arrays))
    elif template.worth_keeping:
        kept.append(template)
