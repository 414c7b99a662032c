"""What becomes of a product's values while they are still on chip."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import ptx
from fastnn.cuda.gemm.operands import Form, Stored, writer
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    pointer,
    tabulated,
    unroll,
)

# A warp hands over its tensor-core sums by patches, through shared memory of its own.
PATCH_ROWS, PATCH_COLUMNS = 16, 32
PATCH_BYTES = 4 * PATCH_ROWS * PATCH_COLUMNS
PATCH_VALUES = PATCH_ROWS * PATCH_COLUMNS // 32  # in each lane

_store_pair, _load_four = ptx.storer(np.float32, 2, "shared"), ptx.loader(np.float32, 4, "shared")


class Epilogue(NamedTuple):
    """Two device functions that each kernel calls for every four adjacent values of the product.

    `fetch(arguments, row, column)` loads what they need, ahead of time. With its result,
    `emit(arguments, fetched, row, column, values)` stores whatever it makes of them. `column` is a
    multiple of 4, and values past the last column are 0.
    """

    Arguments: Any  # a named tuple of kernel parameters
    fetch: DeviceFunction
    emit: DeviceFunction


class Output(NamedTuple):
    """The arguments of `store`. The rows and the bias have room for whole groups of four."""

    stored: Stored
    bias: int = 0  # an address, or 0 for none


class RaggedOutput(NamedTuple):
    """The arguments of `store_ragged`: a contiguous matrix at any address."""

    address: int
    columns: int
    bias: int = 0


@functools.cache
def store(form: Form) -> Epilogue:
    """Adds a bias, and stores the result in a form that another product may read."""
    real, write = form.real, writer(form, 4)
    bias_of = tabulated(4, lambda i, at: pointer(at[0], real)[at[1] + i])
    added = tabulated(4, lambda i, terms: terms[0][i] + terms[1][i])

    @device_function
    def fetch(out: Output, row: int, column: int) -> Any:
        return bias_of((out.bias, column)) if out.bias else (real(0), real(0), real(0), real(0))

    @device_function
    def emit(out: Output, bias: Any, row: int, column: int, values: Any) -> None:
        write(out.stored, row, column, added((values, bias)))

    return Epilogue(Output, fetch, emit)


@functools.cache
def store_ragged(real: Any) -> Epilogue:
    """Adds a bias, and stores the values one by one, since their rows are not aligned."""

    @device_function
    def fetch(out: RaggedOutput, row: int, column: int) -> int:
        return out.columns - column

    @device_function
    def emit(out: RaggedOutput, left: int, row: int, column: int, values: Any) -> None:
        for i in unroll(4):
            if i < left:
                bias = pointer(out.bias, real)[column + i] if out.bias else real(0)
                pointer(out.address, real)[row * out.columns + column + i] = values[i] + bias

    return Epilogue(RaggedOutput, fetch, emit)


@device_function
def _place(row: int, column: int) -> int:
    """Swizzled, so that neither the pairs going in nor the rows coming out share a bank."""
    return 4 * (row * PATCH_COLUMNS + (column ^ (row & 3) << 3))


@functools.cache
def patch_finisher(epilogue: Epilogue) -> DeviceFunction:
    """`finish(arguments, sums, first, staging, corner, ends)` emits the patch at `sums[first:]`.

    `corner` is its first row and column, and `ends` are the first ones past the result. In the
    layout of `mma`, a lane has two adjacent columns of every eight. The trip through `staging`
    gives it four, and gives each row to adjacent lanes.
    """
    _, fetch, emit = epilogue

    def fetch_row(i: int, at: Any) -> Any:
        arguments, row, column, rows = at
        return fetch(arguments, min(row + 4 * i, rows - 1), column)

    def load_row(i: int, at: Any) -> Any:
        staging, row, column = at
        return _load_four(staging + _place(row + 4 * i, column))

    fetch_rows, load_rows = tabulated(4, fetch_row), tabulated(4, load_row)

    @device_function
    def finish(arguments: Any, sums: Any, first: int, staging: int, corner: Any, ends: Any) -> None:
        lane, (rows, columns) = cuda.threadIdx.x & 31, ends
        my_row, my_column = lane >> 3, (lane & 7) * 4
        row, column = corner[0] + my_row, corner[1] + my_column
        fetched = fetch_rows((arguments, row, min(column, (columns - 1) & -4), rows))
        cuda.syncwarp()  # the last patch has been read
        for i in unroll(PATCH_VALUES // 2):
            pair = _place((lane >> 2) + 8 * (i & 1), 8 * (i >> 1) + 2 * (lane & 3))
            _store_pair(staging + pair, sums[first + 2 * i], sums[first + 2 * i + 1])
        cuda.syncwarp()
        values = load_rows((staging, my_row, my_column))
        for i in unroll(4):
            if (row + 4 * i < rows) & (column < columns):
                emit(arguments, fetched[i], row + 4 * i, column, values[i])

    return finish
