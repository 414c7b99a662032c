"""What every kind of target offers."""

from typing import Self

import numpy as np

from fastnn.formulas.losses import MSE, LossFunction
from fastnn.sklearn.stored import Stored

GUIDES = 8  # the most target columns whose means encode a crowded category
FREE_CHANGE = 3.0  # of a logit or a log rate, along a trend


class Target(Stored):
    """The base of targets. `encode` gives what `loss` takes, for networks of `outputs` outputs."""

    loss: LossFunction
    columns: int
    outputs: int
    activation: str

    def encode(self, y: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _check_width(self, y: np.ndarray) -> None:
        if y.shape[1] != self.columns:
            raise ValueError(f"y must have {self.columns} columns as before, got {y.shape[1]}")

    def activate(self, outputs: np.ndarray) -> np.ndarray:
        """What is averaged over the networks. `outputs` is `(networks, outputs, rows)`."""
        raise NotImplementedError

    def pooled(self, outputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """From `(networks, outputs, rows)` to the `(outputs, rows)` that `decode` takes."""
        if self.activation == "softmax":  # a mean of such probabilities would be too doubtful
            return self.activate(weighted_sum(weights, outputs)[None])[0]
        return weighted_sum(weights, self.activate(outputs))

    def pooled_losses(
        self, outputs: np.ndarray, weights: np.ndarray, encoded: np.ndarray
    ) -> np.ndarray:
        """`row_losses` of what is `pooled` from `(networks, rows, outputs)`."""
        raise NotImplementedError

    def bias(self, encoded: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        """The outputs to start from: about the best that a constant can do."""
        return np.zeros(self.outputs)

    def opening_bias(self, encoded: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
        """`bias`, if these are just the first rows of a stream."""
        return self.bias(encoded, weight)

    def guides(self, encoded: np.ndarray) -> np.ndarray:
        """A few columns of about unit scale that say most about the target."""
        raise NotImplementedError

    def score(self, outputs: np.ndarray, encoded: np.ndarray, weight: np.ndarray | None) -> float:
        """Accuracy or R², at far less cost for each epoch than scikit-learn's metrics have."""
        raise NotImplementedError

    def extended(self, y: np.ndarray, settled: bool) -> tuple[Self, np.ndarray]:
        """A target that has been fitted to these training rows as well, and their `encode`."""
        return self, self.encode(y)

    def conversion(self, old: Self) -> tuple[np.ndarray, np.ndarray] | None:
        """The factors and shifts from outputs for `old`, which it extends, if there are any."""
        return None

    def onward(self, change: np.ndarray) -> np.ndarray:
        """What a trend adds to an output. A logarithm's must slow, or its exponential explodes."""
        if self.activation == "identity":
            return change
        free = change.clip(-FREE_CHANGE, FREE_CHANGE)
        return free + np.sign(change) * np.log1p(abs(change - free))

    @property
    def sgd_factor(self) -> float:
        """scikit-learn's gradient over this loss's: it sums over outputs, and halves a square."""
        summed = 1 if self.activation == "softmax" else self.outputs
        return summed / 2 if isinstance(self.loss, MSE) else summed

    def indicators(self, encoded: np.ndarray) -> np.ndarray:
        """`(rows, outputs)`, whose regression rises and falls with the best outputs."""
        return encoded.astype(np.float64)

    def row_losses(self, outputs: np.ndarray, encoded: np.ndarray) -> np.ndarray:
        """From `(..., rows, outputs)` to `(..., rows, columns)`."""
        raise NotImplementedError

    def surprise(self, losses: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """From `row_losses` to the negative log likelihood of all rows, but for a constant."""
        return (weight @ losses).sum(-1)


def weighted_sum(weights: np.ndarray, arrays: np.ndarray) -> np.ndarray:
    """Over the first of three axes, in an order that does not depend on the others' lengths."""
    return np.add.reduce(arrays * weights[:, None, None])
