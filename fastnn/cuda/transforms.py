"""The kernels that take a matrix through `dropout(activation(norm(x)))`, and back.

The thread that owns a channel turns its sums or statistics into terms, in float64. All threads
then keep their columns' terms in registers while they go down the rows.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import gemm, pointwise, ptx, walk
from fastnn.cuda.gemm import Form, Stored
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.pointwise import (
    CENTER,
    OFFSET,
    SCALE,
    SHIFT,
    TERMS,
    TILT,
    Norm,
    Transform,
    Variant,
)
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

_SETTINGS = {"overlaps": True, "quick_division": True}


class Tracked(NamedTuple):
    """Stored statistics that follow the batch's, unless their addresses are 0."""

    mean: int = 0
    var: int = 0
    momentum: float = 0.0


class Gradients(NamedTuple):
    """`dx`, `dweight` and `dbias` may be absent. `share` is that of `norms.backward_terms`."""

    dy: Stored
    dx: Stored
    dweight: int = 0
    dbias: int = 0
    share: float = 0.0


@functools.cache
def _term_movers(real: type, vector: int) -> tuple[DeviceFunction, DeviceFunction]:
    """Terms go from their owners to a `board` in shared memory, and from there to all."""

    @device_function
    def publish(norm: Norm, channel: int, mean: float, rstd: float, board: Any) -> None:
        weight = pointer(norm.weight, real)[channel] if norm.weight else real(1)
        bias = pointer(norm.bias, real)[channel] if norm.bias else real(0)
        terms = norms.forward_terms(mean, rstd, weight, bias)
        for i in unroll(3):
            board[CENTER + i, cuda.threadIdx.x] = terms[i]

    @device_function
    def take(where: Walk, board: Any, terms: Any, first: int, last: int) -> None:
        cuda.syncthreads()
        for j in unroll(vector):
            slot = uint32(slot_of(where, vector, j))
            for i in unroll(TERMS):
                if first <= i <= last:
                    terms[i, j] = board[i, slot]

    return publish, take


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
    real, read, write = source.real, gemm.reader(source, vector), gemm.writer(target, vector)
    forward, measure = pointwise.forward_values(variant), _measurer(source, vector)
    publish_terms, take_terms = _term_movers(real, vector)

    @device_function
    def emit(job: Any, x: Any, row: int, column: int) -> None:
        transform, y, terms = job
        write(y, row, column, forward(transform, terms, x, row, column))

    fetch = device_function(lambda job, row, column: read(job[0].x, row, column))
    apply = walk.traversal(vector, fetch, emit, backwards=normalizes)

    @kernel(threads=THREADS, blocks=walk.RESIDENT if normalizes else 2, **_SETTINGS)
    def transform_forward(where: Walk, transform: Transform, y: Stored, tracked: Tracked) -> None:
        terms, channel = cuda.local.array((TERMS, vector), real), owned_channel(where)
        ptx.await_predecessor()
        if normalizes:
            board, norm = cuda.shared.array((TERMS, MOST_SLOTS), real), transform.norm
            if where.sums or where.parts:
                count, mean, m2 = measure(where, transform.x)
                if not where.finishes:
                    return
                if channel >= 0:
                    rstd = norms.inverse_deviation(m2 / count, norm.eps)
                    publish_terms(norm, channel, mean, rstd, board)
                    if leads():
                        _record(norm, tracked, channel, (count, mean, m2))
            elif channel >= 0:
                mean, rstd = _statistics(norm, channel)
                publish_terms(norm, channel, mean, rstd, board)
            take_terms(where, board, terms, CENTER, SHIFT)
        apply(where, (transform, y, terms))

    return transform_forward


@functools.cache
def backward_kernel(variant: Variant, incoming: Form, target: Form) -> Kernel:
    """`incoming` is the form of `dy`. `dx` may take the place of either input."""
    _, normalizes, source, vector, _ = variant
    real, write = source.real, gemm.writer(target, vector)
    read_x, read_dy = gemm.reader(source, vector), gemm.reader(incoming, vector)
    backward = pointwise.backward_values(variant)
    publish_terms, take_terms = _term_movers(real, vector)
    # Beside values of eight bits, a thread's own sums need no float64, which is slow to convert to.
    summed = np.float32 if source.planes == 1 else np.float64

    @device_function
    def fetch(job: Any, row: int, column: int) -> Any:
        return read_x(job[0].x, row, column), read_dy(job[1].dy, row, column)

    @device_function
    def add(args: Any, fetched: Any, row: int, column: int) -> None:
        ((transform, _, terms), sums), (x, dy) = args, fetched
        dz = backward(transform, terms, x, dy, row, column)
        for j in unroll(vector):
            sums[0, j] += summed(dz[j])
            sums[1, j] += summed(dz[j]) * summed(x[j] - terms[CENTER, j])

    def before_norm(j: int, args: Any) -> Any:
        dz, x, terms = args
        center, scale = terms[CENTER, j], terms[SCALE, j]
        return norms.normalize_backward(
            dz[j], x[j], center, scale, terms[OFFSET, j], terms[TILT, j]
        )

    through_norm = tabulated(vector, before_norm)

    @device_function
    def emit(job: Any, fetched: Any, row: int, column: int) -> None:
        (transform, gradients, terms), (x, dy) = job, fetched
        dz = backward(transform, terms, x, dy, row, column)
        write(gradients.dx, row, column, through_norm((dz, x, terms)) if normalizes else dz)

    total = walk.summation(vector, fetch, add, summed)
    apply = walk.traversal(vector, fetch, emit, backwards=normalizes)

    @kernel(threads=THREADS, blocks=walk.RESIDENT if normalizes else 2, **_SETTINGS)
    def transform_backward(where: Walk, transform: Transform, gradients: Gradients) -> None:
        terms, channel = cuda.local.array((TERMS, vector), real), owned_channel(where)
        job = transform, gradients, terms
        ptx.await_predecessor()
        if normalizes:
            board, mean, rstd = cuda.shared.array((TERMS, MOST_SLOTS), real), 0.0, 0.0
            if channel >= 0:
                mean, rstd = _statistics(transform.norm, channel)
                publish_terms(transform.norm, channel, mean, rstd, board)
            take_terms(where, board, terms, CENTER, SHIFT)
            plain, moment = total(where, job)
            if not where.finishes:
                return
            if channel >= 0:
                slot = cuda.threadIdx.x
                dweight, dbias, board[OFFSET, slot], board[TILT, slot] = norms.backward_terms(
                    plain, moment, gradients.share, mean, rstd, board[CENTER, slot]
                )
                if gradients.dweight and leads():
                    pointer(gradients.dweight, real)[channel] = dweight
                    pointer(gradients.dbias, real)[channel] = dbias
            take_terms(where, board, terms, OFFSET, TILT)
        if gradients.dx.address:
            apply(where, job)

    return transform_backward
