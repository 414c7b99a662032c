"""Keeps the routine of an op, so that a call on arrays of the same form only writes addresses.

Building a routine takes Python longer than a small op takes to run.
"""

import contextvars
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from fastnn import replay
from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import Matrix, Strided, address
from fastnn.cpu.runtime import team
from fastnn.cpu.runtime.routine import Routine

_KEPT_BYTES = 1 << 21  # of workspace; an op that needs more has time to build its routine
_NOWHERE = 1 << 62  # the value of an argument's address, until a call writes its own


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
            else Argument(replay.Address(_NOWHERE, i), a.dtype, a.shape, a.strides)
            for i, a in enumerate(arrays)
        ]
        routine = self._routine = build(arguments, *options).finish()
        self.build, space = build, routine.space
        self.places = [
            replay.Place(address(code) + 8 * position, owner, offset)
            for code in np.atleast_2d(routine.code)
            for position, owner, offset in routine.places
            if owner < len(arrays)  # the others are the workspace's own
        ]
        self.packed_places = native.packed(self.places)
        self.job, self.parts = self._routine.sweeping(0, 1, 1), space.parts
        self.worth_keeping = space.bytes < _KEPT_BYTES
        replay.count_bytes(space.bytes * self.worth_keeping)


# While there is a tape, it gets each template that runs with its arrays, to keep for itself.
tape = contextvars.ContextVar[list[tuple[Template, Arrays]] | None]("tape", default=None)


def run(build: Builder, arrays: Arrays, *options: Hashable) -> None:
    """Runs the routine of `build(arguments, *options)` on `arrays`, of which any may be None.

    None has more than `native.MOST_AXES` axes.
    """
    kept = replay.idle(build, native.describe(*arrays), options, team.get_num_threads())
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
