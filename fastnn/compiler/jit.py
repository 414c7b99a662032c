"""The ways in which plain Python functions are handed to Numba."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])

# With no reference counts, threads that read the same array do not contend for its count.
OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "boundscheck": False, "_nrt": False}
_FORMULA = {"error_model": "numpy", "fastmath": {"contract"}, "no_cfunc_wrapper": True}


def formula(function: F) -> F:
    """Lets kernels on either device inline `function`, which stays plain Python.

    It may contract a multiply and an add, and nothing else: the other fast-math flags drop NaN
    checks or undo the rounding tricks of `formulas.elementary`.
    """
    register_jitable(**_FORMULA, forceinline=True)(function)
    return function


def subroutine(function: F) -> F:
    """A long `formula`, of which a kernel is to have one copy."""
    register_jitable(**_FORMULA, forceinline=False)(function)
    return function


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds Numba's compiler. Kernels mean nothing as Python, so `NUMBA_DISABLE_JIT` is ignored."""
    with global_compiler_lock:
        disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, 0
        try:
            yield
        finally:
            numba.config.DISABLE_JIT = disabled


@compiling()
def inner(function: F) -> F:
    """For other compiled functions to call."""
    return numba.njit(**OPTIONS)(function)


def for_users(function: F) -> F:
    """Where the user's own code runs as Python, this still compiles at its first call."""
    return compiling()(inner(function)) if numba.config.DISABLE_JIT else inner(function)
