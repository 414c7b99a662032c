"""Adds up a table's gradient, and applies it to the entries that a batch has used.

The parts share out the groups, so that no two write to one entry and each sum has one order. They
first copy their own rows to a `Log`, which all then read.
"""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import processor as cpu
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import (
    DoubleMatrix,
    Matrix,
    Reals,
    advance,
    pointer_to,
    prefetch_to_write,
    present,
    row,
)
from fastnn.compiler.cpu.short import zeros_for
from fastnn.compiler.cpu.simd import lane_sum, lanes, lanewise, load, load_like, splat, store, widen
from fastnn.cpu.kernels.chunks import Term
from fastnn.cpu.kernels.inputs.adjustment import factor_of
from fastnn.cpu.kernels.inputs.lookups import BLOCK, Entries, Layout, Points, located, transpose
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula
from fastnn.formulas.inputs import Group, where_used
from fastnn.formulas.optimizers import Rule, at_rate

CLEAR, ADD, MEASURE, UPDATE = 1, 2, 4, 8  # the passes of `scatter`, in this order
_SWEPT = 4  # entries that a sweep through a group takes in the time of one visit
_AHEAD = 12  # entries on their way from memory


class Log(NamedTuple):
    """The operands of one `Scatter` for a whole batch, which is that of `term`.

    `x` and `direction` are transposed. Each group has a contiguous matrix within `dy`, which starts
    at its first column times the pitch of `x`.
    """

    x: Matrix
    direction: Matrix
    dy: Reals
    term: Annotated[Any, Term]


class Keep(NamedTuple):
    """Items are rows."""

    layout: Layout
    x: Matrix
    direction: Matrix
    dy: Matrix
    log: Log


@formula
def _from(matrix: Matrix, line: int, column: int) -> Matrix:
    """The rest of a matrix, if that is present."""
    start = advance(row(matrix, line), column)
    return Matrix(start if present(matrix.data) else matrix.data, matrix.pitch)


@functools.cache
def keep(corners: int, unrolled: int) -> Kernel:
    @kernel(Keep, corners, unrolled)
    def keep_rows(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        layout, log = s.layout, s.log
        for top in range(p.first, p.last, BLOCK):
            rows, at = min(BLOCK, p.last - top), p.start - p.batch[0].start + top
            transpose(s.x, top, rows, 0, layout.axes, _from(log.x, 0, at))
            transpose(s.direction, top, rows, 0, layout.axes, _from(log.direction, 0, at))
            for number in range(layout.count):
                group = layout.groups[number]
                width, dy = unrolled or group.width, _from(s.dy, top, group.out)
                transpose(s.x, top, rows, group.column, corners == 1, _from(log.x, number, at))
                out = advance(log.dy, group.out * log.x.pitch + at * width)
                for i in range(rows):
                    for j in range(0, width, unrolled or lanes(out)):
                        values = load_like(zeros_for(out, unrolled), row(dy, i), j, width - j)
                        store(out, i * width + j, width - j, values)

    return keep_rows


class Values(NamedTuple):
    """A table in each of the flat buffers, and its `rate`.

    `learn` is the address of that kernel for an entry's width, and `sweep` for any.
    """

    gradients: Reals
    parameters: Reals = 0
    first_moment: Reals = 0
    second_moment: Reals = 0
    learn: int = 0
    sweep: int = 0
    rate: float = 1.0


class Learn(NamedTuple):
    """If `entries` may repeat, it `clears` their gradients, and so skips them the second time."""

    values: Values
    start: int
    entries: Entries
    count: int  # type: ignore[assignment]
    width: int
    factor: float
    clears: int


@functools.cache
def learn(rule: Rule, unrolled: int) -> Kernel:
    apply, moments = where_used(rule), rule.moments

    @kernel(Learn, rule.apply, unrolled)
    def learn_entries(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        gradients, parameters, firsts, seconds, _, _, rate = s.values
        real, c, width = type(gradients[0]), p.batch[0].coefficients, unrolled or s.width
        coefficients = at_rate((
            real(c[0]), real(c[1]), real(c[2]), real(c[3]),
            real(c[4]), real(c[5]), real(c[6]), real(c[7]),
        ), real(rate))  # fmt: skip
        poison = zero = zeros_for(gradients, unrolled)
        for i in range(-_AHEAD, s.count):
            ahead = s.start + s.entries[min(i + _AHEAD, s.count - 1)] * width
            prefetch_to_write(parameters, ahead)
            prefetch_to_write(gradients, ahead)
            if moments > 0:
                prefetch_to_write(firsts, ahead)
            if moments > 1:
                prefetch_to_write(seconds, ahead)
            for j in range(0, width if i >= 0 else 0, unrolled or lanes(gradients)):
                at, n = s.start + s.entries[i] * width + j, width - j
                value = load_like(zero, parameters, at, n)
                gradient = load_like(zero, gradients, at, n) * s.factor
                first = load_like(zero, firsts, at, n) if moments > 0 else zero
                second = load_like(zero, seconds, at, n) if moments > 1 else zero
                new = lanewise(apply, value, gradient, first, second, coefficients)
                value, first, second = new
                store(parameters, at, n, value)
                if moments > 0:
                    store(firsts, at, n, first)
                if moments > 1:
                    store(seconds, at, n, second)
                if s.clears:
                    store(gradients, at, n, zero)
                poison += (value - value) + (second - second)  # NaN if either is not finite
        p.result[0] += lane_sum(poison)

    return learn_entries


class Scatter(NamedTuple):
    """Takes each group through some `passes`. `MEASURE` writes `squares`, which `UPDATE` clips by.

    All but `ADD` visit only the entries that the logs name, unless the table is to be `whole` or a
    group is small enough to sweep.
    """

    layout: Layout
    logs: Annotated[Any, Log]
    count: int  # type: ignore[assignment]
    values: Values
    passes: int
    whole: int
    squares: DoubleMatrix


@formula
def _sweep(s: Scatter, part: Ref, group: Group, action: int, factor: float) -> float:
    """Any pass but `ADD`, on all of a group. Returns the sum of squares."""
    gradients, size = advance(s.values.gradients, group.start), group.size * group.width
    zero = splat(gradients, 0)
    squares = widen(zero)
    for j in range(0, size if action == CLEAR else 0, lanes(gradients)):
        store(gradients, j, size - j, zero)
    for j in range(0, size if action == MEASURE else 0, lanes(gradients)):
        gradient = widen(load(gradients, j, size - j))
        squares += gradient * gradient
    if action == UPDATE:
        first = pointer_to(np.int32, part[0].scratch)
        first[0] = 0
        cpu.invoke(s.values.sweep, Learn(s.values, group.start, first, 1, size, factor, 0), part)
    return lane_sum(squares)


@functools.cache
def scatter(corners: int, unrolled: int) -> Kernel:
    @formula
    def visit(
        action: int, sums: Reals, entries: Entries, factors: Reals, dy: Matrix, rows: int, by: Any
    ) -> float:
        """Any pass but `UPDATE`, on one corner of some rows.

        The sum of squares is that of each term times its total, so repeats need no finding.
        """
        width, squares, zero = unrolled or dy.pitch, 0.0, zeros_for(sums, unrolled)
        for i in range(rows if action == CLEAR else 0):
            for j in range(0, width, unrolled or lanes(sums)):
                store(sums, entries[i] * width + j, width - j, zero)
        for i in range(rows if action == ADD else 0):
            total, factor = advance(sums, entries[i] * width), factors[i] * by
            for j in range(0, width, unrolled or lanes(sums)):
                term = load_like(zero, dy.data, i * width + j, width - j) * factor
                store(total, j, width - j, load_like(zero, total, j, width - j) + term)
        for i in range(rows if action == MEASURE else 0):
            total, factor = advance(sums, entries[i] * width), np.float64(factors[i] * by)
            for j in range(width):
                squares += factor * dy.data[i * width + j] * total[j]
        return squares

    @kernel(Scatter, corners, unrolled)
    def scatter_groups(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        visits, squares, factor = 0, 0.0, factor_of(s.squares, p) if s.passes & UPDATE else 1.0
        for k in range(s.count):
            visits += corners * p.batch[s.logs[k].term[0].offset].rows
        for number in range(p.number, s.layout.count, p.parts):
            group = s.layout.groups[number]
            width, sums = group.width, advance(s.values.gradients, group.start)
            for bit in range(4):
                action = s.passes & 1 << bit
                sweeps = action != ADD and (s.whole != 0 or group.size <= _SWEPT * visits)
                if action and sweeps:
                    squares += _sweep(s, part, group, action, factor)
                for k in range(s.count if action and not sweeps else 0):
                    log = s.logs[k]
                    rows, by = p.batch[log.term[0].offset].rows, type(sums[0])(log.term[0].weight)
                    for top in range(0, rows, BLOCK):
                        x, n = _from(log.x, number * (corners == 1), top), min(BLOCK, rows - top)
                        points = Points(x, _from(log.direction, 0, top), n, s.layout, number)
                        entries, factors = located(points, p.scratch)
                        dy = Matrix(advance(log.dy, group.out * x.pitch + top * width), width)
                        for at in range(0, corners * BLOCK, BLOCK):
                            own = advance(entries, at)
                            squares += visit(action, sums, own, advance(factors, at), dy, n, by)
                            if action == UPDATE:
                                record = Learn(s.values, group.start, own, n, width, factor, 1)
                                cpu.invoke(s.values.learn, record, part)
        if s.passes & MEASURE:
            row(s.squares, p.number)[0] = 0.0 if squares < 0 else squares

    return scatter_groups
