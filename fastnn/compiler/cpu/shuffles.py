"""Intrinsics that move values between lanes, or gather a bit from each."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastnn.compiler.cpu import vector_ir as v
from fastnn.compiler.cpu.simd import Context, Type, Typed, Vector
from fastnn.compiler.cpu.vector_ir import I16, I64, Builder, Value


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


@intrinsic
def pairs_in_turn(_: Context, x: Vector, y: Vector) -> Typed:
    """Pairs of neighbouring lanes: those of `x`, and then those of `y`."""
    return x(x, x), lambda ctx, b, sig, args: v.round_to_pairs(b, *args)


@intrinsic
def pairs_zipped(_: Context, x: Vector, y: Vector) -> Typed:
    """Pairs of a lane of `x` and the same lane of `y`."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        halves = b.bitcast(v.round_to_pairs(b, *args), ir.VectorType(I16, 2 * x.lanes))
        order = [i // 2 + i % 2 * x.lanes for i in range(2 * x.lanes)]
        return b.bitcast(v.shuffle(b, halves, halves, order), args[0].type)

    return x(x, x), emit


@intrinsic
def nonzero_lanes(_: Context, x: Vector) -> Typed:
    """A bit for each lane that is not 0, and so for NaN too."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        flags = b.fcmp_unordered("!=", args[0], args[0].type(None))
        return b.zext(b.bitcast(flags, ir.IntType(x.lanes)), I64)

    return types.int64(x), emit


@intrinsic
def count_bits(_: Context, bits: Any) -> Typed:
    return bits(bits), lambda ctx, b, sig, args: v.call(b, "llvm.ctpop.i64", I64, args[0])
