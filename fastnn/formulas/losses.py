"""The losses. Each is a mean over rows, and has PyTorch's maths where PyTorch has the loss."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fastnn import arguments
from fastnn.formulas.elementary import Formula, Real, exp_minus, formula, log1p, logistic
from fastnn.pickles import Picklable

__all__ = [
    "MAE",
    "MSE",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "Gamma",
    "Huber",
    "Poisson",
    "Quantile",
    "Tweedie",
]

LOSSES: dict[str, type["LossFunction"]] = {}


@dataclass(frozen=True)
class LossFunction(Picklable):
    """A loss. Targets must lie within `target_range`."""

    target_range: ClassVar[tuple[float, float]] = (-math.inf, math.inf)
    in_user_units: ClassVar[bool] = False  # behind `Unstandardize`; or else in standardized ones

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            LOSSES[name] = cls

    def constants(self, outputs: int) -> np.ndarray:
        """One float64 for each output column, which the formula gets as its last argument."""
        return np.zeros(outputs)


@dataclass(frozen=True)
class ElementwiseLoss(LossFunction):
    """The mean over columns of `evaluate(prediction, target, constant)`: a value and its slope."""

    evaluate: ClassVar[Formula]
    vectorizes: ClassVar[bool] = True


def _per_column(name: str, values: ArrayLike, outputs: int) -> np.ndarray:
    if np.size(values) not in (1, outputs):
        raise ValueError(f"{name} has {np.size(values)} values, but there are {outputs} outputs")
    return np.full(outputs, values, np.float64)


@dataclass(frozen=True)
class MSE(ElementwiseLoss, name="mse"):
    """The mean of `(prediction - target)**2` over `(rows, outputs)`."""

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, _: Real) -> tuple[Real, Real]:
        error = prediction - target
        return error * error, error + error


@dataclass(frozen=True)
class MAE(ElementwiseLoss, name="mae"):
    """The mean of `|prediction - target|` over `(rows, outputs)`."""

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, _: Real) -> tuple[Real, Real]:
        real = type(prediction)
        error = prediction - target
        return abs(error), (real(0) if error == real(0) else math.copysign(real(1), error))


@dataclass(frozen=True)
class Huber(ElementwiseLoss, name="huber"):
    """The mean over `(rows, outputs)` of half the squared error, turning linear beyond `delta`."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        arguments.number("delta", self.delta, "(0, inf)")

    def constants(self, outputs: int) -> np.ndarray:
        return np.full(outputs, self.delta, np.float64)

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, delta: Real) -> tuple[Real, Real]:
        real = type(prediction)
        error = prediction - target
        slope = math.copysign(delta, error) if abs(error) > delta else error
        return slope * (error - real(0.5) * slope), slope


@dataclass(frozen=True)
class Quantile(ElementwiseLoss):
    """The mean pinball loss over `(rows, outputs)`, least at the target's quantile `q`.

    `q` is one number, or one for each output.
    """

    q: ArrayLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "q", arguments.numbers("q", self.q, "(0, 1)"))

    def constants(self, outputs: int) -> np.ndarray:
        return _per_column("q", self.q, outputs)

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, q: Real) -> tuple[Real, Real]:
        real = type(prediction)
        error = prediction - target
        slope = real(1) - q if error > real(0) else -q
        return slope * error, (real(0) if error == real(0) else slope)


@formula
def _exp(x: Real) -> Real:
    real = type(x)
    e, _ = exp_minus(abs(x), real(0))
    return e if x < real(0) else real(1) / e


@dataclass(frozen=True)
class Poisson(ElementwiseLoss, name="poisson"):
    """The mean of `exp(prediction) - target * prediction` over `(rows, outputs)`.

    The prediction is the logarithm of the rate.
    """

    target_range = (0.0, math.inf)

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, _: Real) -> tuple[Real, Real]:
        rate = _exp(prediction)
        return rate - target * prediction, rate - target


@dataclass(frozen=True)
class Gamma(ElementwiseLoss, name="gamma"):
    """The mean of `prediction + target / exp(prediction)` over `(rows, outputs)`.

    The prediction is the logarithm of the mean, and targets are above 0.
    """

    target_range = (float(np.finfo(np.float32).tiny), math.inf)

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, _: Real) -> tuple[Real, Real]:
        ratio = target * _exp(-prediction)
        return prediction + ratio, type(prediction)(1) - ratio


@dataclass(frozen=True)
class Tweedie(ElementwiseLoss, name="tweedie"):
    """The mean of `m**(2 - p) / (2 - p) + target * m**(1 - p) / (p - 1)` over `(rows, outputs)`.

    The prediction is the logarithm of the mean `m`. With a `power` p between 1 and 2, it suits
    amounts that are often exactly 0.
    """

    power: float = 1.5
    target_range = (0.0, math.inf)

    def __post_init__(self) -> None:
        arguments.number("power", self.power, "(1, 2)")

    def constants(self, outputs: int) -> np.ndarray:
        return np.full(outputs, self.power, np.float64)

    @staticmethod
    @formula
    def evaluate(prediction: Real, target: Real, power: Real) -> tuple[Real, Real]:
        rising, falling = type(power)(2) - power, power - type(power)(1)
        first, second = _exp(rising * prediction), target * _exp(-falling * prediction)
        return first / rising + second / falling, first - second


@dataclass(frozen=True)
class BinaryCrossEntropy(ElementwiseLoss, name="binary_cross_entropy"):
    """The mean log loss of `(rows, outputs)` logits, for targets in [0, 1] of that shape.

    `pos_weight`, one number or one for each output, multiplies the positive term.
    """

    pos_weight: ArrayLike = 1.0
    target_range = (0.0, 1.0)

    def __post_init__(self) -> None:
        object.__setattr__(
            self, "pos_weight", arguments.numbers("pos_weight", self.pos_weight, "[0, inf)")
        )

    def constants(self, outputs: int) -> np.ndarray:
        return _per_column("pos_weight", self.pos_weight, outputs)

    @staticmethod
    @formula
    def evaluate(logit: Real, target: Real, pos_weight: Real) -> tuple[Real, Real]:
        real = type(logit)
        p, complement, e = logistic(logit)
        positive, negative = pos_weight * target, real(1) - target
        wrong_side = positive if logit < real(0) else negative
        value = wrong_side * abs(logit) + (positive + negative) * log1p(e)
        return value, negative * p - positive * complement


@dataclass(frozen=True)
class CrossEntropy(LossFunction, name="cross_entropy"):
    """Log loss from logits, for `(rows,)` class numbers or `(rows, classes)` probabilities.

    `label_smoothing` moves that share of each target to the uniform distribution. `class_weight`
    has one weight for each class.
    """

    label_smoothing: float = 0.0
    class_weight: ArrayLike | None = None
    target_range = (0.0, 1.0)

    def __post_init__(self) -> None:
        arguments.number("label_smoothing", self.label_smoothing, "[0, 1]")
        if self.class_weight is not None:
            weights = arguments.numbers("class_weight", self.class_weight, "[0, inf)")
            object.__setattr__(self, "class_weight", weights)

    def constants(self, outputs: int) -> np.ndarray:
        weights = 1.0 if self.class_weight is None else self.class_weight
        return _per_column("class_weight", weights, outputs)


# A row's cross-entropy takes three passes: its largest logit; the sums over classes of the two
# results of `softmax_terms`; and `cross_entropy_terms`, whose values add up to the loss.


@formula
def softmax_terms(
    gap: Real, target: Real, class_weight: Real, smoothing: Real, classes: Real
) -> tuple[Real, Real]:
    """A class's unnormalized probability and its mass in the loss. `gap` is `largest - logit`."""
    real = type(gap)
    odds, _ = exp_minus(gap, real(0))
    return odds, class_weight * (target + smoothing * (real(1) / classes - target))


@formula
def cross_entropy_terms(
    gap: Real, odds: Real, mass: Real, log_total_odds: Real, mass_per_odds: Real
) -> tuple[Real, Real]:
    """A class's part of the loss, and the loss's slope in its logit."""
    return mass * (gap + log_total_odds), odds * mass_per_odds - mass
