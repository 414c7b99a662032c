"""Layers that are fitted to data once, and never trained. They work in float64 in any model."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from fastnn import arguments

__all__ = ["Standardize", "Unstandardize", "Whiten"]

_PIECE = 1 << 20  # values converted to float64 at a time


@dataclass(frozen=True, eq=False, repr=False)
class _Fixed:
    mean: np.ndarray
    std: np.ndarray

    def __post_init__(self) -> None:
        self._freeze("mean", 1)
        if (self._freeze("std", 1) < np.finfo(np.float64).tiny).any():
            raise ValueError(f"std must be above 0, got {self.std!r}")

    def _freeze(self, name: str, ndim: int) -> np.ndarray:
        array = np.array(getattr(self, name), np.float64, order="C")
        array.flags.writeable = False
        object.__setattr__(self, name, array)
        shape = (np.size(self.mean),) * ndim
        if array.shape != shape or not array.size or not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite numbers of shape {shape}, got {array!r}")
        return array

    @property
    def width(self) -> int:
        return len(self.mean)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            np.array_equal(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)
        )

    def __hash__(self) -> int:
        return hash((type(self), self.width))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.width} features)"


@dataclass(frozen=True, eq=False, repr=False)
class Standardize(_Fixed):
    """`y = (x - mean) / std` on `(rows, features)`, as a model's first layer."""

    @classmethod
    def from_data(cls, X: Any) -> Self:
        """Fitted to `(rows, features)`. A constant column gets a `std` of 1."""
        return cls(*_spread(_matrix("X", X))[:2])

    @property
    def factor(self) -> np.ndarray:
        return 1 / self.std


@dataclass(frozen=True, eq=False, repr=False)
class Unstandardize(_Fixed):
    """`y = x * std + mean` on `(rows, features)`, as a model's last layer.

    The loss is taken in standardized units. With `double` the model's results are float64 in any
    precision, which keeps a small spread about a large mean.
    """

    double: bool = True

    @classmethod
    def from_data(cls, Y: Any) -> Self:
        """Fitted to `(rows, features)` or `(rows,)`. It is `double` unless `Y` is float32."""
        y = _matrix("Y", Y)
        return cls(*_spread(y)[:2], double=y.dtype != np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Whiten(_Fixed):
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
        x = _matrix("X", X)
        mean, std, rounding = _spread(x)
        units = ((piece - mean) / std for piece in _pieces(x))
        variances, axes = np.linalg.eigh(sum(unit.T @ unit for unit in units) / len(x))
        noise = np.square(rounding / std) @ np.square(axes)
        kept = variances > np.maximum(arguments.number("cutoff", cutoff, "(0, 1)"), noise)
        axes = axes[:, kept]
        return cls(mean, std, (axes / np.sqrt(variances[kept])) @ axes.T)

    @property
    def factor(self) -> np.ndarray:
        return self.matrix / self.std[:, None]


FixedLayer = Standardize | Whiten | Unstandardize


def _matrix(name: str, data: Any) -> np.ndarray:
    devices = importlib.import_module("fastnn.devices")  # which imports this module
    array = devices.to_host(devices.as_array(name, data))
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"{name} must have shape (rows, features), got {array.shape}")
    array = array.reshape(len(array), -1)
    largest = np.finfo(np.float64).max
    position = devices.CPU.find_invalid(array, -largest, largest, False)
    if position >= 0:
        row, column = divmod(position, array.shape[1])
        value = array[row, column]
        raise ValueError(
            f"{name} must hold finite numbers, got {value} at row {row}, column {column}"
        )
    return array


def _pieces(x: np.ndarray) -> Iterator[np.ndarray]:
    step = max(1, _PIECE // x.shape[1])
    return (x[start : start + step].astype(np.float64) for start in range(0, len(x), step))


def _spread(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its deviation or 1 if it has none, and its rounding error."""
    low, high = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    middle, reach = low / 2 + high / 2, high / 2 - low / 2
    rounding = np.maximum(-low, high) * (np.finfo(x.dtype).eps / 2 if x.dtype.kind == "f" else 0)
    # One float64 ulp of difference, as between 0.3 and 0.1 + 0.2, is no signal.
    constant = reach <= np.maximum(abs(middle) * np.finfo(np.float64).eps, 1e-290)
    reach[constant] = 1
    # In units of `reach`, no square overflows or underflows.
    offset = sum(((piece - middle) / reach).sum(0) for piece in _pieces(x)) / len(x)
    squares = sum(np.square((piece - middle) / reach - offset).sum(0) for piece in _pieces(x))
    std = np.where(constant, 1, reach * np.sqrt(squares / len(x)))
    return middle + reach * offset, std, np.where(constant, 0, rounding)
