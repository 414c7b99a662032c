"""For inference, folds every layer that is then affine into a neighbouring `Linear`.

A batch norm right after a `Linear` is no reason to make a folded copy of a model: the kernels
apply it in the activation's pass, for free.
"""

import threading
from typing import NamedTuple

import numpy as np

from fastnn.formulas import norms
from fastnn.nn import tensors
from fastnn.nn.initial import blank
from fastnn.nn.state import State
from fastnn.plan.fixed_layers import FirstLayer, LastLayer
from fastnn.plan.layers import Dropout, Layer, Linear, Residual
from fastnn.plan.network import DIRECTION, MAGNITUDE, PROJECTION, Network, RowNorm, Whitening
from fastnn.plan.norm_layers import BatchLayer, BatchWhitening

Tensors = dict[str, np.ndarray]

# The next Linear would see the values uncentered, and so with this many times their rounding error.
_MOST_GROWTH = {"float32": 16, "float64": 16, "bfloat16": 2}
_LARGEST_SCALE = 1e12  # inputs and weights stay far within float32's range


class _Item(NamedTuple):
    """A layer, and its tensors under their names within it."""

    layer: Layer
    tensors: Tensors


class _Affine(NamedTuple):
    """`(x - center) @ matrix + shift`. A diagonal matrix is kept as a vector."""

    center: np.ndarray
    matrix: np.ndarray
    shift: np.ndarray | float
    spread: np.ndarray | None = None  # of x, if it is known

    def times(self, x: np.ndarray) -> np.ndarray:
        return x * self.matrix if self.matrix.ndim == 1 else x @ self.matrix

    def growth(self) -> float:
        """How many times the rounding errors of a centered `x` those of `x` itself would be."""
        spread = 0.0 if self.spread is None else self.spread
        if self.spread is not None and abs(np.log(spread)).max() > np.log(_LARGEST_SCALE):
            return np.inf
        return float(self._replace(matrix=abs(self.matrix)).times(abs(self.center) + spread).max())


def _as_affine(item: _Item) -> _Affine | None:
    layer, own = item
    if isinstance(layer, FirstLayer):
        return _Affine(layer.mean, layer.factor, 0.0, layer.std)
    if isinstance(layer, LastLayer) and not layer.double:
        return _Affine(np.zeros(layer.width), layer.std, layer.mean)
    if not isinstance(layer, BatchLayer):
        return None
    if isinstance(layer, BatchWhitening):
        rows = np.arange(layer.width)[:, None]
        size, matrix = own[PROJECTION].shape[1], np.zeros((layer.width, layer.width))
        columns = rows // size * size + np.arange(size)
        inside = columns < layer.width
        matrix[columns[inside], np.broadcast_to(rows, inside.shape)[inside]] = own[PROJECTION][
            inside
        ]
    else:
        matrix = 1 / np.sqrt(own["running_var"] + layer.eps)
    return _Affine(own["running_mean"], matrix * own.get("weight", 1), own.get("bias", 0.0))


def affine_of(layer: Layer, own: Tensors) -> tuple[np.ndarray, np.ndarray, np.ndarray | float]:
    """A norm with stored statistics as `(x - center) @ matrix + shift`; see `_Affine`."""
    affine = _as_affine(_Item(layer, own))
    assert affine
    return affine[:3]


def _linear(weight: np.ndarray, bias: np.ndarray) -> _Item:
    return _Item(Linear(*weight.shape[::-1]), {"weight": weight, "bias": bias})


def _fold(layers: tuple[Layer, ...], state: Tensors, most_growth: float) -> list[_Item]:
    items: list[_Item] = []
    for position, layer in enumerate(layers):
        prefix = f"{position}."
        item = _Item(
            layer, {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        )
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
            item = _linear(
                affine.times(weight.T).T, affine.times(bias - affine.center) + affine.shift
            )
        if not isinstance(layer, Dropout):
            items.append(item)
    for i in reversed(range(len(items) - 1)):
        affine = _as_affine(items[i]) if isinstance(items[i + 1].layer, Linear) else None
        if affine and affine.growth() <= most_growth:
            weight, bias = items.pop(i + 1).tensors.values()
            through = affine._replace(matrix=affine.matrix.T).times(weight)
            items[i] = _linear(
                through, bias + weight @ (affine.shift - affine.times(affine.center))
            )
    return items


def _joined(items: list[_Item]) -> Tensors:
    return {
        f"{i}.{name}": value for i, item in enumerate(items) for name, value in item.tensors.items()
    }


def fold(
    layers: tuple[Layer, ...], state: Tensors, precision: str
) -> tuple[tuple[Layer, ...], Tensors]:
    """Layers and their float64 state dict that infer as the given ones do, with the least work."""
    wide = {key: value.astype(np.float64) for key, value in state.items()}
    items = _fold(layers, wide, _MOST_GROWTH[precision])
    return tuple(item.layer for item in items), _joined(items)


def _gains(network: Network) -> bool:
    return bool(network.first or (network.last and not network.last.double)) or any(
        (block.affine and block.affine.magnitude)
        or isinstance(block.norm, Whitening)
        or (block.norm and not block.affine and not isinstance(block.norm, RowNorm))
        for block in network.blocks
    )


class Inference:
    """The state that a model predicts with: its own, or a folded copy that follows it."""

    def __init__(self, layers: tuple[Layer, ...], source: State) -> None:
        self._layers, self._source, self._state = layers, source, source
        self._folds, self._version = _gains(source.network), -1
        self._folded: tuple[Layer, ...] = ()
        self._lock = threading.Lock()

    def state(self) -> State:
        if self._folds and self._version != self._source.buffers.version:
            with self._lock:
                self._refresh()
        return self._state

    def _refresh(self) -> None:
        source, version = self._source, self._source.buffers.version
        if self._version == version:
            return
        with np.errstate(all="ignore"):
            layers, values = fold(self._layers, tensors.export(source), source.buffers.precision)
        if not all(abs(value).max() <= np.finfo(source.dtype).max for value in values.values()):
            self._folded, self._state, self._version = (), source, version  # it would overflow
            return
        if layers != self._folded:
            network = Network(layers, source.dtype)
            start = blank(network, source.dtype)
            self._folded, self._state = (
                layers,
                State(network, source.backend, source.buffers.precision, start),
            )
        tensors.load(self._state, values)
        self._version = version
