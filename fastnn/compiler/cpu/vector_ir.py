"""LLVM IR for whole and partial vectors, shared by the SIMD type and the microkernel."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastnn.compiler.cpu.host import UNIT

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
Builder = Any
Value = Any


def size_of(element: Any) -> int:
    return 4 if isinstance(element, ir.FloatType) else 8


def lanes_of(element: Any) -> int:
    """How many of `element` a register holds."""
    return UNIT.size // size_of(element)


def suffix(vector: Any) -> str:
    """A vector type as LLVM spells it in the name of an intrinsic."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


def call(b: Builder, name: str, result: Any, *args: Value) -> Value:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def shuffle(b: Builder, first: Value, second: Value, order: list[int]) -> Value:
    return b.shuffle_vector(first, second, ir.VectorType(I32, len(order))(order))


def splat(b: Builder, value: Value, lanes: int) -> Value:
    one = b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return shuffle(b, one, one, [0] * lanes)


def reduce(b: Builder, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """The lanes of a vector, combined half with half."""
    while half := value.type.count // 2:
        value = combine(*(shuffle(b, value, value, [*range(i, i + half)]) for i in (0, half)))
    return b.extract_element(value, I32(0))


def lane_sums(b: Builder, vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, as one vector. They share the shuffles."""
    count, run = len(vectors), vectors[0].type.count
    while len(vectors) > 1:
        order = list(range(2 * vectors[0].type.count))
        vectors = [shuffle(b, x, y, order) for x, y in zip(vectors[::2], vectors[1::2])]
    (value,) = vectors
    while run := run // 2:
        lower = [2 * run * i + j for i in range(count) for j in range(run)]
        upper = [place + run for place in lower]
        value = b.fadd(shuffle(b, value, value, lower), shuffle(b, value, value, upper))
    return value


def multiply_add(b: Builder, x: Value, y: Value, total: Value) -> Value:
    return call(b, f"llvm.fmuladd.{suffix(total.type)}", total.type, x, y, total)


class _Bfloat(ir.Type):
    """The type that llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_Bfloat(), 32)


def round_to_pairs(b: Builder, x: Value, y: Value) -> Value:
    """The float32 lanes of `x` and then of `y` in bfloat16, two to a lane. It needs AVX512-BF16."""
    return b.bitcast(call(b, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOATS, y, x), x.type)


def multiply_add_pairs(b: Builder, x: Value, y: Value, total: Value) -> Value:
    """Adds both products of each lane's bfloat16 pairs to its float32 total."""
    pairs = b.bitcast(x, _BFLOATS), b.bitcast(y, _BFLOATS)
    return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def mask(b: Builder, count: Value, lanes: int) -> Value:
    """True in the first `count` lanes. `count` is not negative, and may be past the last lane."""
    count = b.trunc(call(b, "llvm.smin.i64", I64, count, I64(lanes)), I32)
    if UNIT.masks:  # scalar instructions, which leave the vector ports free
        bits = b.sub(b.shl(I64(1), b.zext(count, I64)), I64(1))  # for up to 32 lanes
        return b.bitcast(b.trunc(bits, ir.IntType(lanes)), ir.VectorType(I1, lanes))
    return b.icmp_signed("<", ir.VectorType(I32, lanes)(list(range(lanes))), splat(b, count, lanes))


def load(b: Builder, address: Value, lanes: int, count: Value | None = None) -> Value:
    """The vector at `address`. With `count`, the lanes from there on are 0 and are not read."""
    vector = ir.VectorType(address.type.pointee, lanes)
    pointer = b.bitcast(address, vector.as_pointer())
    if count is None:
        return b.load(pointer, align=1)

    def masked() -> Value:
        name = f"llvm.masked.load.{suffix(vector)}.p0"
        return call(b, name, vector, pointer, I32(1), mask(b, count, lanes), vector(None))

    if UNIT.masks:
        return masked()
    result = cgutils.alloca_once(b, vector)
    with b.if_else(b.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(pointer, align=1), result)
        with partial:
            b.store(masked(), result)
    return b.load(result)


def store(b: Builder, address: Value, value: Value, count: Value | None = None) -> None:
    """Writes `value` at `address`. With `count`, only that many lanes."""
    pointer, lanes = b.bitcast(address, value.type.as_pointer()), value.type.count

    def masked() -> None:
        name = f"llvm.masked.store.{suffix(value.type)}.p0"
        call(b, name, ir.VoidType(), value, pointer, I32(1), mask(b, count, lanes))

    if count is None:
        b.store(value, pointer, align=1)
    elif UNIT.masks:
        masked()
    else:
        with b.if_else(b.icmp_signed(">=", count, I64(lanes)), likely=True) as (whole, partial):
            with whole:
                b.store(value, pointer, align=1)
            with partial:
                masked()


def prefetch(b: Builder, address: Value, write: bool, level: int = 1) -> None:
    byte = b.bitcast(address, I8.as_pointer())
    call(b, "llvm.prefetch.p0", ir.VoidType(), byte, I32(int(write)), I32(4 - level), I32(1))


def transpose(b: Builder, rows: list[Value]) -> list[Value]:
    """A square of vectors, transposed by log2(n) rounds of perfect shuffles."""
    n = len(rows)
    low, high = ([start + i // 2 + i % 2 * n for i in range(n)] for start in (0, n // 2))
    for _ in range(n.bit_length() - 1):
        pairs = zip(rows[: n // 2], rows[n // 2 :])
        rows = [shuffle(b, x, y, order) for x, y in pairs for order in (low, high)]
    return rows
