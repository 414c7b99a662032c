"""Layers that are fitted to data once, and never trained. They work in float64 in any model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastnn import arguments, devices
from fastnn.layers.fixed import FirstLayer, LastLayer
from fastnn.nn.data import datasets, streams

__all__ = ["Standardize", "Unstandardize", "Whiten"]

_PIECE = 1 << 20  # values converted to float64 at a time


@dataclass(frozen=True, eq=False, repr=False)
class Standardize(FirstLayer):
    """`y = (x - mean) / std` on `(rows, features)`, as a model's first layer."""

    @classmethod
    def from_data(cls, X: Any) -> Self:
        """Fitted to `(rows, features)`. A constant column gets a `std` of 1."""
        return cls(*_spread(_Data("X", X))[:2])


@dataclass(frozen=True, eq=False, repr=False)
class Unstandardize(LastLayer):
    """`y = x * std + mean` on `(rows, features)`, as a model's last layer.

    A built-in loss is taken in standardized units, and a `Loss` in the user's. With `double` the
    model's results are float64 in any precision, which keeps a small spread about a large mean.
    """

    @classmethod
    def from_data(cls, Y: Any) -> Self:
        """Fitted to `(rows, features)` or `(rows,)`. It is `double` unless `Y` is float32."""
        y = _Data("Y", Y)
        return cls(*_spread(y)[:2], double=y.dtype != np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Whiten(FirstLayer):
    """`y = (x - mean) / std @ matrix` on `(rows, features)`, as a model's first layer."""

    matrix: np.ndarray

    def __post_init__(self) -> None:
        super().__post_init__()
        self._freeze("matrix", 2)

    @classmethod
    def from_data(cls, X: Any, cutoff: float = 1e-10) -> Self:
        """Gives `(rows, features)` an identity covariance, changing each column the least.

        A combination of the standardized columns with a variance under `cutoff`, or under that of
        their rounding errors, becomes 0. Constant and repeated columns give such combinations.
        """
        x = _Data("X", X)
        mean, std, rounding = _spread(x)
        units = ((piece - mean) / std for piece in x)
        variances, axes = np.linalg.eigh(sum(unit.T @ unit for unit in units) / x.rows)
        noise = np.square(rounding / std) @ np.square(axes)
        kept = variances > np.maximum(arguments.number("cutoff", cutoff, "(0, 1)"), noise)
        axes = axes[:, kept]
        return cls(mean, std, (axes / np.sqrt(variances[kept])) @ axes.T)

    @property
    def factor(self) -> np.ndarray:
        return self.matrix / self.std[:, None]


class _Data:
    """The user's `(rows, features)`, which is read a piece at a time and so may be on disk."""

    def __init__(self, name: str, source: Any) -> None:
        array = streams.as_array(name, source)
        if array.ndim not in (1, 2) or not array.size:
            raise ValueError(f"{name} must have shape (rows, features), got {array.shape}")
        array = array if isinstance(array, streams.Sliced) else devices.to_host(array)
        self.rows, self.dtype = len(array), array.dtype
        self._array = array.reshape((self.rows, array.size // self.rows))
        datasets.check_values(name, self._array, np.dtype(np.float64))

    def __iter__(self) -> Iterator[np.ndarray]:
        step = max(1, _PIECE // self._array.shape[1])
        for start in range(0, self.rows, step):
            yield self._array[start : start + step].astype(np.float64)


def _spread(x: _Data) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its deviation or 1 if it has none, and its rounding error."""
    ends = np.concatenate([[piece.min(0), piece.max(0)] for piece in x])
    low, high = ends.min(0), ends.max(0)
    middle, reach = low / 2 + high / 2, high / 2 - low / 2
    rounding = np.maximum(-low, high) * (np.finfo(x.dtype).eps / 2 if x.dtype.kind == "f" else 0)
    # One float64 ulp of difference, as between 0.3 and 0.1 + 0.2, is no signal.
    constant = reach <= np.maximum(abs(middle) * np.finfo(np.float64).eps, 1e-290)
    reach[constant] = 1
    # In units of `reach`, no square overflows or underflows.
    offset = sum(((piece - middle) / reach).sum(0) for piece in x) / x.rows
    squares = sum(np.square((piece - middle) / reach - offset).sum(0) for piece in x)
    std = np.where(constant, 1, reach * np.sqrt(squares / x.rows))
    return middle + reach * offset, std, np.where(constant, 0, rounding)
