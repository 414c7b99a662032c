"""The data of one call of an estimator, checked."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from fastnn.sklearn.reading import Table, as_columns, as_table


class Labelled(NamedTuple):
    """A table with its checked targets and weights."""

    X: Table
    y: np.ndarray
    weight: np.ndarray | None

    @classmethod
    def checked(cls, X: Any, y: Any, weight: Any, suffix: str = "") -> "Labelled":
        X, y = as_table(X), as_columns(y)
        rows = X.shape[0]
        if rows != len(y):
            raise ValueError(
                f"X{suffix} and y{suffix} have inconsistent numbers of samples: {rows} and {len(y)}"
            )
        if weight is None:
            return cls(X, y, None)
        name = f"sample_weight{suffix}"
        weight = np.full(rows, weight) if np.isscalar(weight) else weight
        weight = check_array(
            weight, ensure_2d=False, dtype=np.float64, ensure_non_negative=True, input_name=name
        )
        if weight.shape != (rows,):
            raise ValueError(f"{name} must have shape ({rows},), got {weight.shape}")
        return cls(X, y, weight / (weight.max() or 1))

    def counted(self) -> tuple[np.ndarray | None, np.ndarray, np.ndarray | None]:
        """The rows of a weight above 0, or None if that is all; and their targets and weights."""
        if self.weight is None or self.weight.all():
            return None, self.y, self.weight
        rows = np.flatnonzero(self.weight)
        if not len(rows):
            raise ValueError("the weights must have at least one non-zero number, got all zero")
        return rows, self.y[rows], self.weight[rows]
