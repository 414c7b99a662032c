"""The two innermost routines of a matrix product, generated for the host's registers.

The microkernel keeps a tile of C in registers. For each k it loads one row of B's panel and
broadcasts one column of A, so A may have any strides and its transpose costs nothing.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastnn.cpu import vector_ir as v
from fastnn.cpu.host import UNIT
from fastnn.cpu.simd import Context, Type, Typed
from fastnn.cpu.vector_ir import I64, Builder, Value

VECTORS = UNIT.registers // 8  # across a full panel of B: 6 x 4 tiles with 32 registers, or 6 x 2
_MAX_HEIGHT = 8  # each row of A takes a general register
_IN_FLIGHT = 6  # with fewer independent sums, a tile waits on the latency of the multiply-add


def heights(vectors: int) -> list[int]:
    """The tiles for a panel this wide, tallest first. The short ones are for the last rows."""
    tallest = min(_MAX_HEIGHT, (UNIT.registers - vectors - 2) // vectors)
    return [tallest] + [height for height in (4, 2) if height * vectors >= _IN_FLIGHT]


class _Operands(NamedTuple):
    """`C[:m, :n] = A[:m, :k] @ B[:k, :n] + D[:m, :n]`, where D is C, a bias row or zeros."""

    m: Value
    n: Value
    k: Value
    a: Value
    a_down: Value
    a_across: Value
    b: Value
    b_pitch: Value
    c: Value
    c_pitch: Value
    d: Value
    d_pitch: Value


def _emit_tile(b: Builder, o: _Operands, top: Value, height: int, vectors: int) -> None:
    lanes = v.lanes_of(o.c.type.pointee)
    register = ir.VectorType(o.c.type.pointee, lanes)
    counts = [None] * (vectors - 1) + [b.sub(o.n, I64((vectors - 1) * lanes))]

    def at(base: Value, index: Value, pitch: Value, vector: int = 0) -> Value:
        return b.gep(base, [b.add(b.mul(index, pitch), I64(vector * lanes))])

    # Rows past the end repeat the last one, so that one tile serves several heights.
    last = b.sub(o.m, I64(1))
    rows = [v.call(b, "llvm.smin.i64", I64, b.add(top, I64(i)), last) for i in range(height)]
    a_rows = [at(o.a, row, o.a_down) for row in rows]
    sums = [[cgutils.alloca_once_value(b, register(None)) for _ in counts] for _ in rows]
    for row in rows:
        for j in range(0, vectors, 64 // UNIT.size):
            v.prefetch(b, at(o.c, row, o.c_pitch, j), write=True)
    with cgutils.for_range(b, o.k) as loop:
        right = [
            v.load(b, at(o.b, loop.index, o.b_pitch, j), lanes, n) for j, n in enumerate(counts)
        ]
        for a_row, row_sums in zip(a_rows, sums):
            left = v.splat(b, b.load(at(a_row, loop.index, o.a_across)), lanes)
            for vector, total in zip(right, row_sums):
                name = f"llvm.fmuladd.{v.suffix(register)}"
                b.store(v.call(b, name, register, left, vector, b.load(total)), total)
    for j, count in enumerate(counts):
        # All loads come before the stores, or a repeated row would be added to twice.
        addends = [v.load(b, at(o.d, row, o.d_pitch, j), lanes, count) for row in rows]
        for row, row_sums, addend in zip(rows, sums, addends):
            v.store(b, at(o.c, row, o.c_pitch, j), b.fadd(b.load(row_sums[j]), addend), count)


def _emit_rows(b: Builder, o: _Operands, options: list[int], top: Value, vectors: int) -> None:
    """The shortest of the tiles that covers the rows from `top`, or else the tallest."""
    height, *shorter = options
    if not shorter:
        _emit_tile(b, o, top, height, vectors)
        return
    with b.if_else(b.icmp_signed(">", b.sub(o.m, top), I64(shorter[0]))) as (tall, short):
        with tall:
            _emit_tile(b, o, top, height, vectors)
        with short:
            _emit_rows(b, o, shorter, top, vectors)


@intrinsic
def multiply_panel(
    _: Context, m: Type, n: Type, k: Type, left: Type, right: Type, c: Type, d: Type
) -> Typed:
    """Runs the tiles down one panel of B. `left` is a `Strided`, the rest each a `Matrix`."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        o = _Operands(*args[:3], *(field for x in args[3:] for field in cgutils.unpack_tuple(b, x)))
        lanes = I64(v.lanes_of(o.c.type.pointee))
        width = b.udiv(b.add(o.n, b.sub(lanes, I64(1))), lanes)
        for vectors in range(1, VECTORS + 1):
            options = heights(vectors)
            with (
                b.if_then(b.icmp_signed("==", width, I64(vectors))),
                cgutils.for_range_slice(b, I64(0), o.m, I64(options[0])) as (top, _count),
            ):
                _emit_rows(b, o, options, top, vectors)
        return ctx.get_dummy_value()

    return types.void(m, n, k, left, right, c, d), emit


@intrinsic
def transpose_square(
    _: Context, source: Type, pitch: Type, rows: Type, columns: Type, out: Type, out_pitch: Type
) -> Typed:
    """Transposes up to a register's worth of rows and columns, and writes the whole square."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        source, pitch, rows, columns, out, out_pitch = args
        lanes, last = v.lanes_of(source.type.pointee), b.sub(rows, I64(1))
        indices = [v.call(b, "llvm.smin.i64", I64, I64(i), last) for i in range(lanes)]
        square = [v.load(b, b.gep(source, [b.mul(i, pitch)]), lanes, columns) for i in indices]
        for i, vector in enumerate(v.transpose(b, square)):
            v.store(b, b.gep(out, [b.mul(I64(i), out_pitch)]), vector)
        return ctx.get_dummy_value()

    word = types.int64
    return types.void(source, word, word, word, out, word), emit
