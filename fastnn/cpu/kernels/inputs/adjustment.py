"""Copies gradients for the optimizer: clipped, and with the slope of an L1 penalty."""

from typing import NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Reals, row
from fastnn.compiler.cpu.simd import lanes, lanewise, load, store
from fastnn.cpu.runtime.walker import Part, kernel
from fastnn.formulas.elementary import formula
from fastnn.formulas.inputs import penalized
from fastnn.formulas.optimizers import clip_factor
from fastnn.plan.parameters import ALIGNMENT


class Clipping(NamedTuple):
    """Each part has so many `sums` of squared gradients. With none, nothing is clipped."""

    squares: DoubleMatrix = DoubleMatrix(0, 0)
    sums: int = 0


@formula
def factor_of(clipping: Clipping, p: Part) -> float:
    total = 0.0
    for other in range(p.parts):
        for j in range(clipping.sums):
            total += row(clipping.squares, other)[j]
    return clip_factor(total, p.batch[0].clip_norm) if clipping.sums else 1.0


class Adjust(NamedTuple):
    """An item is `ALIGNMENT` of them."""

    gradients: Reals
    parameters: Reals
    out: Reals
    l1: float
    clipping: Clipping


@kernel(Adjust)
def adjust(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector, factor, l1 = lanes(s.out), factor_of(s.clipping, p), type(s.out[0])(s.l1)
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        gradient, parameter = load(s.gradients, j, vector) * factor, load(s.parameters, j, vector)
        store(s.out, j, vector, lanewise(penalized, gradient, parameter, l1))
