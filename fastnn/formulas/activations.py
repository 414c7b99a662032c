"""The activations. A class here is a layer, a name for `mlp` and a pair of ops, on both devices.

Comparisons are written so that NaN takes the branch that passes it on.
"""

import math
from dataclasses import dataclass, fields
from typing import ClassVar

from fastnn import arguments
from fastnn.formulas.elementary import (
    SINCOS_REACH,
    Formula,
    Real,
    exp_minus,
    formula,
    is_single,
    log1p,
    logistic,
    normal_tail,
    sincos,
)
from fastnn.pickles import Picklable

__all__ = [
    "ELU", "GELU", "SELU", "LeakyReLU", "Mish", "ReLU", "SiLU", "Sigmoid", "Sine", "Softplus",
    "Tanh",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
ACTIVATIONS: dict[str, type["ActivationLayer"]] = {}


@dataclass(frozen=True)
class ActivationLayer(Picklable):
    """A function of each value on its own.

    `evaluate(x, parameter)` gives the value and the slope; a kernel that uses one of them does not
    pay for the other. If it cannot vectorize, `evaluate_near` does where `|x| <= reach`.
    `bend(x, parameter, value, slope)` gives the second and the third derivative.
    """

    name: ClassVar[str]
    evaluate: ClassVar[Formula]
    evaluate_near: ClassVar[Formula | None] = None
    bend: ClassVar[Formula | None] = None
    straight: ClassVar[bool] = False  # whether those two are 0, so that it needs no `bend`
    vectorizes: ClassVar[bool] = True  # whether one of the two does
    gates: ClassVar[bool] = False  # whether the slope is 0 where the value is, and elsewhere 1

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            ACTIVATIONS[name] = cls

    def __post_init__(self) -> None:
        for field in fields(self):
            arguments.number(field.name, getattr(self, field.name))

    @property
    def parameter(self) -> float:
        """The layer's first option, if it has any. No other changes its values."""
        return next((float(getattr(self, field.name)) for field in fields(self)), 0.0)

    @property
    def reach(self) -> float:
        return math.inf


@formula
def _finite(x: Real) -> Real:
    """`x`, cut off where exp has long underflowed, so that a product with it is 0 and not NaN."""
    real = type(x)
    x = real(1e3) if x > real(1e3) else x
    return real(-1e3) if x < real(-1e3) else x


@formula
def _hinge(x: Real, left: Real) -> Real:
    """A slope of `left` up to 0 and of 1 after it."""
    real = type(x)
    return left if x <= real(0) else real(1)


@dataclass(frozen=True)
class ReLU(ActivationLayer, name="relu"):
    """Elementwise `max(x, 0)`."""

    gates = straight = True

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        zero = type(x)(0)
        return (zero if x < zero else x), _hinge(x, zero)


@dataclass(frozen=True)
class LeakyReLU(ActivationLayer, name="leaky_relu"):
    """Elementwise `x` if it is positive, and otherwise `negative_slope * x`."""

    negative_slope: float = 0.01
    straight = True

    @staticmethod
    @formula
    def evaluate(x: Real, negative_slope: Real) -> tuple[Real, Real]:
        slope = _hinge(x, negative_slope)
        return slope * x, slope


@dataclass(frozen=True)
class Sigmoid(ActivationLayer, name="sigmoid"):
    """Elementwise `1 / (1 + exp(-x))`."""

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        y, complement, _e = logistic(x)
        return y, y * complement

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        real = type(x)
        return slope * (real(1) - real(2) * y), slope * (real(1) - real(6) * slope)


@dataclass(frozen=True)
class Tanh(ActivationLayer, name="tanh"):
    """Elementwise `tanh(x)`."""

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        real = type(x)
        e, e_minus_1 = exp_minus(real(2) * abs(x), real(0))
        r = real(1) / (real(1) + e)
        return math.copysign(e_minus_1 * r, x), real(4) * e * r * r

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        real = type(x)
        return real(-2) * y * slope, slope * (real(4) * y * y - real(2) * slope)


@formula
def _within_tail(x: Real) -> Real:
    """`|x|`, cut off where the normal distribution's tail has underflowed."""
    limit = type(x)(14 if is_single(x) else 39)
    return limit if abs(x) > limit else abs(x)


@dataclass(frozen=True)
class GELU(ActivationLayer, name="gelu"):
    """Elementwise `x * Phi(x)`, with the exact normal distribution function."""

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        real = type(x)
        a = _within_tail(x)
        tail, density = normal_tail(a)
        slope = tail - a * density  # at -|x|
        if x < real(0):
            return -a * tail, slope
        return x - a * tail, real(1) - slope

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        real, a = type(x), _within_tail(x)
        _tail, density = normal_tail(a)
        return density * (real(2) - a * a), density * math.copysign(a, x) * (a * a - real(4))


@dataclass(frozen=True)
class SiLU(ActivationLayer, name="silu"):
    """Elementwise `x * sigmoid(x)`."""

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        real = type(x)
        s, complement, _e = logistic(x)
        near = _finite(x)
        return (near if x < real(0) else x) * s, s + near * s * complement

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        real, near = type(x), _finite(x)
        s, complement, _e = logistic(x)
        first = s * complement  # these three are the sigmoid's derivatives
        second, third = first * (complement - s), first * (real(1) - real(6) * first)
        return real(2) * first + near * second, real(3) * second + near * third


@formula
def _elu(x: Real, alpha: Real) -> tuple[Real, Real]:
    real = type(x)
    e, e_minus_1 = exp_minus(abs(x), real(0))
    if x > real(0):
        return x, real(1)
    return alpha * e_minus_1, alpha * e


@formula
def _elu_bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
    left = type(x)(0) if x > type(x)(0) else slope
    return left, left


@dataclass(frozen=True)
class ELU(ActivationLayer, name="elu"):
    """Elementwise `x` if it is positive, and otherwise `alpha * (exp(x) - 1)`."""

    alpha: float = 1.0
    evaluate, bend = staticmethod(_elu), staticmethod(_elu_bend)


@dataclass(frozen=True)
class SELU(ActivationLayer, name="selu"):
    """Elementwise `1.0507 * elu(x, alpha=1.6733)`, which keeps a mean of 0 and a variance of 1."""

    bend = staticmethod(_elu_bend)

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        real = type(x)
        y, slope = _elu(x, real(SELU_ALPHA))
        return real(SELU_SCALE) * y, real(SELU_SCALE) * slope


@formula
def _tanh_of_softplus(x: Real) -> tuple[Real, Real]:
    """Its value and its slope."""
    real = type(x)
    e, _ = exp_minus(abs(x), real(0))
    # With exp(x) = u / v, it is u (u + 2v) / (u (u + 2v) + 2 v**2).
    u, v = (e if x < real(0) else real(1)), (real(1) if x < real(0) else e)
    top = u * (u + real(2) * v)
    r = real(1) / (top + real(2) * v * v)
    return top * r, real(4) * u * (u + v) * v * v * r * r


@dataclass(frozen=True)
class Mish(ActivationLayer, name="mish"):
    """Elementwise `x * tanh(softplus(x))`."""

    @staticmethod
    @formula
    def evaluate(x: Real, _: Real) -> tuple[Real, Real]:
        (t, first), near = _tanh_of_softplus(x), _finite(x)
        return (near if x < type(x)(0) else x) * t, t + near * first

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        real, (t, first), near = type(x), _tanh_of_softplus(x), _finite(x)
        s, complement, _e = logistic(x)
        growth = complement - real(2) * t * s  # of `first`, relative to itself
        second = first * growth
        third = second * growth - first * s * (complement + real(2) * (first + t * complement))
        return real(2) * first + near * second, real(3) * second + near * third


@dataclass(frozen=True)
class Softplus(ActivationLayer, name="softplus"):
    """Elementwise `log(1 + exp(beta * x)) / beta`."""

    beta: float = 1.0

    def __post_init__(self) -> None:
        arguments.number("beta", self.beta, "(0, inf)")

    @staticmethod
    @formula
    def evaluate(x: Real, beta: Real) -> tuple[Real, Real]:
        real = type(x)
        slope, _, e = logistic(beta * x)
        return (real(0) if x < real(0) else x) + log1p(e) * (real(1) / beta), slope

    @staticmethod
    @formula
    def bend(x: Real, beta: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        s, complement, _e = logistic(beta * x)
        second = beta * s * complement
        return second, beta * second * (complement - s)


@dataclass(frozen=True)
class Sine(ActivationLayer, name="sine"):
    """Elementwise `sin(frequency * x)`. In a model, the `Linear` before it starts as in a SIREN.

    A first such `Linear` starts by spanning about `bandwidth` radians over inputs in [-1, 1].
    """

    frequency: float = 1.0
    bandwidth: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("bandwidth", self.bandwidth, "(0, inf)")

    @property
    def reach(self) -> float:
        return SINCOS_REACH / max(abs(self.parameter), 1.0)

    @staticmethod
    @formula
    def evaluate(x: Real, frequency: Real) -> tuple[Real, Real]:
        return math.sin(frequency * x), frequency * math.cos(frequency * x)

    @staticmethod
    @formula
    def evaluate_near(x: Real, frequency: Real) -> tuple[Real, Real]:
        sin, cos = sincos(frequency * x)
        return sin, frequency * cos

    @staticmethod
    @formula
    def bend(x: Real, frequency: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        return -frequency * frequency * y, -frequency * frequency * slope
