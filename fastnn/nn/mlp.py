"""The usual stack of layers, from its widths."""

import itertools
from collections.abc import Iterable

from fastnn import arguments
from fastnn.formulas.activations import ACTIVATIONS, ActivationLayer
from fastnn.nn.model import Sequential
from fastnn.plan.backend import Precision
from fastnn.plan.layers import BatchNorm, Dropout, Layer, Linear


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

    `sizes` is `[inputs, *hidden widths, outputs]`. With `norm="batch"` the hidden layers have no
    bias, which the norm would cancel.
    """
    widths = [arguments.integer("each of sizes", size) for size in sizes]
    if len(widths) < 2:
        raise ValueError(f"sizes must have at least the inputs and the outputs, got {widths}")
    if not isinstance(activation, ActivationLayer):
        activation = ACTIVATIONS[arguments.choice("activation", activation, ACTIVATIONS)]()
    if norm is not None:
        arguments.choice("norm", norm, ["batch"])
    dropped = [Dropout(dropout)] if arguments.number("dropout", dropout, "[0, 1)") else []
    layers: list[Layer] = []
    for inputs, outputs in itertools.pairwise(widths[:-1]):
        layers.append(Linear(inputs, outputs, bias=norm is None))
        layers += [BatchNorm(outputs)] if norm else []
        layers += [activation, *dropped]
    return Sequential(*layers, Linear(*widths[-2:]), seed=seed, device=device, precision=precision)
