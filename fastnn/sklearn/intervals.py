"""Intervals from the errors on held-out rows: split conformal prediction (Lei et al., 2018).

An error counts in units of the usual one at about its prediction, so that an interval is wide where
such predictions miss by much.
"""

import warnings

import numpy as np

from fastnn.sklearn.stored import Stored

_BIN_ROWS, _MOST_BINS = 100, 20
_KEPT = 2001  # quantiles of the errors


class Intervals(Stored):
    """All arrays have a row for each column of the target, in its scaled units."""

    def __init__(self, predicted: np.ndarray, actual: np.ndarray, weight: np.ndarray) -> None:
        self._rows = float(weight.sum() ** 2 / np.square(weight).sum())
        count = int(np.clip(self._rows // _BIN_ROWS, 1, _MOST_BINS))
        levels = np.linspace(0, 1, min(len(weight), _KEPT))
        self._centers, self._sizes = np.empty((2, predicted.shape[1], count))
        self._errors = np.empty((predicted.shape[1], len(levels)))
        for i, (mean, errors) in enumerate(zip(predicted.T, (actual - predicted).T)):
            bins = np.array_split(np.argsort(mean), count)
            self._centers[i] = [np.median(mean[rows]) for rows in bins]
            sizes = [np.average(abs(errors[rows]), weights=weight[rows]) for rows in bins]
            self._sizes[i] = np.maximum(sizes, 1e-3 * max(*sizes, 1e-30))
            errors = errors / self._size(i, mean)
            self._errors[i] = np.quantile(errors, levels, method="inverted_cdf", weights=weight)

    def _size(self, column: int, predicted: np.ndarray) -> np.ndarray:
        return np.interp(predicted, self._centers[column], self._sizes[column])

    def around(self, predicted: np.ndarray, coverage: float) -> np.ndarray:
        """From `(rows, columns)` to `(rows, columns, 2)`."""
        rank = (1 - coverage) / 2 * (self._rows + 1)  # of the lower end among the errors, from 1
        if rank < 1 - 1e-9:
            warnings.warn(
                f"{self._rows:.0f} held-out rows show a coverage of up to "
                f"{1 - 2 / (self._rows + 1):.3f}, so these may cover less than {coverage}",
                stacklevel=3,
            )
        tail = max(rank - 1, 0) / max(self._rows - 1, 1)
        ends = np.quantile(self._errors, [tail, 1 - tail], axis=1).T
        sizes = np.column_stack([self._size(i, mean) for i, mean in enumerate(predicted.T)])
        return predicted[:, :, None] + sizes[:, :, None] * ends
