"""`Linear`, `Dropout`, `Residual` and `Constants`, and what counts as a layer."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastnn import arguments
from fastnn.formulas.activations import ActivationLayer
from fastnn.layers.fixed import FixedLayer
from fastnn.layers.inputs import Scale, TableLayer
from fastnn.layers.norms import NormLayer
from fastnn.pickles import Picklable


@dataclass(frozen=True)
class Linear(Picklable):
    """`y = x @ weight.T + bias`, from `(rows, in_features)` to `(rows, out_features)`.

    Weight and bias start uniform in `±1 / sqrt(in_features)`, except before a `Sine`. With
    `weight_norm`, each output's weights are `g * v / |v|`, and `g` and `v` are learned.
    """

    in_features: int
    out_features: int
    bias: bool = True
    weight_norm: bool = False

    def __post_init__(self) -> None:
        arguments.integer_fields(self, in_features=1, out_features=1)
        arguments.flag_fields(self)


@dataclass(frozen=True)
class Dropout(Picklable):
    """Elementwise, in training: 0 with probability `p`, and otherwise `x / (1 - p)`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number("p", self.p, "[0, 1)")


@dataclass(frozen=True, init=False)
class Residual(Picklable):
    """`y = x + layers(x)` on `(rows, features)`. The layers must keep the width."""

    layers: tuple["Layer", ...]

    def __init__(self, *layers: "Layer") -> None:
        object.__setattr__(self, "layers", checked(layers))


@dataclass(frozen=True)
class Constants(Picklable):
    """Appends trainable numbers, which start at `values`, to every row of the outputs.

    It is a model's very last layer. `LeastSquares` and `RowLoss` get them as the last of `u`, and
    built-in losses see only the outputs before them.
    """

    values: ArrayLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", arguments.numbers("values", self.values))

    @property
    def count(self) -> int:
        return np.size(self.values)


Layer = (
    Linear
    | NormLayer
    | ActivationLayer
    | Dropout
    | Residual
    | FixedLayer
    | Constants
    | Scale
    | TableLayer
)


def checked(layers: tuple[Layer, ...]) -> tuple[Layer, ...]:
    """`layers`, once each is known to be a layer."""
    if not layers:
        raise ValueError("expected at least one layer, got none")
    for position, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            hint = ""
            if isinstance(layer, type):
                hint = f"; write {layer.__name__}() to make one"
            elif isinstance(layer, list | tuple):
                hint = "; unpack a list with *"
            elif hasattr(layer, "named_parameters"):
                hint = "; fastnn.interop.from_torch copies PyTorch's modules"
            elif hasattr(layer, "layers"):
                hint = "; for a model's layers without their weights, write *model.layers"
            raise TypeError(f"layer {position} must be a fastnn layer, got {layer!r}{hint}")
    return layers
