"""What the parameters and a style come to for one network, on a table of some size."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import fastnn
from fastnn.cache import lazy
from fastnn.schedules import Cosine, Schedule
from fastnn.sklearn.parameters import Parameters, chosen, is_auto
from fastnn.sklearn.styles import PLAIN, Style

_STEADY_RATE, _ALPHA = 2e-3, 0.003
_WARM_UP = 0.05  # of all steps
_FRESH_STEPS = 12
_PATIENCE, LEAST_PATIENCE = 0.25, 10  # of all epochs, and in epochs
_FULL_RATE_ROWS, _FULL_RATE_VARIANCE = 100, 100
_SGD_STEPS, _SGD_EPOCHS = 4000, 400  # it needs many steps; those epochs go as far as scikit-learn's
_LBFGS_STEPS, _LBFGS_PAIRS = 200, 10
_MUON_STEPS = 3  # of its iteration; five are no better on tables
_FEWEST_BATCHES = 4  # in an epoch, as far as a style enlarges them
_LEAST_RATE, _RATE_CUT = 1e-6, 5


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


@dataclass(frozen=True)
class Adaptive(Schedule):
    """`lr`, until it is `cut`."""

    least: float

    @lazy
    def _rates(self) -> list[float]:
        return [self.lr]

    def cut(self) -> bool:
        """Lowers the rate, unless it is tiny already."""
        if lowers := self._rates[-1] > self.least:
            self._rates.append(self._rates[-1] / _RATE_CUT)
        return lowers

    def __call__(self, step: ArrayLike) -> np.ndarray:
        return np.full(np.shape(step), self._rates[-1])


class Recipe(NamedTuple):
    """How one network is trained. Training stops after more than `patience` epochs of no gain."""

    epochs: int
    batch_size: int
    optimizer: Any
    patience: float
    rates: dict[str, float] | None = None


class Job(NamedTuple):
    """What one network is about to be trained on. `variance` is the sum of the features'."""

    rows: int
    variance: float
    sgd_factor: float
    validated: bool
    partial: bool
    rows_before: int
    steps_since_carried: int | None


def recipe(p: Parameters, job: Job, style: Style) -> Recipe:
    """Larger tables get larger batches and fewer epochs, though more steps in all."""
    rows = job.rows
    if p.solver == "lbfgs":
        optimizer = fastnn.LBFGS(_LBFGS_PAIRS, weight_decay=_penalty(p, rows) / job.sgd_factor)
        return Recipe(min(chosen(p.max_iter, _LBFGS_STEPS), p.max_fun), rows, optimizer, math.inf)
    if style.muon and not _leaves_room_for_muon(p):
        style = style._replace(muon=False, rate=PLAIN.rate, batch=1)
    wanted = min(max(1.25 * math.sqrt(rows), 16), 1024)
    wanted = max(min(wanted * style.batch, rows / _FEWEST_BATCHES, 1024), wanted)
    batch_size = min(chosen(p.batch_size, math.ceil(rows / math.ceil(rows / wanted))), rows)
    epochs = round(min(max(500 / rows**0.25, 12), 100) * style.epochs)
    if p.solver == "sgd":
        epochs = max(epochs, min(_SGD_STEPS * batch_size // rows, _SGD_EPOCHS))
    epochs = 1 if job.partial else chosen(p.max_iter, epochs)

    patience = max(LEAST_PATIENCE, _PATIENCE * epochs)
    if not job.validated:
        patience = LEAST_PATIENCE if (p.tol or _adapts(p)) and not job.partial else math.inf
    rates = None if style.scale_rate == 1 else {"0": style.scale_rate}
    optimizer = _optimizer(p, job, style, epochs, batch_size)
    return Recipe(epochs, batch_size, optimizer, chosen(p.n_iter_no_change, patience), rates)


def _leaves_room_for_muon(p: Parameters) -> bool:
    """Whether the user has set nothing that Muon lacks."""
    adams = (getattr(p, k) == getattr(Parameters, k) for k in ("beta_1", "beta_2", "epsilon"))
    return p.solver == "auto" and is_auto(p.alpha) and all(adams)


def _penalty(p: Parameters, batch_size: int) -> float:
    return chosen(p.alpha, _ALPHA) / batch_size


def _optimizer(p: Parameters, job: Job, style: Style, epochs: int, batch_size: int) -> Any:
    epoch_steps, penalty = math.ceil(job.rows / batch_size), _penalty(p, batch_size)
    lr: Any = _rate(p, job.partial, style)
    if p.solver == "sgd":
        lr, penalty = lr * job.sgd_factor, penalty / job.sgd_factor
    elif is_auto(p.learning_rate_init) and job.validated:
        # Adam moves each weight by the rate. With many features, or few rows, the first epochs
        # would then pass the best fit before it could be seen.
        lr *= min(job.rows / _FULL_RATE_ROWS, 1) ** 0.5
        lr /= max(job.variance / _FULL_RATE_VARIANCE, 1) ** 0.5
    elif is_auto(p.learning_rate_init) and job.partial and job.steps_since_carried is not None:
        # With no moments, its first steps move all weights at once, which would undo a good fit.
        lr *= min((job.steps_since_carried + epoch_steps) / _FRESH_STEPS, 1)
    if _decays(p, job.partial):
        lr = Cosine(lr, epochs * epoch_steps, int(_WARM_UP * epochs * epoch_steps))
    elif p.learning_rate == "invscaling" and p.solver == "sgd":
        lr = InverseScaling(lr, p.power_t, epoch_steps, job.rows, job.rows_before)
    elif _adapts(p) and not job.partial:
        lr = Adaptive(lr, _LEAST_RATE * job.sgd_factor)
    betas = p.beta_1, p.beta_2
    if p.solver == "sgd":
        return fastnn.SGD(lr, p.momentum, bool(p.nesterovs_momentum and p.momentum), penalty)
    if style.muon:
        options: Any = {"nesterov": bool(p.nesterovs_momentum), "ns_steps": _MUON_STEPS}
        return fastnn.Muon(lr, p.momentum, style.decay, betas=betas, **options)
    if style.decay and is_auto(p.alpha):
        return fastnn.AdamW(lr, betas, p.epsilon, style.decay)
    return fastnn.Adam(lr, betas, p.epsilon, penalty)


def _adapts(p: Parameters) -> bool:
    return p.learning_rate == "adaptive" and p.solver == "sgd"


def _decays(p: Parameters, partial: bool) -> bool:
    return p.learning_rate == "cosine" and not partial


def _rate(p: Parameters, partial: bool, style: Style = PLAIN) -> float:
    return chosen(p.learning_rate_init, style.rate if _decays(p, partial) else _STEADY_RATE)


def divergence_advice(p: Parameters, partial: bool) -> str:
    """In place of a network's own, whose remedies an estimator lacks or has already applied."""
    others = ", lower momentum, or use solver='adam'" if p.solver == "sgd" else ""
    return (
        "training diverged: the loss or a weight became NaN or infinite. "
        f"Set learning_rate_init below {_rate(p, partial):g}{others}."
    )
