"""Activations and losses from a user's own scalar functions.

Kernels specialize on a class's `evaluate`, so each distinct pair of functions gets a subclass.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnn.compiler.cpu import scalar
from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.custom.capture import capture, digest
from fastnn.formulas.custom.derived import derivatives
from fastnn.formulas.elementary import Formula, Real, formula, is_single
from fastnn.formulas.losses import ElementwiseLoss
from fastnn.pickles import PlainState

__all__ = ["Activation", "Loss"]

Scalar = Callable[..., float]

# Where a derivative is checked. No point is a round number, where a kink might be.
_POINTS = np.outer([1, -1], np.geomspace(0.0137, 7.31, 16)).ravel()
_TARGETS = (0.0, 1.0, 0.37, 2.0, -1.0)
_STEPS = (1e-3, 1e-5, 1e-7)
_TOLERANCE = 1e-3
_SAMPLE_POINTS = (-37.3, -6.1, -1.7, -0.3, 0.0, 0.011, 0.6, 2.3, 7.9, 41.7)

_kinds: dict[str, Any] = {}


class _Compiled:
    """One of the two functions: formulas of `(x, target)` for each dtype, and their code."""

    def __init__(self, role: str, function: Any, arguments: int) -> None:
        if not callable(function):
            raise TypeError(f"{role} must be a function, got {function!r}")
        self._title = f"the {role} `{_name_of(function)}`"
        try:
            self._copies = [capture(function, single) for single in (True, False)]
        except TypeError as error:
            raise TypeError(f"{self._title} {error}") from None
        self._arguments = arguments
        self.digest = digest([copy.digest for copy in self._copies])

    def formula(self) -> Formula:
        """For either dtype."""
        single, double = self.single, self.double = [
            _adapted(*copy, real, self._arguments)
            for copy, real in zip(self._copies, (np.float32, np.float64))
        ]

        def either(x: Real, target: Real) -> Real:
            return type(x)(single(x, target)) if is_single(x) else type(x)(double(x, target))

        return _named(either, self.digest)

    def build(self) -> None:
        """Compiles for the host, so that whatever Numba cannot do shows now and not in `fit`."""
        try:
            _, single = scalar.compiled(self.single, np.float32)
            self._machine, double = scalar.compiled(self.double, np.float64)
        except TypeError as error:
            takes = "(x)" if self._arguments == 1 else "(prediction, target)"
            raise TypeError(
                f"Numba cannot compile {self._title}: {error}. It must take {takes} and "
                "return one number, using arithmetic, `math` and NumPy's scalar functions."
            ) from None
        self.vectorizes = single and double

    def __call__(self, x: ArrayLike, target: ArrayLike) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.vectorize(self._machine, [np.float64])(x, target)


def _name_of(function: Scalar) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _adapted(function: Formula, identity: str, real: type, arguments: int) -> Formula:
    def unary(x: Real, _: Real) -> Real:
        return real(function(real(x)))

    def binary(x: Real, target: Real) -> Real:
        return real(function(real(x), real(target)))

    return _named(unary if arguments == 1 else binary, digest(identity, real))


def _named(function: Formula, identity: str) -> Formula:
    function.__qualname__ = f"{function.__name__}_{identity}"
    return formula(function)


def _check_derivative(function: _Compiled, derivative: _Compiled, targets: Any) -> None:
    x, target = (grid.ravel() for grid in np.meshgrid(_POINTS, targets))
    steps = np.outer(_STEPS, abs(x))
    with np.errstate(all="ignore"):
        above, below = function(x + steps, target), function(x - steps, target)
        slopes, claimed = (above - below) / (2 * steps), derivative(x, target)
        defined = np.isfinite(slopes).all(0)
        if not defined.any():
            raise ValueError("the function is not finite anywhere in (-8, 8)")
        rounding = 4 * np.finfo(np.float64).eps * abs(above) / steps
        allowed = _TOLERANCE * (abs(slopes) + 0.01 * np.median(abs(slopes[:, defined]))) + rounding
        wrong = defined & ~(abs(claimed - slopes) <= allowed).any(0)
    if wrong.any():
        i = np.flatnonzero(wrong)[np.argmin(abs(abs(x[wrong]) - 1))]
        where = f"x={x[i]:.4g}" if len(targets) == 1 else f"({x[i]:.4g}, {target[i]:g})"
        raise ValueError(
            f"the derivative does not match the function: at {where} it gives {claimed[i]:.6g}, "
            f"but the function's slope is {slopes[1, i]:.6g}. If that is meant, pass check=False."
        )


def _check_at_zero(function: _Compiled, derivative: _Compiled) -> None:
    """Dead units give exactly 0, and so does the padding of a GPU's tiles."""
    value, slope = function(0.0, 0.0), derivative(0.0, 0.0)
    if not np.isfinite([value, slope]).all():
        raise ValueError(
            f"an activation and its derivative must be finite at 0, got {value} and {slope}; "
            "give them values there, as in `math.sin(x) / x if x else 1.0`"
        )


class _Custom:
    name: Any
    function: Scalar
    derivative: Scalar | None
    _arguments: ClassVar[int]
    _order: ClassVar[int]  # of the highest derivative that is ever needed
    _compiled: ClassVar[list[_Compiled]]

    def __new__(
        cls,
        function: Scalar,
        derivative: Any = None,
        *,
        name: str | None = None,
        check: bool = True,
    ) -> Self:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, got {name!r}")
        base, given = Activation if issubclass(cls, Activation) else Loss, [function, derivative]
        if derivative is None and callable(function):
            given, check = derivatives(function, cls._arguments, cls._order), False
        roles = "function", *["derivative"] * cls._order
        compiled = [_Compiled(role, each, cls._arguments) for role, each in zip(roles, given)]
        qualified = f"{base.__name__}_{digest([each.digest for each in compiled])}"
        if qualified not in _kinds:
            _kinds.setdefault(qualified, _subclass(base, qualified, compiled))
        kind = _kinds[qualified]
        value, slope, *_ = kind._compiled
        if check:
            _check_derivative(value, slope, (0.0,) if base is Activation else _TARGETS)
        if base is Activation:
            _check_at_zero(value, slope)
        self = object.__new__(kind)
        vars(self).update(name=name or _name_of(function), function=function, derivative=derivative)
        return self

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @classmethod
    def _from_plain(cls, state: PlainState) -> Self:
        return cls(**state, check=False)

    def _plain(self) -> PlainState:
        return {"function": self.function, "derivative": self.derivative, "name": self.name}

    def __deepcopy__(self, _: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__


def _subclass(base: Any, qualified: str, compiled: list[_Compiled]) -> type:
    formulas: list[Any] = [*(each.formula() for each in compiled), None, None]
    value, slope, second, third = formulas[:4]
    for each in compiled[:2]:
        each.build()

    def evaluate(x: Real, other: Real) -> tuple[Real, Real]:
        return value(x, other), slope(x, other)

    def bend(x: Real, other: Real, y: Real, _: Real) -> tuple[Real, Real]:
        return second(x, other), third(x, other)

    def score(prediction: Real, target: Real, _: Real) -> tuple[Real, Real]:
        return evaluate(prediction, target)

    _named(evaluate, qualified)
    members = {
        "__module__": __name__,
        "__qualname__": qualified,
        "__doc__": base.__doc__,
        "evaluate": staticmethod(evaluate if base is Activation else _named(score, qualified)),
        "bend": staticmethod(_named(bend, qualified)) if third else None,
        "vectorizes": all(each.vectorizes for each in compiled[:2]),
        "_compiled": compiled,
    }
    return type(base.__name__, (base,), members)


@dataclass(frozen=True, init=False, repr=False)
class Activation(_Custom, ActivationLayer):
    """Elementwise `function(x)`, where `derivative(x)` is its slope.

    With no `derivative`, the function gets a SymPy symbol, and three derivatives are worked out.
    Otherwise both are plain scalar functions that Numba can compile, and `check` compares the
    derivative with the slope. They are copied now, with every value and function that they read,
    so later changes need a new `Activation`. `name`, by default the function's, is what a saved
    model calls it.
    """

    name: str  # type: ignore[misc]
    _arguments, _order = 1, 3
    parameter = 0.0

    def __call__(self, x: ArrayLike) -> np.ndarray:
        """The function's float64 values at `x`, as it was captured."""
        return self._compiled[0](x, 0.0)

    def samples(self) -> list[list[float]]:
        """A few `[x, function(x)]`, by which a stored model knows it again."""
        pairs = zip(_SAMPLE_POINTS, self(_SAMPLE_POINTS).tolist())
        return [[x, y] for x, y in pairs if math.isfinite(y)]

    def mismatch(self, samples: ArrayLike) -> str | None:
        """How it differs from the activation that gave `samples`, if it does."""
        x, y = np.reshape(samples, (-1, 2)).T
        if (same := np.isclose(given := self(x), y, rtol=1e-6, atol=1e-12)).all():
            return None
        i = np.argmin(same)
        return (
            f"the activation {self.name!r} is not the one that was saved: at x={x[i]:g} it gives "
            f"{given[i]:.9g}, and that one gave {y[i]:.9g}"
        )

    def _plain(self) -> PlainState:
        return super()._plain() | {"samples": self.samples()}

    @classmethod
    def _from_plain(cls, state: PlainState) -> Self:
        self = cls(state["function"], state["derivative"], name=state["name"], check=False)
        if mismatch := self.mismatch(state["samples"]):
            raise ValueError(f"{mismatch}; the function, or a value that it reads, has changed")
        return self


@dataclass(frozen=True, init=False, repr=False)
class Loss(_Custom, ElementwiseLoss):
    """The mean of `function(prediction, target)` over `(rows, outputs)`.

    `derivative(prediction, target)` is its slope in the prediction. See `Activation`. Behind
    `Unstandardize` too, both get what `predict` gives, and the targets as they were given.
    """

    name: str
    in_user_units = True
    _arguments, _order = 2, 1
