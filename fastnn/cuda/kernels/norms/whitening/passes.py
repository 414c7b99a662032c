"""Whitening's passes over the batch: sums of products within each group, and mixes of its columns.

They work in float64 for any model, so that no mean cancels, no square overflows and no sum drifts.
A *sheet* has a square for each group, side by side: entry `i, j` pairs column `j` with column `i`
of `j`'s group.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer, unroll
from fastnn.cuda.kernels.gemm import Stored

THREADS = 128
RUN = 4  # results for each thread, which share its loads


class Shape(NamedTuple):
    rows: int
    width: int
    size: int  # of a group; the last may be smaller
    pitch: int  # of a sheet, in elements


class Term(NamedTuple):
    """`(x - center) @ sheet` within each group. `center` and `sheet` are float64."""

    x: Stored
    center: int
    sheet: int


@device_function
def _place(shape: Shape) -> tuple[int, int, int, int]:
    """This thread's column, the start and size of that column's group, and its number there."""
    thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
    number, column = thread // shape.pitch, thread % shape.pitch
    start = column - column % shape.size
    return column, start, min(shape.size, shape.width - start), number


@functools.cache
def cross_kernel(real: type) -> Kernel:
    """For each chunk of rows, a sheet of `(x - center).T @ dy`, and below it `dy.sum(0)`.

    With no `center`, it takes the first row of `x`, and `x - center` for `dy` too.
    """

    @device_function
    def at(matrix: Stored, row: int, column: int) -> float:
        return np.float64(pointer(matrix.address + row * matrix.pitch, real)[column])

    @kernel(threads=THREADS, overlaps=True)
    def cross_columns(shape: Shape, x: Stored, center: int, dy: Stored, chunks: int) -> None:
        column, start, size, number = _place(shape)
        shifts, sums = cuda.local.array(RUN, np.float64), cuda.local.array(RUN, np.float64)
        first, chunk, total = RUN * number, cuda.blockIdx.y, 0.0
        ptx.await_predecessor()
        if column >= shape.width or first >= size:
            return
        for i in unroll(RUN):
            other = start + min(first + i, size - 1)
            shifts[i] = pointer(center, np.float64)[other] if center else at(x, 0, other)
            sums[i] = 0.0
        shift, count = 0.0 if center else at(x, 0, column), cuda.gridDim.y
        for row in range(shape.rows * chunk // count, shape.rows * (chunk + 1) // count):
            value = at(dy, row, column) - shift
            total += value
            for i in unroll(RUN):
                sums[i] += (at(x, row, start + min(first + i, size - 1)) - shifts[i]) * value
        sheet = pointer(chunks + 8 * chunk * (shape.size + 1) * shape.pitch, np.float64)
        for i in unroll(RUN):
            if first + i < size:
                sheet[(first + i) * shape.pitch + column] = sums[i]
        if first == 0:
            sheet[shape.size * shape.pitch + column] = total

    return cross_columns


@functools.cache
def mix_kernel(real: type) -> Kernel:
    """`out` is the sum of the first `count` of `terms`, and of `bias` unless its address is 0."""

    @kernel(threads=THREADS, overlaps=True)
    def mix_columns(
        shape: Shape, terms: tuple[Term, Term], count: int, bias: int, out: Stored
    ) -> None:
        column, start, size, number = _place(shape)
        sums, top, inside = cuda.local.array(RUN, np.float64), RUN * number, column < shape.width
        ptx.await_predecessor()
        if top >= shape.rows:
            return
        for r in unroll(RUN):
            sums[r] = pointer(bias, real)[column] if bias and inside else real(0)
        for n in range(count if inside else 0):
            x, centers, sheet = terms[1] if n else terms[0]
            for i in range(size):
                center = pointer(centers, np.float64)[start + i]
                factor = pointer(sheet, np.float64)[i * shape.pitch + column]
                for r in unroll(RUN):
                    row = pointer(x.address + min(top + r, shape.rows - 1) * x.pitch, real)
                    sums[r] += (np.float64(row[start + i]) - center) * factor
        for r in unroll(RUN):
            if top + r < shape.rows:
                pointer(out.address + (top + r) * out.pitch, real)[column] = real(sums[r])

    return mix_columns
