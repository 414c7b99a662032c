"""Makes an estimator's networks, and carries them over to more features or to other units."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fastnn import GELU, Linear, Mish, Scale, Sequential, SiLU, Sine
from fastnn.plan.parameters import DIRECTION, MAGNITUDE

State = dict[str, np.ndarray]


def start(network: Sequential, bias: np.ndarray, idle: np.ndarray, solver: str) -> None:
    """Has a new network predict about `bias`, and ignore the `idle` features until they vary.

    Adam's steps do not shrink with the gradient, so its networks predict exactly `bias`. Those of
    SGD do, and it would barely move from so flat a start, so it gets scikit-learn's.
    """
    state, last = network.state_dict(), len(network.layers) - 1
    if solver in ("auto", "adam"):
        state[f"{last}.weight"][:] = 0
    elif not any(isinstance(layer, Sine) for layer in network.layers):
        linear = {i: layer for i, layer in enumerate(network.layers) if isinstance(layer, Linear)}
        halves = any(isinstance(layer, GELU | SiLU | Mish) for layer in network.layers)
        for position, layer in linear.items():
            variance = 2 / (layer.in_features + layer.out_features)  # Glorot and Bengio, 2010
            if halves and 0 < position < last:
                # These pass half of a small signal, so that He et al.'s (2015) would still fade.
                variance = 2 / layer.in_features * 4 ** (1 / max(len(linear) - 2, 2))
            name = MAGNITUDE if layer.weight_norm else "weight"
            state[f"{position}.{name}"] *= (3 * layer.in_features * variance) ** 0.5
    state[_first_key(state)][:, idle], state[f"{last}.bias"][:] = 0, bias
    network.load_state_dict(state)


def carried(
    network: Sequential,
    seed: int,
    first_weight: Callable[[np.ndarray], np.ndarray],
    conversion: tuple[np.ndarray, np.ndarray] | None,
) -> Sequential:
    """A copy with a new optimizer, other first weights, and outputs that are scaled and shifted."""
    state, (first, *rest) = network.state_dict(), network.layers
    assert isinstance(first, Linear)
    key = _first_key(state)
    old = state[key].astype(np.float64)
    state[key] = new = first_weight(old)
    if first.weight_norm:
        before, after = (np.linalg.norm(each, axis=1, keepdims=True) for each in (old, new))
        state[f"0.{MAGNITUDE}"] *= np.divide(after, before, np.ones_like(after), where=before > 0)
    if conversion:
        (factor, shift), last = conversion, len(rest)
        state[f"{last}.weight"] = state[f"{last}.weight"] * factor[:, None]
        state[f"{last}.bias"] = state[f"{last}.bias"] * factor + shift
    first = dataclasses.replace(first, in_features=new.shape[1])
    copy = Sequential(first, *rest, seed=seed, device=network.device, precision=network.precision)
    copy._state.counters.steps = network.steps
    copy.load_state_dict(state)
    return copy


def behind_scale(network: Sequential, l1: float, factors: np.ndarray, seed: int) -> Sequential:
    """A copy that first multiplies its features by learned factors, which start at these."""
    scaled = Sequential(Scale(len(factors), l1), network, seed=seed)
    scaled.load_state_dict(scaled.state_dict() | {"0.weight": factors})
    return scaled


def without_scale(scaled: Sequential, seed: int) -> Sequential:
    """The network of `behind_scale`, with the factors in its first weights."""
    factors, rest = scaled.state_dict()["0.weight"], scaled[1:]
    rest._state.counters.steps = scaled.steps
    return carried(rest, seed, lambda weight: weight * factors, None)


def _first_key(state: State) -> str:
    return "0.weight" if "0.weight" in state else f"0.{DIRECTION}"
