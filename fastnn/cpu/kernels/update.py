"""The optimizer's step over the flat buffers."""

import functools
from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import (
    ABSENT,
    DoubleMatrix,
    Doubles,
    Matrix,
    Reals,
    advance,
    copy,
    pointer_like,
    present,
    row,
)
from fastnn.compiler.cpu.simd import (
    first_lanes,
    lane_sum,
    lanes,
    lanewise,
    load,
    splat,
    store,
    widen,
)
from fastnn.cpu.kernels.gemm.slices import consume
from fastnn.cpu.runtime.walker import kernel, span
from fastnn.formulas.elementary import formula
from fastnn.formulas.optimizers import Rule, at_rate, clip_factor, unit_factor
from fastnn.plan.parameters import ALIGNMENT

_PIECE = 2048  # elements


class Squares(NamedTuple):
    """Each part's sum of squared gradients. An item is `unit` of them."""

    gradients: Reals
    sums: DoubleMatrix
    adds: int = 0  # whether they join those of an earlier step
    unit: int = ALIGNMENT


@kernel(Squares)
def sum_squares(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector = lanes(s.gradients)
    total = widen(splat(s.gradients, 0))
    for j in range(p.first * s.unit, p.last * s.unit, vector):
        gradient = widen(load(s.gradients, j, vector))
        total += gradient * gradient
    earlier = row(s.sums, p.number)[0] if s.adds else 0.0
    row(s.sums, p.number)[0] = earlier + lane_sum(total)


@formula
def _total(squares: DoubleMatrix, parts: int) -> float:
    total = 0.0
    for part in range(parts):
        total += row(squares, part)[0]
    return total


class Shift(NamedTuple):
    """`x = factor * x + diagonal * I`, padding included. An item is one of `cuts` of its rows.

    With `squares`, which are those of `x`, it is also divided by its norm.
    """

    x: Matrix
    rows: int
    cuts: int
    factor: float
    diagonal: float
    squares: DoubleMatrix = DoubleMatrix(0, 0)


@kernel(Shift)
def shift(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    real, vector, factor = type(s.x.data[0]), lanes(s.x.data), s.factor
    if present(s.squares.data):
        factor *= unit_factor(_total(s.squares, p.parts))
    for cut in range(p.first, p.last):
        top, bottom = span(s.rows, s.cuts, cut)
        for j in range(top * s.x.pitch, bottom * s.x.pitch if factor != 1 else 0, vector):
            store(s.x.data, j, vector, load(s.x.data, j, vector) * real(factor))
        for i in range(top, bottom if s.diagonal else 0):
            row(s.x, i)[i] += real(s.diagonal)


class Apply(NamedTuple):
    """One stretch of the buffers, whose items are rows. With `squares`, gradients are clipped.

    The gradient is the sum of `cuts` slices, `spacing` elements apart: one from each part, or one.
    """

    parameters: Reals
    first_moment: Reals
    second_moment: Reals
    gradients: Reals
    pitch: int
    squares: DoubleMatrix
    decays: int = 0
    rate: float = 1.0  # a factor on the learning rate
    travels: int = 0  # whether other parts read these parameters
    spacing: int = 0
    cuts: int = 1
    x: Matrix = ABSENT
    dz: Matrix = ABSENT
    width: int = 0


@formula
def _outer(s: Apply, rows: int, i: int, j: int) -> Any:
    """A vector of `x.T @ dz`, from row `i` and column `j`. The padding gets 0."""
    vector = lanes(s.dz.data)
    total = load(s.dz.data, j, vector) * s.x.data[i]
    for k in range(1, rows):
        total += load(row(s.dz, k), j, vector) * row(s.x, k)[i]
    return total if j + vector <= s.width else first_lanes(total, max(s.width - j, 0), 0)


@functools.cache
def update(rule: Rule, outer: bool) -> Kernel:
    """With `outer`, the gradient is `x.T @ dz`. For a few rows, that is quicker than reading it."""
    apply, moments, _ = rule

    @kernel(Apply, apply, moments, outer)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        real, vector = type(s.parameters[0]), lanes(s.parameters)
        c = p.batch[0].coefficients
        coefficients = at_rate((
            real(c[0]), real(c[1]), real(c[2]), real(c[3]),
            real(c[4]), real(c[5]), real(c[6]), real(c[7]),
        ), real(s.rate))  # fmt: skip
        factor = 1.0
        if present(s.squares.data):
            factor = clip_factor(_total(s.squares, p.parts), p.batch[0].clip_norm)
        poison = zero = splat(s.parameters, 0)
        gradients = advance(s.gradients, p.number * s.spacing)
        end, scratch = p.last * s.pitch, pointer_like(s.parameters, p.scratch)
        stop, i = p.first * s.pitch, p.first - 1
        while stop < end:
            start, stop, i = stop, min(stop + (s.pitch if outer else _PIECE), end), i + 1
            for cut in range(0 if outer else s.cuts):
                if s.cuts > 1 and cut != p.number:
                    theirs = advance(s.gradients, cut * s.spacing)
                    for j in range(start, stop, vector):
                        total = load(gradients, j, vector) + consume(theirs, j, end)
                        store(gradients, j, vector, total)
            # memcpy replaces whole cache lines, without waiting for their readers to give them up.
            out = advance(scratch, -start) if s.travels else s.parameters
            for j in range(start, stop, vector):
                value = load(s.parameters, j, vector)
                gradient = _outer(s, p.rows, i, j - start) if outer else load(gradients, j, vector)
                first = load(s.first_moment, j, vector) if moments > 0 else zero
                second = load(s.second_moment, j, vector) if moments > 1 else zero
                gradient, decays = gradient if outer else gradient * factor, real(s.decays)
                new = lanewise(apply, value, gradient, first, second, decays, coefficients)
                value, first, second = new
                store(out, j, vector, value)
                if moments > 0:
                    store(s.first_moment, j, vector, first)
                if moments > 1:
                    store(s.second_moment, j, vector, second)
                # NaN if either is not finite, or else 0
                poison += (value - value) + (second - second)
            if s.travels:
                copy(scratch, advance(s.parameters, start), stop - start)
        p.result[0] += lane_sum(poison)

    return run


class Blend(NamedTuple):
    """See `Backend.blend`. An item is `ALIGNMENT` values."""

    source: Reals
    out: Reals
    factor: Doubles  # an array, so that one routine serves for all
    fades: int


@kernel(Blend)
def blend(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    real, vector = type(s.out[0]), lanes(s.out)
    factor = real(s.factor[0])
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        value, other = load(s.out, j, vector), load(s.source, j, vector)
        store(s.out, j, vector, value + factor * (other - value if s.fades else other))
