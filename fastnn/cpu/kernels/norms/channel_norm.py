"""The batch norm op, on `(rows, channels, length)`. Each part has a block of rows and channels.

A part that has all the rows takes a strip of channels through both passes, so that the second finds
it in the cache. Otherwise the parts first write their sums, and meet at a barrier.
"""

import math
from typing import Any, NamedTuple

from fastnn.cache import memoized
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Doubles, Reals, advance, pointer_like, row
from fastnn.compiler.cpu.simd import lanes, lanewise, load, load_like, store, widen
from fastnn.cpu.kernels.norms import batch_norm, strips
from fastnn.cpu.kernels.norms.strips import COLUMNS, ROOM, Strip
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import kernel, span
from fastnn.formulas import norms
from fastnn.formulas.elementary import formula
from fastnn.plan.parameters import ALIGNMENT

_LONG_PLANE = 64  # from here on, a plane's last vector wastes little
_FOLDED_WIDTH = 64  # rows up to this wide are folded, if there are many
_MANY_ROWS = 128
_OVERRUN = (
    1024  # values past a part's run in a row, which its prefetcher takes from another's cache
)
_TERM_ROWS, _SPREAD_ROWS = 32, 8  # rows that take as long as making the terms, and spreading them
_CACHED_VALUES = 1 << 13  # in a strip of small planes


class Arrays(NamedTuple):
    """The forward pass has no `dy`, `dweight` or `dbias`. `weight` and `bias` may be absent."""

    x: Reals
    dy: Reals
    out: Reals
    weight: Reals
    bias: Reals
    dweight: Reals
    dbias: Reals
    mean: Doubles
    var: Doubles


class Channels(NamedTuple):
    """The items are the parts. `totals` and `moments` have a row for each of `row_cuts`."""

    arrays: Arrays
    rows: int
    channels: int
    length: int
    eps: float
    measure: int  # whether the statistics are to come from the sums
    totals: DoubleMatrix
    moments: DoubleMatrix
    row_cuts: int
    strip: int  # channels
    fold: int
    sums: int  # whether this step makes the first pass
    maps: int  # and the second


@formula
def _all_rows(s: Channels, like: Any, channel: int, n: int) -> tuple[Any, Any]:
    total = load_like(like, s.totals.data, channel, n)
    moment = load_like(like, s.moments.data, channel, n)
    for cut in range(1, s.row_cuts):
        total += load_like(like, row(s.totals, cut), channel, n)
        moment += load_like(like, row(s.moments, cut), channel, n)
    return total, moment


@formula
def _write_terms(
    s: Channels, first: int, count: int, terms: Reals, publishes: bool, backward: bool
) -> None:
    """Turns the centers of a strip's sums into the terms of its second pass."""
    a, values = s.arrays, float(s.rows * s.length)
    for j in range(0, count, lanes(terms)):
        at, n = first + j, count - j
        weight = batch_norm.optional(a.weight, at, n, 1)
        bias = batch_norm.optional(a.bias, at, n, 0)
        if s.measure and not backward:
            origin, (total, square) = widen(load(terms, j, n)), _all_rows(s, bias, at, n)
            _, mean, m2 = lanewise(norms.from_shifted_sums, values, origin, total, square)
            var = m2 * (1.0 / values)
            if publishes:
                store(a.mean, at, n, mean)
                store(a.var, at, n, var)
        else:
            mean, var = load_like(bias, a.mean, at, n), load_like(bias, a.var, at, n)
        rstd = lanewise(norms.inverse_deviation, var, s.eps)
        center, scale, shift = lanewise(norms.forward_terms, mean, rstd, weight, bias)
        if backward:
            total, moment = _all_rows(s, bias, at, n)
            dweight, dbias, shift, tilt = lanewise(
                norms.backward_terms, total, moment, 1.0 / values, mean, rstd, center
            )
            store(terms, 3 * ROOM + j, n, tilt)
            if publishes:
                store(a.dweight, at, n, dweight)
                store(a.dbias, at, n, dbias)
        store(terms, j, n, center)
        store(terms, ROOM + j, n, scale)
        store(terms, 2 * ROOM + j, n, shift)


@memoized
def passes(planar: bool, backward: bool) -> Kernel:
    first_pass = strips.sum_planes if planar else strips.sum_rows
    second_pass = strips.map_planes if planar else strips.map_rows

    @kernel(Channels, planar, backward)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        a, pitch, doubles = s.arrays, s.channels * s.length, pointer_like(s.totals.data, p.scratch)
        terms = pointer_like(a.x, advance(doubles, 2 * ROOM))
        room = advance(terms, 4 * ROOM), doubles
        across, cut = divmod(p.number, s.row_cuts)
        top, bottom = span(s.rows, s.row_cuts, cut)
        left, right = span(s.channels, p.parts // s.row_cuts, across)
        for first in range(left, right, max(s.strip, 1)):
            count, start = min(s.strip, right - first), top * pitch + first * s.length
            x, dy, out = advance(a.x, start), advance(a.dy, start), advance(a.out, start)
            strip = Strip(x, dy, out, bottom - top, pitch, count, s.length, s.fold, *room)
            if backward:
                for j in range(count):
                    terms[j] = a.mean[first + j]
            elif s.measure:  # about each channel's first value, so that the squares do not cancel
                for j in range(count):
                    terms[j] = a.x[(first + j) * s.length]
            if s.sums:
                totals, moments = row(s.totals, cut), row(s.moments, cut)
                first_pass(strip, terms, advance(totals, first), advance(moments, first), backward)
            if s.maps:
                _write_terms(s, first, count, terms, cut == 0, backward)
                second_pass(strip, terms, backward)

    return run


def add_steps(
    routine: Routine, arrays: Arrays, shape: tuple[int, ...], eps: float, measure: bool
) -> None:
    """Appends the backward pass if there is a `dy`, and otherwise the forward one."""
    (rows, channels, length), parts, backward = shape, routine.space.parts, bool(arrays.dy)
    if channels == 1:
        rows, length = rows * length, 1
    width, fold = channels * length, 1
    planar = length >= _LONG_PLANE or length >= max(ALIGNMENT, 2 * rows)
    cuts = _row_cuts(rows, channels, length, planar, parts)
    if not planar and width <= _FOLDED_WIDTH and rows >= _MANY_ROWS and cuts == parts:
        fold = ALIGNMENT // math.gcd(width, ALIGNMENT)  # to whole vectors
        fold *= -(-_FOLDED_WIDTH // (fold * width))
    strip = min(ALIGNMENT, _CACHED_VALUES // (rows * length)) if planar else COLUMNS // length
    sums = routine.space.doubles_per_part(channels, 2, None if cuts == parts else cuts)
    layout = cuts, max(strip, 1), fold
    record = Channels._make([arrays, rows, channels, length, eps, measure, *sums, *layout, 0, 1])
    if (measure or backward) and cuts > 1:
        routine.add(passes(planar, backward), record._replace(sums=1, maps=0), parts)
        routine.barrier()
    else:
        record = record._replace(sums=measure or backward)
    routine.add(passes(planar, backward), record, parts)


def _row_cuts(rows: int, channels: int, length: int, planar: bool, parts: int) -> int:
    """The divisor of `parts` that makes a block quickest. The channels are cut by the rest."""

    def cost(cuts: int) -> float:
        run = -(-channels // (parts // cuts)) * length
        values = -(-rows // cuts) * (run + (_OVERRUN if cuts < parts else 0))
        if planar:  # which needs all the rows to keep a channel in the cache
            return values * (1.2 if cuts > 1 else 1)
        return values + (_SPREAD_ROWS + _TERM_ROWS / length) * run

    return min((cuts for cuts in range(parts, 0, -1) if parts % cuts == 0), key=cost)
