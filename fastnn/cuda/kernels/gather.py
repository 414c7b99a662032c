"""Moves batches between a `Feed` and a program's matrices. One launch loads a whole window."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, unroll
from fastnn.cuda.kernels import gemm, table
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.kernels.within_block import log2, power_of_two
from fastnn.cuda.runtime.device import Device

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 4  # few, so that each has many rows and finds their addresses together
_DEPTH = 4  # rows that a thread has on their way at once
_DTYPES = tuple(np.dtype(name).type for name in "f4 f8 i8 i4 u1 i1 i2 u2 u4 u8".split())


def _converter(real: type, dtypes: tuple[type, ...]) -> DeviceFunction:
    """`read(address, kind)` gives one element of any of `dtypes`, as a `real`."""
    dtype, code = dtypes[0], table.kind_code(dtypes[0])
    if len(dtypes) == 1:
        return device_function(lambda address, kind: real(pointer(address, dtype)[0]))
    other = _converter(real, dtypes[1:])
    return device_function(
        lambda address, kind: (
            real(pointer(address, dtype)[0]) if kind == code else other(address, kind)
        )
    )


@functools.cache
def gather_kernel(form: Form) -> Kernel:
    real, write = form.real, gemm.writer(form, 4)
    read_any, native = _converter(real, _DTYPES), table.kind_code(real)

    def usual(j: int, args: Any) -> Any:
        address, step, left = args
        return pointer(address + j * step, real)[0] if j < left else real(0)

    def converted(j: int, args: Any) -> Any:
        address, step, kind, left = args
        return read_any(address + j * step, kind) if j < left else real(0)

    read_usual, read_converted = tabulated(4, usual), tabulated(4, converted)

    def usual_row(i: int, args: Any) -> Any:
        starts, row, apart, last, column, step, width = args
        address = starts[min(row + i * apart, last)] + column * step
        return read_usual((address, step, width - column))

    read_rows = tabulated(_DEPTH, usual_row)

    @kernel(threads=_THREADS, overlaps=True)
    def gather_rows(
        window: Window, source: int, out: Stored, rows: int, width: int, band: int, lane_bits: int
    ) -> None:
        """A block takes a band of one step's rows; `2**lane_bits` of its threads share a row."""
        starts = cuda.shared.array(_THREADS, np.int64)
        thread, first = cuda.threadIdx.x, cuda.blockIdx.x * band
        count = min(band, rows - first)
        ptx.await_predecessor()
        if thread < count:
            batch = table.batch_of(window, cuda.blockIdx.y)
            starts[thread] = table.row_address(window.feed, source, batch, first + thread)
        step, kind = table.columns_of(window.feed, source)
        cuda.syncthreads()
        row, apart = thread >> lane_bits, _THREADS >> lane_bits
        while row < count:
            column = 4 * (thread & ((1 << lane_bits) - 1))
            while column < width:
                target = cuda.blockIdx.y * rows + first + row
                if kind == native:
                    fetched = read_rows((starts, row, apart, count - 1, column, step, width))
                    for i in unroll(_DEPTH):
                        if row + i * apart < count:
                            write(out, target + i * apart, column, fetched[i])
                else:
                    other = row
                    while other < min(row + _DEPTH * apart, count):
                        place = starts[other] + column * step, step, kind, width - column
                        write(out, target + other - row, column, read_converted(place))
                        other += apart
                column += 4 << lane_bits
            row += _DEPTH * apart

    return gather_rows


@functools.cache
def scatter_kernel(form: Form) -> Kernel:
    real, read, size = form.real, gemm.reader(form, 4), np.dtype(form.real).itemsize

    @kernel(threads=_THREADS, overlaps=True)
    def scatter_rows(
        window: Window, x: Stored, rows: int, width: int, first: int, stride: int, lane_bits: int
    ) -> None:
        row = (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x) >> lane_bits
        ptx.await_predecessor()
        if row < rows:
            offset = (table.start_of(window.batches) + row) * table.out_pitch_of(window.feed)
            target = pointer(table.out_of(window.feed) + offset + first * size, real)
            column = 4 * (cuda.threadIdx.x & ((1 << lane_bits) - 1))
            while column < width:
                values = read(x, row, column)
                for j in unroll(4):
                    if column + j < width:
                        target[(column + j) * stride] = values[j]
                column += 4 << lane_bits

    return scatter_rows


def gather(device: Device, window: Window, source: str, rows: int, out: Operand) -> None:
    """Loads each step's batch into its own `rows` rows of `out`, with zeros up to 4 columns."""
    quads = -(-out.columns // 4)
    lanes = min(power_of_two(quads), _THREADS)
    most = power_of_two(rows * window.count // (_BLOCKS_PER_PROCESSOR * device.processors) + 1) // 2
    band = min(max(most, _THREADS // lanes), _THREADS)
    arguments = table.SOURCES.index(source), out.stored, rows, out.columns, band, log2(lanes)
    device.launch(gather_kernel(out.form), (-(-rows // band), window.count), window, *arguments)


def scatter(device: Device, window: Window, x: Operand, column: int, stride: int) -> None:
    """Stores `x` in the rows of the window's first step in the feed's `out`, as `Store` says."""
    lanes = min(power_of_two(-(-x.columns // 4)), _THREADS)
    arguments = x.stored, x.rows, x.columns, column, stride, log2(lanes)
    device.launch(scatter_kernel(x.form), -(-x.rows * lanes // _THREADS), window, *arguments)
