"""Hands rows to `Sequential.fit`, and tells it when to stop."""

import math
from typing import NamedTuple

import numpy as np

from fastnn import History, Sequential
from fastnn.nn.data import streams
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.parameters import Parameters, Recipe
from fastnn.sklearn.targets import Target

_FEWEST_HELD_OUT = 8  # fewer rows cannot tell which epoch is best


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

    def where(self, mask: np.ndarray) -> "Examples":
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        weight = None if self.weight is None else self.weight[rows]
        return Examples(self.x.take(rows, axis=0), self.y[rows], weight)


def held_out(strata: np.ndarray, fraction: float, seed: int, count: int) -> np.ndarray:
    """`(count, rows)`: the rows that each network validates on. They overlap only if they must.

    Each stratum gives its share, and keeps at least one row to train on.
    """
    rows = len(strata)
    masks = np.zeros((count, rows), bool)
    if rows * fraction < _FEWEST_HELD_OUT:
        return masks
    order = np.lexsort((np.random.default_rng(seed).random(rows), strata))
    spare = np.diff(strata[order], prepend=-1) == 0
    for shift, mask in enumerate(masks):
        mask[order] = spare & (np.diff(np.floor((np.arange(rows + 1) + shift) * fraction)) > 0)
    return masks & masks.any(1).all()  # every network has a validation set, or none has


class Curves(NamedTuple):
    """A value for each epoch of one network. There are no scores without validation."""

    losses: list[float]
    scores: list[float]


class _Monitor:
    """A callback that scores each epoch, and stops by scikit-learn's rule."""

    def __init__(
        self, target: Target, validation: Examples | None, patience: float, p: Parameters
    ) -> None:
        self.target, self.validation, self.patience, self.p = target, validation, patience, p
        self.scores: list[float] = []
        self._least, self._stalled = math.inf, 0

    def __call__(self, network: Sequential, history: History) -> bool:
        loss = history.loss[-1]
        report = f"Iteration {len(history.loss)}, loss = {loss:.8f}"
        if self.validation:
            x, y, weight = self.validation
            loss = history.val_loss[-1]
            self.scores.append(self.target.score(network.predict(x), y, weight))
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
    validation: Examples | None,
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
        validation_data=validation,
        patience=recipe.epochs if validation else None,  # it only keeps the best; `monitor` stops
        callbacks=[monitor] if watched else [],
        recalibrate=recipe.recalibrate,
        progress=False,
    )
    return Curves(history.loss, monitor.scores)
