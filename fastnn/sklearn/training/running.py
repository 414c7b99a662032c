"""Hands the networks to `fit`, and tells each when to stop."""

import math
from typing import Any, NamedTuple

import numpy as np

import fastnn
from fastnn import History, Sequential
from fastnn.sklearn.parameters import Parameters
from fastnn.sklearn.targets import Target
from fastnn.sklearn.training.recipes import LEAST_PATIENCE, Adaptive, Recipe
from fastnn.sklearn.training.rows import Examples, Fold

_LEAST_GAIN = 1e-4  # of an epoch, for a loss that still falls: scikit-learn's default `tol`
_FEW_ROWS = 256  # in all epochs, which take less time than starting threads does


class Curves(NamedTuple):
    """A value for each epoch of one network. `scores` and `outputs` are of validation rows.

    `kept_loss` is that of the epoch that the network is left at, on those rows if there are any.
    It is `cut_short` if it had all its epochs, and was still gaining.
    """

    losses: list[float]
    scores: list[float]
    outputs: list[np.ndarray]
    kept_loss: float
    cut_short: bool


class Run:
    """One network's training. It is the callback that stops it, by scikit-learn's rule."""

    def __init__(
        self, network: Sequential, target: Target, fold: Fold, recipe: Recipe, p: Parameters
    ) -> None:
        self.network, self.fold, self.recipe = network, fold, recipe
        self.keeps_outputs = self.prints = False
        self._target, self._tol, self._full_batch = target, p.tol, p.solver == "lbfgs"
        self._scores: list[float] = []
        self._outputs: list[np.ndarray] = []
        self._least, self._stalled, self._stopped = math.inf, 0, False

    def options(self) -> dict[str, Any]:
        """Its own arguments of `fit`, whose `patience` only keeps the best epoch."""
        (weight, validation, *_), recipe = self.fold, self.recipe
        watched = validation or self.prints or recipe.patience < math.inf or self._full_batch
        return {
            "sample_weight": weight,
            "epochs": recipe.epochs,
            "optimizer": recipe.optimizer,
            "rates": recipe.rates,
            "batch_size": recipe.batch_size,
            "validation_data": validation.examples if validation else None,
            "patience": recipe.epochs if validation else None,
            "callbacks": [self] if watched else [],
        }

    def __call__(self, network: Sequential, history: History) -> bool:
        loss, validation = history.loss[-1], self.fold.validation
        if validation:
            _, y, weight = validation.examples
            loss, outputs = history.val_loss[-1], validation.outputs(network, self._target)
            self._scores.append(self._target.score(outputs, y, weight))
            if self.keeps_outputs:
                self._outputs.append(outputs)
        if self.prints:
            print(report(len(history.loss), history.loss[-1], self._scores[-1:]))
        self._stopped = self._has_settled(history.loss) if self._full_batch else self._tires(loss)
        return self._stopped

    def _has_settled(self, losses: list[float]) -> bool:
        earlier = losses[-1 - LEAST_PATIENCE : -LEAST_PATIENCE]
        return any(each - losses[-1] < self._tol * abs(each) for each in earlier)

    def _tires(self, loss: float) -> bool:
        self._stalled = 0 if loss < self._least - self._tol else self._stalled + 1
        self._least, rate = min(self._least, loss), self.recipe.optimizer.lr
        if self._stalled > self.recipe.patience and isinstance(rate, Adaptive) and rate.cut():
            self._stalled = 0
        return self._stalled > self.recipe.patience

    def curves(self, history: History) -> Curves:
        watched = history.val_loss or history.loss
        recent = min(LEAST_PATIENCE, -(-len(watched) // 2))
        gain = min(watched[:-recent], default=math.inf) - min(watched[-recent:])
        gains = gain > recent * max(self._tol, _LEAST_GAIN)
        cut_short = (gains or self._full_batch) and not (self._stopped or history.converged)
        kept_loss = min(history.val_loss, default=history.loss[-1])
        return Curves(history.loss, self._scores, self._outputs, kept_loss, cut_short)


def report(epoch: int, loss: float, scores: list[float]) -> str:
    """As scikit-learn prints it."""
    lines = [f"Iteration {epoch}, loss = {loss:.8f}", *(f"Validation score: {s:f}" for s in scores)]
    return "\n".join(lines)


class _Networks(fastnn.Ensemble):
    def _report_divergence(self, histories: list[History]) -> None:
        """The estimator does that."""


def train(
    runs: list[Run], target: Target, examples: Examples, p: Parameters, recalibrate: bool
) -> list[Curves | None]:
    """Each network keeps its best epoch, if it has validation rows. None is one that diverged."""
    x, y, _ = examples
    common: dict[str, Any] = {"loss": target.loss, "recalibrate": recalibrate}
    common["shuffle"] = bool(p.shuffle)
    if len(runs) == 1 or len(y) * runs[0].recipe.epochs < _FEW_ROWS:
        runs[0].prints = len(runs) == 1 and bool(p.verbose)
        return [_alone(run, x, y, common | run.options()) for run in runs]
    networks, options = _Networks(run.network for run in runs), [run.options() for run in runs]
    every: dict[str, Any] = {name: [each[name] for each in options] for name in options[0]}
    histories = networks.fit(x, y, progress=bool(p.verbose), **(every | common))
    ended = enumerate(zip(runs, histories))
    return [None if i in networks.diverged else run.curves(history) for i, (run, history) in ended]


def _alone(run: Run, x: Any, y: Any, options: dict[str, Any]) -> Curves | None:
    try:
        return run.curves(run.network.fit(x, y, progress=False, **options))
    except fastnn.DivergenceError:
        return None
