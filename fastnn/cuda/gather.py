"""Moves batches between a `Feed` and a program's matrices, for a whole window in one launch."""

import functools
from typing import Any

import numpy as np

from fastnn.cuda import gemm, ptx, table
from fastnn.cuda.device import Device
from fastnn.cuda.gemm import Form, Operand, Stored
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.reductions import log2, power_of_two
from fastnn.cuda.table import Window
from fastnn.cuda.toolchain import DeviceFunction, cuda, device_function, pointer, tabulated

_THREADS = 256
_QUADS = 4  # of columns, that a thread should move, so that finding a row's address pays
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
        address, step, _, left = args
        return pointer(address + j * step, real)[0] if j < left else real(0)

    def converted(j: int, args: Any) -> Any:
        address, step, kind, left = args
        return read_any(address + j * step, kind) if j < left else real(0)

    read_usual, read_converted = tabulated(4, usual), tabulated(4, converted)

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
        row = thread >> lane_bits
        while row < count:
            column = 4 * (thread & ((1 << lane_bits) - 1))
            while column < width:
                place = starts[row] + column * step, step, kind, width - column
                values = read_usual(place) if kind == native else read_converted(place)
                write(out, cuda.blockIdx.y * rows + first + row, column, values)
                column += 4 << lane_bits
            row += _THREADS >> lane_bits

    return gather_rows


@functools.cache
def scatter_kernel(real: type) -> Kernel:
    size = np.dtype(real).itemsize

    @kernel(threads=_THREADS, overlaps=True)
    def scatter_rows(window: Window, x: Stored, rows: int, width: int, lane_bits: int) -> None:
        thread, step = cuda.threadIdx.x, cuda.blockIdx.y
        row = (cuda.blockIdx.x * _THREADS + thread) >> lane_bits
        ptx.await_predecessor()
        if row < rows:
            position = table.start_of(table.batch_of(window, step)) + row
            source = pointer(x.address + (step * rows + row) * x.pitch, real)
            target = pointer(table.out_of(window.feed) + position * width * size, real)
            column = thread & ((1 << lane_bits) - 1)
            while column < width:
                target[column] = source[column]
                column += 1 << lane_bits

    return scatter_rows


def gather(device: Device, window: Window, source: str, rows: int, out: Operand) -> None:
    """Loads each step's batch into its own `rows` rows of `out`, with zeros up to 4 columns."""
    quads = -(-out.columns // 4)
    lanes = min(power_of_two(quads), _THREADS)
    plenty = rows * window.count * lanes >= 2 * device.processors * _THREADS * _QUADS
    band = min(_THREADS // lanes * (_QUADS if plenty and quads <= lanes else 1), _THREADS)
    arguments = table.SOURCES.index(source), out.stored, rows, out.columns, band, log2(lanes)
    device.launch(gather_kernel(out.form), (-(-rows // band), window.count), window, *arguments)


def scatter(device: Device, window: Window, rows: int, x: Operand) -> None:
    """Stores each step's `rows` rows of the plain matrix `x` in the feed's `out`."""
    lanes = min(power_of_two(-(-x.columns // 4)), _THREADS)
    grid = -(-rows * lanes // _THREADS), window.count
    device.launch(scatter_kernel(x.form.real), grid, window, x.stored, rows, x.columns, log2(lanes))
