"""The kernels that take a matrix through `dropout(activation(norm(x)))`, and back.

The thread that owns a channel turns its sums or statistics into terms, in float64. All threads
then keep their columns' terms in registers while they go down the rows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, uint32, unroll
from fastnn.cuda.kernels import gemm, walk
from fastnn.cuda.kernels.down_columns import Mail, summation
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.norms import neurons, pairs
from fastnn.cuda.kernels.norms.neurons import (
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
from fastnn.cuda.kernels.walk import MOST_SLOTS, THREADS, Walk, leads, owned_channel, slot_of
from fastnn.formulas import norms


class Tracked(NamedTuple):
    """Stored statistics that follow the batch's, unless their addresses are 0."""

    mean: int = 0
    var: int = 0
    momentum: float = 0.0


class Gradients(NamedTuple):
    """All but `dy` may be absent. `dweight` and `dbias` have a row for each ghost."""

    dy: Stored
    dx: Stored
    dweight: int = 0
    dbias: int = 0
    samples: int = 0  # that each channel's statistics came from; 0 for stored ones
    sums: int = 0  # the address of float64 `(2, channels)`: written if it sums, and otherwise read


def _kernel_for(variant: Variant) -> Callable[..., Kernel]:
    """With no terms to keep, two blocks fit, and one's arithmetic hides the other's loads."""
    blocks = 1 if variant.normalizes or variant.source.real is np.float64 else 2
    return kernel(threads=THREADS, blocks=blocks, overlaps=True, quick_division=True)


@functools.cache
def _term_movers(real: type, vector: int) -> tuple[DeviceFunction, ...]:
    """Terms go from their owners to a `board` in shared memory, and from there to all."""

    @device_function
    def affine(norm: Norm, channel: int) -> tuple[Any, Any]:
        """The weight and the bias. It comes first, so that they arrive during the other work."""
        weight = pointer(norm.weight, real)[channel] if norm.weight and channel >= 0 else real(1)
        return weight, pointer(norm.bias, real)[channel] if norm.bias and channel >= 0 else real(0)

    @device_function
    def publish(mean: float, rstd: float, weight: Any, bias: Any, board: Any) -> None:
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

    return affine, publish, take


@device_function
def _statistics(norm: Norm, entry: int) -> tuple[float, float]:
    return pointer(norm.mean, np.float64)[entry], pointer(norm.var, np.float64)[entry]


@device_function
def _record(norm: Norm, tracked: Tracked, entry: int, moments: norms.Moments) -> None:
    count, mean, m2 = moments
    pointer(norm.mean, np.float64)[entry] = mean
    pointer(norm.var, np.float64)[entry] = m2 / count
    if tracked.mean:
        means, variances = pointer(tracked.mean, np.float64), pointer(tracked.var, np.float64)
        means[entry], variances[entry] = norms.track(
            means[entry], variances[entry], count, mean, m2, tracked.momentum
        )


def _measurer(source: Form, vector: int, paired: bool) -> DeviceFunction:
    """`measure(walk, mail, x)` gives each owner its channel's moments.

    All blocks subtract the channel's first value, so their sums simply add up. In float64 they
    neither overflow nor drift, and a constant channel gives exact zeros.
    """
    read, paired = gemm.reader(source, vector), paired and source.real is np.float32
    shifted = np.float32 if paired else np.float64

    @device_function
    def add(args: Any, values: Any, row: int, column: int) -> None:
        (_, shifts), sums = args
        for j in unroll(vector):
            gap = np.float64(values[j]) - shifts[j]
            sums[0, j] += gap
            sums[1, j] += gap * gap

    @device_function
    def add_in_pairs(args: Any, values: Any, row: int, column: int) -> None:
        (_, shifts), sums = args
        for j in unroll(vector):
            gap, rest = pairs.two_sum(values[j], -shifts[j])
            square, error = pairs.product(gap, gap)
            pairs.add(sums, 0, j, gap, rest)
            pairs.add(sums, 1, j, square, error + (gap + gap) * rest)

    fetch = device_function(lambda job, row, column: read(job[0], row, column))
    quick = add_in_pairs if paired else None
    total = summation(source.real, vector, fetch, add, np.float64, add_in_pairs=quick)

    @device_function
    def measure(where: Walk, mail: Mail, x: Stored) -> norms.Moments:
        shifts, shift = cuda.local.array(vector, shifted), 0.0  # pad columns keep junk
        channel = walk.strip_of(where) * where.slots + slot_of(where, vector, 0)
        if channel < where.channels:
            first = read(x, where.origin, channel * where.run)
            for j in unroll(vector):
                shifts[j] = first[j] if where.run == 1 else first[0]
        column = owned_channel(where) * where.run
        if column >= 0:
            around = read(x, where.origin, column & -vector)
            for j in unroll(vector):
                if column & (vector - 1) == j:
                    shift = np.float64(around[j])
        gaps, squares = total(where, mail, (x, shifts))
        return norms.from_shifted_sums(np.float64(where.rows * where.run), shift, gaps, squares)

    return measure


@functools.cache
def forward_kernel(variant: Variant, target: Form) -> Kernel:
    """Normalizes by the batch's statistics if its mail has parts, or else by the given ones."""
    _, normalizes, source, vector, _, ghosted, paired = variant
    real, read, write = source.real, gemm.reader(source, vector), gemm.writer(target, vector)
    forward, measure = neurons.forward_values(variant), _measurer(source, vector, paired)
    affine_of, publish_terms, take_terms = _term_movers(real, vector)

    @device_function
    def emit(job: Any, x: Any, row: int, column: int) -> None:
        transform, y, terms = job
        write(y, row, column, forward(transform, terms, x, row, column))

    fetch = device_function(lambda job, row, column: read(job[0].x, row, column))
    apply = walk.traversal(real, vector, fetch, emit, backwards=normalizes)

    @_kernel_for(variant)
    def transform_forward(
        whole: Walk, transform: Transform, y: Stored, tracked: Tracked, mail: Mail
    ) -> None:
        where = walk.within_ghost(whole) if ghosted else whole
        terms, channel = cuda.local.array((TERMS, vector), real), owned_channel(where)
        entry = where.ghost * where.channels + channel
        norm, moments = transform.norm, (1.0, 0.0, 0.0)
        ptx.await_predecessor()
        if normalizes:
            board = cuda.shared.array((TERMS, MOST_SLOTS), real)
            weight, bias = affine_of(norm, channel)
            if mail.parts:
                moments = measure(where, mail, transform.x)
            if channel >= 0:
                if mail.parts:
                    mean, var = moments[1], moments[2] / moments[0]
                else:
                    mean, var = _statistics(norm, entry)
                publish_terms(mean, norms.inverse_deviation(var, norm.eps), weight, bias, board)
            take_terms(where, board, terms, CENTER, SHIFT)
        if y.address:
            apply(where, (transform, y, terms))
        if normalizes and mail.parts and channel >= 0 and leads():
            _record(norm, tracked, entry, moments)

    return transform_forward


@functools.cache
def backward_kernel(variant: Variant, incoming: Form, target: Form) -> Kernel:
    """`incoming` is the form of `dy`. `dx` may take the place of either input."""
    _, normalizes, source, vector, _, ghosted, paired = variant
    real, write = source.real, gemm.writer(target, vector)
    read_x, read_dy = gemm.reader(source, vector), gemm.reader(incoming, vector)
    backward = neurons.backward_values(variant)
    affine_of, publish_terms, take_terms = _term_movers(real, vector)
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

    @device_function
    def add_in_pairs(args: Any, fetched: Any, row: int, column: int) -> None:
        ((transform, _, terms), sums), (x, dy) = args, fetched
        dz = backward(transform, terms, x, dy, row, column)
        for j in unroll(vector):
            moment, error = pairs.product(dz[j], x[j] - terms[CENTER, j])
            pairs.add(sums, 0, j, dz[j], np.float32(0))
            pairs.add(sums, 1, j, moment, error)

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

    quick = add_in_pairs if paired and summed is not real else None
    total = summation(source.real, vector, fetch, add, summed, add_in_pairs=quick)
    apply = walk.traversal(real, vector, fetch, emit, backwards=normalizes)

    @_kernel_for(variant)
    def transform_backward(
        whole: Walk, transform: Transform, gradients: Gradients, mail: Mail
    ) -> None:
        where = walk.within_ghost(whole) if ghosted else whole
        terms, channel = cuda.local.array((TERMS, vector), real), owned_channel(where)
        entry = where.ghost * where.channels + channel
        job = transform, gradients, terms
        ptx.await_predecessor()
        if normalizes:
            board, mean, rstd = cuda.shared.array((TERMS, MOST_SLOTS), real), 0.0, 0.0
            weight, bias = affine_of(transform.norm, channel)
            if channel >= 0:
                mean, var = _statistics(transform.norm, entry)
                rstd = norms.inverse_deviation(var, transform.norm.eps)
                publish_terms(mean, rstd, weight, bias, board)
            take_terms(where, board, terms, CENTER, SHIFT)
            count = where.rows if ghosted else gradients.samples
            share = 1 / count if count else 0.0
            plain, moment = total(where, mail, job) if mail.parts else (0.0, 0.0)
            if channel >= 0:
                if gradients.sums:
                    sums, other = pointer(gradients.sums, np.float64), where.channels + channel
                    if not mail.parts:
                        plain, moment = sums[channel], sums[other]
                    elif leads():
                        sums[channel], sums[other] = plain, moment
                slot = cuda.threadIdx.x
                dweight, dbias, board[OFFSET, slot], board[TILT, slot] = norms.backward_terms(
                    plain, moment, share, mean, rstd, board[CENTER, slot]
                )
                if gradients.dweight and leads():
                    pointer(gradients.dweight, real)[entry] = dweight
                    pointer(gradients.dbias, real)[entry] = dbias
            take_terms(where, board, terms, OFFSET, TILT)
        if gradients.dx.address:
            apply(where, job)

    return transform_backward
