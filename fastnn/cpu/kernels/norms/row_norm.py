"""Layer, RMS, group and instance norm: each run of a row, a segment, is normalized on its own.

Segments go through in bunches, so that the divisions and roots of their statistics vectorize.
"""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import (
    ABSENT,
    DoubleMatrix,
    Doubles,
    Matrix,
    Reals,
    advance,
    pointer_like,
    present,
    row,
)
from fastnn.compiler.cpu.simd import lane_sum, lanes, lanewise, load, load_like, splat, store, widen
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.kernels.norms.strips import BLOCK, run_sums
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas import norms
from fastnn.formulas.elementary import Real, formula

_BUNCH_VALUES = 4096  # few enough to stay in the first cache between the two passes
_LEAST_ROWS = 4  # in a backward bunch, since each one adds to the float64 sums of all channels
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
    return batch_norm.optional(vector, channel + j, n, absent)


@formula
def _write_terms(s: Segments, first: int, count: int, terms: Reals) -> tuple[Any, Any]:
    """Writes a bunch's center, scale and shift, `_SLOT` apart. Returns its mean and rstd."""
    one = splat(terms, 1)
    mean = load_like(one, s.mean, first, count)
    rstd = lanewise(norms.inverse_deviation, load_like(one, s.var, first, count), s.eps)
    center, scale, shift = lanewise(norms.forward_terms, mean, rstd, one, splat(terms, 0))
    store(terms, 0, _SLOT, center)
    store(terms, _SLOT, _SLOT, scale)
    store(terms, 2 * _SLOT, _SLOT, shift)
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
            total, square = run_sums(x, x, 0, size, origin, False)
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


@formula
def _weighted_sums(s: Segments, i: int, group: int, center: Real) -> tuple[float, float]:
    """The sums of `g` and `g * (x - center)` in a segment with no planes; `g` is `dy * weight`."""
    vector, start = lanes(s.weight), group * s.channels
    total = moment = widen(splat(s.weight, 0))
    for left in range(0, s.channels, BLOCK * vector):
        one = two = splat(s.weight, 0)
        for j in range(left, min(left + BLOCK * vector, s.channels), vector):
            at, n = start + j, s.channels - j
            g = load(row(s.dy, i), at, n) * batch_norm.optional(s.weight, at, n, 1)
            one, two = one + g, two + g * (load(row(s.x, i), at, n) - center)
        total, moment = total + widen(one), moment + widen(two)
    return lane_sum(total), lane_sum(moment)


@formula
def _plane_sums(s: Segments, i: int, group: int, terms: Reals, part: int) -> tuple[float, float]:
    """As `_weighted_sums`, for planes. It adds to the part's `dweight` and `dbias` on its way."""
    total = moment = 0.0
    for channel in range(group * s.channels, (group + 1) * s.channels):
        sums = run_sums(row(s.x, i), row(s.dy, i), channel * s.length, s.length, terms[0], True)
        one, two = lane_sum(sums[0]), lane_sum(sums[1])
        weight = s.weight[channel] if present(s.weight) else 1.0
        total, moment = total + weight * one, moment + weight * two
        if present(s.dweight.data):
            row(s.dweight, part)[channel] += two * terms[_SLOT] + one * terms[2 * _SLOT]
            row(s.dbias, part)[channel] += one
    return total, moment


@formula
def _input_gradient(g: Any, x: Any, terms: Reals) -> Any:
    """`terms` points to one segment's first."""
    return norms.normalize_backward(
        g, x, terms[0], terms[_SLOT], terms[3 * _SLOT], terms[4 * _SLOT]
    )


@formula
def _finish_values(s: Segments, i: int, group: int, own: range, terms: Reals, part: int) -> None:
    """Writes `dx` for the bunch's `own` segments: those of one group, from row `i` down.

    It goes column by column, so that the sums for `dweight` and `dbias` stay in registers.
    """
    dweight, dbias = row(s.dweight, part), row(s.dbias, part)
    for j in range(0, s.channels, lanes(terms)):
        at, n, r = group * s.channels + j, s.channels - j, i
        weight = batch_norm.optional(s.weight, at, n, 1)
        of_weight = of_bias = splat(terms, 0)
        for k in own:
            dy, x = load(row(s.dy, r), at, n), load(row(s.x, r), at, n)
            of_weight += dy * norms.normalize(x, terms[k], terms[_SLOT + k], terms[2 * _SLOT + k])
            of_bias += dy
            store(row(s.out, r), at, n, _input_gradient(dy * weight, x, advance(terms, k)))
            r += 1
        if present(s.dweight.data):
            store(dweight, at, n, load_like(weight, dweight, at, n) + widen(of_weight))
            store(dbias, at, n, load_like(weight, dbias, at, n) + widen(of_bias))


@formula
def _finish_planes(s: Segments, i: int, group: int, terms: Reals) -> None:
    """Writes `dx` for one segment."""
    for channel in range(group * s.channels, (group + 1) * s.channels):
        weight = _per_value(s, s.weight, channel, 0, 0, 1)
        for j in range(0, s.length, lanes(terms)):
            at, n = channel * s.length + j, s.length - j
            g, x = load(row(s.dy, i), at, n) * weight, load(row(s.x, i), at, n)
            store(row(s.out, i), at, n, _input_gradient(g, x, terms))


@kernel(Segments)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    sums, terms = pointer_like(s.mean, p.scratch), pointer_like(s.weight, p.scratch + 32 * _SLOT)
    zero, bunch, end = splat(terms, 0), _bunch(s), p.last * s.per_item
    share = 1.0 / (s.channels * s.length)
    if s.length == 1:
        bunch = max(bunch, min(lanes(terms), _LEAST_ROWS))
    if present(s.dweight.data):
        batch_norm.clear(row(s.dweight, p.number), s.groups * s.channels)
        batch_norm.clear(row(s.dbias, p.number), s.groups * s.channels)
    for first in range(p.first * s.per_item, end, bunch):
        count, start = min(bunch, end - first), divmod(first, s.groups)
        mean, rstd = _write_terms(s, first, count, terms)
        i, group = start
        for k in range(count):
            if s.length > 1:
                total, moment = _plane_sums(s, i, group, advance(terms, k), p.number)
            else:
                total, moment = _weighted_sums(s, i, group, terms[k])
            sums[k], sums[_SLOT + k] = total if s.centered else 0.0, moment
            i, group = _next(s, i, group)
        totals, moments = load_like(zero, sums, 0, count), load_like(zero, sums, _SLOT, count)
        found = lanewise(
            norms.backward_terms, totals, moments, share, mean, rstd, load(terms, 0, count)
        )
        store(terms, 3 * _SLOT, _SLOT, found[2])
        store(terms, 4 * _SLOT, _SLOT, found[3])
        i, group = start
        for k in range(count if s.length > 1 else min(count, s.groups)):
            if s.length > 1:
                _finish_planes(s, i, group, advance(terms, k))
            else:
                _finish_values(s, i, group, range(k, count, max(s.groups, 1)), terms, p.number)
            i, group = _next(s, i, group)


def add_backward(routine: Routine, record: Segments, count: int, dweight: int, dbias: int) -> None:
    """Appends the backward step, and defers adding up its parts' sums."""
    channels = record.groups * record.channels
    if dweight:
        sums = routine.space.doubles_per_part(channels, 2)
        record = record._replace(dweight=sums[0], dbias=sums[1])
        for total, out in zip(sums, (dweight, dbias)):
            if out:
                routine.defer(batch_norm.sum_parts, batch_norm.Total(total, out, channels), 1)
    routine.add(backward, record, count)
