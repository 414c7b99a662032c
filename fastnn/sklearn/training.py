"""Hands rows to `Sequential.fit`, and tells it when to stop."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from fastnn import History, Sequential
from fastnn.nn.fitting import FEW_ROWS
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.parameters import Parameters, Recipe
from fastnn.sklearn.targets import Target

CHUNK_VALUES = 1 << 22  # features made dense at a time
_RESIDENT_VALUES = 1 << 26  # a dense table with no more features than this is encoded only once
_FEWEST_HELD_OUT = 8  # fewer rows cannot tell which epoch is best


class Chunk(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None


class Examples:
    """Rows to train or validate on. If their features are too many to keep, they come in chunks."""

    def __init__(
        self, encoder: TableEncoder, packed: Packed, y: np.ndarray, weight: Any, precision: str
    ) -> None:
        self.encoder, self.packed, self.y, self.weight = encoder, packed, y, weight
        self.dtype = np.float64 if precision == "float64" else np.float32
        limit = CHUNK_VALUES if sparse.issparse(packed.numbers) else _RESIDENT_VALUES
        self.resident = packed.rows <= encoder.rows_in(limit)
        self._x = encoder.expand(packed, self.dtype) if self.resident else None

    def chunk(self, rows: np.ndarray) -> Chunk:
        if self._x is None:
            x = self.encoder.expand(self.packed.take(rows), self.dtype)
        else:
            x = self._x if len(rows) == len(self._x) else self._x[rows]
        return Chunk(x, self.y[rows], None if self.weight is None else self.weight[rows])

    def chunks(self, rows: np.ndarray, batch_size: int = 1) -> Iterable[Chunk]:
        """Whole batches, and enough for batch norm to measure. The last one takes what is left."""
        wanted = max(self.encoder.rows_in(CHUNK_VALUES), FEW_ROWS)
        size = batch_size * math.ceil(wanted / batch_size)
        return map(self.chunk, np.split(rows, range(size, len(rows) - size + 1, size)))

    def replayer(self, rows: np.ndarray) -> Callable[[], Iterable[Chunk]]:
        """A function that gives these rows, each time that it is called."""
        if not self.resident:
            return lambda: self.chunks(rows)
        whole = [self.chunk(rows)]
        return lambda: whole


def held_out(strata: np.ndarray, fraction: float, seed: int, count: int) -> list[np.ndarray]:
    """For each of `count` networks, which rows it validates on: others than the rest do, if it can.

    Each stratum gives its share, and keeps at least one row to train on.
    """
    rows = len(strata)
    order = np.lexsort((np.random.default_rng(seed).random(rows), strata))
    spare = np.diff(strata[order], prepend=-1) == 0
    masks = np.zeros((count, rows), bool)
    for shift, mask in enumerate(masks):
        mask[order] = spare & (np.diff(np.floor((np.arange(rows + 1) + shift) * fraction)) > 0)
    return list(masks & (masks.sum(1).min() >= _FEWEST_HELD_OUT))


@dataclass
class Monitor:
    """Follows one network's epochs by scikit-learn's rule for stopping, and keeps the best one."""

    network: Sequential
    target: Target
    validation: Callable[[], Iterable[Chunk]] | None
    patience: float
    tol: float
    verbose: bool
    losses: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    _least: float = math.inf
    _stalled: int = 0
    _best: dict[str, np.ndarray] | None = None

    @property
    def idle(self) -> bool:
        return not (self.validation or self.verbose or self.patience < math.inf)

    def __call__(self, _: Sequential, history: History) -> bool:
        return self.review(history.loss[-1])

    def review(self, loss: float) -> bool:
        """Takes an epoch's training loss, and says whether to stop."""
        self.losses.append(loss)
        if self.verbose:
            print(f"Iteration {len(self.losses)}, loss = {loss:.8f}")
        if self.validation:
            loss = self._validate(self.validation())
            if loss < self._least:
                self._best = self.network.state_dict()
        self._stalled = 0 if loss < self._least - self.tol else self._stalled + 1
        self._least = min(self._least, loss)
        return self._stalled > self.patience

    def _validate(self, chunks: Iterable[Chunk]) -> float:
        network, parts = self.network, []
        for x, y, weight in chunks:
            loss = network.evaluate(x, y, loss=self.target.loss, sample_weight=weight)
            weight = np.ones(len(x)) if weight is None else weight
            parts.append(([loss * weight.sum()], network.predict(x), y, weight))
        sums, outputs, y, weight = map(np.concatenate, zip(*parts))
        self.scores.append(self.target.score(outputs, y, weight))
        if self.verbose:
            print(f"Validation score: {self.scores[-1]:f}")
        return sums.sum() / weight.sum()

    def restore_best(self) -> None:
        if self._best:
            self.network.load_state_dict(self._best)


def train(
    monitor: Monitor,
    examples: Examples,
    rows: np.ndarray,
    recipe: Recipe,
    p: Parameters,
    seed: int,
    recalibrate: bool,
) -> None:
    """Trains the monitor's network on these rows, which are in ascending order."""

    def fit(chunk: Chunk, epochs: int, **options: Any) -> list[float]:
        return monitor.network.fit(
            chunk.x,
            chunk.y,
            sample_weight=chunk.weight,
            loss=monitor.target.loss,
            epochs=epochs,
            optimizer=recipe.optimizer,
            batch_size=recipe.batch_size,
            shuffle=bool(p.shuffle),
            recalibrate=recalibrate,
            progress=False,
            **options,
        ).loss

    if examples.resident:
        callbacks = [] if monitor.idle else [monitor]
        monitor.losses = fit(examples.chunk(rows), recipe.epochs, callbacks=callbacks)
    else:
        rng = np.random.default_rng(seed)
        for _ in range(recipe.epochs):
            chunks = examples.chunks(
                rng.permutation(rows) if p.shuffle else rows, recipe.batch_size
            )
            if monitor.review(sum(fit(chunk, 1)[0] * len(chunk.x) for chunk in chunks) / len(rows)):
                break
    monitor.restore_best()
