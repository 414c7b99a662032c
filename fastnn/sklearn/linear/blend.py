"""Makes networks safe on a table with few rows for its columns.

Each network's outputs become a weighted mean of its own, a ridge regression's and a constant. The
weights are the posterior mean over all such means, given rows that neither had been trained on.
The prediction is then mixed with the constant one, by the chance that the columns tell nothing.
"""

from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fastnn.sklearn.encoder import Packed, TableEncoder
from fastnn.sklearn.linear.ridge import Ridge, posterior
from fastnn.sklearn.stored import Stored
from fastnn.sklearn.targets import Target

_SMALL_ROWS, _ROWS_PER_COLUMN = 100, 10
_MOST_ROWS, _MOST_VALUES = 1000, 1 << 22  # beyond which the regression would take long
_MIXES = np.array([(a, b) for a in range(11) for b in range(11 - a)]) / 10  # networks, ridge
_DOUBT = 3.0  # the odds, before any row is seen, that the columns tell nothing
_NEGLIGIBLE = 1e-3


def smallness(encoder: TableEncoder, rows: int) -> float:
    """1 for a table that needs a blend, falling to 0 at twice as many rows."""
    columns = encoder.numbers_.columns + encoder.n_features_out_ - encoder.numbers_.width
    few = min(_SMALL_ROWS + _ROWS_PER_COLUMN * columns, _MOST_ROWS, _MOST_VALUES / columns)
    return min(max(2 - rows / few, 0), 1)


class Trial(NamedTuple):
    """One network's validation rows, their weights, and each epoch's outputs for them.

    Those that are not `held` out were lent by a rare class.
    """

    rows: np.ndarray
    held: np.ndarray
    weight: np.ndarray
    outputs: list[np.ndarray]

    def chosen(self, target: Target, encoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outputs of the best epoch; and each row's of the epoch that is best without it."""
        outputs = np.array(self.outputs, np.float64)
        losses = target.row_losses(outputs, encoded[self.rows]).sum(2) * self.weight
        totals = losses.sum(1)
        epochs = np.where(self.held, (totals[:, None] - losses).argmin(0), totals.argmin())
        return outputs[totals.argmin()], outputs[epochs, np.arange(len(self.rows))]


class Blend(Stored):
    """The outputs become `constant + share * (outputs - constant) + ridge`."""

    parts: ClassVar[dict[str, Any]] = {"_ridge": Ridge}

    def __init__(
        self,
        encoder: TableEncoder,
        packed: Packed,
        target: Target,
        encoded: np.ndarray,
        weight: np.ndarray | None,
        trials: list[Trial],
    ) -> None:
        self._constant, self._rows = target.bias(encoded, weight), len(encoded)
        self._average = _activated(target, self._constant)
        weight = np.ones(len(encoded)) if weight is None else weight
        ridge = Ridge()
        linear = ridge.fit(encoder, packed, target, encoded, weight / weight.mean(), self._constant)

        rows = np.concatenate([trial.rows for trial in trials])
        counts = np.concatenate([trial.weight for trial in trials])
        counts /= np.maximum(np.bincount(rows, counts)[rows] / weight[rows], 1)  # a row counts once
        counts *= weight.sum() / np.square(weight).sum()  # and uneven weights as fewer rows
        linear, y = linear[rows], encoded[rows]

        def chances(outputs: np.ndarray) -> np.ndarray:
            mixed = (self._constant * (1 - a) + a * outputs + b * linear for a, b in _MIXES)
            losses = (target.row_losses(each, y) for each in mixed)
            return posterior(np.array([target.surprise(each, counts) for each in losses]))

        # An epoch looks better than it is on the rows that chose it. That about makes up for what
        # the mean of the networks gains over one, but must not pass for a signal.
        best, honest = map(np.concatenate, zip(*(each.chosen(target, encoded) for each in trials)))
        odds = _DOUBT * len(_MIXES) * chances(honest)[0]
        share, ridge_share = chances(best) @ _MIXES
        strength = smallness(encoder, len(encoded))
        self._share = float(1 - strength * (1 - share))
        self._doubt = float(strength * odds / (1 + odds))
        self._ridge = ridge.scaled(np.full(target.outputs, strength * ridge_share))

    def applied(self, outputs: np.ndarray, encoder: TableEncoder, packed: Packed) -> np.ndarray:
        """`outputs` is the networks' `(networks, outputs, rows)` for `packed`."""
        rest = self._ridge.outputs(encoder, packed) + (1 - self._share) * self._constant[:, None]
        return self._share * outputs + rest

    def hedged(self, mean: np.ndarray) -> np.ndarray:
        """Mixes `(rows, outputs)` predictions with the constant's, as far as that may be right."""
        return mean + self._doubt * (self._average - mean)

    def faded(
        self,
        rows: int,
        old: TableEncoder,
        new: TableEncoder,
        target: Target,
        conversion: tuple[np.ndarray, np.ndarray] | None,
    ) -> Self | None:
        """After `rows` that only the networks learn from, it counts by its part of all rows."""
        factor, shift = conversion or (np.ones(len(self._constant)), 0.0)
        left = self._rows / (self._rows + rows)
        if left * max(1 - self._share, self._doubt) < _NEGLIGIBLE:
            return None
        return self.replaced(
            _rows=self._rows + rows,
            _share=1 - left * (1 - self._share),
            _doubt=left * self._doubt,
            _constant=self._constant * factor + shift,
            _average=_activated(target, self._constant * factor + shift),
            _ridge=self._ridge.carried(old, new).scaled(left * factor),
        )


def _activated(target: Target, outputs: np.ndarray) -> np.ndarray:
    return target.activate(outputs[None, :, None])[0, :, 0]
