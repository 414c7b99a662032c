"""Keeps the routine of an op, so that a call on arrays of the same form only writes addresses.

Building a routine takes Python longer than a small op takes to run.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastnn.cpu.pointers import Matrix, Strided, address
from fastnn.cpu.routine import Routine
from fastnn.cpu.team import get_num_threads

_KEPT = 64
_KEPT_BYTES = 1 << 18  # of workspace; an op that needs more has time to build its routine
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
Builder = Callable[..., tuple[Routine, int]]  # gives a routine, and the rows of its one batch


class _Template:
    def __init__(
        self, build: Builder, forms: tuple[Any, ...], options: tuple[Hashable, ...]
    ) -> None:
        arguments = [
            Argument(_FIRST + i << _SPACING_BITS, *form) if form else _NO_ARRAY
            for i, form in enumerate(forms)
        ]
        self.routine, self.rows = build(*arguments, *options)
        self.words = self.routine.finish().code.data
        self.places = [
            (place, (word >> _SPACING_BITS) - _FIRST, word % (1 << _SPACING_BITS))
            for place, word in enumerate(self.words)
            if 0 <= (word >> _SPACING_BITS) - _FIRST < len(forms)
        ]


@functools.lru_cache(_KEPT)
def _idle(*key: Hashable) -> list[_Template]:
    return []


def run(build: Builder, arrays: tuple[np.ndarray | None, ...], *options: Hashable) -> None:
    """Runs the routine of `build(*arguments, *options)` on `arrays`, of which any may be None."""
    forms = tuple([None if a is None else (a.dtype, a.shape, a.strides) for a in arrays])
    idle = _idle(build, forms, options, get_num_threads())
    try:
        template = idle.pop()
    except IndexError:
        template = _Template(build, forms, options)
    words, addresses = template.words, list(map(address, arrays))
    for place, array, offset in template.places:
        words[place] = addresses[array] + offset
    template.routine.sweep(0, template.rows, template.rows)
    if template.routine.space.bytes < _KEPT_BYTES:
        idle.append(template)
