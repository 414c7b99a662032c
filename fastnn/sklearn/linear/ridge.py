"""A ridge regression on a table's own numbers and its categories.

Its leave-one-out predictions cost nothing more, for every penalty at once. For classes it regresses
their indicators, and one factor turns that into logits (Dempster et al., 2024). scikit-learn's
`RidgeCV` gives the weights of one penalty only, while a mean over the likely ones is steadier.
"""

from typing import Self

import numpy as np

from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.features.distribution import Distribution, dense
from fastnn.sklearn.stored import Stored
from fastnn.sklearn.targets import Classes, Target

_PENALTIES = np.logspace(-6, 2, 17)  # times the sum of the columns' variances
_LOGIT_FACTORS = np.geomspace(1, 100, 15)
_FLAG_SIZE = 1.5  # beside numbers of unit variance
_BLOCK_VALUES = 1 << 18


class Ridge(Stored):
    """Gives how far each row's outputs lie from the `constant` ones."""

    def fit(
        self,
        encoder: TableEncoder,
        packed: Packed,
        target: Target,
        encoded: np.ndarray,
        weight: np.ndarray,
        constant: np.ndarray,
    ) -> np.ndarray:
        """Returns what it would give for each row without that row. `weight` has a mean of 1."""
        numbers = dense(packed.numbers).astype(np.float64)
        spread, ranges = Distribution(numbers), encoder.numbers_.ranges
        self._ends = np.array([spread.quantile(0), spread.quantile(1)])
        if ranges:  # which leaves out stray values
            self._ends = np.where(np.isfinite(ranges.ends), ranges.ends, self._ends)
        reach = self._ends[1] / 2 - self._ends[0] / 2
        self._reach = np.where(spread.constant | (reach == 0), np.inf, reach)
        self._median = spread.median / self._reach

        x, y = self._design(encoder, packed), target.indicators(encoded)
        means, deviations = np.average(x, 0, weight), x[:, : len(self._median)].std(0)
        sizes = np.full(x.shape[1], _FLAG_SIZE)
        sizes[: len(deviations)] = 1 / np.where(deviations > 0, deviations, np.inf)
        path = _Path((x - means) * sizes, y - np.average(y, 0, weight), weight)

        factors = _LOGIT_FACTORS if isinstance(target, Classes) else np.ones(1)
        losses = (target.row_losses(constant + f * path.left_out, encoded) for f in factors)
        chances = posterior(np.array([target.surprise(each, weight) for each in losses]))
        mix = factors @ chances
        self._weight = path.weights(mix).T * sizes
        self._bias = -self._weight @ means
        return np.tensordot(mix, path.left_out, 1)

    def _design(self, encoder: TableEncoder, packed: Packed) -> np.ndarray:
        """The numbers that it was fitted on, within ±2, and the features of the categories."""
        columns, categories = len(self._median), encoder.categories_
        x = np.empty((packed.rows, columns + (categories.width if categories else 0)))
        numbers = x[:, :columns]
        np.maximum(dense(packed.numbers)[:, :columns], self._ends[0], out=numbers)
        np.minimum(numbers, self._ends[1], out=numbers)
        numbers /= self._reach
        numbers -= self._median
        numbers[np.isnan(numbers)] = 0
        if categories and packed.categories:
            categories.write(packed.categories, x[:, columns:])
        return x

    def outputs(self, encoder: TableEncoder, packed: Packed) -> np.ndarray:
        """`(outputs, rows)`."""
        if packed.rows > encoder.rows_in(_BLOCK_VALUES):
            pieces = packed.pieces(encoder.rows_in(_BLOCK_VALUES))
            return np.hstack([self.outputs(encoder, piece) for _, piece in pieces])
        return (self._design(encoder, packed).dot(self._weight.T) + self._bias).T

    def effects(
        self, encoder: TableEncoder, first: Packed, second: Packed, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """What each term adds along `directions`, from each row to another; and its column."""
        changes = self._design(encoder, second) - self._design(encoder, first)
        return changes * (directions @ self._weight), encoder.sources(np.arange(len(self._median)))

    def scaled(self, factors: np.ndarray) -> Self:
        """With each output times its factor."""
        return self.replaced(_weight=self._weight * factors[:, None], _bias=self._bias * factors)

    def carried(self, old: TableEncoder, new: TableEncoder) -> Self:
        """For an encoder that extends `old`."""
        numbers, categories = np.split(self._weight, [len(self._median)], axis=1)
        return self.replaced(_weight=np.hstack([numbers, new.carried_categories(old, categories)]))


class _Path:
    """The ridge regressions of centered `y` on centered `x`, for all `_PENALTIES`.

    `left_out` is `(penalties, rows, outputs)`: each row's prediction from the other rows, less
    their mean.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray) -> None:
        rows, root = len(x), np.sqrt(weight)[:, None]
        self._x = x * root
        if x.shape[1] < rows:
            self._axes, singular, _ = np.linalg.svd(self._x, full_matrices=False)
            squares = np.square(singular)
        else:
            squares, self._axes = np.linalg.eigh(self._x @ self._x.T)
        self._inverses = 1 / (squares + _PENALTIES[:, None] * (squares.sum() / rows or 1))
        self._projected, kept = self._axes.T @ (y * root), squares * self._inverses
        fitted = self._axes @ (kept[:, :, None] * self._projected) / root
        others = np.maximum(1 - weight / rows, 1e-12)
        slack = np.maximum(others - kept @ np.square(self._axes).T, 1e-12)
        self.left_out = y / others[:, None] - (y - fitted) / slack[:, :, None]

    def weights(self, mix: np.ndarray) -> np.ndarray:
        """`(columns, outputs)`: the sum of each penalty's weights times its part of `mix`."""
        return self._x.T @ (self._axes @ ((mix @ self._inverses)[:, None] * self._projected))


def posterior(surprises: np.ndarray) -> np.ndarray:
    """The chances of choices that were equally likely before, from negative log likelihoods."""
    odds = np.exp(surprises.min() - surprises)
    return odds / odds.sum()
