"""Raw memory for kernels: pointers carry no reference counts, shapes or checks.

On the host a pointer is its address, and 0 stands for an array that is not there.
"""

import ctypes
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils, errors
from numba.extending import intrinsic

from fastnn.compiler.cpu import structs
from fastnn.compiler.cpu import vector_ir as v
from fastnn.compiler.cpu.host import CACHE_LINE
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I64, Builder, Value
from fastnn.compiler.jit import formula

Reals = Annotated[Any, "real"]  # in the dtype that the kernel is compiled for
Doubles = Annotated[Any, np.float64]
Words = Annotated[Any, np.int64]


class Matrix(NamedTuple):
    """Contiguous rows, `pitch` elements apart. With a pitch of 0, every row is the same one."""

    data: Reals
    pitch: int


class DoubleMatrix(NamedTuple):
    data: Doubles
    pitch: int


class Strided(NamedTuple):
    """A matrix in any layout, with strides in elements."""

    data: Reals
    down: int
    across: int


class Views(NamedTuple):
    """A `Strided` for each part, `pitch` of them apart, which one step writes for a later one."""

    data: Annotated[Any, Strided]
    pitch: int


NO_VIEWS = Views(0, 0)
ABSENT = Matrix(0, 0)
_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = 8 * structs.DATA


def address(array: np.ndarray | None) -> int:
    """`array.ctypes.data`, but quicker."""
    return 0 if array is None else _pointer_at(id(array) + _DATA_FIELD).value


def aligned_zeros(size: int, dtype: np.dtype) -> np.ndarray:
    """Zeros that start a cache line, and share their last one with nothing else."""
    raw = np.zeros(size * dtype.itemsize + 2 * CACHE_LINE, np.uint8)
    start = -address(raw) % CACHE_LINE
    return raw[start : start + size * dtype.itemsize].view(dtype)


@intrinsic
def advance(_: Context, pointer: Type, count: Type) -> Typed:
    """`pointer + count`, in elements."""
    return pointer(pointer, types.int64), lambda ctx, b, sig, args: b.gep(args[0], [args[1]])


@intrinsic
def present(_: Context, pointer: Type) -> Typed:
    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        return b.icmp_unsigned("!=", b.ptrtoint(args[0], I64), I64(0))

    return types.boolean(pointer), emit


def _cast(b: Builder, location: Value, pointer: Any) -> Value:
    return (b.inttoptr if location.type == I64 else b.bitcast)(location, pointer)


@intrinsic
def pointer_like(_: Context, like: Type, location: Type) -> Typed:
    """An address, or any pointer, as a pointer of the type of `like`."""
    return like(like, types.unliteral(location)), lambda ctx, b, sig, a: _cast(b, a[1], a[0].type)


@intrinsic
def pointer_to(_: Context, number: Type, location: Type) -> Typed:
    """An address as a pointer to a number type, such as `np.uint8`."""
    pointer = types.CPointer(number.instance_type)
    return pointer(number, location), lambda ctx, b, sig, a: _cast(
        b, a[1], ctx.get_value_type(pointer)
    )


@intrinsic(prefer_literal=True)
def changed(_: Context, record: Type, field: Type, value: Type) -> Typed:
    """`record._replace`, which Numba lacks, for one field whose name is a constant."""
    if not isinstance(field, types.StringLiteral):
        raise errors.RequireLiteralValue(field)
    index = record.fields.index(field.literal_value)
    signature = record(record, field, record[index])
    return signature, lambda ctx, b, sig, args: b.insert_value(args[0], args[2], index)


def _prefetcher(write: bool) -> Any:
    @intrinsic
    def hint(_: Context, pointer: Type, index: Type) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            v.prefetch(b, b.gep(args[0], [args[1]]), write)
            return ctx.get_dummy_value()

        return types.void(pointer, types.int64), emit

    return hint


prefetch, prefetch_to_write = _prefetcher(write=False), _prefetcher(write=True)


@intrinsic
def copy(_: Context, source: Type, target: Type, count: Type) -> Typed:
    """The C library's memcpy, of `count` elements."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        cgutils.raw_memcpy(b, args[1], args[0], args[2], source.dtype.bitwidth // 8)
        return ctx.get_dummy_value()

    return types.void(source, target, types.int64), emit


@formula
def row(matrix: Matrix | DoubleMatrix, index: int) -> Any:
    return advance(matrix.data, index * matrix.pitch)


@formula
def copy_run(source: Any, stride: int, target: Reals, count: int) -> None:
    """Converts `count` numbers that lie `stride` apart to the target's type."""
    if stride == 1:  # on its own, so that it vectorizes
        for j in range(count):
            target[j] = source[j]
    else:
        for j in range(count):
            target[j] = source[j * stride]
