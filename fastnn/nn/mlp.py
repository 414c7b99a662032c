"""The usual stack of layers, from its widths."""

import itertools
import math
from collections.abc import Callable, Iterable

from fastnn import arguments
from fastnn.formulas.activations import ACTIVATIONS, ActivationLayer
from fastnn.layers.linear import Dropout, Layer, Linear
from fastnn.layers.norms import (
    BatchNorm,
    BatchRenorm,
    BatchWhitening,
    GroupNorm,
    LayerNorm,
    NormLayer,
    RMSNorm,
)
from fastnn.nn.model import Sequential
from fastnn.plan.backend import Precision

_GROUP_SIZE = 32


def _group_norm(width: int) -> GroupNorm:
    """Equal groups, as near to `_GROUP_SIZE` features as they can be without having under 8."""
    sizes = [size for size in range(8, width) if width % size == 0] + [width]
    return GroupNorm(width // min(sizes, key=lambda s: abs(math.log(s / _GROUP_SIZE))), width)


_NORMS: dict[str, Callable[[int], NormLayer] | None] = {
    "batch": BatchNorm,
    "renorm": BatchRenorm,
    "whiten": BatchWhitening,
    "layer": LayerNorm,
    "rms": RMSNorm,
    "group": _group_norm,
    "weight": None,
}


def mlp(
    sizes: Iterable[int],
    *,
    activation: str | ActivationLayer = "relu",
    norm: str | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    device: str = "cpu",
    precision: Precision = "float32",
) -> Sequential:
    """`Linear, [norm], activation, [Dropout]` for each hidden layer, and a last `Linear`.

    `sizes` is `[inputs, *hidden widths, outputs]`. `norm` is "batch", "renorm", "whiten", "layer",
    "rms", "group" or "weight". With the first three a hidden `Linear` has no bias, which the norm
    would cancel.
    """
    widths = [arguments.integer("each of sizes", size) for size in sizes]
    if len(widths) < 2:
        raise ValueError(f"sizes must have at least the inputs and the outputs, got {widths}")
    if not isinstance(activation, ActivationLayer):
        activation = ACTIVATIONS[arguments.choice("activation", activation, ACTIVATIONS)]()
    make_norm = None if norm is None else _NORMS[arguments.choice("norm", norm, _NORMS)]
    bias = norm not in ("batch", "renorm", "whiten")
    dropped = [Dropout(dropout)] if arguments.number("dropout", dropout, "[0, 1)") else []
    layers: list[Layer] = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.append(Linear(inputs, outputs, bias, weight_norm=norm == "weight"))
        layers += [make_norm(outputs)] if make_norm else []
        layers += [activation, *dropped]
    layers.append(Linear(widths[-2], widths[-1]))
    return Sequential(*layers, seed=seed, device=device, precision=precision)
