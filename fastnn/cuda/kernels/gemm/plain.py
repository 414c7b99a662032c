"""The product without tensor cores, for float64, Turing, float32 on GeForce, and thin matrices.

Each thread sums four columns of a few rows in registers. Indices have 64 bits, and the operands
need no alignment.
"""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, shared_memory, unroll
from fastnn.cuda.kernels.gemm.epilogues import Epilogue
from fastnn.cuda.kernels.gemm.operands import Operand, Stored, run_reader
from fastnn.cuda.kernels.gemm.tiling import Orientation, Tile, Work, locate
from fastnn.cuda.runtime.device import Device

_THREADS = 256


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    chosen = product_kernel(
        tile, a.form.real, Orientation(not a.transposed, b.transposed), epilogue
    )
    device.launch(chosen, work.units, a.stored, b.stored, work, out)


@functools.cache
def product_kernel(tile: Tile, real: Any, orientation: Orientation, epilogue: Epilogue) -> Kernel:
    columns, depth, rows = tile
    count, row_threads = rows * columns // _THREADS, columns // 4
    my_rows = count // 4
    itemsize = np.dtype(real).itemsize
    read_a, put_a, load_rows = _mover(real, rows, depth, orientation.a_along_k, my_rows)
    read_b, put_b, load_columns = _mover(real, columns, depth, orientation.b_along_k, 4)
    blocks = 8 // itemsize  # where registers allow, one block multiplies while another waits
    shared = depth * (rows + columns) * itemsize
    Arguments: Any = epilogue.Arguments
    fetch, emit = epilogue.fetch, epilogue.emit

    @device_function
    def add_step(sums: Any, a: int, row: int, b: int, column: int) -> None:
        # A sum of short sums: one long float32 sum would be several times less accurate.
        partial = cuda.local.array(count, real)
        for i in unroll(count):
            partial[i] = sums[i] if itemsize == 8 else real(0)
        for k in unroll(depth):
            left, right = load_rows(a, row, k), load_columns(b, column, k)
            for i in unroll(count):
                partial[i] += left[i >> 2] * right[i & 3]
        for i in unroll(count):
            sums[i] = partial[i] if itemsize == 8 else sums[i] + partial[i]

    @kernel(_THREADS, blocks=blocks, shared=shared, overlaps=True, quick_division=True)
    def product_plain(a: Stored, b: Stored, work: Work, arguments: Arguments) -> None:
        row_tile, column_tile, part = locate(work, cuda.blockIdx.x)
        row, column = row_tile * rows, column_tile * columns
        thread = cuda.threadIdx.x & _THREADS - 1
        my_row, my_column = thread // row_threads * my_rows, thread % row_threads * 4
        a_step, b_step = shared_memory(), shared_memory() + depth * rows * itemsize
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
            add_step(sums, a_step, my_row, b_step, my_column)
            cuda.syncthreads()

        row, column = row + my_row, column + my_column
        for i in unroll(my_rows):
            if row + i < work.m and column < work.emitted:
                values = sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]
                below = part * work.m + row + i
                emit(arguments, fetch(arguments, below, column), below, column, values)

    return product_plain


def _mover(
    real: Any, width: int, depth: int, along_k: bool, taken: int
) -> tuple[DeviceFunction, ...]:
    """Three functions that take a step of one operand from memory to the threads that multiply.

    `read` gives a thread's share, in runs of four. `put` stores that in shared memory, with a row
    for each K. `load(step, across, k)` gives `taken` adjacent values of such a row.
    """
    itemsize, runs = np.dtype(real).itemsize, width * depth // 4
    turns, per_row = -(-runs // _THREADS), (depth if along_k else width) // 4
    read_run, piece = run_reader(real, 4), min(taken, 4)
    store_one, store_run = ptx.storer(real, 1, "shared"), ptx.storer(real, 4, "shared")
    load_piece = ptx.loader(real, piece, "shared")

    @device_function
    def place(across: int, k: int) -> int:
        # Runs along K go down a column, and the swizzle spreads a warp's over the banks.
        swizzled = (
            across ^ (k * (32 // depth)) & (width - 1) & -(128 // depth) if along_k else across
        )
        return (k * width + swizzled) * itemsize

    @device_function
    def run_of(turn: int) -> tuple[int, int]:
        """If there are fewer runs than threads, some are moved twice."""
        index = turn * _THREADS + (cuda.threadIdx.x & _THREADS - 1) & runs - 1
        y, x = index // per_row, index % per_row * 4
        return (y, x) if along_k else (x, y)

    def read(turn: int, at: tuple[Stored, int, int, int, int]) -> Any:
        stored, first, extent, start, end = at
        across, k = run_of(turn)
        across, k = first + across, start + k
        row, rows, column, columns = (
            (across, extent, k, end) if along_k else (k, end, across, extent)
        )
        address = stored.address + row * stored.pitch + column * itemsize
        return read_run(address, itemsize, columns - column if row < rows else 0)

    @device_function
    def put(step: int, values: Any) -> None:
        for turn in unroll(turns):
            across, k = run_of(turn)
            if along_k:
                for i in unroll(4):
                    store_one(step + place(across, k + i), values[turn][i])
            else:
                store_run(step + place(across, k), values[turn])

    def one_piece(step: int, across: int, k: int) -> Any:
        return load_piece(step + place(across, k))

    def two_pieces(step: int, across: int, k: int) -> Any:
        return load_piece(step + place(across, k)) + load_piece(step + place(across + 4, k))

    return tabulated(turns, read), put, device_function(two_pieces if taken == 8 else one_piece)
