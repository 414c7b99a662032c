"""Losses of a whole row: its inputs, its outputs with their derivatives, and its targets.

SymPy takes half a second to import, so only a user's function brings it in.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from fastnn.formulas.losses import LossFunction
from fastnn.formulas.rows.tape import EXP, LOAD, Read, RowFormula, Tape
from fastnn.pickles import PlainState

__all__ = ["GaussianNLL", "LeastSquares", "RowLoss"]


@dataclass(frozen=True)
class WholeRowLoss(LossFunction):
    """The mean over the rows of a `RowFormula`."""

    def formula(self, inputs: int, outputs: int, targets: int) -> RowFormula:
        """For rows of these widths."""
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class FunctionLoss(WholeRowLoss):
    """One that a user has written."""

    function: Callable[..., Any]
    # What it gave for each shape of row: its expressions, and its formulas by their use.
    _known: dict[tuple[int, ...], dict[str, Any]] = field(
        default_factory=dict, init=False, compare=False
    )
    _use: ClassVar[Any]
    in_user_units = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"function must be a function of (x, u, y), got {self.function!r}")

    def formula(self, inputs: int, outputs: int, targets: int, use: Any = None) -> RowFormula:
        known, use = self._known.setdefault((inputs, outputs, targets), {}), use or self._use
        if use not in known:
            from fastnn.formulas.rows import equations

            if not known:
                known["given"] = equations.expressions_of(self.function, inputs, outputs, targets)
            known[use] = equations.formula_of(known["given"], inputs, targets, use)
        return known[use]

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{type(self).__name__}({name})"

    def _plain(self) -> PlainState:
        return {"function": self.function}


class LeastSquares(FunctionLoss):
    """The mean square of what `function(x, u, y)` gives: one expression, or a sequence of them.

    `x`, `u` and `y` are tuples of SymPy expressions for one row's inputs, outputs and targets, in
    the user's units. Each of `u` is a function of `x`, so `.diff` works on any expression, up to
    second derivatives of `u`. The function is called once, when the loss is first used.
    """

    _use = "squares"


class RowLoss(FunctionLoss):
    """The mean over the rows of the expression `function(x, u, y)`. See `LeastSquares`."""

    _use = "loss"


@dataclass(frozen=True)
class GaussianNLL(WholeRowLoss):
    """The mean of `(log_var + (y - mean)**2 / exp(log_var)) / 2` over `(rows, targets)`.

    The outputs are a mean for each target, and then the logarithm of a variance for each.
    """

    def formula(self, inputs: int, outputs: int, targets: int) -> RowFormula:
        if outputs != 2 * targets:
            raise ValueError(
                f"GaussianNLL needs a mean and a log variance for each of the {targets} columns "
                f"of y, and so {2 * targets} outputs, but the model has {outputs}"
            )
        return _gaussian(targets)


@functools.cache
def _gaussian(targets: int) -> RowFormula:
    tape, slopes = Tape(), []
    reads = *(Read("u", i) for i in range(2 * targets)), *(Read("y", i) for i in range(targets))
    total, half = tape.zero, tape.number(0.5 / targets)
    for i in range(targets):
        mean, log_var, y = (tape.add(LOAD, i + k * targets) for k in range(3))
        error = tape.minus(mean, y)
        scaled = tape.times(error, tape.add(EXP, tape.minus(tape.zero, log_var)))
        square = tape.times(error, scaled)
        total = tape.times(half, tape.plus(log_var, square), total)
        slopes.append((reads[i], tape.times(scaled, tape.number(1 / targets))))
        slopes.append((reads[targets + i], tape.times(half, tape.minus(tape.one, square))))
    return RowFormula(tuple(tape.steps), reads, targets, (total,), tuple(slopes))
