"""What follows a block's product, `dropout(activation(norm(x)))`: one kernel each way.

Nothing is kept between the two but `x` and its statistics: the backward kernel works out the slope
and the dropout mask again, which costs less than their trip through memory.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import gemm, ptx, table, walk
from fastnn.cuda.gemm import Form, Stored
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    pointer,
    tabulated,
    uint32,
    unroll,
)
from fastnn.cuda.walk import MOST_SLOTS, THREADS, Walk, leads, owned_channel, slot_of
from fastnn.formulas import norms
from fastnn.formulas.elementary import Formula, Real, formula
from fastnn.formulas.random import keeps, row_key

# The rows of a table of each channel's terms, for `norms.normalize` and its backward.
_TERMS = 5
_CENTER, _SCALE, _SHIFT, _OFFSET, _TILT = range(_TERMS)
_SETTINGS = {"overlaps": True, "quick_division": True}


class Norm(NamedTuple):
    """The addresses of a norm's vectors. `weight` and `bias` may be 0."""

    weight: int = 0
    bias: int = 0
    mean: int = 0  # with `var`: what to normalize by. A forward kernel that sums writes them.
    var: int = 0
    eps: float = 0.0


class Tracked(NamedTuple):
    """Stored statistics that follow the batch's, unless their addresses are 0."""

    mean: int = 0
    var: int = 0
    momentum: float = 0.0


class Dropout(NamedTuple):
    batch: int = 0  # the address of the batch's record
    block: int = 0
    threshold: int = 0
    gain: float = 1.0


class Transform(NamedTuple):
    x: Stored
    parameter: float = 0.0  # the activation's
    norm: Norm = Norm()
    dropout: Dropout = Dropout()


class Gradients(NamedTuple):
    """`dweight` and `dbias` are addresses, or 0. `share` is that of `norms.backward_terms`."""

    dy: Stored
    dx: Stored
    dweight: int = 0
    dbias: int = 0
    share: float = 0.0


class Variant(NamedTuple):
    """What a kernel is compiled for. Sizes and options are arguments."""

    evaluate: Formula
    normalizes: bool
    source: Form  # of `x`
    vector: int = 4  # columns in one access
    drops: bool = False


@formula
def identity(x: Real, _: Real) -> tuple[Real, Real]:
    return x, type(x)(1)


@functools.cache
def _parts(variant: Variant) -> tuple[DeviceFunction, ...]:
    """The device functions that the two directions share."""
    evaluate, normalizes, (real, _), vector, drops = variant

    @device_function
    def activate(transform: Transform, terms: Any, x: Any, j: int) -> tuple[Any, Any]:
        if normalizes:
            x = norms.normalize(x, terms[_CENTER, j], terms[_SCALE, j], terms[_SHIFT, j])
        return evaluate(x, real(transform.parameter))

    @device_function
    def drop(dropout: Dropout, values: Any, row: int, column: int) -> None:
        if drops:
            key = row_key(table.noise_of(dropout.batch), dropout.block, row)
            for j in unroll(vector):
                kept = keeps(key, column + j, dropout.threshold)
                values[j] *= real(dropout.gain) if kept else real(0)

    @device_function
    def publish_terms(norm: Norm, channel: int, mean: float, rstd: float, board: Any) -> None:
        weight = pointer(norm.weight, real)[channel] if norm.weight else real(1)
        bias = pointer(norm.bias, real)[channel] if norm.bias else real(0)
        terms = norms.forward_terms(mean, rstd, weight, bias)
        for i in unroll(3):
            board[_CENTER + i, cuda.threadIdx.x] = terms[i]

    @device_function
    def take_terms(where: Walk, board: Any, terms: Any, first: int, last: int) -> None:
        """From the channels' owners to the registers of all."""
        cuda.syncthreads()
        for j in unroll(vector):
            slot = uint32(slot_of(where, vector, j))
            for i in unroll(_TERMS):
                if first <= i <= last:
                    terms[i, j] = board[i, slot]

    return activate, drop, publish_terms, take_terms


@device_function
def _statistics(norm: Norm, channel: int) -> tuple[float, float]:
    """The mean and the inverse deviation."""
    mean, var = pointer(norm.mean, np.float64)[channel], pointer(norm.var, np.float64)[channel]
    return mean, norms.inverse_deviation(var, norm.eps)


@device_function
def _record(norm: Norm, tracked: Tracked, channel: int, moments: norms.Moments) -> None:
    count, mean, m2 = moments
    pointer(norm.mean, np.float64)[channel] = mean
    pointer(norm.var, np.float64)[channel] = m2 / count
    if tracked.mean:
        means, variances = pointer(tracked.mean, np.float64), pointer(tracked.var, np.float64)
        means[channel], variances[channel] = norms.track(
            means[channel], variances[channel], count, mean, m2, tracked.momentum
        )


def _measurer(source: Form, vector: int) -> DeviceFunction:
    """`measure(walk, x)` gives each owner its channel's moments.

    All blocks subtract the channel's first value, so their sums simply add up. In float64 they
    neither overflow nor drift, and a constant channel gives exact zeros.
    """
    read = gemm.reader(source, vector)

    @device_function
    def add(args: Any, values: Any, row: int, column: int) -> None:
        (_, shifts), sums = args
        for j in unroll(vector):
            gap = np.float64(values[j]) - shifts[j]
            sums[0, j] += gap
            sums[1, j] += gap * gap

    total = walk.summation(vector, device_function(lambda a, row, col: read(a[0], row, col)), add)

    @device_function
    def measure(where: Walk, x: Stored) -> norms.Moments:
        shifts, shift = cuda.local.array(vector, np.float64), 0.0
        channel = cuda.blockIdx.x * where.slots + slot_of(where, vector, 0)
        if where.sums and channel < where.channels:
            first = read(x, 0, channel * where.run)
            for j in unroll(vector):
                shifts[j] = first[j] if where.run == 1 else first[0]
        column = owned_channel(where) * where.run
        if column >= 0:
            around = read(x, 0, column & -vector)
            for j in unroll(vector):
                if column & (vector - 1) == j:
                    shift = np.float64(around[j])
        gaps, squares = total(where, (x, shifts))
        return norms.from_shifted_sums(np.float64(where.rows * where.run), shift, gaps, squares)

    return measure


@functools.cache
def forward_kernel(variant: Variant, target: Form) -> Kernel:
    """Normalizes by the batch's statistics if its walk has sums, or else by the given ones."""
    _, normalizes, source, vector, _ = variant
    activate, drop, publish_terms, take_terms = _parts(variant)
    real, read, write = source.real, gemm.reader(source, vector), gemm.writer(target, vector)
    measure, as_tuple = _measurer(source, vector), tabulated(vector, lambda j, values: values[j])

    @device_function
    def emit(job: Any, x: Any, row: int, column: int) -> None:
        transform, y, terms = job
        values = cuda.local.array(vector, real)
        for j in unroll(vector):
            values[j] = activate(transform, terms, x[j], j)[0]
        drop(transform.dropout, values, row, column)
        write(y, row, column, as_tuple(values))

    fetch = device_function(lambda job, row, column: read(job[0].x, row, column))
    apply = walk.traversal(vector, fetch, emit, backwards=normalizes)

    @kernel(threads=THREADS, blocks=walk.RESIDENT if normalizes else 2, **_SETTINGS)
    def transform_forward(where: Walk, transform: Transform, y: Stored, tracked: Tracked) -> None:
        terms, channel = cuda.local.array((_TERMS, vector), real), owned_channel(where)
        ptx.await_predecessor()
        if normalizes:
            board, norm = cuda.shared.array((_TERMS, MOST_SLOTS), real), transform.norm
            mean, rstd = 0.0, 0.0
            if where.sums or where.parts:
                moments = measure(where, transform.x)
                if not where.finishes:
                    return
                if channel >= 0:
                    mean, rstd = (
                        moments[1],
                        norms.inverse_deviation(moments[2] / moments[0], norm.eps),
                    )
                    if leads():
                        _record(norm, tracked, channel, moments)
            elif channel >= 0:
                mean, rstd = _statistics(norm, channel)
            if channel >= 0:
                publish_terms(norm, channel, mean, rstd, board)
            take_terms(where, board, terms, _CENTER, _SHIFT)
        apply(where, (transform, y, terms))

    return transform_forward


@functools.cache
def backward_kernel(variant: Variant, incoming: Form, target: Form) -> Kernel:
    """`incoming` is the form of `dy`. `dx` may take its place."""
    _, normalizes, source, vector, _ = variant
    activate, drop, publish_terms, take_terms = _parts(variant)
    real, write = source.real, gemm.writer(target, vector)
    # Beside values of eight bits, a thread's own sums need no float64, which is slow to convert to.
    summed = np.float32 if source.planes == 1 else np.float64
    read_x, read_dy = gemm.reader(source, vector), gemm.reader(incoming, vector)
    as_tuple = tabulated(vector, lambda j, values: values[j])

    @device_function
    def fetch(job: Any, row: int, column: int) -> Any:
        return read_x(job[0].x, row, column), read_dy(job[1].dy, row, column)

    @device_function
    def before_activation(job: Any, fetched: Any, row: int, column: int, dz: Any) -> None:
        (transform, _, terms), (x, dy) = job, fetched
        for j in unroll(vector):
            dz[j] = dy[j] * activate(transform, terms, x[j], j)[1]
        drop(transform.dropout, dz, row, column)

    @device_function
    def add(args: Any, fetched: Any, row: int, column: int) -> None:
        (job, sums), dz = args, cuda.local.array(vector, real)
        before_activation(job, fetched, row, column, dz)
        for j in unroll(vector):
            sums[0, j] += summed(dz[j])
            sums[1, j] += summed(dz[j]) * summed(fetched[0][j] - job[2][_CENTER, j])

    @device_function
    def emit(job: Any, fetched: Any, row: int, column: int) -> None:
        (_, gradients, terms), dz = job, cuda.local.array(vector, real)
        before_activation(job, fetched, row, column, dz)
        if normalizes:
            for j in unroll(vector):
                center, scale = terms[_CENTER, j], terms[_SCALE, j]
                dz[j] = norms.normalize_backward(
                    dz[j], fetched[0][j], center, scale, terms[_OFFSET, j], terms[_TILT, j]
                )
        write(gradients.dx, row, column, as_tuple(dz))

    total = walk.summation(vector, fetch, add, summed)
    apply = walk.traversal(vector, fetch, emit, backwards=normalizes)

    @kernel(threads=THREADS, blocks=walk.RESIDENT if normalizes else 2, **_SETTINGS)
    def transform_backward(where: Walk, transform: Transform, gradients: Gradients) -> None:
        terms, channel = cuda.local.array((_TERMS, vector), real), owned_channel(where)
        job = transform, gradients, terms
        ptx.await_predecessor()
        if normalizes:
            board, mean, rstd = cuda.shared.array((_TERMS, MOST_SLOTS), real), 0.0, 0.0
            if channel >= 0:
                mean, rstd = _statistics(transform.norm, channel)
                publish_terms(transform.norm, channel, mean, rstd, board)
            take_terms(where, board, terms, _CENTER, _SHIFT)
            plain, moment = total(where, job)
            if not where.finishes:
                return
            if channel >= 0:
                slot = cuda.threadIdx.x
                dweight, dbias, board[_OFFSET, slot], board[_TILT, slot] = norms.backward_terms(
                    plain, moment, gradients.share, mean, rstd, board[_CENTER, slot]
                )
                if gradients.dweight and leads():
                    pointer(gradients.dweight, real)[channel] = dweight
                    pointer(gradients.dbias, real)[channel] = dbias
            take_terms(where, board, terms, _OFFSET, _TILT)
        if gradients.dx.address:
            apply(where, job)

    return transform_backward
