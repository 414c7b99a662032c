"""The layers that have a shape or state. They are descriptions: all state lives in the model."""

from dataclasses import dataclass

from fastnn import arguments
from fastnn.formulas.activations import ActivationLayer


@dataclass(frozen=True)
class Linear:
    """`y = x @ weight.T + bias`, from `(rows, in_features)` to `(rows, out_features)`.

    Weight and bias start uniform in `±1 / sqrt(in_features)`.
    """

    in_features: int
    out_features: int
    bias: bool = True

    def __post_init__(self) -> None:
        for name in ("in_features", "out_features"):
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name)))


@dataclass(frozen=True)
class BatchNorm:
    """`y = (x - mean) / sqrt(var + eps) * weight + bias` for each column of `(rows, num_features)`.

    Training uses the batch's mean and biased variance, and moves the stored statistics toward the
    batch's by `momentum`. Inference uses the stored ones. `affine=False` drops weight and bias.
    """

    num_features: int
    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    def __post_init__(self) -> None:
        features = arguments.integer("num_features", self.num_features)
        object.__setattr__(self, "num_features", features)
        arguments.number("eps", self.eps, "(0, inf)")
        arguments.number("momentum", self.momentum, "[0, 1]")


@dataclass(frozen=True)
class Dropout:
    """In training, zeroes each value with probability `p` and divides the rest by `1 - p`."""

    p: float = 0.5

    def __post_init__(self) -> None:
        arguments.number("p", self.p, "[0, 1)")


@dataclass(frozen=True, init=False)
class Residual:
    """`y = x + layers(x)`. The layers must keep the width."""

    layers: tuple["Layer", ...]

    def __init__(self, *layers: "Layer") -> None:
        object.__setattr__(self, "layers", checked(layers))


Layer = Linear | BatchNorm | Dropout | Residual | ActivationLayer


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
            raise TypeError(f"layer {position} must be a fastnn layer, got {layer!r}{hint}")
    return layers
