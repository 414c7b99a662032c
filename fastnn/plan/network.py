"""Groups layers into fused blocks, and gives each parameter its place in a flat buffer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.layers import BatchNorm, Dropout, Layer, Linear, Residual

ALIGNMENT = 16  # elements: whole vectors on any CPU, and 16-byte accesses on a GPU
MAX_NESTING = 32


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
    """A placed `Linear`. The weight is `(in, out)`, the transpose of PyTorch's."""

    key: str
    weight: Slot
    bias: Slot | None


class Norm(NamedTuple):
    """A placed `BatchNorm`. `mean` and `var` lie in the statistics buffer."""

    key: str
    weight: Slot | None
    bias: Slot | None
    mean: Slot
    var: Slot
    eps: float
    momentum: float


@dataclass(frozen=True)
class Block:
    """`y = dropout(activation(norm(affine(x))))`, where any part may be missing."""

    index: int  # unique in its network; it also salts the dropout mask
    inputs: int
    outputs: int
    affine: Affine | None = None
    norm: Norm | None = None
    activation: ActivationLayer | None = None
    dropout: float = 0.0


class Skip(NamedTuple):
    """`y = x + nodes(x)`."""

    nodes: tuple["Block | Skip", ...]


Node = Block | Skip


class LayerInfo(NamedTuple):
    """One layer's key in a state dict, and the width of its output."""

    key: str
    layer: Layer
    width: int


class Network:
    """The fused form of a stack of layers.

    Parameters, gradients and optimizer moments share one layout: the `Linear` weights, which take
    weight decay, fill `[0, decayed)`, and the vectors fill `[decayed, size)`.
    """

    def __init__(self, layers: tuple[Layer, ...]) -> None:
        leaves = list(_leaves(layers, 0))
        sized = [leaf for leaf in leaves if isinstance(leaf, Linear | BatchNorm)]
        if not sized:
            raise ValueError("a model needs a Linear or BatchNorm layer, to fix its width")
        linears = [layer for layer in sized if isinstance(layer, Linear)]
        self.decayed = sum(layer.in_features * padded(layer.out_features) for layer in linears)
        self.size = self.decayed
        self.statistics_size = 0
        self.parameters: dict[str, Slot] = {}
        self.statistics: dict[str, Slot] = {}
        self.blocks: list[Block] = []
        self.layers: list[LayerInfo] = []
        self._next_weight = 0
        self.inputs = _input_width(sized[0])
        self.nodes, self.outputs = self._fuse(layers, self.inputs, "")
        self.norms = [block.norm for block in self.blocks if block.norm]

    def _fuse(
        self, layers: tuple[Layer, ...], width: int, prefix: str
    ) -> tuple[tuple[Node, ...], int]:
        nodes: list[Node] = []
        order = (Linear, BatchNorm, ActivationLayer, Dropout)
        reached = len(order)  # the rank of the last part of the open block
        for position, layer in enumerate(layers):
            key = f"{prefix}{position}"
            if isinstance(layer, Residual):
                self.layers.append(LayerInfo(key, layer, width))
                inner, outputs = self._fuse(layer.layers, width, f"{key}.")
                if outputs != width:
                    raise ValueError(
                        f"layer {key}, a Residual, must keep its width of {width}, "
                        f"but its layers give {outputs}"
                    )
                nodes.append(Skip(inner))
                reached = len(order)
                continue
            rank = next(i for i, kind in enumerate(order) if isinstance(layer, kind))
            if rank <= reached:
                self.blocks.append(Block(len(self.blocks), width, width))
                nodes.append(self.blocks[-1])
            nodes[-1] = self.blocks[-1] = self._extend(self.blocks[-1], layer, key)
            reached, width = rank, self.blocks[-1].outputs
            self.layers.append(LayerInfo(key, layer, width))
        return tuple(nodes), width

    def _extend(
        self, block: Block, layer: Linear | BatchNorm | ActivationLayer | Dropout, key: str
    ) -> Block:
        if isinstance(layer, ActivationLayer):
            return replace(block, activation=layer)
        if isinstance(layer, Dropout):
            return replace(block, dropout=float(layer.p))
        if _input_width(layer) != block.outputs:
            raise ValueError(
                f"layer {key}, {layer}, takes {_input_width(layer)} features, "
                f"but the layer before it gives {block.outputs}"
            )
        if isinstance(layer, Linear):
            weight = Slot(self._next_weight, layer.in_features, layer.out_features)
            self.parameters[f"{key}.weight"] = weight
            self._next_weight += weight.size
            bias = self._vector(f"{key}.bias", weight.width) if layer.bias else None
            return replace(block, affine=Affine(key, weight, bias), outputs=weight.width)
        scale, shift = (
            self._vector(f"{key}.{name}", block.outputs) if layer.affine else None
            for name in ("weight", "bias")
        )
        mean, var = (self._statistic(f"{key}.running_{s}", block.outputs) for s in ("mean", "var"))
        norm = Norm(key, scale, shift, mean, var, float(layer.eps), float(layer.momentum))
        return replace(block, norm=norm)

    def _vector(self, key: str, width: int) -> Slot:
        slot = self.parameters[key] = Slot(self.size, 1, width)
        self.size += slot.size
        return slot

    def _statistic(self, key: str, width: int) -> Slot:
        slot = self.statistics[key] = Slot(self.statistics_size, 1, width)
        self.statistics_size += slot.size
        return slot


def _input_width(layer: Linear | BatchNorm) -> int:
    return layer.in_features if isinstance(layer, Linear) else layer.num_features


def _leaves(layers: tuple[Layer, ...], depth: int) -> Iterator[Layer]:
    if depth > MAX_NESTING:
        raise ValueError(f"Residual layers may nest at most {MAX_NESTING} deep")
    for layer in layers:
        if isinstance(layer, Residual):
            yield from _leaves(layer.layers, depth + 1)
        else:
            yield layer
