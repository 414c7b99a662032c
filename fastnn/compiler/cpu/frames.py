"""Intrinsics for a function that users call from their own Numba code, which works on its stack."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from fastnn.compiler.cpu.host import CACHE_LINE
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I8, I64, Builder, Value

holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())


@intrinsic
def checked_row(_: Context, x: Type, out: Type, jac: Type, hess: Type) -> Typed:
    """`x` itself, so that Numba reports these errors before any from the code that uses it."""

    def is_array(kind: Type, ndim: int) -> bool:
        return isinstance(kind, types.Array) and kind.ndim == ndim

    is_row = is_array(x, 1) or isinstance(x, types.UniTuple)
    if not is_row or not isinstance(x.dtype, types.Float | types.Integer | types.Boolean):
        raise TypingError(f"x must be one row of real numbers, got {x}")
    results = [("out", out, 1), ("jac", jac, 2), ("hess", hess, 3)]
    for name, kind, ndim in results[: 1 + (jac != types.none) + (hess != types.none)]:
        if not (is_array(kind, ndim) and isinstance(kind.dtype, types.Float) and kind.mutable):
            raise TypingError(f"{name} must be a writable {ndim}-D array of floats, got {kind}")
    return x(x, out, jac, hess), lambda ctx, b, sig, args: args[0]


def frames(size: int) -> Any:
    """`new_frame()` gives the address of stack memory that lasts until its caller returns."""

    @intrinsic
    def new_frame(_: Context) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            with b.goto_entry_block():  # `cgutils.alloca_once` would clear it at each call
                frame = b.alloca(ir.ArrayType(I8, size))
            frame.align = CACHE_LINE
            return b.ptrtoint(frame, I64)

        return types.int64(), emit

    return new_frame


def pointers(offset: int, dtype: np.dtype) -> Any:
    """`locate(frame)` gives a pointer to the numbers that lie `offset` bytes into a frame."""

    @intrinsic
    def locate(_: Context, frame: Type) -> Typed:
        kind = types.CPointer(numba.from_dtype(dtype))

        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            return b.inttoptr(b.add(args[0], I64(offset)), ctx.get_value_type(kind))

        return kind(frame), emit

    return locate


def calls(addresses: Callable[[], tuple[int, int]]) -> Any:
    """`run(frame)` calls a kernel on a record and a frame.

    It asks for the addresses of those two only as it compiles, so a pickled copy finds its own.
    """

    @intrinsic
    def run(_: Context, frame: Type) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            # A dynamic address keeps Numba from caching a caller, which would outlive the weights.
            kernel, record = (ctx.add_dynamic_addr(b, at, "a fastnn network") for at in addresses())
            base = cgutils.alloca_once_value(b, args[0])
            kind = ir.FunctionType(ir.VoidType(), [record.type, base.type])
            b.call(b.bitcast(kernel, kind.as_pointer()), [record, base])
            return ctx.get_dummy_value()

        return types.void(frame), emit

    return run
