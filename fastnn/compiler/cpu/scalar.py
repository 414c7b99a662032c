"""Compiles a user's scalar function for the host, to see whether and how Numba can."""

import itertools
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from fastnn.compiler.jit import compiling

_OBSTACLE = re.compile(
    r"\s(load|switch|[su]div|[suf]rem|store(?!.*%retptr)"
    r"|call(?!.*@llvm\.(fabs|sqrt|copysign|m..num|floor|ceil|trunc|exp|log|sin|cos|pow)\.)) "
)


@compiling()
def compiled(function: Callable[..., Any], real: type) -> tuple[Callable[..., float], bool]:
    """A function of two numbers as machine code, and whether it vectorizes; or a TypeError."""
    kind = numba.from_dtype(np.dtype(real))
    try:
        code = numba.cfunc(kind(kind, kind), error_model="numpy", _nrt=False)(function)
    except Exception as error:  # Numba raises many kinds
        raise TypeError(_cause(error)) from None
    return lambda x, y: code.ctypes(x, y), _is_straight(code)


def _cause(error: Exception) -> str:
    """The innermost reason in one of Numba's nested messages, and the user's line if known."""
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    reasons = [
        f"{line} {following}" if line.endswith("signature:") else line
        for line, following in itertools.pairwise([*lines, ""])
        if re.match(r"(?!.*Failed in)(\w+Error: |Unknown|Untyped|No impl|Use of|Can|Casting)", line)
    ]
    reason = (reasons or lines)[-1 if reasons else 0]
    reason = re.sub(r"^\w+Error: |Function\(<.*?>\) | of type Module\(.*", "", reason)
    reason = reason.replace("function found for signature: >>>", "function for").rstrip(".")
    ours = r"\b(numba|fastnn)[/\\]"
    places = re.findall(r'File "(.*?)", line (\d+)', text)
    where = next((f" ({f}, line {n})" for f, n in places if not re.search(ours, f)), "")
    return reason[:160] + where


def _is_straight(compiled: Any) -> bool:
    """Whether optimized code has no loop, or anything else that LLVM might fail to vectorize."""
    name = re.escape(compiled.native_name.removeprefix("cfunc."))
    (code,) = re.findall(rf'define [^@]*@"?{name}\b(.*?)\n}}', compiled.inspect_llvm(), re.DOTALL)
    labels = {match[1]: match.start() for match in re.finditer(r"^(\S+):", code, re.MULTILINE)}
    forward = (labels[jump[1]] > jump.start() for jump in re.finditer(r"label %([^\s,]+)", code))
    return not _OBSTACLE.search(code) and all(forward)
