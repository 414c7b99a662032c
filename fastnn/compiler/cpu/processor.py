"""Intrinsics for threads: atomics, the spin hint, calls by address and the floating-point mode."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastnn.compiler.cpu import host
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I8, I32, I64, Builder, Value, call

_VOID = ir.VoidType()


def _on_word(result: Type, operands: int, emit: Callable[..., Value]) -> Any:
    """An intrinsic of `(words, index, *operands)` that acts on `words[index]`."""

    @intrinsic
    def operation(_: Context, words: Type, *args: Type) -> Typed:
        def codegen(ctx: Context, b: Builder, sig: Any, packed: list[Value]) -> Value:
            index, *values = cgutils.unpack_tuple(b, packed[1])
            return emit(b, b.gep(packed[0], [index]), *values)

        return result(words, types.StarArgTuple.from_types([types.int64] * (1 + operands))), codegen

    return operation


def _release(b: Builder, word: Value, value: Value) -> Value:
    b.store_atomic(value, word, "release", 8)
    return value


read = _on_word(types.int64, 0, lambda b, word: b.load_atomic(word, "acquire", 8))
write = _on_word(types.int64, 1, _release)
add = _on_word(types.int64, 1, lambda b, word, value: b.atomic_rmw("add", word, value, "acq_rel"))
lower = _on_word(types.int64, 1, lambda b, word, value: b.atomic_rmw("min", word, value, "acq_rel"))
replace = _on_word(  # (words, index, old, new): whether the word held `old`, and now holds `new`
    types.boolean, 2, lambda b, *args: b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1)
)


@intrinsic
def pause(_: Context) -> Typed:
    """Tells the core that this is a spin loop."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        if host.X86:
            call(b, "llvm.x86.sse2.pause", _VOID)
        elif host.ARM:
            call(b, "llvm.aarch64.isb", _VOID, I32(15))
        return ctx.get_dummy_value()

    return types.void(), emit


@intrinsic
def invoke(_: Context, function: Type, *args: Type) -> Typed:
    """Calls the C function at an address. A tuple is passed as a pointer to a copy."""

    def emit(ctx: Context, b: Builder, sig: Any, packed: list[Value]) -> Value:
        values = [
            cgutils.alloca_once_value(b, value) if isinstance(kind, types.BaseTuple) else value
            for value, kind in zip(cgutils.unpack_tuple(b, packed[1]), args)
        ]
        kind = ir.FunctionType(_VOID, [value.type for value in values])
        b.call(b.inttoptr(packed[0], kind.as_pointer()), values)
        return ctx.get_dummy_value()

    return types.void(types.int64, types.StarArgTuple.from_types(args)), emit


# The bits of the mode that treat subnormal numbers as 0: FTZ and DAZ on x86, FZ on Arm.
FLUSH_SUBNORMALS = 0x8040 if host.X86 else 1 << 24


@intrinsic
def float_mode(_: Context) -> Typed:
    """This thread's floating-point control register."""

    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        if host.X86:
            slot = cgutils.alloca_once(b, I32)
            call(b, "llvm.x86.sse.stmxcsr", _VOID, b.bitcast(slot, I8.as_pointer()))
            return b.zext(b.load(slot), I64)
        return call(b, "llvm.aarch64.get.fpcr", I64) if host.ARM else I64(0)

    return types.int64(), emit


@intrinsic
def set_float_mode(_: Context, mode: Type) -> Typed:
    def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
        if host.X86:
            slot = cgutils.alloca_once_value(b, b.trunc(args[0], I32))
            call(b, "llvm.x86.sse.ldmxcsr", _VOID, b.bitcast(slot, I8.as_pointer()))
        elif host.ARM:
            call(b, "llvm.aarch64.set.fpcr", _VOID, args[0])
        return ctx.get_dummy_value()

    return types.void(types.int64), emit
