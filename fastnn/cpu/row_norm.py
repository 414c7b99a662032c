"""Layer, RMS, group and instance norm: each run of a row, a segment, is normalized on its own.

Segments go through in bunches, so that the divisions and roots of their statistics vectorize.
"""

from typing import Any, NamedTuple

from fastnn.cpu import elementwise, norm
from fastnn.cpu.kernel import Ref
from fastnn.cpu.norm_steps import UNSCALED, Scaling
from fastnn.cpu.pointers import (
    ABSENT,
    DoubleMatrix,
    Doubles,
    Matrix,
    Reals,
    advance,
    pointer_like,
    present,
    row,
    slot_address,
)
from fastnn.cpu.routine import Routine
from fastnn.cpu.simd import (
    first_lanes,
    lane_sum,
    lanes,
    lanewise,
    load,
    load_like,
    splat,
    store,
    widen,
)
from fastnn.cpu.walker import BATCH_ROWS, kernel
from fastnn.cpu.workspace import DOUBLE, Workspace
from fastnn.formulas import norms
from fastnn.formulas.elementary import formula
from fastnn.plan.backend import Buffers
from fastnn.plan.network import RowNorm

_BUNCH_VALUES = 4096  # few enough to stay in the first cache between the two passes
_SLOT = 16  # the most segments in a bunch


class Segments(NamedTuple):
    """An item is `per_item` segments. Each is `channels` channels of `length` values.

    `weight` and `bias` may be absent. The forward pass has no `dy`, nor the parts' sums for the
    gradients of those two.
    """

    x: Matrix
    out: Matrix
    weight: Reals
    bias: Reals
    mean: Doubles
    var: Doubles
    groups: int
    channels: int
    length: int
    centered: int
    eps: float
    per_item: int
    dy: Matrix = ABSENT
    dweight: DoubleMatrix = DoubleMatrix(0, 0)
    dbias: DoubleMatrix = DoubleMatrix(0, 0)


@formula
def _bunch(s: Segments) -> int:
    return max(1, min(lanes(s.weight), _BUNCH_VALUES // (s.channels * s.length)))


@formula
def _next(s: Segments, i: int, group: int) -> tuple[int, int]:
    return (i + 1, 0) if group + 1 == s.groups else (i, group + 1)


@formula
def _runs(s: Segments) -> tuple[int, int]:
    """A segment as some runs of some values: one run with a weight each, or one weight a run."""
    return (1, s.channels) if s.length == 1 else (s.channels, s.length)


@formula
def _per_value(s: Segments, vector: Reals, channel: int, j: int, n: int, absent: int) -> Any:
    """The weights or biases from value `j` of the run that starts at `channel`."""
    if s.length > 1 and present(vector):
        return splat(vector, vector[channel])
    return norm.optional(vector, channel + j, n, absent)


@formula
def _write_terms(s: Segments, first: int, count: int, terms: Reals) -> tuple[Any, Any]:
    """Writes a bunch's center, scale and shift, `_SLOT` apart. Returns its mean and rstd."""
    one = splat(terms, 1)
    mean = load_like(one, s.mean, first, count)
    rstd = lanewise(norms.inverse_deviation, load_like(one, s.var, first, count), s.eps)
    center, scale, shift = lanewise(norms.forward_terms, mean, rstd, one, splat(terms, 0))
    store(terms, 0, count, center)
    store(terms, _SLOT, count, scale)
    store(terms, 2 * _SLOT, count, shift)
    return mean, rstd


@kernel(Segments)
def forward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    size, (runs, run), vector = s.channels * s.length, _runs(s), lanes(s.weight)
    sums, terms = pointer_like(s.mean, p.scratch), pointer_like(s.weight, p.scratch + 32 * _SLOT)
    zero, bunch, end = splat(terms, 0), _bunch(s), p.last * s.per_item
    for first in range(p.first * s.per_item, end, bunch):
        count, start = min(bunch, end - first), divmod(first, s.groups)
        i, group = start
        for k in range(count):
            x = advance(row(s.x, i), group * size)
            origin = x[0] if s.centered else type(x[0])(0)
            total = square = widen(zero)
            for j in range(0, size, vector):
                gap = widen(first_lanes(load(x, j, size - j), size - j, origin)) - origin
                total += gap
                square += gap * gap
            sums[k], sums[_SLOT + k] = origin, lane_sum(total) if s.centered else 0.0
            sums[2 * _SLOT + k] = lane_sum(square)
            i, group = _next(s, i, group)
        origins, totals = load_like(zero, sums, 0, count), load_like(zero, sums, _SLOT, count)
        squares = load_like(zero, sums, 2 * _SLOT, count)
        _, mean, m2 = lanewise(norms.from_shifted_sums, float(size), origins, totals, squares)
        store(s.mean, first, count, mean)
        store(s.var, first, count, m2 * (1.0 / size))
        _write_terms(s, first, count, terms)
        i, group = start
        for k in range(count):
            center, scale, shift = terms[k], terms[_SLOT + k], terms[2 * _SLOT + k]
            for channel in range(group * s.channels, group * s.channels + runs):
                x, out = row(s.x, i), row(s.out, i)
                for j in range(0, run, vector):
                    at, n = channel * s.length + j, run - j
                    unit = norms.normalize(load(x, at, n), center, scale, shift)
                    weight = _per_value(s, s.weight, channel, j, n, 1)
                    store(out, at, n, unit * weight + _per_value(s, s.bias, channel, j, n, 0))
            i, group = _next(s, i, group)


@kernel(Segments)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    (runs, run), vector = _runs(s), lanes(s.weight)
    sums, terms = pointer_like(s.mean, p.scratch), pointer_like(s.weight, p.scratch + 32 * _SLOT)
    zero, bunch, end = splat(terms, 0), _bunch(s), p.last * s.per_item
    dweight, dbias, share = row(s.dweight, p.number), row(s.dbias, p.number), 1.0 / (runs * run)
    if present(dweight):
        norm.clear(dweight, s.groups * s.channels)
        norm.clear(dbias, s.groups * s.channels)
    for first in range(p.first * s.per_item, end, bunch):
        count, start = min(bunch, end - first), divmod(first, s.groups)
        mean, rstd = _write_terms(s, first, count, terms)
        i, group = start
        for k in range(count):
            center, scale, shift = terms[k], terms[_SLOT + k], terms[2 * _SLOT + k]
            total = moment = widen(zero)
            for channel in range(group * s.channels, group * s.channels + runs):
                of_weight = of_bias = widen(zero)
                for j in range(0, run, vector):
                    at, n = channel * s.length + j, run - j
                    dy, x = load(row(s.dy, i), at, n), load(row(s.x, i), at, n)
                    x = first_lanes(x, n, center)
                    g = widen(dy * _per_value(s, s.weight, channel, j, n, 1))
                    total += g
                    moment += g * widen(x - center)
                    product = widen(dy * norms.normalize(x, center, scale, shift))
                    if s.length > 1:
                        of_weight, of_bias = of_weight + product, of_bias + widen(dy)
                    elif present(dweight):
                        store(dweight, at, n, load_like(dy, dweight, at, n) + product)
                        store(dbias, at, n, load_like(dy, dbias, at, n) + widen(dy))
                if s.length > 1 and present(dweight):
                    dweight[channel] += lane_sum(of_weight)
                    dbias[channel] += lane_sum(of_bias)
            sums[k], sums[_SLOT + k] = lane_sum(total) if s.centered else 0.0, lane_sum(moment)
            i, group = _next(s, i, group)
        totals, moments = load_like(zero, sums, 0, count), load_like(zero, sums, _SLOT, count)
        found = lanewise(
            norms.backward_terms, totals, moments, share, mean, rstd, load(terms, 0, count)
        )
        store(terms, 2 * _SLOT, count, found[2])
        store(terms, 3 * _SLOT, count, found[3])
        i, group = start
        for k in range(count):
            center, scale = terms[k], terms[_SLOT + k]
            offset, tilt = terms[2 * _SLOT + k], terms[3 * _SLOT + k]
            for channel in range(group * s.channels, group * s.channels + runs):
                for j in range(0, run, vector):
                    at, n = channel * s.length + j, run - j
                    g = load(row(s.dy, i), at, n) * _per_value(s, s.weight, channel, j, n, 1)
                    dx = norms.normalize_backward(
                        g, load(row(s.x, i), at, n), center, scale, offset, tilt
                    )
                    store(row(s.out, i), at, n, dx)
            i, group = _next(s, i, group)


def add_backward(routine: Routine, record: Segments, count: int, dweight: int, dbias: int) -> None:
    """Appends the backward step, and defers adding up its parts' sums."""
    channels = record.groups * record.channels
    if dweight:
        sums = routine.space.doubles_per_part(channels, 2)
        record = record._replace(dweight=sums[0], dbias=sums[1])
        for total, out in zip(sums, (dweight, dbias)):
            if out:
                routine.defer(norm.sum_parts, norm.Total(total, out, channels), 1)
    routine.add(backward, record, count)


class RowNormSteps:
    def __init__(
        self, space: Workspace, buffers: Buffers, rows: int, width: int, layer: RowNorm
    ) -> None:
        weight, bias = (slot_address(buffers.parameters, s) for s in (layer.weight, layer.bias))
        mean, var = (space.allocate(rows * layer.groups, DOUBLE) for _ in range(2))
        shape = layer.groups, width // layer.groups // layer.length, layer.length
        options = layer.centered, layer.eps, layer.groups
        self._width = width
        self._record = Segments(ABSENT, ABSENT, weight, bias, mean, var, *shape, *options)

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        self._record = self._record._replace(x=z, out=y)
        routine.add(forward, self._record)
        return y, UNSCALED

    def backward(
        self, routine: Routine, dy: Matrix, slope: Matrix, dz: Matrix, dweight: int, dbias: int
    ) -> None:
        g = elementwise.chain(routine, dy, slope, dz, self._width)
        add_backward(routine, self._record._replace(dy=g, out=dz), BATCH_ROWS, dweight, dbias)
