"""A network as a Numba function of one row, for users' own compiled code.

The function is a thin shell that checks its arguments, makes a frame on the stack and calls the
cached kernels, so a new network compiles little.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

from fastnn.compiler.cpu import kernel
from fastnn.compiler.cpu.host import CACHE_LINE
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I8, I64, Builder, Value
from fastnn.compiler.jit import compiling
from fastnn.export.njit import kernels
from fastnn.export.njit.program import Pass, RowProgram
from fastnn.plan.primitives import Frozen

# Numba never frees machine code, and any of it may hold the addresses of one of these.
_compiled_in: set[RowProgram] = set()
_holds_gil = types.ExternalFunction("PyGILState_Check", types.intc())


def compiled(network: Frozen, jacobian: bool) -> Callable[..., None]:
    """`f(x, out)`, or `f(x, out, jac)`."""
    with compiling():
        function = _shell(network, jacobian)
    # Where the user's own code runs as Python, this still compiles at its first call.
    return compiling()(function) if numba.config.DISABLE_JIT else function


def _shell(network: Frozen, jacobian: bool) -> Callable[..., None]:
    program, inputs, outputs = RowProgram(network, jacobian), network.inputs, network.outputs
    new_frame, (source, run, target) = _frames(program), _entries(program, lambda p: p.values)
    wrong_x, wrong_out = f"x must have {inputs} values", f"out must have {outputs} values"
    wrong_jac = f"jac must have the shape ({outputs}, {inputs})"

    # With no reference counts, threads that read the same array do not contend for its count.
    jit = numba.njit(**kernel.OPTIONS)

    @jit
    def fits(x: Any, out: Any, jac: Any) -> bool:
        """An exception would end a thread of a `prange` loop, so with no GIL an error is NaN."""
        wrong = 1 if len(x) != inputs else 2 if len(out) != outputs else 0
        if jac is not None:
            wrong = wrong or 3 * (jac.shape != (outputs, inputs))
        if not wrong:
            return True
        if _holds_gil():
            if wrong == 1:
                raise ValueError(wrong_x)
            if wrong == 2:
                raise ValueError(wrong_out)
            raise ValueError(wrong_jac)
        for j in range(len(out)):
            out[j] = np.nan
        if jac is not None:
            for j in range(jac.shape[0]):
                for i in range(jac.shape[1]):
                    jac[j, i] = np.nan
        return False

    @jit
    def evaluate(frame: int, x: Any, out: Any) -> None:
        for i in range(inputs):
            source(frame)[i] = x[i]
        run(frame)
        for j in range(outputs):
            out[j] = target(frame)[j]

    def network_of_row(x: Any, out: Any) -> None:
        row = _checked(x, out, None)
        if fits(row, out, None):
            evaluate(new_frame(), row, out)

    if not jacobian:
        return jit(network_of_row)
    seed, differentiate, slopes = _entries(program, lambda p: p.slopes[0])
    backward = program.backward
    seeds, width = (outputs, inputs) if backward else (inputs, outputs)

    def network_and_jacobian(x: Any, out: Any, jac: Any) -> None:
        row = _checked(x, out, jac)
        if not fits(row, out, jac):
            return
        frame = new_frame()
        evaluate(frame, row, out)
        for k in range(seeds):
            for i in range(seeds):
                seed(frame)[i] = i == k
            differentiate(frame)
            for i in range(width):
                jac[(k, i) if backward else (i, k)] = slopes(frame)[i]

    return jit(network_and_jacobian)


@intrinsic
def _checked(_: Context, x: Type, out: Type, jac: Type) -> Typed:
    """`x` itself, so that Numba reports these errors before any from the code that uses it."""

    def is_array(kind: Type, ndim: int) -> bool:
        return isinstance(kind, types.Array) and kind.ndim == ndim

    is_row = is_array(x, 1) or isinstance(x, types.UniTuple)
    if not is_row or not isinstance(x.dtype, types.Float | types.Integer | types.Boolean):
        raise TypingError(f"x must be one row of real numbers, got {x}")
    for name, kind, ndim in [("out", out, 1), ("jac", jac, 2)][: 1 + (jac != types.none)]:
        if not (is_array(kind, ndim) and isinstance(kind.dtype, types.Float) and kind.mutable):
            raise TypingError(f"{name} must be a writable {ndim}-D array of floats, got {kind}")
    return x(x, out, jac), lambda ctx, b, sig, args: args[0]


def _frames(program: RowProgram) -> Any:
    """`new_frame()` gives the address of stack memory that lasts until its caller returns."""

    @intrinsic
    def new_frame(_: Context) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            with b.goto_entry_block():  # `cgutils.alloca_once` would clear it at each call
                frame = b.alloca(ir.ArrayType(I8, program.frame_bytes))
            frame.align = CACHE_LINE
            return b.ptrtoint(frame, I64)

        return types.int64(), emit

    return new_frame


def _entries(program: RowProgram, chosen: Callable[[RowProgram], Pass]) -> tuple[Any, Any, Any]:
    """Functions of a frame: a pointer to a pass's source, a run of it, and a pointer to its target.

    They read addresses only as they compile, so that a pickled copy finds its own.
    """

    def pointer(end: str) -> Any:
        @intrinsic
        def locate(_: Context, frame: Type) -> Typed:
            place = getattr(chosen(program), end)
            kind = types.CPointer(numba.from_dtype(place.dtype))

            def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
                return b.inttoptr(b.add(args[0], I64(place.offset)), ctx.get_value_type(kind))

            return kind(frame), emit

        return locate

    @intrinsic
    def run(_: Context, frame: Type) -> Typed:
        def emit(ctx: Context, b: Builder, sig: Any, args: list[Value]) -> Value:
            addresses = _lasting(program, chosen(program).code)
            # A dynamic address keeps Numba from caching a caller, which would outlive the weights.
            code, walk = (ctx.add_dynamic_addr(b, each, "a fastnn network") for each in addresses)
            record = cgutils.alloca_once_value(b, args[0])
            kind = ir.FunctionType(ir.VoidType(), [code.type, record.type])
            b.call(b.bitcast(walk, kind.as_pointer()), [code, record])
            return ctx.get_dummy_value()

        return types.void(frame), emit

    return pointer("source"), run, pointer("target")


def _lasting(program: RowProgram, code: int) -> tuple[int, int]:
    """The addresses of some code and of the kernel that walks it, valid from now on."""
    _compiled_in.add(program)
    return code, kernels.walk[np.dtype(np.float64)]
