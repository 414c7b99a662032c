"""Copies an op's argument to the dtype and layout that its kernel reads. Items are rows."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import Matrix, advance, copy_run, pointer_to, row
from fastnn.cpu.runtime.walker import kernel

_TILE = 64  # columns; down a transposed matrix, this many cache lines serve row after row


class Convert(NamedTuple):
    data: int
    down: int  # strides, in elements
    across: int
    out: Matrix
    width: int


@functools.cache
def convert(source: np.dtype) -> Kernel:
    number = source.type

    @kernel(Convert, source)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        tile = _TILE if abs(s.down) < abs(s.across) else s.width
        for left in range(0, s.width, max(tile, 1)):
            for i in range(p.first, p.last):
                values = advance(pointer_to(number, s.data), i * s.down + left * s.across)
                copy_run(values, s.across, advance(row(s.out, i), left), min(tile, s.width - left))

    return run
