"""The optimizers: PyTorch's updates, except that weight decay applies to `Linear` weights only."""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fastnn import arguments
from fastnn.formulas.elementary import Formula, Real, formula
from fastnn.pickles import Picklable
from fastnn.schedules import Schedule

__all__ = ["BFGS", "LBFGS", "SGD", "Adam", "AdamW", "Muon"]

COEFFICIENTS = 8
Coefficients = tuple[Real, Real, Real, Real, Real, Real, Real, Real]
Floats = float | np.ndarray


class Rule(NamedTuple):
    """`apply(parameter, gradient, first, second, decays, coefficients)` and its count of moments.

    It returns the new parameter and moments. Moments past that count come in as 0 and are not
    kept. `decays` is 1 for a `Linear` weight and otherwise 0. With `muon`, the weights of all
    `Linear` layers but the last take that instead.
    """

    apply: Formula
    moments: int
    muon: "Orthogonal | None" = None


class Orthogonal(NamedTuple):
    """Muon's step for a weight, which goes through a matrix X of that weight's shape.

    `before` has X in place of the parameters. X is then multiplied by its `unit_factor`, and goes
    through the `iterations`. `after` has it in place of the gradients.
    """

    before: Rule
    steps: int
    after: Rule

    def iterations(self, longer_side: int) -> list[tuple[tuple[float, float], ...]]:
        """A factor and a shift of the diagonal for `G = X @ X.T`, and then those for `P = G @ G`.

        `P @ X` is the next X. This is Newton-Schulz's `a + b G + c G**2` with its square completed,
        so that no product has a matrix to add. The last P also gives X the size of an AdamW step.
        """
        a, b, c = 3.4445, -4.775, 2.0315
        sizes = [1.0] * (self.steps - 1) + [0.2 * math.sqrt(longer_side)]
        return [((c**0.5, b / 2 / c**0.5), (size, size * (a - b * b / 4 / c))) for size in sizes]


@dataclass(frozen=True)
class Optimizer(Picklable):
    """`lr` is a number or a schedule. `clip_norm` caps the norm of all gradients together."""

    lr: float | Schedule = 1e-3
    _: KW_ONLY
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Schedule):
            arguments.number("lr", self.lr, "[0, inf)")
        if self.clip_norm is not None:
            arguments.number("clip_norm", self.clip_norm, "(0, inf)")

    @property
    def rule(self) -> Rule:
        raise NotImplementedError

    def coefficients(self, lr: Floats, step: Floats) -> tuple[Floats, ...]:
        """What `rule` needs at `step`, which counts from 1. Both may be arrays, for many steps."""
        raise NotImplementedError


@formula
def clip_factor(sum_of_squares: float, clip_norm: float) -> float:
    """What brings gradients with this sum of squares within `clip_norm`."""
    factor = clip_norm / (math.sqrt(sum_of_squares) + 1e-6)
    return 1.0 if factor > 1.0 else factor


@formula
def unit_factor(sum_of_squares: float) -> float:
    """What gives a matrix a Frobenius norm of 1, unless it is next to 0."""
    return 1.0 / max(math.sqrt(sum_of_squares), 1e-7)


@formula
def at_rate(c: Coefficients, rate: Real) -> Coefficients:
    """For `rate` times the learning rate. Every rule has its multiples of that in these places."""
    return c[0] * rate, c[1], c[2], c[3], c[4], c[5] * rate, c[6] * rate, c[7]


@formula
def _plain_sgd(
    parameter: Real, gradient: Real, unused: Real, _: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    lr, weight_decay = c[0], c[1]
    return parameter - lr * (gradient + decays * weight_decay * parameter), unused, unused


@formula
def _sgd(
    parameter: Real, gradient: Real, velocity: Real, unused: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    lr, weight_decay, momentum, of_gradient, of_velocity, _, _, _ = c
    gradient += decays * weight_decay * parameter
    velocity = momentum * velocity + gradient
    return parameter - lr * (of_gradient * gradient + of_velocity * velocity), velocity, unused


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent, with optional momentum: `v = momentum * v + g`, then `p -= lr * v`."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("momentum", self.momentum, "[0, 1)")
        arguments.number("weight_decay", self.weight_decay, "[0, inf)")
        arguments.flag_fields(self)
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov=True needs a momentum above 0")

    @property
    def rule(self) -> Rule:
        return Rule(_sgd, 1) if self.momentum else Rule(_plain_sgd, 0)

    def coefficients(self, lr: Floats, step: Floats) -> tuple[Floats, ...]:
        direction = (1.0, self.momentum) if self.nesterov else (0.0, 1.0)
        return lr, self.weight_decay, self.momentum, *direction


@formula
def _adam(
    parameter: Real, gradient: Real, mean: Real, square: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    step_size, eps, mean_rate, square_rate, penalty, shrinkage, _, _ = c
    gradient += decays * penalty * parameter
    parameter -= decays * shrinkage * parameter
    mean += mean_rate * (gradient - mean)
    square += square_rate * gradient * gradient - square_rate * square
    return parameter - step_size * mean / (math.sqrt(square) + eps), mean, square


_ADAM = Rule(_adam, 2)


def _filled(beta: float, step: Floats) -> Floats:
    """`1 - beta**step`: how much of an average that starts at 0 is filled."""
    exponent = step * (math.log(beta) if beta else -math.inf)
    return -np.expm1(exponent) if isinstance(step, np.ndarray) else -float(np.expm1(exponent))


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` adds an L2 penalty to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.shape(self.betas) != (2,):
            raise ValueError(f"betas must be a pair of numbers, got {self.betas!r}")
        betas = tuple(arguments.number("betas", beta, "[0, 1)") for beta in self.betas)
        object.__setattr__(self, "betas", betas)
        arguments.number("eps", self.eps, "[1e-30, inf)")  # 0 would give 0 / 0 for a dead unit
        arguments.number("weight_decay", self.weight_decay, "[0, inf)")

    @property
    def rule(self) -> Rule:
        return _ADAM

    def coefficients(self, lr: Floats, step: Floats) -> tuple[Floats, ...]:
        first, second = self.betas
        # Both bias corrections move into the step size and eps, which saves a division.
        root = (np.sqrt if isinstance(step, np.ndarray) else math.sqrt)(_filled(second, step))
        step_size = lr * root / _filled(first, step)
        decay = (0.0, lr * self.weight_decay) if self.decoupled else (self.weight_decay, 0.0)
        return step_size, self.eps * root, 1 - first, 1 - second, *decay


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam that shrinks the weights by `lr * weight_decay` each step, apart from the gradient."""

    weight_decay: float = 0.01
    decoupled = True


@formula
def _average(
    _: Real, gradient: Real, mean: Real, unused: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    mean = gradient + c[7] * (mean - gradient)
    return mean, mean, unused


@formula
def _look_ahead(
    _: Real, gradient: Real, mean: Real, unused: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    mean = gradient + c[7] * (mean - gradient)
    return gradient + c[7] * (mean - gradient), mean, unused


@formula
def _descend(
    parameter: Real, direction: Real, unused: Real, _: Real, decays: Real, c: Coefficients
) -> tuple[Real, Real, Real]:
    shrinkage, lr = c[5], c[6]
    return parameter - shrinkage * parameter - lr * direction, unused, unused


@dataclass(frozen=True)
class Muon(Optimizer):
    """Momentum that is made orthogonal (Jordan et al., 2024), for the weights of `Linear` layers.

    It is `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, so AdamW's learning rates suit
    it. Its `ns_steps` iterations run in the model's precision. The last `Linear`, and all that is
    no such weight, take `AdamW(lr, betas, weight_decay=weight_decay)`.
    """

    momentum: float = 0.95
    weight_decay: float = 0.1
    _: KW_ONLY
    nesterov: bool = True
    ns_steps: int = 5
    betas: tuple[float, float] = (0.9, 0.999)

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("momentum", self.momentum, "[0, 1)")
        arguments.number("weight_decay", self.weight_decay, "[0, inf)")
        arguments.flag_fields(self)
        object.__setattr__(self, "ns_steps", arguments.integer("ns_steps", self.ns_steps, 1, 99))
        object.__setattr__(self, "betas", Adam(betas=self.betas).betas)

    @property
    def rule(self) -> Rule:
        return _muon(self.nesterov, self.ns_steps)

    def coefficients(self, lr: Floats, step: Floats) -> tuple[Floats, ...]:
        return *_adamw(self.betas, self.weight_decay).coefficients(lr, step), lr, self.momentum


@functools.cache
def _muon(nesterov: bool, steps: int) -> Rule:
    before = Rule(_look_ahead if nesterov else _average, 1)
    return _ADAM._replace(muon=Orthogonal(before, steps, Rule(_descend, 0)))


@functools.lru_cache
def _adamw(betas: tuple[float, float], weight_decay: float) -> AdamW:
    return AdamW(betas=betas, weight_decay=weight_decay)


@dataclass(frozen=True)
class QuasiNewton(Picklable):
    """A step uses all rows and a line search. `weight_decay` adds an L2 penalty, as for `SGD`."""

    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        arguments.number("weight_decay", self.weight_decay, "[0, inf)")


@dataclass(frozen=True)
class BFGS(QuasiNewton):
    """The self-scaled Broyden method (Al-Baali, 1998), on a dense inverse Hessian.

    An epoch of `fit` is one step, on all rows and with a line search. It is for smooth problems
    that need high accuracy, in models of up to 16,000 parameters; `LBFGS` takes any number.
    `weight_decay` adds `weight_decay * w**2 / 2` to the loss, for each weight of a `Linear`.
    """

    most_parameters: ClassVar[int] = 16_000  # whose triangle takes 1 GB


@dataclass(frozen=True)
class LBFGS(QuasiNewton):
    """Limited-memory BFGS (Liu and Nocedal, 1989), from the last `history_size` steps.

    It is used as `BFGS` is. Each of those steps takes 16 bytes for each parameter.
    """

    history_size: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.integer_fields(self, history_size=1)
