"""Weight normalization of an `(inputs, outputs)` weight. An item is `ALIGNMENT` columns."""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import Matrix, Reals, row
from fastnn.compiler.cpu.simd import lanes, lanewise, load, splat, store, widen
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas import norms
from fastnn.formulas.elementary import formula
from fastnn.plan.parameters import ALIGNMENT


class Columns(NamedTuple):
    """`forward` writes the weight to `out`. `backward` turns its gradient, there, into `v`'s."""

    v: Matrix
    magnitude: Reals
    out: Matrix
    dmagnitude: Reals
    rows: int


@formula
def _dot(a: Matrix, b: Matrix, rows: int, j: int) -> Any:
    vector, total = lanes(a.data), widen(splat(a.data, 0))
    for i in range(rows):
        total += widen(load(row(a, i), j, vector)) * widen(load(row(b, i), j, vector))
    return total


@kernel(Columns)
def forward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector = lanes(s.magnitude)
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        magnitude = widen(load(s.magnitude, j, vector))
        scale = lanewise(norms.weight_norm_scale, _dot(s.v, s.v, s.rows, j), magnitude)
        for i in range(s.rows):
            store(row(s.out, i), j, vector, widen(load(row(s.v, i), j, vector)) * scale)


@kernel(Columns)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector = lanes(s.magnitude)
    for j in range(p.first * ALIGNMENT, p.last * ALIGNMENT, vector):
        squares, dot = _dot(s.v, s.v, s.rows, j), _dot(s.out, s.v, s.rows, j)
        magnitude = widen(load(s.magnitude, j, vector))
        dmagnitude, a, b = lanewise(norms.weight_norm_backward, squares, magnitude, dot)
        store(s.dmagnitude, j, vector, dmagnitude)
        for i in range(s.rows):
            dw, v = widen(load(row(s.out, i), j, vector)), widen(load(row(s.v, i), j, vector))
            store(row(s.out, i), j, vector, a * dw - b * v)
