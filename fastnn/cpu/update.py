"""The optimizer's step over the flat buffers. An item is `ALIGNMENT` elements."""

import functools
from typing import NamedTuple

from fastnn.cpu.kernel import Kernel, Ref
from fastnn.cpu.pointers import DoubleMatrix, Reals, present, row
from fastnn.cpu.simd import lane_sum, lanes, lanewise, load, splat, store, widen
from fastnn.cpu.walker import kernel
from fastnn.formulas.optimizers import Rule, clip_factor
from fastnn.plan.network import ALIGNMENT


class Squares(NamedTuple):
    """Each part's sum of squared gradients."""

    gradients: Reals
    sums: DoubleMatrix


@kernel(Squares)
def sum_squares(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector = lanes(s.gradients)
    total = widen(splat(s.gradients, 0))
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        gradient = widen(load(s.gradients, j, vector))
        total += gradient * gradient
    row(s.sums, p.number)[0] = lane_sum(total)


class Apply(NamedTuple):
    """One stretch of the buffers. With `squares`, the gradients are clipped."""

    parameters: Reals
    gradients: Reals
    first_moment: Reals
    second_moment: Reals
    squares: DoubleMatrix
    decays: int


@functools.cache
def update(rule: Rule) -> Kernel:
    apply, moments = rule

    @kernel(Apply, apply, moments)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        real, vector = type(s.parameters[0]), lanes(s.parameters)
        c = p.batch[0].coefficients
        coefficients = (
            real(c[0]), real(c[1]), real(c[2]), real(c[3]),
            real(c[4]), real(c[5]), real(c[6]), real(c[7]),
        )  # fmt: skip
        factor = 1.0
        if present(s.squares.data):
            squares = 0.0
            for other in range(p.parts):
                squares += row(s.squares, other)[0]
            factor = clip_factor(squares, p.batch[0].clip_norm)
        poison = zero = splat(s.parameters, 0)
        for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
            value, gradient = load(s.parameters, j, vector), load(s.gradients, j, vector) * factor
            first = load(s.first_moment, j, vector) if moments > 0 else zero
            second = load(s.second_moment, j, vector) if moments > 1 else zero
            value, first, second = lanewise(
                apply, value, gradient, first, second, real(s.decays), coefficients
            )
            store(s.parameters, j, vector, value)
            if moments > 0:
                store(s.first_moment, j, vector, first)
            if moments > 1:
                store(s.second_moment, j, vector, second)
            poison += value * zero + second * zero  # NaN if either is not finite, or else 0
        p.result[0] += lane_sum(poison)

    return run
