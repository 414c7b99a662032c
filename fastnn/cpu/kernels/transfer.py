"""Kernels that touch the user's arrays, in any dtype and strides. Items are rows."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.host import CACHE_LINE, UNIT
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import (
    NO_VIEWS,
    Matrix,
    Strided,
    Views,
    Words,
    address,
    advance,
    copy_run,
    pointer_like,
    pointer_to,
    prefetch,
    present,
    row,
)
from fastnn.compiler.cpu.processor import invoke, lower
from fastnn.compiler.cpu.simd import fourfold, lanes, lanewise, load, ramp, splat, store
from fastnn.cpu.runtime.walker import Part, kernel
from fastnn.formulas import random
from fastnn.formulas.elementary import formula

_FEW_COLUMNS = 4
_PREFETCH_LINES = 64  # cache lines on their way at once, which hides the latency of main memory


class Rows(NamedTuple):
    """`Feed.index`, which may be absent, and `Feed.rows`."""

    indices: Words
    total: int


class Source(NamedTuple):
    """One of the feed's arrays, with strides in bytes, and the `gather` kernel for its dtype."""

    gather: int
    data: int
    down: int
    across: int
    native: int  # whether it has the dtype that it is gathered to


class Select(NamedTuple):
    """Writes the row of the data that each row of the batch is, as `plan.backend.Feed` defines.

    Each part has its own list, `pitch` apart, for its own rows or with `whole` for all of them.
    """

    rows: Annotated[Any, Rows]
    whole: int
    selected: Words
    pitch: int


@formula
def _scramble(step: int, start: int, height: int, width: int, key: int) -> int:
    return random.scramble(start + step, height, width, key)


@kernel(Select)
def select(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    (index, count), selected = s.rows[0], advance(s.selected, p.number * s.pitch)
    first, last = (0, p.rows) if s.whole else (p.first, p.last)
    if p.order == random.IN_ORDER:
        for i in range(first, last):
            selected[i] = p.start + i
    else:
        # `shuffled`, with its first round taken out so that it vectorizes.
        height, width = random.shuffle_grid(count)
        steps = ramp(fourfold(splat(selected, 0)))  # four registers hide the latency of the rounds
        for i in range(first, last, 4 * lanes(selected)):
            if i + 1 == last:
                selected[i] = _scramble(0, p.start + i, height, width, p.order)
            else:
                places = lanewise(_scramble, steps, p.start + i, height, width, p.order)
                store(selected, i, last - i, places)
        for i in range(first, last):
            if selected[i] >= count:
                selected[i] = random.shuffled(selected[i], count, p.order)
    if present(index):
        for i in range(first, last):
            selected[i] = index[selected[i]]


class Gather(NamedTuple):
    """With `by_columns`, the items are columns, which a part gathers for the whole batch.

    With `views`, it says there where the rows are. If they are in order, and it would only copy
    them, it leaves them where they lie.
    """

    source: Annotated[Any, Source]
    selected: Words
    pitch: int
    out: Matrix
    width: int
    by_columns: int
    views: Views = NO_VIEWS
    rows: Annotated[Any, Rows] = 0


class Scan(NamedTuple):
    """Lowers `found[0]` to the position of the first invalid value, counted from `origin`."""

    data: int
    down: int  # strides, in elements
    across: int
    found: Words
    width: int
    origin: int
    whole: int
    low: float
    high: float


@kernel(Gather)
def dispatch(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    function, origin, down, across, native = s.source[0]
    if present(s.views.data):
        size, view = UNIT.size // lanes(s.out.data), advance(s.views.data, p.number * s.views.pitch)
        in_order = p.order == random.IN_ORDER and not present(s.rows[0].indices)
        if in_order and native and across == size:
            view[0] = Strided(pointer_like(s.out.data, origin + p.start * down), down // size, 1)
            return
        view[0] = Strided(s.out.data, s.out.pitch, 1)
    invoke(function, step, part)


@functools.cache
def gather(source: np.dtype) -> Kernel:
    number, size, line = source.type, source.itemsize, CACHE_LINE // source.itemsize

    @kernel(Gather, source)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        selected = advance(s.selected, p.number * s.pitch)
        top, bottom, left, right = (
            (0, p.rows, p.first, p.last) if s.by_columns else (p.first, p.last, 0, s.width)
        )
        _, origin, down, across, _native = s.source[0]
        down, across = down // size, across // size
        data, width = advance(pointer_to(number, origin), left * across), right - left
        copy = Matrix(advance(s.out.data, left), s.out.pitch)
        if width <= _FEW_COLUMNS:
            for i in range(top, bottom):
                prefetch(data, selected[min(i + _PREFETCH_LINES, bottom - 1)] * down)
                for j in range(_FEW_COLUMNS):
                    if j < width:
                        row(copy, i)[j] = data[selected[i] * down + j * across]
            return
        stride = max(1, line // max(1, abs(across)))
        reach = min(width, _PREFETCH_LINES * stride)
        ahead = max(2, _PREFETCH_LINES * stride // max(1, reach, stride))
        for i in range(top - ahead, bottom):
            if i + ahead < bottom:
                start = selected[i + ahead] * down
                j = 0
                while j < reach:
                    prefetch(data, start + j * across)
                    j += stride
                prefetch(data, start + (reach - 1) * across)
            if i >= top:
                copy_run(advance(data, selected[i] * down), across, row(copy, i), width)

    return run


@functools.cache
def scan(source: np.dtype) -> Kernel:
    number, is_float = source.type, source.kind == "f"
    largest = float(np.finfo(source).max) if is_float else 0.0

    @kernel(Scan, source)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        any_finite = is_float and s.low <= -largest and s.high >= largest and not s.whole
        for i in range(p.first, p.last):
            values, first = advance(pointer_to(number, s.data), i * s.down), s.width
            if any_finite and s.across == 1:  # the usual case, with no conversions
                finite = True
                for j in range(s.width):
                    finite &= abs(values[j]) <= number(largest)
                if finite:
                    continue
            for j in range(s.width):  # no early exit, so that it vectorizes
                x = np.float64(values[j * s.across])
                valid = (x >= s.low) & (x <= s.high) & ((s.whole == 0) | (x == np.floor(x)))
                first = min(first, s.width if valid else j)
            if first < s.width:
                lower(s.found, 0, s.origin + i * s.width + first)
                return

    return run


_SCAN = struct.Struct("7q2d")
_PART = struct.Struct(f"4q{8 * (len(Part._fields) - 4)}x")


class _Found(threading.local):
    def __init__(self) -> None:
        word = ctypes.c_int64()
        self.word_and_address = word, ctypes.addressof(word)


_found = _Found()


@functools.cache
def _scanner(source: np.dtype) -> Callable[[bytes, bytes], object]:
    return native.without_gil(scan(source)[np.dtype(np.float64)])


def scan_now(x: np.ndarray, low: float, high: float, whole: bool) -> int:
    """Calls the `scan` kernel for a whole matrix in this thread; gives `x.size` if all is valid."""
    (rows, width), (down, across), size = x.shape, x.strides, x.itemsize
    if width == 1 or down == width * across:
        rows, width, across = 1, rows * width, down if width == 1 else across
    found, at = _found.word_and_address
    found.value = x.size
    record = _SCAN.pack(address(x), down // size, across // size, at, width, 0, whole, low, high)
    _scanner(x.dtype)(record, _PART.pack(0, 1, 0, rows))
    return found.value


class Scatter(NamedTuple):
    """Copies `x` to the batch's rows of `out`, as `plan.steps.Store` says."""

    out: Annotated[Any, Matrix]
    column: int
    stride: int
    x: Matrix
    width: int


@kernel(Scatter)
def scatter(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    out = s.out[0]
    for i in range(p.first, p.last):
        values, target = row(s.x, i), advance(row(out, p.start + i), s.column)
        if s.stride > 1:
            for j in range(s.width):
                target[j * s.stride] = values[j]
        else:
            for j in range(0, s.width, lanes(values)):
                store(target, j, s.width - j, load(values, j, s.width - j))
