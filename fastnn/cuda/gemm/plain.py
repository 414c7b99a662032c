"""The product without tensor cores, for float64, cards before Ampere, and thin matrices.

Each thread sums four columns of a few rows in registers. Indices have 64 bits, and the operands
need no alignment.
"""

import functools
from typing import Any

import numpy as np

from fastnn.cuda import ptx
from fastnn.cuda.device import Device
from fastnn.cuda.gemm.epilogues import Epilogue
from fastnn.cuda.gemm.operands import Operand, Stored
from fastnn.cuda.gemm.tiling import Layout, Tile, Work, locate
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    pointer,
    shared_memory,
    shared_pointer,
    tabulated,
    unroll,
)

_THREADS = 256
_PADDING = 4  # elements after each row in shared memory, which spread a column over the banks


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    chosen = product_kernel(tile, a.form.real, Layout(not a.transposed, b.transposed), epilogue)
    device.launch(chosen, work.units, a.stored, b.stored, work, out)


@functools.cache
def product_kernel(tile: Tile, real: Any, layout: Layout, epilogue: Epilogue) -> Kernel:
    columns, depth, rows = tile
    count, row_threads = rows * columns // _THREADS, columns // 4
    my_rows = count // 4
    itemsize = np.dtype(real).itemsize
    a_pitch, b_pitch = (rows + _PADDING) * itemsize, (columns + _PADDING) * itemsize
    read_a, put_a = _mover(real, rows, depth, layout.a_along_k)
    read_b, put_b = _mover(real, columns, depth, layout.b_along_k)
    load_rows, load_columns = ptx.loader(real, my_rows, "shared"), ptx.loader(real, 4, "shared")
    Arguments: Any = epilogue.Arguments
    _, fetch, emit = epilogue

    @device_function
    def add_step(sums: Any, a: int, b: int) -> None:
        # A sum of short sums: one long float32 sum would be several times less accurate.
        partial = cuda.local.array(count, real)
        for i in unroll(count):
            partial[i] = sums[i] if itemsize == 8 else real(0)
        for k in unroll(depth):
            left, right = load_rows(a + k * a_pitch), load_columns(b + k * b_pitch)
            for i in unroll(count):
                partial[i] += left[i >> 2] * right[i & 3]
        for i in unroll(count):
            sums[i] = partial[i] if itemsize == 8 else sums[i] + partial[i]

    @kernel(_THREADS, blocks=1, shared=depth * (a_pitch + b_pitch), overlaps=True)
    def product_plain(a: Stored, b: Stored, work: Work, arguments: Arguments) -> None:
        row_tile, column_tile, part = locate(work, cuda.blockIdx.x)
        row, column = row_tile * rows, column_tile * columns
        thread = cuda.threadIdx.x & _THREADS - 1
        my_row, my_column = thread // row_threads * my_rows, thread % row_threads * 4
        a_step, b_step = shared_memory(), shared_memory() + depth * a_pitch
        sums = cuda.local.array(count, real)
        for i in unroll(count):
            sums[i] = 0
        ptx.await_predecessor()

        k, end = part * work.span, min((part + 1) * work.span, work.k)
        a_next, b_next = read_a((a, row, work.m, k, end)), read_b((b, column, work.n, k, end))
        while k < end:
            put_a(a_step, a_next)
            put_b(b_step, b_next)
            cuda.syncthreads()
            k += depth  # the next step is on its way while this one is multiplied
            a_next, b_next = read_a((a, row, work.m, k, end)), read_b((b, column, work.n, k, end))
            add_step(sums, a_step + my_row * itemsize, b_step + my_column * itemsize)
            cuda.syncthreads()

        row, column = row + my_row, column + my_column
        for i in unroll(my_rows):
            if row + i < work.m and column < work.n:
                values = sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]
                below = part * work.m + row + i
                emit(arguments, fetch(arguments, below, column), below, column, values)

    return product_plain


def _mover(
    real: Any, width: int, depth: int, along_k: bool
) -> tuple[DeviceFunction, DeviceFunction]:
    """Functions that read a thread's share of an operand's step, and put it in shared memory."""
    turns, per_row = width * depth // _THREADS, depth if along_k else width

    @device_function
    def place(turn: int) -> tuple[int, int]:
        index = turn * _THREADS + (cuda.threadIdx.x & _THREADS - 1)
        y, x = index // per_row, index % per_row
        return (y, x) if along_k else (x, y)

    def read(turn: int, at: tuple[Stored, int, int, int, int]) -> Any:
        stored, first, extent, start, end = at
        across, k = place(turn)
        across, k = first + across, start + k
        row, column = (across, k) if along_k else (k, across)
        if (across < extent) & (k < end):
            return pointer(stored.address + row * stored.pitch, real)[column]
        return real(0)

    @device_function
    def put(step: int, values: Any) -> None:
        for turn in unroll(turns):
            across, k = place(turn)
            shared_pointer(step, real)[k * (width + _PADDING) + across] = values[turn]

    return tabulated(turns, read), put
