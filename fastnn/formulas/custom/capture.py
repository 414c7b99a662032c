"""Turns a user's function into a formula: a copy of it, and of all that it reads, as they are now.

Numba reads globals whenever it compiles, so two kernels could see two values. A copy cannot change,
and its digest names it in the disk cache. The float32 copy also gets narrow constants, since a
bare `0.5` or `2` would promote the arithmetic to float64.
"""

import contextlib
import dis
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnn.formulas.custom.stand_ins import STAND_INS
from fastnn.formulas.elementary import formula

# Numba has its own versions of their functions, or the cache folder's name covers them.
_LIBRARIES = {"builtins", "math", "cmath", "operator", "_operator", "numpy", "numba", "fastnn"}
_SINGLE = np.finfo(np.float32)


class Captured(NamedTuple):
    """A value for Numba, and a text that is the same in every process and changes with it."""

    value: Any
    digest: str


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def capture(value: Any, single: bool, callers: tuple[Any, ...] = ()) -> Captured:
    """What cannot be copied raises TypeError, with the end of a sentence about the function."""
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        array = np.array(value, order="C")
        return Captured(array, digest(array.dtype, array.shape, array.tobytes()))
    if isinstance(value, tuple):
        # Items stay of one type, without which Numba cannot loop over them.
        alike = single and all(_narrow(item) is not item for item in value)
        items = [capture(item, alike, callers) for item in value]
        copy = getattr(value, "_make", tuple)(item.value for item in items)
        return Captured(copy, digest(getattr(value, "_fields", ()), [i.digest for i in items]))
    if isinstance(value, float | int | complex | str | np.generic | None):
        value = _narrow(value) if single else value
        return Captured(value, repr(value))
    if isinstance(value, np.ufunc) or _in_library(value):
        name = getattr(value, "__qualname__", value.__name__)
        return Captured(STAND_INS.get(value, value), f"{getattr(value, '__module__', '')}.{name}")
    if type(value).__module__.startswith("numba"):  # what njit, vectorize or cfunc made
        value = getattr(value, "__wrapped__", value)
    if isinstance(value, types.FunctionType):
        return _function(value, single, callers)
    raise TypeError(
        f"uses a {type(value).__name__}; only numbers, tuples, arrays and functions can be compiled"
    )


def _in_library(value: Any) -> bool:
    routine = inspect.isroutine(value) and not inspect.ismethod(value)
    home = getattr(value, "__module__", None) or ""
    return (routine or isinstance(value, type)) and home.partition(".")[0] in _LIBRARIES


def _narrow(value: Any) -> Any:
    """A number in a type that leaves float32 arithmetic in float32, if it fits in one."""
    if isinstance(value, float):
        fits = not np.isfinite(value) or not value or _SINGLE.tiny < abs(np.float64(value)) < 1e38
        return np.float32(value) if fits else value
    return np.int16(value) if type(value) is int and abs(value) < 2**15 else value


def _function(function: types.FunctionType, single: bool, callers: tuple[Any, ...]) -> Captured:
    if function in callers:
        raise TypeError(f"is recursive, through {function.__name__}")
    code, callers = function.__code__, (*callers, function)
    instructions = list(_instructions(code))
    if any(each.opname == "RAISE_VARARGS" for each in instructions):
        raise TypeError(
            "has a raise or an assert, which a kernel cannot report; return NaN instead"
        )
    attributes = {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}

    def read(name: str, value: Any) -> Captured:
        if isinstance(value, types.ModuleType):
            return _module(value, attributes, single, callers)
        try:
            return capture(value, single, callers)
        except TypeError as error:
            raise TypeError(f"reads `{name}`, and so {error}") from None

    names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    known = function.__globals__
    scope = {name: read(name, known[name]) for name in sorted(names & known.keys())}
    closure = zip(code.co_freevars, function.__closure__ or ())
    cells = [read(name, cell.cell_contents) for name, cell in closure]
    defaults = [capture(value, single, callers) for value in function.__defaults__ or ()]
    body = _code(code, single)
    identity = digest([each.digest for each in (body, *scope.values(), *cells, *defaults)])
    # Compiled symbols are named after this, and two functions that share one get mixed up.
    copy = types.FunctionType(
        body.value.replace(co_qualname=f"custom_{identity}"),
        {"__name__": "custom"} | {name: each.value for name, each in scope.items()},
        function.__name__,
        tuple(each.value for each in defaults) or None,
        tuple(types.CellType(each.value) for each in cells),
    )
    return Captured(formula(copy), identity)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _with_all_constants(code: types.CodeType) -> types.CodeType:
    """From Python 3.14 on, a small integer is part of its instruction, and no constant."""
    raw, constants = bytearray(code.co_code), list(code.co_consts)
    for each in dis.get_instructions(code):
        if each.opname == "LOAD_SMALL_INT" and len(constants) < 256:
            raw[each.offset : each.offset + 2] = dis.opmap["LOAD_CONST"], len(constants)
            constants.append(each.arg)
    return code.replace(co_code=bytes(raw), co_consts=tuple(constants))


def _with_plain_indices(code: types.CodeType, plain: tuple[Any, ...]) -> types.CodeType:
    """A constant subscript gets its `plain` integer back, which Numba needs to index a tuple."""
    raw, constants = bytearray(code.co_code), list(code.co_consts)
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if subscript and isinstance(each.argval, np.integer) and len(constants) < 256:
            raw[each.offset + 1] = len(constants)
            constants.append(plain[each.arg or 0])
    return code.replace(co_code=bytes(raw), co_consts=tuple(constants))


def _code(code: types.CodeType, single: bool) -> Captured:
    code = _with_all_constants(code)
    constants = [
        _code(value, single) if isinstance(value, types.CodeType) else capture(value, single)
        for value in code.co_consts
    ]
    names = code.co_names, code.co_varnames, code.co_argcount
    narrowed = code.replace(co_consts=tuple(each.value for each in constants))
    return Captured(
        _with_plain_indices(narrowed, code.co_consts),
        digest(code.co_code, names, [each.digest for each in constants]),
    )


def _module(
    module: types.ModuleType, attributes: set[str], single: bool, callers: tuple[Any, ...]
) -> Captured:
    """A module with just those of `attributes` that it has. Some may be meant for other objects."""
    copy, digests = types.ModuleType(module.__name__), {}
    for name in sorted(attributes & vars(module).keys()):
        value = vars(module)[name]
        with contextlib.suppress(TypeError):  # Numba reports the attribute if it is missed
            if isinstance(value, types.ModuleType):
                found = _module(value, attributes - {name}, single, callers)
            else:
                found = capture(value, single, callers)
            vars(copy)[name], digests[name] = found
    return Captured(copy, digest(digests))
