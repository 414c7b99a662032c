"""Kernels that treat each value on its own: activations, dropout and sums. Items are rows."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fastnn.cache import memoized
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import (
    ABSENT,
    DoubleMatrix,
    Doubles,
    Matrix,
    pointer_like,
    present,
    row,
)
from fastnn.compiler.cpu.simd import (
    fourfold,
    halves,
    join,
    lane_by_lane,
    lane_max,
    lanes,
    lanewise,
    load,
    load_like,
    ramp,
    splat,
    store,
    widen,
)
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas import random
from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.elementary import Real, formula
from fastnn.formulas.norms import normalize
from fastnn.plan.operations import Derive, Tensor

Rows = tuple[int, int, int, int]
Mode = Literal["value", "both", "chain", "all"]


class Activate(NamedTuple):
    """`y = f(normalize(x))`. The norm's terms have a row for each part, and may be absent."""

    x: Matrix
    y: Matrix
    width: int
    center: Matrix = ABSENT
    scale: Matrix = ABSENT
    shift: Matrix = ABSENT
    slope: Matrix = ABSENT
    parameter: float = 0.0
    reach: float = 0.0
    second: Matrix = ABSENT
    third: Matrix = ABSENT


@formula
def _identity(x: Real, _: Real) -> tuple[Real, Real]:
    return x, type(x)(1)


@formula
def _straight(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
    return type(x)(0), type(x)(0)


@formula
def _magnitude(x: Real) -> Real:
    return abs(x) if x == x else type(x)(0)


@formula
def load_rows(x: Matrix, rows: Rows, j: int, n: int) -> Any:
    a, b = load(row(x, rows[0]), j, n), load(row(x, rows[1]), j, n)
    return join(join(a, b), join(load(row(x, rows[2]), j, n), load(row(x, rows[3]), j, n)))


@formula
def store_rows(x: Matrix, rows: Rows, j: int, n: int, value: Any) -> None:
    upper, lower = halves(value)
    for i, vector in enumerate(halves(upper) + halves(lower)):
        store(row(x, rows[i]), j, n, vector)


@formula
def _store_any(x: Matrix, rows: Rows, j: int, n: int, value: Any) -> None:
    if present(x.data):
        store_rows(x, rows, j, n, value)


def derive(operation: Derive, matrices: Mapping[Tensor, Matrix]) -> tuple[Kernel, Activate]:
    """A kernel and its record."""
    x, layer = operation.x, operation.activation
    y, slope, second, third = (matrices[each] if each else ABSENT for each in operation.results)
    record = Activate(matrices[x], y, x.width, slope=slope, second=second, third=third)
    return activate(type(layer), "all"), record._replace(
        parameter=layer.parameter, reach=layer.reach
    )


@memoized
def activate(kind: type[ActivationLayer] | None, mode: Mode) -> Kernel:
    """Writes f to `y`; or that and f' to `slope`; or, for the chain rule, `slope * f'` to `y`.

    For "all", it writes f and its three derivatives, each where there is a matrix for it.
    """
    exact = kind.evaluate if kind else _identity
    near = (kind and kind.evaluate_near) or exact
    limited, keeps_slope, chains = near is not exact, mode == "both", mode == "chain"
    bends, bend = mode == "all", (kind and kind.bend) or _straight
    each = lane_by_lane if kind and not kind.vectorizes else lanewise

    @kernel(Activate, kind, mode)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        parameter = type(s.x.data[0])(s.parameter)
        center = row(s.center, p.number)
        scale = row(s.scale, p.number)
        shift = row(s.shift, p.number)
        # Four rows at once, since one chain of dependent operations leaves most of a core idle.
        for i in range(p.first, p.last, 4):
            rows = i, min(i + 1, p.last - 1), min(i + 2, p.last - 1), min(i + 3, p.last - 1)
            for j in range(0, s.width, lanes(s.x.data)):
                n = s.width - j
                x = load_rows(s.x, rows, j, n)
                if present(center):
                    a, b, c = load(center, j, n), load(scale, j, n), load(shift, j, n)
                    x = normalize(x, fourfold(a), fourfold(b), fourfold(c))
                y, slope = each(near, x, parameter)
                if limited:
                    if lane_max(lanewise(_magnitude, x)) > s.reach:
                        y, slope = lane_by_lane(exact, x, parameter)
                if bends:
                    second, third = each(bend, x, parameter, y, slope)
                    _store_any(s.slope, rows, j, n, slope)
                    _store_any(s.second, rows, j, n, second)
                    _store_any(s.third, rows, j, n, third)
                    _store_any(s.y, rows, j, n, y)
                    continue
                if keeps_slope:
                    store_rows(s.slope, rows, j, n, slope)
                if chains:
                    y = slope * load_rows(s.slope, rows, j, n)
                store_rows(s.y, rows, j, n, y)

    return run


class Drop(NamedTuple):
    """`y = x * mask`, and any `slope = earlier_slope * mask`, where an absent slope is 1."""

    x: Matrix
    y: Matrix
    earlier_slope: Matrix
    slope: Matrix
    width: int
    salt: int
    threshold: int
    scale: float


@formula
def _mask(lane: Real, scale: Real, key: Any, column: int, threshold: int) -> Real:
    return scale if random.keeps(key, column + int(lane), threshold) else type(scale)(0)


@kernel(Drop)
def drop(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    scale = splat(s.x.data, s.scale)
    for i in range(p.first, p.last):
        key = random.row_key(p.batch[0].noise, s.salt, p.start - p.batch[0].start + i)
        for j in range(0, s.width, lanes(s.x.data)):
            n = s.width - j
            mask = lanewise(_mask, ramp(scale), scale, key, j, s.threshold)
            store(row(s.y, i), j, n, load(row(s.x, i), j, n) * mask)
            if present(s.earlier_slope.data):
                mask *= load(row(s.earlier_slope, i), j, n)
            if present(s.slope.data):
                store(row(s.slope, i), j, n, mask)


class Combine(NamedTuple):
    """`out = a + b`, or `a * b`."""

    a: Matrix
    b: Matrix
    out: Matrix
    width: int
    multiplies: int


@kernel(Combine)
def combine(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(s.out.data)):
            n = s.width - j
            a, b = load(row(s.a, i), j, n), load(row(s.b, i), j, n)
            store(row(s.out, i), j, n, a * b if s.multiplies else a + b)


class Rescale(NamedTuple):
    """`out = (x - center) * factor + shift` in float64. A `double` matrix is in fact of float64."""

    x: Matrix
    out: Matrix
    center: Doubles
    factor: Doubles
    shift: Doubles
    width: int
    double_x: int
    double_out: int


@kernel(Rescale)
def rescale(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    like = splat(s.x.data, 0)
    double_x = DoubleMatrix(pointer_like(s.center, s.x.data), s.x.pitch)
    double_out = DoubleMatrix(pointer_like(s.center, s.out.data), s.out.pitch)
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(s.x.data)):
            n = s.width - j
            if s.double_x:
                x = load_like(like, row(double_x, i), j, n)
            else:
                x = widen(load(row(s.x, i), j, n))
            center, factor = load_like(like, s.center, j, n), load_like(like, s.factor, j, n)
            y = normalize(x, center, factor, load_like(like, s.shift, j, n))
            if s.double_out:
                store(row(double_out, i), j, n, y)
            else:
                store(row(s.out, i), j, n, y)
