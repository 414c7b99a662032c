"""The sum of two matrices, and the sums of one's columns."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import pointer, unroll
from fastnn.cuda.kernels import gemm, walk
from fastnn.cuda.kernels.down_columns import Mail, summation
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.walk import THREADS, Walk


@functools.cache
def add_kernel(left: Form, right: Form, target: Form) -> Kernel:
    read_left = gemm.reader(left, 4)
    read_right = gemm.reader(right, 4)
    write = gemm.writer(target, 4)
    added = tabulated(4, lambda j, pair: pair[0][j] + pair[1][j])

    @device_function
    def fetch(job: Any, row: int, column: int) -> Any:
        return read_left(job[0], row, column), read_right(job[1], row, column)

    emit = device_function(lambda job, pair, row, column: write(job[2], row, column, added(pair)))
    apply = walk.traversal(target.real, 4, fetch, emit)

    @kernel(threads=THREADS, blocks=1, overlaps=True)
    def add_matrices(where: Walk, a: Stored, b: Stored, out: Stored) -> None:
        ptx.await_predecessor()
        apply(where, (a, b, out))

    return add_matrices


@functools.cache
def column_sums_kernel(source: Form, vector: int) -> Kernel:
    real = source.real

    @device_function
    def add(args: Any, values: Any, row: int, column: int) -> None:
        for j in unroll(vector):
            args[1][0, j] += np.float64(values[j])

    total = summation(real, vector, gemm.reader(source, vector), add, np.float64, for_all=False)

    @kernel(threads=THREADS, blocks=1, overlaps=True)
    def sum_columns(where: Walk, x: Stored, out: int, mail: Mail) -> None:
        ptx.await_predecessor()
        channel, (column_sum, _) = walk.owned_channel(where), total(where, mail, x)
        if channel >= 0 and walk.leads():
            pointer(out, real)[channel] = real(column_sum)

    return sum_columns
