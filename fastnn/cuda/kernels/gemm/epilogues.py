"""What becomes of a product's values while they are still on chip."""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, int32, pointer, unroll
from fastnn.cuda.kernels.gemm.operands import Form, Stored, reader, writer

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

    Where `fetch` reads a matrix, `prefetch(arguments, row, column)` starts to bring a patch's width
    of it into the cache. A kernel may call it before it multiplies.
    """

    Arguments: Any  # a named tuple of kernel parameters
    fetch: DeviceFunction
    emit: DeviceFunction
    prefetch: DeviceFunction = device_function(lambda arguments, row, column: None)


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
def accumulate(real: Any) -> Epilogue:
    """Adds the result to a plain matrix. An `Output` has no bias here."""
    read, write = reader(Form(real, 0), 4), writer(Form(real, 0), 4)
    added = tabulated(4, lambda i, terms: terms[0][i] + terms[1][i])

    @device_function
    def emit(out: Output, earlier: Any, row: int, column: int, values: Any) -> None:
        write(out.stored, row, column, added((values, earlier)))

    fetch = device_function(lambda out, row, column: read(out.stored, row, column))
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
def patch_finisher(epilogue: Epilogue, patches: int, downward: bool) -> DeviceFunction:
    """`finish(arguments, sums, staging, corner, ends)` emits a warp's column or row of patches.

    `corner` is their first row and column, and `ends` are the first ones past the result. In the
    layout of `mma`, a lane has two adjacent columns of every eight. The trip through `staging`
    gives it four, and gives each row to adjacent lanes.

    All patches share one copy of the epilogue's code. A copy for each would run only once, and
    so at the speed that instructions come from memory.
    """
    fetch, emit = epilogue.fetch, epilogue.emit
    down, across = (PATCH_ROWS, 0) if downward else (0, PATCH_COLUMNS)

    def fetch_row(i: int, at: Any) -> Any:
        arguments, row, column, rows = at
        return fetch(arguments, min(row + 4 * i, rows - 1), column)

    def load_row(i: int, at: Any) -> Any:
        staging, row, column = at
        return _load_four(staging + _place(row + 4 * i, column))

    def emit_row(i: int, at: Any) -> None:
        arguments, fetched, row, column, values, rows = at
        if row + 4 * i < rows:
            emit(arguments, fetched[i], row + 4 * i, column, values[i])

    fetch_rows, load_rows, emit_rows = (tabulated(4, f) for f in (fetch_row, load_row, emit_row))

    @device_function
    def put(sums: Any, bit: int, staging: int) -> None:
        """Registers cannot be indexed, so each patch has its own stores, and its own `bit`."""
        lane = cuda.threadIdx.x & 31
        for p in unroll(patches):
            if bit >> p & 1:
                for i in unroll(PATCH_VALUES // 2):
                    pair = _place((lane >> 2) + 8 * (i & 1), 8 * (i >> 1) + 2 * (lane & 3))
                    first = p * PATCH_VALUES + 2 * i
                    _store_pair(staging + pair, sums[first], sums[first + 1])

    @device_function
    def finish(arguments: Any, sums: Any, staging: int, corner: Any, ends: Any) -> None:
        lane, (top, left), (rows, columns) = cuda.threadIdx.x & 31, corner, ends
        my_row, my_column, bit = lane >> 3, (lane & 7) * 4, int32(1)
        while (bit < 1 << patches) & (top < rows) & (left < columns):
            row, column = top + my_row, left + my_column
            fetched = fetch_rows((arguments, row, min(column, (columns - 1) & -4), rows))
            cuda.syncwarp()  # the last patch has been read
            put(sums, bit, staging)
            cuda.syncwarp()
            values = load_rows((staging, my_row, my_column))
            emit_rows((arguments, fetched, row, column, values, rows if column < columns else 0))
            bit, top, left = ptx.opaque(bit << 1), top + down, left + across

    return finish
