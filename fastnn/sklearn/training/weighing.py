"""Weighs the styles by the loss of their mix, on rows that all of them have held out."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from fastnn.sklearn.targets import Target
from fastnn.sklearn.training.running import Run

_EVENNESS = 0.5  # the prior on the weights counts as this many rows for each style
_MOST_VALUES = 1 << 18  # of one style's outputs, which is ample for a few weights


class HeldOut(NamedTuple):
    """`outputs` is `(styles, rows, outputs)`. A row that several folds hold counts once in all."""

    outputs: np.ndarray
    y: np.ndarray
    weight: np.ndarray

    @classmethod
    def of(cls, runs: list[Run], styles: int, target: Target) -> "HeldOut":
        """From the folds that have a network of each style."""
        parts = []
        for start in range(0, len(runs) - styles + 1, styles):
            _, validation, rows, _ = runs[start].fold
            assert validation
            _, y, weight = validation.examples
            outputs = [validation.outputs(run.network, target) for run in runs[start:][:styles]]
            weight = np.ones(len(y)) if weight is None else weight
            rows = np.arange(len(y)) if rows is None else rows
            parts.append((np.stack(outputs, 1, dtype=np.float64), y, weight, rows))
        stacked, y, weight, rows = map(np.concatenate, zip(*parts))
        return cls(stacked.swapaxes(0, 1), y, weight / np.bincount(rows)[rows])


def shares(target: Target, held: HeldOut) -> np.ndarray:
    """The likeliest weight of each style. They add up to 1."""
    some = slice(None, None, 1 + held.outputs[0].size // _MOST_VALUES)
    outputs, y, weight = (
        np.ascontiguousarray(held.outputs[:, some]),
        held.y[some],
        held.weight[some],
    )
    weight = weight * min(weight.sum() / np.square(weight).sum(), 1 / weight.mean())

    def surprise(logits: np.ndarray) -> float:
        logs = special.log_softmax(logits)
        losses = target.pooled_losses(outputs, np.exp(logs), y)
        return float(target.surprise(losses, weight) - _EVENNESS * logs.sum()) / weight.sum()

    found = optimize.minimize(surprise, np.zeros(len(outputs)), options={"gtol": 1e-5})
    return special.softmax(np.nan_to_num(found.x))


def spread(shares: np.ndarray, networks: int) -> np.ndarray:
    """A weight for each network, whose styles come in turn."""
    styles = np.arange(networks) % len(shares)
    return (shares / np.bincount(styles))[styles]
