"""Layers that are fitted to data once, and never trained. They work in float64 in any model."""

import importlib
import math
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
        return cls(*_spread(_Data("X", X))[:2])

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
        y = _Data("Y", Y)
        return cls(*_spread(y)[:2], double=y.dtype.char not in "ef")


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


FixedLayer = Standardize | Whiten | Unstandardize


class _Data:
    """The user's `(rows, features)`, which is read a piece at a time and so may be on disk."""

    def __init__(self, name: str, data: Any) -> None:
        self._name, self._devices = name, importlib.import_module("fastnn.devices")  # it imports us
        on_disk = isinstance(data, np.memmap) or hasattr(data, "chunks")
        self._source = data if on_disk else self._host(data)
        shape = tuple(self._source.shape)
        if len(shape) not in (1, 2) or 0 in shape:
            raise ValueError(f"{name} must have shape (rows, features), got {shape}")
        self.rows, self._width, self.dtype = shape[0], math.prod(shape[1:]), self._source.dtype

    def _host(self, data: Any) -> np.ndarray:
        return self._devices.to_host(self._devices.as_array(self._name, data))

    def __iter__(self) -> Iterator[np.ndarray]:
        step = max(1, _PIECE // self._width)
        for start in range(0, self.rows, step):
            piece = self._host(self._source[start : start + step]).reshape(-1, self._width)
            if not np.isfinite(piece).all():
                row, column = np.argwhere(~np.isfinite(piece))[0]
                raise ValueError(
                    f"{self._name} must hold finite numbers, "
                    f"got {piece[row, column]} at row {start + row}, column {column}"
                )
            yield piece.astype(np.float64)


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
