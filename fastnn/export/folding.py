"""For inference, folds every layer that is then affine into a neighbouring `Linear`.

A batch norm right after a `Linear` is no reason to make a folded copy of a model: the kernels
apply it in the activation's pass, for free.
"""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastnn.formulas import norms
from fastnn.layers.fixed import FirstLayer, LastLayer
from fastnn.layers.inputs import Scale
from fastnn.layers.linear import Dropout, Layer, Linear, Residual
from fastnn.layers.norms import BatchLayer, BatchNorm, BatchWhitening, RowLayer
from fastnn.plan.lowering import goes_forward
from fastnn.plan.network import Affine, Network, RowNorm, Whitening
from fastnn.plan.parameters import DIRECTION, MAGNITUDE, PROJECTION, Slot

Tensors = dict[str, np.ndarray]

# The next Linear would see the values uncentered, and so with this many times their rounding error.
_MOST_GROWTH = {"float32": 16, "float64": 16, "bfloat16": 2}
_LARGEST_SCALE = 1e12  # inputs and weights stay far within float32's range


class _Item(NamedTuple):
    """A layer, and its tensors under their names within it."""

    layer: Layer
    tensors: Tensors


class AffineMap(NamedTuple):
    """`(x - center) @ matrix + shift`.

    A diagonal matrix is kept as a vector. One of blocks along its diagonal is kept as
    `(blocks, size, size)`, where the last block is padded with zeros.
    """

    center: np.ndarray
    matrix: np.ndarray
    shift: np.ndarray | float
    spread: np.ndarray | None = None  # of x, if it is known

    def times(self, x: np.ndarray) -> np.ndarray:
        if self.matrix.ndim < 3:
            return x * self.matrix if self.matrix.ndim == 1 else x @ self.matrix
        (blocks, size, _), width = self.matrix.shape, x.shape[-1]
        rows = np.pad(x.reshape(-1, width), [(0, 0), (0, blocks * size - width)])
        product = rows.reshape(-1, blocks, size).swapaxes(0, 1) @ self.matrix
        return product.swapaxes(0, 1).reshape(rows.shape)[:, :width].reshape(x.shape)

    def transposed(self) -> "AffineMap":
        return self._replace(matrix=self.matrix.mT) if self.matrix.ndim > 1 else self

    def growth(self) -> float:
        """How many times the rounding errors of a centered `x` those of `x` itself would be."""
        spread = 0.0 if self.spread is None else self.spread
        if self.spread is not None and abs(np.log(spread)).max() > np.log(_LARGEST_SCALE):
            return np.inf
        return float(self._replace(matrix=abs(self.matrix)).times(abs(self.center) + spread).max())


def _as_affine(item: _Item) -> AffineMap | None:
    layer, own = item
    if isinstance(layer, FirstLayer):
        return AffineMap(layer.mean, layer.factor, 0.0, layer.std)
    if isinstance(layer, LastLayer) and not layer.double:
        return AffineMap(np.zeros(layer.width), layer.std, layer.mean)
    if isinstance(layer, Scale):
        return AffineMap(np.zeros(layer.features), own["weight"], 0.0)
    if not isinstance(layer, BatchLayer):
        return None
    weight = own.get("weight", np.ones(layer.width))
    if isinstance(layer, BatchWhitening):
        columns, size = own[PROJECTION] * weight[:, None], own[PROJECTION].shape[1]
        matrix = np.pad(columns, [(0, -layer.width % size), (0, 0)]).reshape(-1, size, size).mT
    else:
        matrix = weight / np.sqrt(own["running_var"] + layer.eps)
    return AffineMap(own["running_mean"], matrix, own.get("bias", 0.0))


def _linear(weight: np.ndarray, bias: np.ndarray) -> _Item:
    return _Item(Linear(*weight.shape[::-1]), {"weight": weight, "bias": bias})


def _fold(layers: tuple[Layer, ...], state: Tensors, most_growth: float) -> list[_Item]:
    items: list[_Item] = []
    for item in _items(layers, state):
        layer = item.layer
        if isinstance(layer, Residual):
            inner = _fold(layer.layers, item.tensors, most_growth) or [_Item(Dropout(0.0), {})]
            item = _Item(Residual(*(each.layer for each in inner)), _joined(inner))
        elif isinstance(layer, Linear):
            own = item.tensors
            weight = own[DIRECTION] if layer.weight_norm else own["weight"]
            if layer.weight_norm:
                squares = np.square(weight).sum(1, keepdims=True)
                weight = weight * np.vectorize(norms.weight_norm_scale)(squares, own[MAGNITUDE])
            item = _linear(weight, own.get("bias", np.zeros(len(weight))))
        elif items and isinstance(items[-1].layer, Linear) and (affine := _as_affine(item)):
            # This costs no accuracy: the Linear's result is rounded with its mean in it anyway.
            weight, bias = items.pop().tensors.values()
            bias = affine.times(bias - affine.center) + affine.shift
            item = _linear(affine.times(weight.T).T, bias)
        if not isinstance(layer, Dropout):
            items.append(item)
    for i in reversed(range(len(items) - 1)):
        affine = _as_affine(items[i]) if isinstance(items[i + 1].layer, Linear) else None
        if affine and affine.growth() <= most_growth:
            weight, bias = items.pop(i + 1).tensors.values()
            through = affine.transposed().times(weight)
            offset = affine.shift - affine.times(affine.center)
            items[i] = _linear(through, bias + weight @ offset)
    return items


def _items(layers: tuple[Layer, ...], state: Tensors) -> list[_Item]:
    items = [_Item(layer, {}) for layer in layers]
    for key, value in state.items():
        position, _, name = key.partition(".")
        if int(position) < len(items):
            items[int(position)].tensors[name] = value
    return items


def _joined(items: list[_Item]) -> Tensors:
    return {f"{i}.{name}": v for i, item in enumerate(items) for name, v in item.tensors.items()}


def fold(
    layers: tuple[Layer, ...], state: Tensors, precision: str
) -> tuple[tuple[Layer, ...], Tensors]:
    """Layers and their float64 state dict that infer as the given ones do, with the least work."""
    doubles = {key: value.astype(np.float64) for key, value in state.items()}
    items = _fold(layers, doubles, _MOST_GROWTH[precision])
    return tuple(item.layer for item in items), _joined(items)


def needs_separating(network: Network) -> bool:
    """For the forward rules, if its Jacobian takes those."""
    mixes = any(isinstance(info.node, RowNorm | Whitening) for info in network.layers)
    return mixes and goes_forward(network)


def separate(layers: tuple[Layer, ...], state: Tensors) -> tuple[tuple[Layer, ...], Tensors]:
    """The same function, with all that a norm does to each value alone in layers of its own.

    What is left of a row norm has a symmetric Jacobian, and what is left of a whitening is linear.
    """
    items: list[_Item] = []
    for layer, own in _items(layers, state):
        if isinstance(layer, Residual):
            inner, own = separate(layer.layers, own)
            items.append(_Item(Residual(*inner), own))
        elif isinstance(layer, RowLayer):
            flag = "affine" if hasattr(layer, "affine") else "elementwise_affine"
            items.append(_Item(replace(layer, **{flag: False}), {}))  # type: ignore[arg-type]
            items.append(_rescaling(layer.width, own))
        elif isinstance(layer, BatchWhitening):
            bare = {"running_mean": np.zeros(layer.width), PROJECTION: own[PROJECTION]}
            items.append(_rescaling(layer.width, {"running_mean": own["running_mean"]}))
            items.append(_Item(replace(layer, affine=False), bare))
            items.append(_rescaling(layer.width, {k: own[k] for k in own.keys() - bare.keys()}))
        else:
            items.append(_Item(layer, own))
    return tuple(item.layer for item in items), _joined(items)


def _rescaling(width: int, own: Tensors) -> _Item:
    """`(x - running_mean) * weight + bias`, with those of the three that are given."""
    neutral = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 0.5}
    values = {name: np.atleast_1d(own.get(name, value)) for name, value in neutral.items()}
    return _Item(BatchNorm(width, 0.5), {k: v.repeat(width // len(v)) for k, v in values.items()})


def gains(network: Network) -> bool:
    """Whether folding saves it any work."""
    after_linear = {
        following.key
        for info, following in itertools.pairwise(network.layers)
        if isinstance(info.layer, Linear) and network.are_siblings(info, following)
    }
    return (
        bool(network.first or (network.last and not network.last.double))
        or any(affine.magnitude for affine in network.affines)
        or any(isinstance(n, Whitening) or n.key not in after_linear for n in network.norms)
    )


class Folded:
    """A model for inference alone: its folded network, and float64 numbers for that one's nodes."""

    def __init__(
        self, layers: tuple[Layer, ...], state: Tensors, dtype: np.dtype, jacobian: bool
    ) -> None:
        layers, self._state = fold(layers, state, dtype.name)
        self.dtype, self.network = dtype, Network(layers, dtype)
        if jacobian and needs_separating(self.network):
            layers, self._state = separate(layers, self._state)
            self.network = Network(layers, dtype)
        self._layers = {info.key: info.layer for info in self.network.layers}

    def _own(self, key: str, *names: str) -> Tensors:
        return {n: self._state[f"{key}.{n}"] for n in names if f"{key}.{n}" in self._state}

    def linear(self, affine: Affine) -> tuple[np.ndarray, np.ndarray | float]:
        """Its `(inputs, outputs)` weight, and its bias."""
        weight, bias = self._own(affine.key, "weight", "bias").values()
        return weight.T, bias if affine.bias else 0.0

    def parameter(self, slot: Slot) -> np.ndarray:
        return next(self._state[key] for key, s in self.network.parameters.items() if s == slot)

    def statistics(self) -> bytes:
        """Its statistics buffer."""
        flat = np.zeros(self.network.statistics_size)
        for key, slot in self.network.statistics.items():
            slot.view(flat)[...] = self._state[key].T
        return flat.tobytes()

    def row_norm(self, norm: RowNorm) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Its weight and its bias."""
        return self._state.get(f"{norm.key}.weight"), self._state.get(f"{norm.key}.bias")

    def stored_norm(self, norm: Any) -> AffineMap:
        names = "weight", "bias", "running_mean", "running_var", PROJECTION
        affine = _as_affine(_Item(self._layers[norm.key], self._own(norm.key, *names)))
        assert affine
        return affine
