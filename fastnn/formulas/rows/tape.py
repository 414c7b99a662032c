"""A formula as data: a list of steps, which one kernel on each device can run.

So a new equation compiles nothing, and none of a user's text ever becomes code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastnn.cache import lazy
from fastnn.formulas.activations import Tanh
from fastnn.formulas.elementary import Real, exp, formula

# NUMBER has the bits of a float64 in `a`. LOAD reads column `b` of matrix `a`, and STORE writes the
# value `c` there. SHARE is 1 over the batch's rows, and SCORE adds `c` to the batch's result.
NUMBER, LOAD, SHARE, STORE, SCORE = range(5)
# These are functions of the values `a`, `b` and `c`, as `operate` defines them.
(
    MULTIPLY_ADD, ABSORB, DIVIDE, SQRT, EXP, TANH, ABS, SELECT, LESS, EQUAL, FLOOR, POWER, LOG, SIN,
    COS, TAN, SINH, COSH, ASIN, ACOS, ATAN2, ASINH, ACOSH, ATANH, ERF, ERFC, LOG_GAMMA, DIGAMMA,
) = range(5, 33)  # fmt: skip

_tanh = Tanh.evaluate


@formula
def _digamma(x: Real) -> Real:
    """For `x > 0`: its recurrence up to 16, and from there its asymptotic series."""
    if not x > 0:
        return math.nan
    total, z = 0.0, np.float64(x)
    while z < 16:
        total, z = total - 1 / z, z + 1
    r = 1 / (z * z)
    tail = r * (1 / 12 - r * (1 / 120 - r * (1 / 252 - r * (1 / 240 - r / 132))))
    return total + math.log(z) - 0.5 / z - tail


@formula
def operate(code: int, a: Real, b: Real, c: Real) -> Real:
    """The result of a step. A truth value is 0 or 1."""
    real = type(a)
    # fmt: off
    if code == MULTIPLY_ADD: return a * b + c
    if code == ABSORB: return real(0) if a == real(0) or b == real(0) else a * b  # even 0 * inf
    if code == DIVIDE: return a / b
    if code == SQRT: return real(math.sqrt(a))
    if code == EXP: return exp(a)
    if code == TANH: return _tanh(a, a)[0]
    if code == ABS: return abs(a)
    if code == SELECT: return b if a != real(0) else c
    if code == LESS: return real(a < b)
    if code == EQUAL: return real(a == b)
    if code == FLOOR: return a // real(1) if abs(a) < math.inf else a
    if code == POWER: return real(math.pow(a, b))
    if code == LOG: return real(math.log(a))
    if code == SIN: return real(math.sin(a))
    if code == COS: return real(math.cos(a))
    if code == TAN: return real(math.tan(a))
    if code == SINH: return real(math.sinh(a))
    if code == COSH: return real(math.cosh(a))
    if code == ASIN: return real(math.asin(a))
    if code == ACOS: return real(math.acos(a))
    if code == ATAN2: return real(math.atan2(a, b))
    if code == ASINH: return real(math.asinh(a))
    if code == ACOSH: return real(math.acosh(a))
    if code == ATANH: return real(math.atanh(a))
    if code == ERF: return real(math.erf(a))
    if code == ERFC: return real(math.erfc(a))
    if code == LOG_GAMMA: return real(math.lgamma(a))
    # fmt: on
    return real(_digamma(a))


class Step(NamedTuple):
    """A value is known by the position of the step that gives it."""

    code: int
    a: int = 0
    b: int = 0
    c: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return self[1:] if self.code > SCORE else (self.c,) if self.code > SHARE else ()

    @property
    def number(self) -> float:
        return float(np.int64(self.a).view(np.float64))


class Tape:
    """Collects steps. One that is there already is not added again."""

    def __init__(self) -> None:
        self.steps: dict[Step, int] = {}
        self.zero, self.one = self.number(0.0), self.number(1.0)

    def add(self, code: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        return self.steps.setdefault(Step(code, a, b, c), len(self.steps))

    def number(self, value: float) -> int:
        return self.add(NUMBER, int(np.float64(value).view(np.int64)))

    def times(self, a: int, b: int, plus: int = 0) -> int:
        """`a * b + plus`."""
        if self.one in (a, b) and plus == self.zero:
            return a if b == self.one else b
        return self.add(MULTIPLY_ADD, a, b, plus)

    def plus(self, a: int, b: int) -> int:
        return self.times(a, self.one, b)

    def minus(self, a: int, b: int) -> int:
        return self.times(b, self.number(-1.0), a)


def instructions(steps: Sequence[Step]) -> tuple[np.ndarray, int]:
    """The steps that lead to a STORE or a SCORE as `(code, a, b, c, out)`, and their registers.

    A register stands for each value. Each is worked out as late as it can be, so few are needed.
    """
    order: dict[int, None] = {}
    waiting = [i for i, step in enumerate(steps) if step.code in (STORE, SCORE)][::-1]
    while waiting:
        missing = [each for each in steps[waiting[-1]].operands if each not in order]
        waiting += missing[::-1]
        if not missing:
            order[waiting.pop()] = None
    last_reader = {operand: i for i in order for operand in steps[i].operands}
    registers: dict[int, int] = {}
    table, spare, count = [], [], 0
    for i in order:
        step = steps[i]
        named = [registers[each] for each in step.operands]
        spare += [registers[each] for each in set(step.operands) if last_reader[each] == i]
        if i in last_reader:
            registers[i], count = (spare.pop(), count) if spare else (count, count + 1)
        table.append([*step[: 4 - len(named)], *named, registers.get(i, 0)])
    return np.array(table, np.int64), count


# The terms of a sum of derivatives, each a factor and the inputs that it is taken by. A value has
# none, a first derivative has one, and only second derivatives come several together.
Derivative = tuple[tuple[float, tuple[int, ...]], ...]


class Read(NamedTuple):
    """One number of a row: an input ("x"), a target ("y"), or an output ("u") or its derivative."""

    source: str
    column: int
    derivative: Derivative = ()


@dataclass(frozen=True)
class RowFormula:
    """Expressions of one row, which has `targets` of those. A LOAD's `a` is one of the `reads`.

    A loss has one of `values`, and its `slopes` in the outputs and derivatives that it reads.
    """

    steps: tuple[Step, ...]
    reads: tuple[Read, ...]
    targets: int
    values: tuple[int, ...]
    slopes: tuple[tuple[Read, int], ...] = ()

    @lazy
    def order(self) -> int:
        """That of its highest derivative."""
        return max((len(axes) for read in self.reads for _, axes in read.derivative), default=0)

    @lazy
    def _hash(self) -> int:
        return hash((self.steps, self.reads))

    def __hash__(self) -> int:
        return self._hash
