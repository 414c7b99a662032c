"""A network as a Numba function of one row, for users' own compiled code.

The function is a thin shell that checks its arguments, makes a frame on the stack and calls the
cached kernels, so a new network compiles little.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.compiler import jit
from fastnn.compiler.cpu.frames import calls, checked_row, frames, holds_gil, pointers
from fastnn.export.folding import Folded
from fastnn.export.njit import kernels
from fastnn.export.njit.program import RowProgram
from fastnn.plan.lowering import goes_forward

# Numba never frees machine code, and any of it may hold the addresses of one of these.
_compiled_in: set[RowProgram] = set()


def compiled(model: Folded, order: int) -> Callable[..., None]:
    """`f(x, out)`, `f(x, out, jac)` or `f(x, out, jac, hess)`, for derivatives up to `order`."""
    program = RowProgram(model, order)
    inputs = model.network.inputs
    outputs = model.network.outputs
    new_frame, (source, run, target) = frames(program.frame_bytes), _entries(program, 0)
    wrong_x, wrong_out = f"x must have {inputs} values", f"out must have {outputs} values"
    wrong_jac = f"jac must have the shape ({outputs}, {inputs})"
    wrong_hess = f"hess must have the shape ({outputs}, {inputs}, {inputs})"

    @jit.inner
    def fits(x: Any, out: Any, jac: Any, hess: Any) -> bool:
        """An exception would end a thread of a `prange` loop, so with no GIL an error is NaN."""
        wrong = 1 if len(x) != inputs else 2 if len(out) != outputs else 0
        if jac is not None:
            wrong = wrong or 3 * (jac.shape != (outputs, inputs))
        if hess is not None:
            wrong = wrong or 4 * (hess.shape != (outputs, inputs, inputs))
        if not wrong:
            return True
        if holds_gil():
            if wrong == 1:
                raise ValueError(wrong_x)
            if wrong == 2:
                raise ValueError(wrong_out)
            if wrong == 3:
                raise ValueError(wrong_jac)
            raise ValueError(wrong_hess)
        for j in range(len(out)):
            out[j] = np.nan
        if jac is not None:
            for j in range(jac.shape[0]):
                for i in range(jac.shape[1]):
                    jac[j, i] = np.nan
        if hess is not None:
            for index in np.ndindex(hess.shape):
                hess[index] = np.nan
        return False

    @jit.inner
    def evaluate(frame: int, x: Any, out: Any) -> None:
        for i in range(inputs):
            source(frame)[i] = x[i]
        run(frame)
        for j in range(outputs):
            out[j] = target(frame)[j]

    def network_of_row(x: Any, out: Any) -> None:
        row = checked_row(x, out, None, None)
        if fits(row, out, None, None):
            evaluate(new_frame(), row, out)

    places, numbers = program.stages[0].places, pointers(0, program.stages[0].target.dtype)

    def network_and_hessian(x: Any, out: Any, jac: Any, hess: Any) -> None:
        row = checked_row(x, out, jac, hess)
        if not fits(row, out, jac, hess):
            return
        frame = new_frame()
        evaluate(frame, row, out)
        for k in range(outputs):
            for i in range(inputs):
                at = k * inputs + i
                jac[k, i] = numbers(frame)[places[outputs + at]]
                for j in range(inputs):
                    hess[k, i, j] = numbers(frame)[places[outputs + (outputs + at) * inputs + j]]

    if order != 1:
        return jit.for_users(network_and_hessian if order else network_of_row)
    seed, differentiate, slopes = _entries(program, 1)
    backward = not goes_forward(model.network)
    seeds, width = (outputs, inputs) if backward else (inputs, outputs)

    def network_and_jacobian(x: Any, out: Any, jac: Any) -> None:
        row = checked_row(x, out, jac, None)
        if not fits(row, out, jac, None):
            return
        frame = new_frame()
        evaluate(frame, row, out)
        for k in range(seeds):
            for i in range(seeds):
                seed(frame)[i] = i == k
            differentiate(frame)
            for i in range(width):
                jac[(k, i) if backward else (i, k)] = slopes(frame)[i]

    return jit.for_users(network_and_jacobian)


def _entries(program: RowProgram, number: int) -> tuple[Any, Any, Any]:
    """Functions of a frame: a pointer to a stage's source, a run of it, a pointer to its target."""
    source, target, *_ = program.stages[number]
    run = calls(functools.partial(_lasting, program, number))
    return pointers(source.offset, source.dtype), run, pointers(target.offset, target.dtype)


def _lasting(program: RowProgram, number: int) -> tuple[int, int]:
    """The addresses of the kernel that walks a stage's code and of that, valid from now on."""
    _compiled_in.add(program)
    return kernels.walk[np.dtype(np.float64)], program.stages[number].code
