"""Kernels that touch the user's arrays, in any dtype and strides. Items are rows.

The first three fields of each record change from call to call, by `Routine.patch`.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.cpu.host import CACHE_LINE
from fastnn.cpu.kernel import Kernel, Ref
from fastnn.cpu.pointers import Matrix, Reals, Words, advance, prefetch, present, row
from fastnn.cpu.simd import lanes, load, store
from fastnn.cpu.walker import kernel
from fastnn.formulas import random

_PREFETCH_LINES = 64  # cache lines on their way at once, which hides the latency of main memory


class Select(NamedTuple):
    """Writes the row of the data that each row of the batch is, as `plan.backend.Feed` defines.

    Each part has its own list, `pitch` apart, for its own rows or with `whole` for all of them.
    """

    index: Words
    count: int
    whole: int
    selected: Words
    pitch: int


@kernel(Select)
def select(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    selected = advance(s.selected, p.number * s.pitch)
    first, last = (0, p.rows) if s.whole else (p.first, p.last)
    if p.order == random.IN_ORDER:
        for i in range(first, last):
            selected[i] = p.start + i
    else:
        # `shuffled`, with its first round taken out so that it vectorizes.
        height, width = random.shuffle_grid(s.count)
        for i in range(first, last):
            selected[i] = random.scramble(p.start + i, height, width, p.order)
        for i in range(first, last):
            if selected[i] >= s.count:
                selected[i] = random.shuffled(selected[i], s.count, p.order)
    if present(s.index):
        for i in range(first, last):
            selected[i] = s.index[selected[i]]


class Gather(NamedTuple):
    """With `by_columns`, the items are columns, which a part gathers for the whole batch."""

    data: Reals  # in fact of the source's dtype
    down: int  # strides, in elements
    across: int
    selected: Words
    pitch: int
    out: Matrix
    width: int
    by_columns: int


class Scan(NamedTuple):
    """Each part lowers its `found` to the position of its first invalid value, from `origin`."""

    data: Reals  # in fact of the source's dtype
    down: int
    across: int
    found: Words
    width: int
    origin: int
    whole: int
    low: float
    high: float


def _reading(record: Any, source: np.dtype) -> type:
    """`record`, with `data` pointing to the source's dtype."""
    fields = record.__annotations__ | {"data": Annotated[Any, source.type]}
    return NamedTuple(f"{record.__name__}_{source}", fields.items())  # type: ignore[return-value]


@functools.cache
def gather(source: np.dtype) -> Kernel:
    line = CACHE_LINE // source.itemsize

    @kernel(_reading(Gather, source), source)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        selected = advance(s.selected, p.number * s.pitch)
        top, bottom, left, right = (
            (0, p.rows, p.first, p.last) if s.by_columns else (p.first, p.last, 0, s.width)
        )
        data, width = advance(s.data, left * s.across), right - left
        copy = Matrix(advance(s.out.data, left), s.out.pitch)
        stride = max(1, line // max(1, abs(s.across)))
        reach = min(width, _PREFETCH_LINES * stride)
        ahead = max(2, _PREFETCH_LINES * stride // max(1, reach, stride))
        for i in range(top - ahead, bottom):
            if i + ahead < bottom:
                start = selected[i + ahead] * s.down
                j = 0
                while j < reach:
                    prefetch(data, start + j * s.across)
                    j += stride
                prefetch(data, start + (reach - 1) * s.across)
            if i >= top:
                values, out = advance(data, selected[i] * s.down), row(copy, i)
                if s.across == 1:
                    for j in range(width):
                        out[j] = values[j]
                else:
                    for j in range(width):
                        out[j] = values[j * s.across]

    return run


@functools.cache
def scan(source: np.dtype) -> Kernel:
    @kernel(_reading(Scan, source), source)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        for i in range(p.first, p.last):
            values, first = advance(s.data, i * s.down), s.width
            for j in range(s.width):  # no early exit, so that it vectorizes
                x = np.float64(values[j * s.across])
                valid = (x >= s.low) & (x <= s.high) & ((s.whole == 0) | (x == np.floor(x)))
                first = min(first, s.width if valid else j)
            if first < s.width:
                s.found[p.number] = min(s.found[p.number], s.origin + i * s.width + first)
                return

    return run


class Scatter(NamedTuple):
    """Copies `x` to the batch's rows of `out`."""

    out: Matrix
    unused: int
    x: Matrix
    width: int


@kernel(Scatter)
def scatter(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(s.x.data)):
            n = s.width - j
            store(row(s.out, p.start + i), j, n, load(row(s.x, i), j, n))
