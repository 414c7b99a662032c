"""What a plan knows of the fixed layers. `nn/fixed_layers.py` has those that users fit to data."""

from dataclasses import dataclass, fields

import numpy as np

from fastnn.pickles import Picklable, PlainState


@dataclass(frozen=True, eq=False, repr=False)
class FixedLayer(Picklable):
    """It has no trained state, and works in float64 in any model."""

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

    def _set_plain(self, state: PlainState) -> None:
        super()._set_plain(state)
        self.__post_init__()  # pickle makes arrays writable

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
class FirstLayer(FixedLayer):
    """`y = (x - mean) @ factor`, before the data is rounded to the model's precision."""

    @property
    def factor(self) -> np.ndarray:
        """`(features, features)`, or only its diagonal."""
        return 1 / self.std


@dataclass(frozen=True, eq=False, repr=False)
class LastLayer(FixedLayer):
    """`y = x * std + mean`, which stays in float64 if it is `double`."""

    double: bool = True
