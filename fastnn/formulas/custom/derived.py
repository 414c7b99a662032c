"""The formulas of a function that came with no derivative: SymPy's, as plain Python for Numba."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.formulas.rows.tape import LOAD, NUMBER, SCORE, Step, instructions, operate


def derivatives(function: Callable[..., Any], arguments: int, order: int) -> list[Any]:
    """Functions of `arguments` numbers: `function` itself, and its derivatives up to `order`."""
    from fastnn.formulas.rows import symbolic

    tape, values = symbolic.scalar(function, arguments, order)
    name = symbolic.name_of(function)
    return [_as_python([*tape.steps, Step(SCORE, c=value)], name) for value in values]


def _as_python(steps: list[Step], name: str) -> Callable[..., Any]:
    """Its text holds only step codes and register numbers. The constants are in a tuple."""
    *table, (_, _, _, result, _) = instructions(steps)[0].tolist()
    numbers: list[float] = []
    lines = ["def derived(x0, x1=0.0):", "real = type(x0)"]
    for code, a, b, c, out in table:
        if code == NUMBER:
            lines.append(f"r{out:d} = real(numbers[{len(numbers)}])")
            numbers.append(Step(code, a).number)
        elif code == LOAD:
            lines.append(f"r{out:d} = x{a:d}")
        else:
            lines.append(f"r{out:d} = operate({code:d}, r{a:d}, r{b:d}, r{c:d})")
    scope: dict[str, Any] = {"operate": operate, "numbers": tuple(map(np.float64, numbers))}
    exec("\n    ".join([*lines, f"return r{result:d}"]), scope)
    scope["derived"].__name__ = name
    return scope["derived"]
