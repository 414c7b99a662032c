"""Kernels that treat each value on its own: activations, dropout and sums. Items are rows."""

import functools
from typing import Literal, NamedTuple

from fastnn.cpu.kernel import Kernel, Ref
from fastnn.cpu.pointers import Matrix, present, row
from fastnn.cpu.simd import lane_by_lane, lane_max, lanes, lanewise, load, ramp, splat, store
from fastnn.cpu.walker import kernel
from fastnn.formulas import random
from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.elementary import Real, formula
from fastnn.formulas.norms import normalize


class Activate(NamedTuple):
    """`y = f(normalize(x))`. The norm's terms have a row for each part, and may be absent."""

    x: Matrix
    y: Matrix
    slope: Matrix
    center: Matrix
    scale: Matrix
    shift: Matrix
    width: int
    parameter: float
    reach: float


@formula
def _identity(x: Real, _: Real) -> tuple[Real, Real]:
    return x, type(x)(1)


@formula
def _magnitude(x: Real) -> Real:
    return abs(x) if x == x else type(x)(0)


@functools.cache
def activate(kind: type[ActivationLayer] | None, mode: Literal["value", "both", "chain"]) -> Kernel:
    """Writes f to `y`; or that and f' to `slope`; or, for the chain rule, `slope * f'` to `y`."""
    exact = kind.evaluate if kind else _identity
    near = (kind and kind.evaluate_near) or exact
    limited, keeps_slope, chains = near is not exact, mode == "both", mode == "chain"

    @kernel(Activate, kind, mode)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        parameter = splat(s.x.data, s.parameter)
        center, scale, shift = (
            row(s.center, p.number),
            row(s.scale, p.number),
            row(s.shift, p.number),
        )
        for i in range(p.first, p.last):
            for j in range(0, s.width, lanes(s.x.data)):
                n = s.width - j
                x = load(row(s.x, i), j, n)
                if present(center):
                    x = normalize(x, load(center, j, n), load(scale, j, n), load(shift, j, n))
                y, slope = lanewise(near, x, parameter)
                if limited:
                    if lane_max(lanewise(_magnitude, x)) > s.reach:
                        y, slope = lane_by_lane(exact, x, parameter)
                if keeps_slope:
                    store(row(s.slope, i), j, n, slope)
                if chains:
                    y = slope * load(row(s.slope, i), j, n)
                store(row(s.y, i), j, n, y)

    return run


class Drop(NamedTuple):
    """`y = x * mask`, and `slope = earlier_slope * mask`, where an absent slope is 1."""

    x: Matrix
    y: Matrix
    earlier_slope: Matrix
    slope: Matrix
    width: int
    block: int
    threshold: int
    scale: float


@formula
def _mask(lane: Real, scale: Real, key: int, column: int, threshold: int) -> Real:
    return scale if random.keeps(key, column + int(lane), threshold) else type(scale)(0)


@kernel(Drop)
def drop(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    scale = splat(s.x.data, s.scale)
    for i in range(p.first, p.last):
        key = random.row_key(p.batch[0].noise, s.block, i)
        for j in range(0, s.width, lanes(s.x.data)):
            n = s.width - j
            mask = lanewise(_mask, ramp(scale), scale, key, j, s.threshold)
            store(row(s.y, i), j, n, load(row(s.x, i), j, n) * mask)
            if present(s.earlier_slope.data):
                mask *= load(row(s.earlier_slope, i), j, n)
            store(row(s.slope, i), j, n, mask)


class Sum(NamedTuple):
    a: Matrix
    b: Matrix
    out: Matrix
    width: int


@kernel(Sum)
def add(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(s.out.data)):
            n = s.width - j
            store(row(s.out, i), j, n, load(row(s.a, i), j, n) + load(row(s.b, i), j, n))
