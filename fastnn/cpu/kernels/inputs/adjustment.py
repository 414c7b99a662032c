"""Copies gradients for the optimizer: clipped, and with the slope of an L1 penalty."""

from typing import NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Reals, present, row
from fastnn.compiler.cpu.simd import lanes, lanewise, load, store
from fastnn.cpu.runtime.walker import Part, kernel
from fastnn.formulas.elementary import formula
from fastnn.formulas.inputs import penalized
from fastnn.formulas.optimizers import clip_factor
from fastnn.plan.parameters import ALIGNMENT


@formula
def factor_of(squares: DoubleMatrix, p: Part) -> float:
    """From each part's sum of squared gradients. Without those, nothing is clipped."""
    if not present(squares.data):
        return 1.0
    total = 0.0
    for part in range(p.parts):
        total += row(squares, part)[0]
    return clip_factor(total, p.batch[0].clip_norm)


class Adjust(NamedTuple):
    """An item is `ALIGNMENT` of them."""

    gradients: Reals
    parameters: Reals
    out: Reals
    l1: float
    squares: DoubleMatrix


@kernel(Adjust)
def adjust(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector, factor, l1 = lanes(s.out), factor_of(s.squares, p), type(s.out[0])(s.l1)
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        gradient, parameter = load(s.gradients, j, vector) * factor, load(s.parameters, j, vector)
        store(s.out, j, vector, lanewise(penalized, gradient, parameter, l1))
