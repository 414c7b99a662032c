"""Hands rows to `Sequential.fit`, and tells it when to stop."""

import math
from typing import NamedTuple

import numpy as np

from fastnn import History, Sequential
from fastnn.nn.data import streams
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.linear.trend import Lines
from fastnn.sklearn.parameters import Parameters, Recipe
from fastnn.sklearn.targets import Target

_PROBED_ROWS = 128


class Features(streams.Computed):
    """A table's features, encoded only as they are sliced. A model streams such an array."""

    def __init__(self, encoder: TableEncoder, packed: Packed, dtype: np.dtype) -> None:
        super().__init__((packed.rows, encoder.n_features_out_), dtype)
        self.encoder, self.packed = encoder, packed

    def write(self, rows: slice, out: np.ndarray) -> None:
        self.encoder.write(self.packed.take(rows), out)

    def compact(self) -> "np.ndarray | Features":
        """All of them, encoded once, if streaming would take as much memory."""
        fits = self.size * self.dtype.itemsize <= streams.WINDOW_BYTES
        return self.encoder.expand(self.packed, self.dtype) if fits else self

    def take(self, rows: np.ndarray, axis: int) -> "np.ndarray | Features":
        """As an array's `take`, along the rows."""
        return Features(self.encoder, self.packed.take(rows), self.dtype).compact()


class Examples(NamedTuple):
    """Rows to train or validate on, as a network takes them."""

    x: np.ndarray | Features
    y: np.ndarray
    weight: np.ndarray | None

    def take(self, rows: np.ndarray) -> "Examples":
        weight = None if self.weight is None else self.weight[rows]
        return Examples(self.x.take(rows, axis=0), self.y[rows], weight)

    def variance(self) -> float:
        """About the sum of the features' variances."""
        rows = np.arange(0, len(self.y), math.ceil(len(self.y) / _PROBED_ROWS))
        return float(self.x.take(rows, axis=0)[:].var(0).sum())


def held_out(strata: np.ndarray, fraction: float, seed: int, count: int) -> np.ndarray:
    """`(count, rows)`: the rows that each network validates on. They overlap only if they must.

    Each stratum gives its share, and keeps at least one row to train on.
    """
    rows = len(strata)
    masks = np.zeros((count, rows), bool)
    if not fraction:
        return masks
    order = np.lexsort((np.random.default_rng(seed).random(rows), strata))
    firsts = np.flatnonzero(np.diff(strata[order], prepend=-1))
    for shift, mask in enumerate(masks):
        held = np.diff(np.floor((np.arange(rows + 1) + shift) * fraction + 1e-9)) > 0
        held[firsts] &= ~np.logical_and.reduceat(held, firsts)
        mask[order] = held
    return masks & masks.any(1).all()  # every network has a validation set, or none has


def validation_rows(
    strata: np.ndarray, mask: np.ndarray, weight: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows that choose a network's epoch, and their weights.

    A stratum too rare to have a row in `mask` lends its training rows, at a part of their
    weight. Otherwise the best epoch would be one that never predicts it.
    """
    lent = np.bincount(strata, mask)[strata] == 0
    rows = np.flatnonzero(mask | lent)
    if not lent.any():
        return rows, None if weight is None else weight[rows]
    shares = np.where(lent[rows], mask.mean(), 1)
    return rows, shares if weight is None else shares * weight[rows]


class Validation(NamedTuple):
    """Rows that choose a network's epoch. `lines` are those of any beyond the training range."""

    examples: Examples
    encoder: TableEncoder
    lines: list[Lines]
    keeps_outputs: bool = False

    def outputs(self, network: Sequential, target: Target) -> np.ndarray:
        outputs = network.predict(self.examples.x)
        for lines in self.lines:
            at_points = network.predict(self.encoder.expand(lines.points, outputs.dtype))
            outputs[lines.rows] = lines.outputs(at_points.T, target).T
        return outputs


class Curves(NamedTuple):
    """A value for each epoch of one network. `scores` and `outputs` are of validation rows.

    `kept_loss` is that of the epoch that the network is left at, on those rows if there are any.
    """

    losses: list[float]
    scores: list[float]
    outputs: list[np.ndarray]
    kept_loss: float


class _Monitor:
    """A callback that scores each epoch, and stops by scikit-learn's rule."""

    def __init__(
        self, target: Target, validation: Validation | None, patience: float, p: Parameters
    ) -> None:
        self.target, self.validation, self.patience, self.p = target, validation, patience, p
        self.scores: list[float] = []
        self.outputs: list[np.ndarray] = []
        self._least, self._stalled = math.inf, 0

    def __call__(self, network: Sequential, history: History) -> bool:
        loss = history.loss[-1]
        report = f"Iteration {len(history.loss)}, loss = {loss:.8f}"
        if self.validation:
            _, y, weight = self.validation.examples
            loss, outputs = history.val_loss[-1], self.validation.outputs(network, self.target)
            self.scores.append(self.target.score(outputs, y, weight))
            if self.validation.keeps_outputs:
                self.outputs.append(outputs)
            report += f"\nValidation score: {self.scores[-1]:f}"
        if self.p.verbose:
            print(report)
        self._stalled = 0 if loss < self._least - self.p.tol else self._stalled + 1
        self._least = min(self._least, loss)
        return self._stalled > self.patience


def train(
    network: Sequential,
    target: Target,
    examples: Examples,
    validation: Validation | None,
    recipe: Recipe,
    p: Parameters,
) -> Curves:
    """One call of the network's `fit`. With `validation`, it keeps its best epoch."""
    monitor = _Monitor(target, validation, recipe.patience, p)
    watched = validation or p.verbose or recipe.patience < math.inf
    history = network.fit(
        examples.x,
        examples.y,
        sample_weight=examples.weight,
        loss=target.loss,
        epochs=recipe.epochs,
        optimizer=recipe.optimizer,
        batch_size=recipe.batch_size,
        shuffle=bool(p.shuffle),
        validation_data=validation.examples if validation else None,
        patience=recipe.epochs if validation else None,  # it only keeps the best; `monitor` stops
        callbacks=[monitor] if watched else [],
        recalibrate=recipe.recalibrate,
        progress=False,
    )
    kept_loss = min(history.val_loss, default=history.loss[-1])
    return Curves(history.loss, monitor.scores, monitor.outputs, kept_loss)
