"""Batch norm on `(rows, channels, length)`. Items are channels.

A part takes one channel through both passes, so the second finds it in the cache.
"""

from typing import NamedTuple

from fastnn.cpu.kernel import Ref
from fastnn.cpu.pointers import Doubles, Reals, present
from fastnn.cpu.simd import first_lanes, lane_sum, lanes, load, splat, store, widen
from fastnn.cpu.walker import kernel
from fastnn.formulas import norms
from fastnn.formulas.elementary import Real, formula


class Planes(NamedTuple):
    """The forward pass has no `dy`, `dweight` or `dbias`. `weight` and `bias` may be absent."""

    x: Reals
    dy: Reals
    out: Reals
    weight: Reals
    bias: Reals
    dweight: Reals
    dbias: Reals
    mean: Doubles
    var: Doubles
    rows: int
    channels: int
    length: int
    measure: int  # whether to write `mean` and `var` first
    eps: float


@formula
def _starts(s: Planes, channel: int) -> range:
    """Where each of a channel's planes begins."""
    pitch = s.channels * s.length
    return range(channel * s.length, s.rows * pitch, max(pitch, 1))


@formula
def _terms(s: Planes, channel: int) -> tuple[float, tuple[Real, Real, Real]]:
    real = type(s.x[0])
    weight = s.weight[channel] if present(s.weight) else real(1)
    bias = s.bias[channel] if present(s.bias) else real(0)
    rstd = norms.inverse_deviation(s.var[channel], s.eps)
    return rstd, norms.forward_terms(s.mean[channel], rstd, weight, bias)


@kernel(Planes)
def forward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    count = float(s.rows * s.length)
    for channel in range(p.first, p.last):
        if s.measure:
            origin = s.x[channel * s.length]
            total = square = widen(splat(s.x, 0))
            for start in _starts(s, channel):
                for j in range(0, s.length, lanes(s.x)):
                    n = s.length - j
                    gap = widen(first_lanes(load(s.x, start + j, n), n, origin)) - origin
                    total += gap
                    square += gap * gap
            _, mean, m2 = norms.from_shifted_sums(count, origin, lane_sum(total), lane_sum(square))
            s.mean[channel], s.var[channel] = mean, m2 / count
        center, scale, shift = _terms(s, channel)[1]
        for start in _starts(s, channel):
            for j in range(0, s.length, lanes(s.x)):
                n = s.length - j
                y = norms.normalize(load(s.x, start + j, n), center, scale, shift)
                store(s.out, start + j, n, y)


@kernel(Planes)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    share = 1.0 / (s.rows * s.length)
    for channel in range(p.first, p.last):
        rstd, (center, scale, _) = _terms(s, channel)
        total = moment = widen(splat(s.x, 0))
        for start in _starts(s, channel):
            for j in range(0, s.length, lanes(s.x)):
                n = s.length - j
                dy = widen(load(s.dy, start + j, n))
                total += dy
                moment += dy * widen(load(s.x, start + j, n) - center)
        s.dweight[channel], s.dbias[channel], offset, tilt = norms.backward_terms(
            lane_sum(total), lane_sum(moment), share, s.mean[channel], rstd, center
        )
        for start in _starts(s, channel):
            for j in range(0, s.length, lanes(s.x)):
                n = s.length - j
                dy_in, x = load(s.dy, start + j, n), load(s.x, start + j, n)
                dx = norms.normalize_backward(dy_in, x, center, scale, offset, tilt)
                store(s.out, start + j, n, dx)
