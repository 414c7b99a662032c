"""Checks a stack of layers, and gives each parameter and statistic its place in a flat buffer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.inputs import Group
from fastnn.layers import norms
from fastnn.layers.fixed import FirstLayer, FixedLayer, LastLayer
from fastnn.layers.inputs import Scale, TableLayer
from fastnn.layers.linear import Constants, Dropout, Layer, Linear, Residual
from fastnn.layers.norms import BatchLayer, NormLayer, RowLayer
from fastnn.plan.parameters import DIRECTION, MAGNITUDE, PROJECTION, Segment, Slot, padded

MAX_NESTING = 32
_USUAL_ORDER: tuple[Any, ...] = Linear, NormLayer, ActivationLayer, Dropout


class Affine(NamedTuple):
    """A placed `Linear`. The weight is `(in, out)`, the transpose of PyTorch's.

    With a `magnitude`, the product uses each column of the weight times `norms.weight_norm_scale`.
    """

    key: str
    weight: Slot
    bias: Slot | None
    magnitude: Slot | None = None

    def without_bias(self) -> "Affine":
        return self._replace(bias=None)


class Renorm(NamedTuple):
    """The arguments of `norms.renorm_schedule` and `norms.renorm_terms`."""

    warmup: int
    r_max: float
    d_max: float


class BatchNorm(NamedTuple):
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


class Neuron(NamedTuple):
    """`dropout(activation(x))` for each value. Either may be missing.

    `salt` sets its dropout masks apart. It counts the runs of `Linear, norm, activation, Dropout`,
    with any left out, that come before its own.
    """

    key: str
    activation: ActivationLayer | None
    dropout: float
    salt: int

    @property
    def gates(self) -> bool:
        return bool(self.activation and self.activation.gates)


class Scaling(NamedTuple):
    """A placed `Scale`."""

    key: str
    weight: Slot


class Table(NamedTuple):
    """A placed `Embedding`, which has no `axes`, or `HashGrid`.

    `weight` is one row, which holds entries of `width` values with no padding between them.
    """

    key: str
    weight: Slot
    axes: int
    width: int
    groups: tuple[Group, ...]

    def words(self, passing: bool) -> np.ndarray:
        """A row for each group, with or without those that are only `passing` inputs on."""
        return np.array([[*g[:-1], *g.strides] for g in self.groups if g.size or passing], np.int64)


class Skip(NamedTuple):
    """`y = x + nodes(x)`."""

    key: str
    nodes: tuple["Node", ...]


Node = Affine | BatchNorm | RowNorm | Whitening | Neuron | Scaling | Table | Skip


class LayerInfo(NamedTuple):
    """A layer, its key in a state dict, its widths, and its node unless it is fixed or a skip."""

    key: str
    layer: Layer
    inputs: int
    outputs: int
    node: Node | None = None


class Network:
    """A stack of layers as nodes, with `layers` listing them all in order.

    Parameters, gradients and optimizer moments share one layout, which `segments` lists. `first`
    and `last` are the fixed layers, which have no nodes. `norms` are those that store statistics.
    Of its `outputs`, those past the first `scored` are its `constants`. `penalties` has the
    factor of each L1 penalty. Any `table` lies last, past `dense_size`.
    """

    def __init__(self, layers: tuple[Layer, ...], dtype: DTypeLike = np.float32) -> None:
        appended = layers[-1] if isinstance(layers[-1], Constants) else None
        layers = layers[: len(layers) - bool(appended)]
        leaves = list(_leaves(layers, 0))
        if not any(isinstance(leaf, Linear | NormLayer | Scale | TableLayer) for leaf in leaves):
            raise ValueError("a model needs a Linear or a normalization layer")
        linears = [layer for layer in leaves if isinstance(layer, Linear)]
        self.size = sum(layer.in_features * padded(layer.out_features) for layer in linears)
        self.statistics_size, self._next_weight, self._runs = 0, 0, 0
        self.parameters: dict[str, Slot] = {}
        self.statistics: dict[str, Slot] = {}
        self.penalties: dict[Slot, float] = {}
        self.layers: list[LayerInfo] = []
        self.first = layers[0] if isinstance(layers[0], FirstLayer) else None
        self.last = layers[-1] if isinstance(layers[-1], LastLayer) else None
        self.gives_double = bool(self.last and self.last.double)  # in any precision
        self._epsilon = float(np.finfo(dtype).eps)
        self._fixed = {str(len(layers) - 1): self.last, "0": self.first}
        self.inputs = next(filter(None, map(_input_width, leaves)))
        self.nodes, self.scored = self._place(layers, self.inputs, "")
        key, count = str(len(layers)), appended.count if appended else 0
        self.outputs, self.constants = (
            self.scored + count,
            self._vector(f"{key}.values", count, count > 0),
        )
        self.layers += [LayerInfo(key, appended, self.scored, self.outputs)] if appended else []
        self.dense_size = self.size
        self.table = self._table(layers[0]) if isinstance(layers[0], TableLayer) else None
        self.widest = padded(max(self.inputs, *(info.outputs for info in self.layers)))
        nodes = [info.node for info in self.layers]
        self.affines = [node for node in nodes if isinstance(node, Affine)]
        self.norms = [node for node in nodes if isinstance(node, BatchNorm | Whitening)]
        slots = sorted(self.parameters.values())
        self.parameter_count = sum(slot.rows * slot.width for slot in slots)
        self.segments = tuple(Segment(slot, slot.offset < self._next_weight) for slot in slots)

    @staticmethod
    def are_siblings(first: LayerInfo, second: LayerInfo) -> bool:
        return first.key.rpartition(".")[0] == second.key.rpartition(".")[0]

    def _place(
        self, layers: tuple[Layer, ...], width: int, prefix: str
    ) -> tuple[tuple[Node, ...], int]:
        nodes: list[Node] = []
        reached = len(_USUAL_ORDER)  # by the run so far
        for position, layer in enumerate(layers):
            key = f"{prefix}{position}"
            if _input_width(layer) not in (None, width):
                raise ValueError(
                    f"layer {key}, {layer}, takes {_input_width(layer)} features, "
                    f"but the layer before it gives {width}"
                )
            if isinstance(layer, Constants):
                raise ValueError(f"layer {key}, {layer}, must be the model's very last layer")
            if isinstance(layer, FixedLayer):
                if self._fixed.get(key) is not layer:
                    place = "last" if isinstance(layer, LastLayer) else "first"
                    raise ValueError(f"layer {key}, {layer}, must be the model's {place} layer")
                self.layers.append(LayerInfo(key, layer, width, width))
            elif isinstance(layer, Residual):
                self.layers.append(LayerInfo(key, layer, width, width))
                inner, outputs = self._place(layer.layers, width, f"{key}.")
                if outputs != width:
                    raise ValueError(
                        f"layer {key}, a Residual, must keep its width of {width}, "
                        f"but its layers give {outputs}"
                    )
                nodes.append(Skip(key, inner))
                reached = len(_USUAL_ORDER)
            elif isinstance(layer, TableLayer):
                if key != "0":
                    raise ValueError(f"layer {key}, {layer}, must be the model's first layer")
                self.layers.append(LayerInfo(key, layer, width, width := layer.out_features))
            elif isinstance(layer, Scale):
                nodes.append(self._scaling(layer, key))
                self.layers.append(LayerInfo(key, layer, width, width, nodes[-1]))
                reached = len(_USUAL_ORDER)
            else:
                rank = next(i for i, kind in enumerate(_USUAL_ORDER) if isinstance(layer, kind))
                self._runs, reached = self._runs + (rank <= reached), rank
                outputs = layer.out_features if isinstance(layer, Linear) else width
                nodes.append(self._node(layer, key))
                self.layers.append(LayerInfo(key, layer, width, width := outputs, nodes[-1]))
        return tuple(nodes), width

    def _node(self, layer: Linear | NormLayer | ActivationLayer | Dropout, key: str) -> Node:
        if isinstance(layer, ActivationLayer):
            return Neuron(key, layer, 0.0, self._runs - 1)
        if isinstance(layer, Dropout):
            return Neuron(key, None, float(layer.p), self._runs - 1)
        if isinstance(layer, Linear):
            return self._affine(layer, key)
        if isinstance(layer, RowLayer):
            return self._row_norm(layer, key)
        return self._batch_norm(layer, key)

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

    def _table(self, layer: TableLayer) -> Table:
        """It comes first among the nodes and the keys, once all else has its place."""
        groups = tuple(layer.groups())
        last = next(group for group in reversed(groups) if group.size)
        weight = Slot(self.size, 1, last.start + last.size * last.width)
        table = Table("0", weight, layer.axes, last.width, groups)
        self.size, self.parameters = self.size + weight.size, {"0.weight": weight} | self.parameters
        self.nodes, self.layers[0] = (table, *self.nodes), self.layers[0]._replace(node=table)
        return table

    def _scaling(self, layer: Scale, key: str) -> Scaling:
        weight = self._vector(f"{key}.weight", layer.features, True)
        assert weight
        self.penalties |= {weight: layer.l1} if layer.l1 else {}
        return Scaling(key, weight)

    def _row_norm(self, layer: RowLayer, key: str) -> RowNorm:
        match layer:
            case norms.LayerNorm(elementwise_affine=scaled):
                groups, length, shifted = 1, 1, scaled and layer.bias
            case norms.RMSNorm(elementwise_affine=scaled):
                groups, length, shifted = 1, 1, False
            case norms.GroupNorm(affine=scaled):
                groups, length, shifted = layer.groups, 1, scaled
            case norms.InstanceNorm(affine=scaled):
                groups, length, shifted = layer.channels, layer.length, scaled
        weight = self._vector(f"{key}.weight", layer.width // length, scaled)
        bias = self._vector(f"{key}.bias", layer.width // length, shifted)
        centered, eps = not isinstance(layer, norms.RMSNorm), float(layer.eps or self._epsilon)
        return RowNorm(key, weight, bias, groups, length, centered, eps)

    def _batch_norm(self, layer: BatchLayer, key: str) -> BatchNorm | Whitening:
        width, options = layer.width, (float(layer.eps), float(layer.momentum))
        weight = self._vector(f"{key}.weight", width, layer.affine)
        bias = self._vector(f"{key}.bias", width, layer.affine)
        shared = key, weight, bias, self._statistic(f"{key}.running_mean", 1, width)
        if isinstance(layer, norms.BatchWhitening):
            size = min(layer.group_size, width)
            projection = self._statistic(f"{key}.{PROJECTION}", size, width)
            return Whitening(*shared, projection, *options, size=size, iterations=layer.iterations)
        var = self._statistic(f"{key}.running_var", 1, width)
        if isinstance(layer, norms.BatchNorm):
            return BatchNorm(*shared, var, *options, ghost_size=layer.ghost_size)
        renorm = Renorm(layer.warmup, float(layer.r_max), float(layer.d_max))
        return BatchNorm(*shared, var, *options, renorm=renorm)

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
    if isinstance(layer, Linear | TableLayer):
        return layer.in_features
    if isinstance(layer, Scale):
        return layer.features
    return layer.width if isinstance(layer, NormLayer | FixedLayer) else None


def _leaves(layers: tuple[Layer, ...], depth: int) -> Iterator[Layer]:
    if depth > MAX_NESTING:
        raise ValueError(f"Residual layers may nest at most {MAX_NESTING} deep")
    for layer in layers:
        if isinstance(layer, Residual):
            yield from _leaves(layer.layers, depth + 1)
        else:
            yield layer
