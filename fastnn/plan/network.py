"""Groups layers into fused blocks, and gives each parameter its place in a flat buffer."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastnn.formulas.activations import ActivationLayer
from fastnn.layers.fixed import FirstLayer, FixedLayer, LastLayer
from fastnn.layers.linear import Dropout, Layer, Linear, Residual
from fastnn.layers.norms import (
    BatchLayer,
    BatchNorm,
    BatchWhitening,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    NormLayer,
    RMSNorm,
    RowLayer,
)

ALIGNMENT = 16  # elements: whole vectors on any CPU, and 16-byte accesses on a GPU
MAX_NESTING = 32

# Names in a state dict. The first two are those of PyTorch's `weight_norm`.
MAGNITUDE = "parametrizations.weight.original0"
DIRECTION = "parametrizations.weight.original1"
PROJECTION = "running_projection"


def padded(width: int) -> int:
    """`width`, rounded up to whole vectors."""
    return -(-width // ALIGNMENT) * ALIGNMENT


class Slot(NamedTuple):
    """`rows` x `width` elements of a flat buffer. Rows are `pitch` apart, padded with zeros."""

    offset: int
    rows: int
    width: int

    @property
    def pitch(self) -> int:
        return padded(self.width)

    @property
    def size(self) -> int:
        return self.rows * self.pitch

    def view(self, flat: np.ndarray) -> np.ndarray:
        """The `(rows, width)` elements within a host buffer."""
        return flat[self.offset : self.offset + self.size].reshape(self.rows, -1)[:, : self.width]


class Affine(NamedTuple):
    """A placed `Linear`. The weight is `(in, out)`, the transpose of PyTorch's.

    With a `magnitude`, the product uses each column of the weight times `norms.weight_norm_scale`.
    """

    key: str
    weight: Slot
    bias: Slot | None
    magnitude: Slot | None = None


class Renorm(NamedTuple):
    """The arguments of `norms.renorm_schedule` and `norms.renorm_terms`."""

    warmup: int
    r_max: float
    d_max: float


class Norm(NamedTuple):
    """A placed `BatchNorm` or `BatchRenorm`. `mean` and `var` lie in the statistics buffer.

    `ghost_size` and `renorm` never come together, and apply only while statistics are tracked.
    """

    key: str
    weight: Slot | None
    bias: Slot | None
    mean: Slot
    var: Slot
    eps: float
    momentum: float
    ghost_size: int | None = None
    renorm: Renorm | None = None


class RowNorm(NamedTuple):
    """A norm over each of `groups` equal runs of a row. If not `centered`, the mean counts as 0.

    Column `j` takes element `j // length` of weight and bias. There may be a weight and no bias.
    """

    key: str
    weight: Slot | None
    bias: Slot | None
    groups: int
    length: int
    centered: bool
    eps: float


class Whitening(NamedTuple):
    """A placed `BatchWhitening`; see `formulas.whitening`.

    `mean` and `projection` lie in the statistics buffer. `projection` is `(size, width)`: each
    group's columns hold its `W`. In the rows that a smaller last group lacks, it stays 0.
    """

    key: str
    weight: Slot | None
    bias: Slot | None
    mean: Slot
    projection: Slot
    eps: float
    momentum: float
    size: int
    iterations: int


@dataclass(frozen=True)
class Block:
    """`y = dropout(activation(norm(affine(x))))`, where any part may be missing."""

    index: int  # unique in its network; it also salts the dropout mask
    inputs: int
    outputs: int
    affine: Affine | None = None
    norm: Norm | RowNorm | Whitening | None = None
    activation: ActivationLayer | None = None
    dropout: float = 0.0


class Skip(NamedTuple):
    """`y = x + nodes(x)`."""

    nodes: tuple["Block | Skip", ...]


Node = Block | Skip


class LayerInfo(NamedTuple):
    """One layer's key in a state dict, the width of its output, and the index of its block."""

    key: str
    layer: Layer
    width: int
    block: int | None


class Network:
    """The fused form of a stack of layers. A new block starts at each key in `breaks`.

    Parameters, gradients and optimizer moments share one layout: the `Linear` weights, which take
    weight decay, fill `[0, decayed)`, and the vectors fill `[decayed, size)`. `first` and `last`
    are the fixed layers, which are in no block, and `norms` are those that store statistics.
    """

    def __init__(
        self, layers: tuple[Layer, ...], dtype: DTypeLike = np.float32, breaks: Container[str] = ()
    ) -> None:
        leaves = list(_leaves(layers, 0))
        if not any(isinstance(leaf, Linear | NormLayer) for leaf in leaves):
            raise ValueError("a model needs a Linear or a normalization layer")
        linears = [layer for layer in leaves if isinstance(layer, Linear)]
        self.decayed = sum(layer.in_features * padded(layer.out_features) for layer in linears)
        self.size = self.decayed
        self.statistics_size = 0
        self.parameters: dict[str, Slot] = {}
        self.statistics: dict[str, Slot] = {}
        self.blocks: list[Block] = []
        self.layers: list[LayerInfo] = []
        self.first = layers[0] if isinstance(layers[0], FirstLayer) else None
        self.last = layers[-1] if isinstance(layers[-1], LastLayer) else None
        self._next_weight, self._breaks = 0, breaks
        self._epsilon = float(np.finfo(dtype).eps)
        self._fixed = {str(len(layers) - 1): self.last, "0": self.first}
        self.inputs = next(filter(None, map(_input_width, leaves)))
        self.nodes, self.outputs = self._fuse(layers, self.inputs, "")
        self.norms = [b.norm for b in self.blocks if isinstance(b.norm, Norm | Whitening)]

    def _fuse(
        self, layers: tuple[Layer, ...], width: int, prefix: str
    ) -> tuple[tuple[Node, ...], int]:
        nodes: list[Node] = []
        order: tuple[Any, ...] = (Linear, NormLayer, ActivationLayer, Dropout)
        reached = len(order)  # the rank of the last part of the open block
        for position, layer in enumerate(layers):
            key = f"{prefix}{position}"
            if _input_width(layer) not in (None, width):
                raise ValueError(
                    f"layer {key}, {layer}, takes {_input_width(layer)} features, "
                    f"but the layer before it gives {width}"
                )
            if isinstance(layer, FixedLayer):
                if self._fixed.get(key) is not layer:
                    place = "last" if isinstance(layer, LastLayer) else "first"
                    raise ValueError(f"layer {key}, {layer}, must be the model's {place} layer")
                self.layers.append(LayerInfo(key, layer, width, None))
            elif isinstance(layer, Residual):
                self.layers.append(LayerInfo(key, layer, width, None))
                inner, outputs = self._fuse(layer.layers, width, f"{key}.")
                if outputs != width:
                    raise ValueError(
                        f"layer {key}, a Residual, must keep its width of {width}, "
                        f"but its layers give {outputs}"
                    )
                nodes.append(Skip(inner))
                reached = len(order)
            else:
                rank = next(i for i, kind in enumerate(order) if isinstance(layer, kind))
                if rank <= reached or key in self._breaks:
                    self.blocks.append(Block(len(self.blocks), width, width))
                    nodes.append(self.blocks[-1])
                block = nodes[-1] = self.blocks[-1] = self._extend(self.blocks[-1], layer, key)
                reached, width = rank, block.outputs
                self.layers.append(LayerInfo(key, layer, width, block.index))
        return tuple(nodes), width

    def _extend(
        self, block: Block, layer: Linear | NormLayer | ActivationLayer | Dropout, key: str
    ) -> Block:
        if isinstance(layer, ActivationLayer):
            return replace(block, activation=layer)
        if isinstance(layer, Dropout):
            return replace(block, dropout=float(layer.p))
        if isinstance(layer, Linear):
            return replace(block, affine=self._affine(layer, key), outputs=layer.out_features)
        if isinstance(layer, RowLayer):
            return replace(block, norm=self._row_norm(layer, key))
        return replace(block, norm=self._batch_norm(layer, key))

    def _affine(self, layer: Linear, key: str) -> Affine:
        weight = Slot(self._next_weight, layer.in_features, layer.out_features)
        self._next_weight += weight.size
        if not layer.weight_norm:
            self.parameters[f"{key}.weight"] = weight
        bias = self._vector(f"{key}.bias", weight.width, layer.bias)
        magnitude = self._vector(f"{key}.{MAGNITUDE}", weight.width, layer.weight_norm)
        if layer.weight_norm:
            self.parameters[f"{key}.{DIRECTION}"] = weight
        return Affine(key, weight, bias, magnitude)

    def _row_norm(self, layer: RowLayer, key: str) -> RowNorm:
        match layer:
            case LayerNorm(elementwise_affine=scaled):
                groups, length, shifted = 1, 1, scaled and layer.bias
            case RMSNorm(elementwise_affine=scaled):
                groups, length, shifted = 1, 1, False
            case GroupNorm(affine=scaled):
                groups, length, shifted = layer.groups, 1, scaled
            case InstanceNorm(affine=scaled):
                groups, length, shifted = layer.channels, layer.length, scaled
        weight = self._vector(f"{key}.weight", layer.width // length, scaled)
        bias = self._vector(f"{key}.bias", layer.width // length, shifted)
        centered, eps = not isinstance(layer, RMSNorm), float(layer.eps or self._epsilon)
        return RowNorm(key, weight, bias, groups, length, centered, eps)

    def _batch_norm(self, layer: BatchLayer, key: str) -> Norm | Whitening:
        width, options = layer.width, (float(layer.eps), float(layer.momentum))
        weight = self._vector(f"{key}.weight", width, layer.affine)
        bias = self._vector(f"{key}.bias", width, layer.affine)
        shared = key, weight, bias, self._statistic(f"{key}.running_mean", 1, width)
        if isinstance(layer, BatchWhitening):
            size = min(layer.group_size, width)
            projection = self._statistic(f"{key}.{PROJECTION}", size, width)
            return Whitening(*shared, projection, *options, size, layer.iterations)
        var = self._statistic(f"{key}.running_var", 1, width)
        if isinstance(layer, BatchNorm):
            return Norm(*shared, var, *options, layer.ghost_size)
        renorm = Renorm(layer.warmup, float(layer.r_max), float(layer.d_max))
        return Norm(*shared, var, *options, None, renorm)

    def _vector(self, key: str, width: int, wanted: bool) -> Slot | None:
        if not wanted:
            return None
        slot = self.parameters[key] = Slot(self.size, 1, width)
        self.size += slot.size
        return slot

    def _statistic(self, key: str, rows: int, width: int) -> Slot:
        slot = self.statistics[key] = Slot(self.statistics_size, rows, width)
        self.statistics_size += slot.size
        return slot


def _input_width(layer: Layer) -> int | None:
    if isinstance(layer, Linear):
        return layer.in_features
    return layer.width if isinstance(layer, NormLayer | FixedLayer) else None


def _leaves(layers: tuple[Layer, ...], depth: int) -> Iterator[Layer]:
    if depth > MAX_NESTING:
        raise ValueError(f"Residual layers may nest at most {MAX_NESTING} deep")
    for layer in layers:
        if isinstance(layer, Residual):
            yield from _leaves(layer.layers, depth + 1)
        else:
            yield layer
