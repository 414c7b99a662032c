"""The float64 loops of the quasi-Newton optimizers."""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Doubles, advance, row
from fastnn.compiler.cpu.simd import lane_sum, lanes, load, splat, store
from fastnn.cpu.kernels.norms.batch_norm import clear
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula

BAND = 8  # rows


class Triangle(NamedTuple):
    """`H = factor * H + outer(a, v) + outer(b, h)`, and each part's share of `H @ x`, in one pass.

    `H` is symmetric. It is kept as `bands` of rows, one after another, each up to the end of its
    square on the diagonal. An item is a short band and a long one.
    """

    matrix: Doubles
    bands: int
    factor: Doubles
    a: Doubles
    v: Doubles
    b: Doubles
    h: Doubles
    x: Doubles
    shares: DoubleMatrix


@formula
def _renewed(values: Doubles, j: int, factor: float, terms: Any, v: Any, h: Any) -> Any:
    new = load(values, j, lanes(values)) * factor + v * terms[0] + h * terms[1]
    store(values, j, lanes(values), new)
    return new


@formula
def _four_rows(s: Triangle, values: Doubles, top: int, width: int, out: Doubles) -> None:
    vector, factor, zero = lanes(values), s.factor[0], splat(values, 0)
    t0, t1 = (s.a[top], s.b[top], s.x[top]), (s.a[top + 1], s.b[top + 1], s.x[top + 1])
    t2, t3 = (s.a[top + 2], s.b[top + 2], s.x[top + 2]), (s.a[top + 3], s.b[top + 3], s.x[top + 3])
    d0 = d1 = d2 = d3 = zero
    for j in range(0, width, vector):
        v, h, x = load(s.v, j, vector), load(s.h, j, vector), load(s.x, j, vector)
        r0 = _renewed(values, j, factor, t0, v, h)
        r1 = _renewed(values, j + width, factor, t1, v, h)
        r2 = _renewed(values, j + 2 * width, factor, t2, v, h)
        r3 = _renewed(values, j + 3 * width, factor, t3, v, h)
        d0, d1, d2, d3 = d0 + r0 * x, d1 + r1 * x, d2 + r2 * x, d3 + r3 * x
        if j < width - BAND:  # these values stand for their mirror images too
            mirrored = (r0 * t0[2] + r1 * t1[2]) + (r2 * t2[2] + r3 * t3[2])
            store(out, j, vector, load(out, j, vector) + mirrored)
    for i, dot in enumerate((d0, d1, d2, d3)):
        out[top + i] += lane_sum(dot)


@kernel(Triangle)
def update_and_multiply(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    out = row(s.shares, p.number)
    clear(out, s.bands * BAND)
    for turn in range(2 * p.first, min(2 * p.last, s.bands)):
        band = s.bands - 1 - turn // 2 if turn % 2 else turn // 2
        width, start = BAND * (band + 1), BAND * BAND * band * (band + 1) // 2
        for i in range(0, BAND, 4):
            _four_rows(s, advance(s.matrix, start + i * width), BAND * band + i, width, out)


class Pairs(NamedTuple):
    """`x = H @ x`, for the `H` that BFGS makes of `scale` and some pairs of a step and a change.

    The pairs are the rows of a ring of `size`, whose latest is `count - 1`. `products` has each
    pair's dot product, and `weights` is scratch.
    """

    steps: DoubleMatrix
    changes: DoubleMatrix
    products: Doubles
    weights: Doubles
    size: int
    count: Doubles
    scale: Doubles
    x: Doubles


@formula
def _dot(a: Doubles, b: Doubles, length: int) -> float:
    vector, even, odd = lanes(a), splat(a, 0), splat(a, 0)
    for j in range(0, length, vector):
        even, odd = odd, even + load(a, j, vector) * load(b, j, vector)
    return lane_sum(even + odd)


@formula
def _add(x: Doubles, keep: float, other: Doubles, factor: float, length: int) -> None:
    for j in range(0, length, lanes(x)):
        store(x, j, lanes(x), load(x, j, lanes(x)) * keep + load(other, j, lanes(x)) * factor)


@kernel(Pairs)
def two_loops(step: Ref, _: Ref) -> None:
    """Algorithm 7.4 of Nocedal and Wright (2006)."""
    s = step[0]
    count, length = int(s.count[0]), s.steps.pitch
    for turn in range(count - 1, max(count - s.size, 0) - 1, -1):
        i = turn % s.size
        s.weights[i] = _dot(row(s.steps, i), s.x, length) / s.products[i]
        _add(s.x, 1.0, row(s.changes, i), -s.weights[i], length)
    _add(s.x, s.scale[0], s.x, 0.0, length)
    for turn in range(max(count - s.size, 0), count):
        i = turn % s.size
        factor = s.weights[i] - _dot(row(s.changes, i), s.x, length) / s.products[i]
        _add(s.x, 1.0, row(s.steps, i), factor, length)
