"""The rows that networks train and validate on."""

import math
from typing import NamedTuple

import numpy as np

from fastnn import Sequential
from fastnn.nn.data import streams
from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.linear.trend import Lines
from fastnn.sklearn.targets import Target

_PROBED_ROWS = 128
_MOST_WINDOWS = 5


class Features(streams.Computed):
    """A table's features, encoded only as they are sliced. A model streams such an array."""

    def __init__(self, encoder: TableEncoder, packed: Packed, dtype: np.dtype) -> None:
        super().__init__((packed.rows, encoder.n_features_out_), dtype)
        self.encoder, self.packed = encoder, packed

    def write(self, rows: slice, out: np.ndarray) -> None:
        self.encoder.write(self.packed.take(rows), out)

    def compact(self, networks: int = 1) -> "np.ndarray | Features":
        """All of them, encoded once, if streaming to so many would take about as much memory."""
        fits = self.size * self.dtype.itemsize <= streams.WINDOW_BYTES * min(
            networks, _MOST_WINDOWS
        )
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
    """`(count, rows)`: the rows that each fold validates on. They overlap only if they must.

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

    def outputs(self, network: Sequential, target: Target) -> np.ndarray:
        outputs = network.predict(self.examples.x)
        for lines in self.lines:
            at_points = network.predict(self.encoder.expand(lines.points, outputs.dtype))
            outputs[lines.rows] = lines.outputs(at_points.T, target).T
        return outputs


class Fold(NamedTuple):
    """What some networks share: the weights of all rows, and those that validate, if any do.

    Of these `rows`, those that are not `held` out were lent by a rare class. Both are None for a
    validation set of the user's.
    """

    weight: np.ndarray | None
    validation: Validation | None
    rows: np.ndarray | None = None
    held: np.ndarray | None = None

    @classmethod
    def of(
        cls, examples: Examples, strata: np.ndarray, mask: np.ndarray, encoder: TableEncoder
    ) -> "Fold":
        if not mask.any():
            return cls(examples.weight, None)
        rows, counts = validation_rows(strata, mask, examples.weight)
        validation = Validation(examples.take(rows)._replace(weight=counts), encoder, [])
        weight = ~mask if examples.weight is None else ~mask * examples.weight
        return cls(weight, validation, rows, mask[rows])
