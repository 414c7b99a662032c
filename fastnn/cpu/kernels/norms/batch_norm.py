"""Batch norm on `(rows, width)`, and column sums. Rows are split among the parts.

Each part reduces its own rows to one row of float64 sums. After a barrier every part combines all
those rows in the same order, and goes on with its own rows. So only the sums cross between cores.
"""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Doubles, Matrix, Reals, present, row
from fastnn.compiler.cpu.simd import lanes, lanewise, load, load_like, splat, store, widen
from fastnn.cpu.runtime.walker import Part, kernel, span
from fastnn.formulas import norms
from fastnn.formulas.elementary import formula

# Rows summed in registers before the sums go to memory. It is few enough for the prefetcher to
# follow each row, and for a float32 sum to keep its accuracy.
_BLOCK = 16


@formula
def clear(sums: Doubles, width: int) -> None:
    for j in range(0, width, lanes(sums)):
        store(sums, j, width - j, splat(sums, 0))


@formula
def optional(vector: Reals, j: int, n: int, absent: int) -> Any:
    """`load` from a weight or a bias, which counts as `absent` if it is not there."""
    return load(vector, j, n) if present(vector) else splat(vector, absent)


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
    clear(totals, s.width)
    clear(squares, s.width)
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


@formula
def _groups(p: Part, ghost_size: int) -> int:
    """How many rows of sums there are: one from each part, or from each ghost batch."""
    return norms.ghost_count(p.rows, ghost_size) if ghost_size else p.parts


class Merge(NamedTuple):
    """The whole batch's `mean` and `var`, or `alone` its own, for each part that has an item."""

    part_mean: DoubleMatrix
    part_m2: DoubleMatrix
    mean: DoubleMatrix
    var: DoubleMatrix
    width: int
    alone: int
    ghost_size: int


@kernel(Merge)
def merge(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    groups = _groups(p, s.ghost_size)
    start, stop = (p.number, p.number + 1) if s.alone else (0, groups)
    for j in range(0, s.width if p.first < p.last or s.alone else 0, lanes(s.mean.data)):
        n, count = s.width - j, 0.0
        mean = m2 = splat(s.mean.data, 0)
        for other in range(start, stop):
            first, last = span(p.rows, groups, other)
            if first < last:
                theirs = load(row(s.part_mean, other), j, n), load(row(s.part_m2, other), j, n)
                rows = float(last - first)
                _, mean, m2 = lanewise(norms.merge, count, mean, m2, rows, theirs[0], theirs[1])
                count += rows
        store(row(s.mean, p.number), j, n, mean)
        store(row(s.var, p.number), j, n, m2 * (1.0 / max(count, 1.0)))


class Track(NamedTuple):
    """Moves the stored statistics toward the batch's. It is one item.

    `warmup` is Batch Renormalization's, or else negative.
    """

    mean: DoubleMatrix
    var: DoubleMatrix
    stored_mean: Doubles
    stored_var: Doubles
    width: int
    momentum: float
    warmup: int


@kernel(Track)
def track(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    momentum, rows = s.momentum, float(p.all_rows)
    if s.warmup >= 0:
        momentum = norms.renorm_schedule(p.batch[0].tracked, s.warmup, momentum)[1]
    for j in range(0, s.width if p.first < p.last else 0, lanes(s.stored_mean)):
        n = s.width - j
        mean, m2 = load(row(s.mean, p.number), j, n), load(row(s.var, p.number), j, n) * rows
        old_mean, old_var = load(s.stored_mean, j, n), load(s.stored_var, j, n)
        new_mean, new_var = lanewise(norms.track, old_mean, old_var, rows, mean, m2, momentum)
        store(s.stored_mean, j, n, new_mean)
        store(s.stored_var, j, n, new_var)


class Renormalize(NamedTuple):
    """Each part's copy of `r` and `d`, and of the batch norm's weight and bias that they make.

    For the backward step, which is one item, `weight` and `bias` are their gradients.
    """

    mean: DoubleMatrix
    var: DoubleMatrix
    stored_mean: Doubles
    stored_var: Doubles
    weight: Reals
    bias: Reals
    new_weight: Matrix
    new_bias: Matrix
    r: Matrix
    d: Matrix
    width: int
    eps: float
    warmup: int
    r_max: float
    d_max: float


@kernel(Renormalize)
def renormalize(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    opening = norms.renorm_schedule(p.batch[0].tracked, s.warmup, 0.0)[0]
    for j in range(0, s.width, lanes(s.weight)):
        n = s.width - j
        weight, bias = widen(optional(s.weight, j, n, 1)), widen(optional(s.bias, j, n, 0))
        mean = load_like(bias, row(s.mean, p.number), j, n)
        var = load_like(bias, row(s.var, p.number), j, n)
        old_mean = load_like(bias, s.stored_mean, j, n)
        old_var = load_like(bias, s.stored_var, j, n)
        r, d = lanewise(
            norms.renorm_terms, mean, var, old_mean, old_var, s.eps, opening, s.r_max, s.d_max
        )
        store(row(s.r, p.number), j, n, r)
        store(row(s.d, p.number), j, n, d)
        store(row(s.new_weight, p.number), j, n, weight * r)
        store(row(s.new_bias, p.number), j, n, bias + weight * d)


@kernel(Renormalize)
def renormalize_backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for j in range(0, s.width if p.first < p.last else 0, lanes(s.weight)):
        n = s.width - j
        r, d = load(row(s.r, p.number), j, n), load(row(s.d, p.number), j, n)
        store(s.weight, j, n, r * load(s.weight, j, n) + d * load(s.bias, j, n))


class Terms(NamedTuple):
    """Each part's copy of what `norms.normalize` needs. `weight` and `bias` may be absent."""

    weight: Matrix
    bias: Matrix
    mean: DoubleMatrix
    var: DoubleMatrix
    rstd: DoubleMatrix
    center: Matrix
    scale: Matrix
    shift: Matrix
    width: int
    eps: float


@kernel(Terms)
def prepare(step: Ref, part: Ref) -> None:
    s, me = step[0], part[0].number
    for j in range(0, s.width, lanes(s.weight.data)):
        n = s.width - j
        weight, bias = optional(row(s.weight, me), j, n, 1), optional(row(s.bias, me), j, n, 0)
        mean, var = load_like(bias, row(s.mean, me), j, n), load_like(bias, row(s.var, me), j, n)
        rstd = lanewise(norms.inverse_deviation, var, s.eps)
        center, scale, shift = lanewise(norms.forward_terms, mean, rstd, weight, bias)
        store(row(s.rstd, me), j, n, rstd)
        store(row(s.center, me), j, n, center)
        store(row(s.scale, me), j, n, scale)
        store(row(s.shift, me), j, n, shift)


class Sums(NamedTuple):
    """Each part's column sums of `dy`, and with `x`, of `dy * (x - center)`."""

    dy: Matrix
    x: Matrix
    center: Matrix
    total: DoubleMatrix
    moment: DoubleMatrix
    width: int


@kernel(Sums)
def sum_columns(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    totals, moments = row(s.total, p.number), row(s.moment, p.number)
    clear(totals, s.width)
    clear(moments, s.width)
    for top in range(p.first, p.last, _BLOCK):
        for j in range(0, s.width, lanes(s.dy.data)):
            n = s.width - j
            total = moment = center = splat(s.dy.data, 0)
            if present(s.x.data):
                center = load(row(s.center, p.number), j, n)
            for i in range(top, min(top + _BLOCK, p.last)):
                g = load(row(s.dy, i), j, n)
                total += g
                if present(s.x.data):
                    moment += g * (load(row(s.x, i), j, n) - center)
            store(totals, j, n, load_like(total, totals, j, n) + widen(total))
            store(moments, j, n, load_like(total, moments, j, n) + widen(moment))


class Total(NamedTuple):
    """`out` is the sum of the rows of `total`. An item is `width` columns."""

    total: DoubleMatrix
    out: Reals
    width: int
    ghost_size: int = 0


@formula
def _sum_rows(like: Reals, sums: DoubleMatrix, start: int, stop: int, j: int, n: int) -> Any:
    total = widen(splat(like, 0))
    for other in range(start, stop):
        total += load_like(total, row(sums, other), j, n)
    return total


@kernel(Total)
def sum_parts(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for j in range(p.first * s.width, p.last * s.width, lanes(s.out)):
        n = p.last * s.width - j
        store(s.out, j, n, _sum_rows(s.out, s.total, 0, _groups(p, s.ghost_size), j, n))


class Gradient(NamedTuple):
    """`dx` from `dy` and the parts' `Sums`. The last part writes any `dweight` and `dbias`."""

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
    alone: int  # or the part's own; its sums then become its shares of `dbias` and `dweight`


@kernel(Gradient)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    center, scale = row(s.center, p.number), row(s.scale, p.number)
    offset, tilt = row(s.offset, p.number), row(s.tilt, p.number)
    start, stop = (p.number, p.number + 1) if s.alone else (0, p.parts)
    share = s.measured / (max(p.last - p.first, 1) if s.alone else p.all_rows)
    for j in range(0, s.width, lanes(center)):
        n = s.width - j
        total = _sum_rows(center, s.total, start, stop, j, n)
        moment = _sum_rows(center, s.moment, start, stop, j, n)
        mean = load_like(total, row(s.mean, p.number), j, n)
        rstd = load_like(total, row(s.rstd, p.number), j, n)
        terms = lanewise(norms.backward_terms, total, moment, share, mean, rstd, load(center, j, n))
        if p.number == p.parts - 1 and present(s.dweight):
            store(s.dweight, j, n, terms[0])
            store(s.dbias, j, n, terms[1])
        if s.alone:
            store(row(s.moment, p.number), j, n, widen(terms[0]))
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
