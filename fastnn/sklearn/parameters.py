"""The parameters that both estimators have, and what they come to for a table of some size."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import fastnn
from fastnn import arguments
from fastnn.formulas.optimizers import Optimizer
from fastnn.plan.backend import DTYPES, Precision
from fastnn.schedules import Cosine, Schedule

_NETWORKS = 5
_PEAK_RATE, _STEADY_RATE = 1e-2, 2e-3
_WARM_UP = 0.05  # of all steps
_FRESH_STEPS = 12
_PATIENCE, _LEAST_PATIENCE = 0.25, 10  # of all epochs, and in epochs
_HELD_OUT_ROWS = 100  # that "auto" aims for, between a tenth and a fifth
_FEWEST_VALIDATED = 10  # with fewer rows, each is needed for training
_FULL_RATE_ROWS, _FULL_RATE_VARIANCE = 100, 100
_SGD_STEPS, _SGD_EPOCHS = 4000, 400  # it needs many steps; those epochs go as far as scikit-learn's
_REFUSED = {
    ("solver", "lbfgs"): "use 'adam', which with its default schedule suits small tables too",
    ("learning_rate", "adaptive"): "use 'cosine', which also lowers the rate as training goes on",
}


@dataclass(eq=False, repr=False)
class Parameters:
    """They are stored as given, and checked by `fit`."""

    hidden_layer_sizes: Any = (128, 64, 64)
    activation: Any = "gelu"
    _: KW_ONLY
    norm: str | None = None
    dropout: float = 0.05
    n_bins: int | str = "auto"
    n_networks: int | str = "auto"
    linear: bool = True
    solver: str = "adam"
    alpha: float = 0.003
    batch_size: int | str = "auto"
    learning_rate: str = "cosine"
    learning_rate_init: float | str = "auto"
    power_t: float = 0.5
    max_iter: int | str = "auto"
    shuffle: bool = True
    random_state: Any = None
    tol: float = 0.0
    verbose: bool | int = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = True
    validation_fraction: float | str = "auto"
    beta_1: float = 0.9
    beta_2: float = 0.99
    epsilon: float = 1e-8
    n_iter_no_change: float | str = "auto"
    max_fun: int = 15000
    device: str = "cpu"
    precision: Precision = "float32"


def check(p: Parameters) -> None:
    """Raises for a bad parameter, by its name. `fastnn.mlp` checks those that it takes."""
    for (name, value), advice in _REFUSED.items():
        if getattr(p, name) == value:
            raise ValueError(f"{name}={value!r} is not supported; {advice}")
    arguments.choice("precision", p.precision, DTYPES)
    arguments.choice("solver", p.solver, ("adam", "sgd"))
    arguments.choice("learning_rate", p.learning_rate, ("cosine", "constant", "invscaling"))
    for name in ("alpha", "power_t", "tol"):
        arguments.number(name, getattr(p, name), "[0, inf)")
    for name in ("momentum", "beta_1", "beta_2"):
        arguments.number(name, getattr(p, name), "[0, 1)")
    if p.validation_fraction != "auto":
        arguments.number("validation_fraction", p.validation_fraction, "[0, 1)")
    arguments.number("epsilon", p.epsilon, "[1e-30, inf)")
    for name in ("linear", "shuffle", "warm_start", "nesterovs_momentum", "early_stopping"):
        arguments.flag(name, getattr(p, name))
    for name in ("n_networks", "batch_size", "max_iter"):
        _count(p, name, 1)
    _count(p, "n_bins", 0, 0)


def _count(p: Parameters, name: str, auto: Any, minimum: int = 1) -> Any:
    value = getattr(p, name)
    return auto if value == "auto" else arguments.integer(f"{name}, unless 'auto',", value, minimum)


def bins(p: Parameters, validated: bool) -> int | None:
    """Ramps make it easy to fit noise, so "auto" has them only beside early stopping."""
    return _count(p, "n_bins", None if validated else 0, 0)


def network_count(p: Parameters, validated: bool) -> int:
    return _count(p, "n_networks", _NETWORKS if validated else 1)


def held_out_fraction(p: Parameters, rows: int) -> float:
    """At a fifth, each row of a small table is held out by one of the five networks."""
    if not p.early_stopping or not p.validation_fraction or rows < _FEWEST_VALIDATED:
        return 0.0
    if p.validation_fraction == "auto":
        return min(max(_HELD_OUT_ROWS / rows, 0.1), 1 / _NETWORKS)
    return max(float(p.validation_fraction), 2 / rows)


class Architecture(NamedTuple):
    hidden_layer_sizes: tuple[int, ...]
    activation: Any
    norm: str | None
    dropout: float
    precision: Precision

    @classmethod
    def of(cls, p: Parameters) -> "Architecture":
        sizes = (
            p.hidden_layer_sizes if np.iterable(p.hidden_layer_sizes) else [p.hidden_layer_sizes]
        )
        widths = tuple(arguments.integer("each of hidden_layer_sizes", size) for size in sizes)
        return cls(widths, p.activation, p.norm, p.dropout, p.precision)

    def build(self, inputs: int, outputs: int, seed: int, device: str) -> fastnn.Sequential:
        renamed: dict[Any, Any] = {"logistic": "sigmoid", "identity": fastnn.LeakyReLU(1.0)}
        return fastnn.mlp(
            [inputs, *self.hidden_layer_sizes, outputs],
            activation=renamed.get(self.activation, self.activation),
            norm=self.norm,
            dropout=self.dropout,
            seed=seed,
            device=device,
            precision=self.precision,
        )


@dataclass(frozen=True)
class InverseScaling(Schedule):
    """`lr / (rows seen + 1) ** power`, which changes after each epoch."""

    power: float
    epoch_steps: int
    epoch_rows: int
    rows_before: int

    def __call__(self, step: ArrayLike) -> np.ndarray:
        seen = self.rows_before + np.floor_divide(step, self.epoch_steps) * self.epoch_rows
        return self.lr / np.float_power(seen + 1, self.power)


class Recipe(NamedTuple):
    """How one network is trained. Training stops after more than `patience` epochs of no gain."""

    epochs: int
    batch_size: int
    optimizer: Optimizer
    patience: float
    recalibrate: bool


class Job(NamedTuple):
    """What one network is about to be trained on. `variance` is the sum of the features'."""

    rows: int
    variance: float
    sgd_factor: float
    validated: bool
    partial: bool
    rows_before: int
    steps_since_carried: int | None


def recipe(p: Parameters, job: Job) -> Recipe:
    """Larger tables get larger batches and fewer epochs, though more steps in all."""
    rows = job.rows
    batch_size = _count(p, "batch_size", None)
    if batch_size is None:
        wanted = min(max(1.25 * math.sqrt(rows), 16), 1024)
        batch_size = math.ceil(rows / math.ceil(rows / wanted))
    batch_size = min(batch_size, rows)
    epochs = round(min(max(500 / rows**0.25, 12), 100))
    if p.solver == "sgd":
        epochs = max(epochs, min(_SGD_STEPS * batch_size // rows, _SGD_EPOCHS))
    epochs = 1 if job.partial else _count(p, "max_iter", epochs)

    patience = math.inf
    if p.n_iter_no_change != math.inf:
        unvalidated = _LEAST_PATIENCE if p.tol and not job.partial else math.inf
        auto = max(_LEAST_PATIENCE, _PATIENCE * epochs) if job.validated else unvalidated
        patience = _count(p, "n_iter_no_change", auto)
    optimizer = _optimizer(p, job, epochs, batch_size)
    # A later partial fit must not replace the statistics of all rows so far with its own.
    return Recipe(epochs, batch_size, optimizer, patience, not (job.partial and job.rows_before))


def _optimizer(p: Parameters, job: Job, epochs: int, batch_size: int) -> Optimizer:
    epoch_steps, penalty = math.ceil(job.rows / batch_size), p.alpha / batch_size
    lr: Any = _rate(p, job.partial)
    if p.solver == "sgd":
        lr, penalty = lr * job.sgd_factor, penalty / job.sgd_factor
    elif p.learning_rate_init == "auto" and job.validated:
        # Adam moves each weight by the rate. With many features, or few rows, the first epochs
        # would then pass the best fit before it could be seen.
        lr *= min(job.rows / _FULL_RATE_ROWS, 1) ** 0.5
        lr /= max(job.variance / _FULL_RATE_VARIANCE, 1) ** 0.5
    elif p.learning_rate_init == "auto" and job.partial and job.steps_since_carried is not None:
        # With no moments, its first steps move all weights at once, which would undo a good fit.
        lr *= min((job.steps_since_carried + epoch_steps) / _FRESH_STEPS, 1)
    if _decays(p, job.partial):
        lr = Cosine(lr, epochs * epoch_steps, int(_WARM_UP * epochs * epoch_steps))
    elif p.learning_rate == "invscaling" and p.solver == "sgd":
        lr = InverseScaling(lr, p.power_t, epoch_steps, job.rows, job.rows_before)
    if p.solver == "sgd":
        return fastnn.SGD(lr, p.momentum, bool(p.nesterovs_momentum and p.momentum), penalty)
    return fastnn.Adam(lr, (p.beta_1, p.beta_2), p.epsilon, penalty)


def _decays(p: Parameters, partial: bool) -> bool:
    return p.learning_rate == "cosine" and not partial


def _rate(p: Parameters, partial: bool) -> float:
    if p.learning_rate_init == "auto":
        return _PEAK_RATE if _decays(p, partial) else _STEADY_RATE
    return arguments.number("learning_rate_init", p.learning_rate_init, "(0, inf)")


def divergence_advice(p: Parameters, partial: bool) -> str:
    """In place of a network's own, whose remedies an estimator lacks or has already applied."""
    others = ", lower momentum, or use solver='adam'" if p.solver == "sgd" else ""
    return (
        "training diverged: the loss or a weight became NaN or infinite. "
        f"Set learning_rate_init below {_rate(p, partial):g}{others}."
    )
