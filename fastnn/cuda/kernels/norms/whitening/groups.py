"""Whitening's work on each group's small squares, by a block for each; see `formulas.whitening`.

These kernels stand between the sums of `passes.cross_kernel` and the terms of `passes.mix_kernel`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer
from fastnn.cuda.kernels import table, within_block
from fastnn.cuda.kernels.norms.whitening.passes import Shape
from fastnn.formulas.whitening import DY, DZ, IDENTITY, PRODUCT, Y, Z

THREADS = 256
_PRODUCT_BYTES = PRODUCT.itemsize
_out_of, _left_of, _right_of, _addend_of, _alpha_of, _beta_of = (
    table.field(PRODUCT, name) for name in ("out", "left", "right", "addend", "alpha", "beta")
)
_block_sum = within_block.across(within_block.plus, np.float64, THREADS)


class Work(NamedTuple):
    """The addresses of float64 workspace. A pass with no `chunks` uses no sums of the batch."""

    sums: int  # what `cross_kernel` wrote
    chunks: int
    squares: int
    group_bytes: int  # of `squares`
    traces: int
    mean: int  # and the sheet `projection`: the statistics that the forward pass used
    projection: int
    table: int
    products: int  # in `table`; 0 if the statistics are stored ones


class Tracked(NamedTuple):
    """Where the stored statistics are, and how far they move toward the batch's."""

    mean: int
    projection: int
    momentum: float


class Slopes(NamedTuple):
    """Where the backward pass writes. The first two are in the model's dtype, and may be 0."""

    dweight: int
    dbias: int
    dy_center: int
    dy_sheet: int
    x_sheet: int


@device_function
def _group(shape: Shape) -> tuple[int, int]:
    """The first column of this block's group, and its size."""
    start = cuda.blockIdx.x * shape.size
    return start, min(shape.size, shape.width - start)


@device_function
def _square(work: Work, number: int, size: int) -> Any:
    first = work.squares + cuda.blockIdx.x * work.group_bytes
    return pointer(first + 8 * number * size * size, np.float64)


@device_function
def _total(shape: Shape, work: Work, i: int, column: int) -> float:
    """One of the sums of `cross_kernel`, over all its chunks."""
    sums, total = pointer(work.sums + 8 * (i * shape.pitch + column), np.float64), 0.0
    for chunk in range(work.chunks):
        total += sums[chunk * (shape.size + 1) * shape.pitch]
    return total


@device_function
def _run_table(work: Work, size: int) -> None:
    for n in range(work.products):
        record = work.table + n * _PRODUCT_BYTES
        out, addend = _square(work, _out_of(record), size), _square(work, _addend_of(record), size)
        left, right = _square(work, _left_of(record), size), _square(work, _right_of(record), size)
        alpha, beta = _alpha_of(record), _beta_of(record)
        cuda.syncthreads()
        for e in range(cuda.threadIdx.x, size * size, THREADS):
            j, total = e % size, 0.0
            for k in range(size):
                total += left[e - j + k] * right[k * size + j]
            out[e] = alpha * total + beta * addend[e]
    cuda.syncthreads()


@device_function
def _follow(stored: int, at: int, value: float, momentum: float) -> None:
    kept = pointer(stored, np.float64)
    kept[at] = (1.0 - momentum) * kept[at] + momentum * value


def _weight_reader(real: type) -> DeviceFunction:
    return device_function(
        lambda weight, j: np.float64(pointer(weight, real)[j]) if weight else 1.0
    )


@functools.cache
def forward_kernel(real: type) -> Kernel:
    """Measures and tracks the statistics, or takes the stored ones. `sheet` gets `W * weight`."""
    weight_of = _weight_reader(real)

    @device_function
    def measure(shape: Shape, work: Work, x: int, eps: float, offsets: np.ndarray) -> float:
        """Leaves `Z` and the mean; returns the factor from `Z` to `W`.

        `x` is the row that the sums were shifted by, or 0 if the mean is in place already.
        """
        (start, size), thread = _group(shape), cuda.threadIdx.x
        identity, y, trace = _square(work, IDENTITY, size), _square(work, Y, size), 0.0
        if thread < size:
            offsets[thread] = _total(shape, work, shape.size, start + thread) / shape.rows
            if x:
                shift = np.float64(pointer(x, real)[start + thread])
                pointer(work.mean, np.float64)[start + thread] = shift + offsets[thread]
        cuda.syncthreads()
        for e in range(thread, size * size, THREADS):
            i, j = e // size, e % size
            identity[e] = 1.0 if i == j else 0.0
            covariance = _total(shape, work, i, start + j) / shape.rows - offsets[i] * offsets[j]
            y[e] = covariance + eps * identity[e]
            trace += y[e] if i == j else 0.0
        trace = _block_sum(trace, THREADS)
        for e in range(thread, size * size, THREADS):
            y[e] /= trace
        if thread == 0:
            pointer(work.traces, np.float64)[cuda.blockIdx.x] = trace
        _run_table(work, size)
        return 1.0 / math.sqrt(trace)

    @kernel(threads=THREADS, overlaps=True)
    def whiten_group(
        shape: Shape, work: Work, stored: Tracked, x: int, eps: float, weight: int, sheet: int
    ) -> None:
        (start, size), thread, measures = _group(shape), cuda.threadIdx.x, work.products > 0
        mean, z = pointer(work.mean, np.float64), _square(work, Z, size)
        ptx.await_predecessor()
        shared = cuda.shared.array(THREADS, np.float64)
        scale = measure(shape, work, x, eps, shared) if measures else 0.0
        if thread < size:
            if measures:
                _follow(stored.mean, start + thread, mean[start + thread], stored.momentum)
            else:
                mean[start + thread] = pointer(stored.mean, np.float64)[start + thread]
        for e in range(thread, size * size, THREADS):
            column = start + e % size
            at = e // size * shape.pitch + column
            w = z[e] * scale if measures else pointer(stored.projection, np.float64)[at]
            pointer(work.projection, np.float64)[at] = w
            pointer(sheet, np.float64)[at] = w * weight_of(weight, column)
            if measures:
                _follow(stored.projection, at, w, stored.momentum)

    return whiten_group


@functools.cache
def backward_kernel(real: type) -> Kernel:
    """The parameters' gradients, and the two terms of `dx`."""
    weight_of = _weight_reader(real)

    @device_function
    def through_statistics(shape: Shape, work: Work, weight: int, sheet: int) -> None:
        """From `Q`, which is in `DZ`, to the sheet of `(dS + dS.T) / rows`."""
        (start, size), thread = _group(shape), cuda.threadIdx.x
        y, z = _square(work, Y, size), _square(work, Z, size)
        dy, dz = _square(work, DY, size), _square(work, DZ, size)
        trace, dot = pointer(work.traces, np.float64)[cuda.blockIdx.x], 0.0
        cuda.syncthreads()  # the readers of `Q` are done
        for e in range(thread, size * size, THREADS):
            dz[e] *= weight_of(weight, start + e % size) / math.sqrt(trace)
        _run_table(work, size)
        for e in range(thread, size * size, THREADS):
            dot += dy[e] * y[e] + 0.5 * dz[e] * z[e]
        dot = _block_sum(dot, THREADS)
        for e in range(thread, size * size, THREADS):
            i, j = e // size, e % size
            both = dy[e] + dy[j * size + i] - (2.0 * dot if i == j else 0.0)
            pointer(sheet, np.float64)[i * shape.pitch + start + j] = both / (trace * shape.rows)

    @kernel(threads=THREADS, overlaps=True)
    def whiten_group_backward(shape: Shape, work: Work, weight: int, out: Slopes) -> None:
        (start, size), thread, measured = _group(shape), cuda.threadIdx.x, work.products > 0
        w, q = pointer(work.projection + 8 * start, np.float64), _square(work, DZ, size)
        ptx.await_predecessor()
        for e in range(thread, size * size, THREADS):
            i, j = e // size, e % size
            q[e] = _total(shape, work, i, start + j)
            factor = weight_of(weight, start + i) * w[j * shape.pitch + i]
            pointer(out.dy_sheet, np.float64)[i * shape.pitch + start + j] = factor
        cuda.syncthreads()
        if thread < size:
            column, dweight = start + thread, 0.0
            dbias = _total(shape, work, shape.size, column)
            pointer(out.dy_center, np.float64)[column] = dbias / shape.rows if measured else 0.0
            if out.dweight:
                for i in range(size):
                    dweight += w[i * shape.pitch + thread] * q[i * size + thread]
                pointer(out.dweight, real)[column] = real(dweight)
                pointer(out.dbias, real)[column] = real(dbias)
        if measured:
            through_statistics(shape, work, weight, out.x_sheet)

    return whiten_group_backward
