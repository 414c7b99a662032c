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
_PATIENCE = 0.25  # of all epochs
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
    validation_fraction: float = 0.1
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
    for name in ("momentum", "validation_fraction", "beta_1", "beta_2"):
        arguments.number(name, getattr(p, name), "[0, 1)")
    arguments.number("epsilon", p.epsilon, "[1e-30, inf)")
    for name in ("shuffle", "warm_start", "nesterovs_momentum", "early_stopping"):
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


def recipe(p: Parameters, rows: int, validated: bool, partial: bool, rows_before: int) -> Recipe:
    """Larger tables get larger batches and fewer epochs, though more steps in all."""
    batch_size = _count(p, "batch_size", None)
    if batch_size is None:
        wanted = min(max(1.25 * math.sqrt(rows), 16), 1024)
        batch_size = math.ceil(rows / math.ceil(rows / wanted))
    batch_size = min(batch_size, rows)
    epochs = 1 if partial else _count(p, "max_iter", round(min(max(500 / rows**0.25, 12), 100)))
    epoch_steps = math.ceil(rows / batch_size)

    decays = p.learning_rate == "cosine" and not partial
    lr: Any = _PEAK_RATE if decays else _STEADY_RATE
    if p.learning_rate_init != "auto":
        lr = arguments.number("learning_rate_init", p.learning_rate_init, "(0, inf)")
    if decays:
        lr = Cosine(lr, epochs * epoch_steps, int(_WARM_UP * epochs * epoch_steps))
    elif p.learning_rate == "invscaling" and p.solver == "sgd":
        lr = InverseScaling(lr, p.power_t, epoch_steps, rows, rows_before)
    penalty = p.alpha / batch_size
    optimizer = (
        fastnn.SGD(lr, p.momentum, bool(p.nesterovs_momentum and p.momentum), penalty)
        if p.solver == "sgd"
        else fastnn.Adam(lr, (p.beta_1, p.beta_2), p.epsilon, penalty)
    )

    patience = math.inf
    if p.n_iter_no_change != math.inf:
        patience = _count(
            p, "n_iter_no_change", max(10, _PATIENCE * epochs) if validated else patience
        )
    # A later partial fit must not replace the statistics of all rows so far with its own.
    return Recipe(epochs, batch_size, optimizer, patience, not (partial and rows_before))
