"""Batch norm on `(rows, width)`, and column sums. Rows are split among the parts.

Each part reduces its own rows to one row of float64 sums. After a barrier every part combines all
those rows in the same order, and goes on with its own rows. So only the sums cross between cores.
"""

from typing import NamedTuple

from fastnn.cpu.kernel import Ref
from fastnn.cpu.pointers import DoubleMatrix, Doubles, Matrix, Reals, present, row
from fastnn.cpu.simd import lanes, lanewise, load, load_like, splat, store, widen
from fastnn.cpu.walker import kernel, span
from fastnn.formulas import norms
from fastnn.formulas.elementary import formula

# Rows summed in registers before the sums go to memory. It is few enough for the prefetcher to
# follow each row, and for a float32 sum to keep its accuracy.
_BLOCK = 16


@formula
def _clear(sums: Doubles, width: int) -> None:
    for j in range(0, width, lanes(sums)):
        store(sums, j, width - j, splat(sums, 0))


class Measure(NamedTuple):
    """The moments of each part's rows of `x`."""

    x: Matrix
    mean: DoubleMatrix
    m2: DoubleMatrix
    width: int


@kernel(Measure)
def measure(step: Ref, part: Ref) -> None:
    """Sums in float64, where no float32 can overflow, about the part's first row."""
    s, p = step[0], part[0]
    totals, squares, count = row(s.mean, p.number), row(s.m2, p.number), float(p.last - p.first)
    _clear(totals, s.width)
    _clear(squares, s.width)
    for top in range(p.first, p.last, _BLOCK):
        bottom = min(top + _BLOCK, p.last)
        for j in range(0, s.width, lanes(s.x.data)):
            n = s.width - j
            shift = widen(load(row(s.x, p.first), j, n))
            total = square = widen(splat(s.x.data, 0))
            for i in range(top, bottom):
                gap = widen(load(row(s.x, i), j, n)) - shift
                total += gap
                square += gap * gap
            total += load_like(shift, totals, j, n)
            square += load_like(shift, squares, j, n)
            if bottom == p.last:
                _, total, square = lanewise(norms.from_shifted_sums, count, shift, total, square)
            store(totals, j, n, total)
            store(squares, j, n, square)


class Merge(NamedTuple):
    """The whole batch's `mean` and `var`, for each part that has an item. Part 0 tracks them too."""

    part_mean: DoubleMatrix
    part_m2: DoubleMatrix
    mean: DoubleMatrix
    var: DoubleMatrix
    stored_mean: Doubles
    stored_var: Doubles
    width: int
    momentum: float


@kernel(Merge)
def merge(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    if p.first == p.last:
        return
    for j in range(0, s.width, lanes(s.mean.data)):
        n = s.width - j
        mean = m2 = splat(s.mean.data, 0)
        for other in range(p.parts):
            first, last = span(p.rows, p.parts, other)
            if first < last:
                theirs = load(row(s.part_mean, other), j, n), load(row(s.part_m2, other), j, n)
                _, mean, m2 = lanewise(
                    norms.merge, float(first), mean, m2, float(last - first), theirs[0], theirs[1]
                )
        store(row(s.mean, p.number), j, n, mean)
        store(row(s.var, p.number), j, n, m2 * (1.0 / p.rows))
        if p.number == 0 and present(s.stored_mean):
            old_mean, old_var = load(s.stored_mean, j, n), load(s.stored_var, j, n)
            new = lanewise(norms.track, old_mean, old_var, float(p.rows), mean, m2, s.momentum)
            store(s.stored_mean, j, n, new[0])
            store(s.stored_var, j, n, new[1])


class Terms(NamedTuple):
    """Each part's copy of what `norms.normalize` needs. `weight` and `bias` may be absent."""

    mean: DoubleMatrix
    var: DoubleMatrix
    weight: Reals
    bias: Reals
    rstd: DoubleMatrix
    center: Matrix
    scale: Matrix
    shift: Matrix
    width: int
    eps: float


@kernel(Terms)
def prepare(step: Ref, part: Ref) -> None:
    s, me = step[0], part[0].number
    for j in range(0, s.width, lanes(s.weight)):
        n = s.width - j
        weight = load(s.weight, j, n) if present(s.weight) else splat(s.weight, 1)
        bias = load(s.bias, j, n) if present(s.bias) else splat(s.bias, 0)
        mean, var = load_like(bias, row(s.mean, me), j, n), load_like(bias, row(s.var, me), j, n)
        rstd = lanewise(norms.inverse_deviation, var, s.eps)
        center, scale, shift = lanewise(norms.forward_terms, mean, rstd, weight, bias)
        store(row(s.rstd, me), j, n, rstd)
        store(row(s.center, me), j, n, center)
        store(row(s.scale, me), j, n, scale)
        store(row(s.shift, me), j, n, shift)


class Sums(NamedTuple):
    """Each part's column sums of `g`, and with `x`, of `g * (x - center)`.

    `g` is `dy`, or with a `slope`, `dy * slope`, which then replaces the slope.
    """

    dy: Matrix
    slope: Matrix
    x: Matrix
    center: Matrix
    total: DoubleMatrix
    moment: DoubleMatrix
    width: int


@kernel(Sums)
def sum_columns(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    totals, moments = row(s.total, p.number), row(s.moment, p.number)
    _clear(totals, s.width)
    _clear(moments, s.width)
    for top in range(p.first, p.last, _BLOCK):
        for j in range(0, s.width, lanes(s.dy.data)):
            n = s.width - j
            total = moment = center = splat(s.dy.data, 0)
            if present(s.x.data):
                center = load(row(s.center, p.number), j, n)
            for i in range(top, min(top + _BLOCK, p.last)):
                g = load(row(s.dy, i), j, n)
                if present(s.slope.data):
                    g *= load(row(s.slope, i), j, n)
                    store(row(s.slope, i), j, n, g)
                total += g
                if present(s.x.data):
                    moment += g * (load(row(s.x, i), j, n) - center)
            store(totals, j, n, load_like(total, totals, j, n) + widen(total))
            store(moments, j, n, load_like(total, moments, j, n) + widen(moment))


class Total(NamedTuple):
    """`out` is the sum of the parts' rows of `total`. It is one item."""

    total: DoubleMatrix
    out: Reals
    width: int


@formula
def _over_parts(like: Reals, sums: DoubleMatrix, parts: int, j: int, n: int) -> Reals:
    total = widen(splat(like, 0))
    for other in range(parts):
        total += load_like(total, row(sums, other), j, n)
    return total


@kernel(Total)
def sum_parts(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    if p.first < p.last:
        for j in range(0, s.width, lanes(s.out)):
            store(s.out, j, s.width - j, _over_parts(s.out, s.total, p.parts, j, s.width - j))


class Gradient(NamedTuple):
    """`dx` from `dy` and the parts' `Sums`. The last part writes `dweight` and `dbias`, if present."""

    dy: Matrix
    x: Matrix
    dx: Matrix
    total: DoubleMatrix
    moment: DoubleMatrix
    mean: DoubleMatrix
    rstd: DoubleMatrix
    center: Matrix
    scale: Matrix
    offset: Matrix
    tilt: Matrix
    dweight: Reals
    dbias: Reals
    width: int
    measured: int  # whether the statistics are the batch's own


@kernel(Gradient)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    center, scale = row(s.center, p.number), row(s.scale, p.number)
    offset, tilt = row(s.offset, p.number), row(s.tilt, p.number)
    for j in range(0, s.width, lanes(center)):
        n = s.width - j
        total = _over_parts(center, s.total, p.parts, j, n)
        moment = _over_parts(center, s.moment, p.parts, j, n)
        mean = load_like(total, row(s.mean, p.number), j, n)
        rstd = load_like(total, row(s.rstd, p.number), j, n)
        share = s.measured / p.rows
        terms = lanewise(norms.backward_terms, total, moment, share, mean, rstd, load(center, j, n))
        if p.number == p.parts - 1 and present(s.dweight):
            store(s.dweight, j, n, terms[0])
            store(s.dbias, j, n, terms[1])
        store(offset, j, n, terms[2])
        store(tilt, j, n, terms[3])
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(center)):
            n = s.width - j
            dy, x = load(row(s.dy, i), j, n), load(row(s.x, i), j, n)
            dx = norms.normalize_backward(
                dy, x, load(center, j, n), load(scale, j, n), load(offset, j, n), load(tilt, j, n)
            )
            store(row(s.dx, i), j, n, dx)
