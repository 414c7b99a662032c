"""Reduces a model to the primitives that `as_njit` and the ONNX export are written from."""

from collections.abc import Iterator

import numpy as np

from fastnn.export import folding
from fastnn.formulas import norms
from fastnn.layers.linear import Layer
from fastnn.nn import tensors
from fastnn.nn.state import State
from fastnn.plan.network import Network, Node, RowNorm, Skip
from fastnn.plan.primitives import Bypass, Frozen, Mix, Normalize, Primitive, Product, Rescale


def freeze(layers: tuple[Layer, ...], state: State) -> Frozen:
    """A copy of the model's inference, in its folded form."""
    precision = "float64" if state.dtype == np.float64 else "float32"
    layers, values = folding.fold(layers, tensors.export(state), precision)
    network = Network(layers, state.dtype)
    by_key = {info.key: info.layer for info in network.layers}

    def own(key: str, *names: str) -> folding.Tensors:
        return {name: values[f"{key}.{name}"] for name in names if f"{key}.{name}" in values}

    def body(nodes: tuple[Node, ...]) -> Iterator[Primitive]:
        for node in nodes:
            if isinstance(node, Skip):
                yield Bypass(tuple(body(node.nodes)))
                continue
            if node.affine:
                weight, bias = own(node.affine.key, "weight", "bias").values()
                yield Product(weight.T, bias)
            if isinstance(node.norm, RowNorm):
                yield from _row_norm(node.norm, node.outputs, own(node.norm.key, "weight", "bias"))
            elif node.norm:
                names = "weight", "bias", "running_mean", "running_var", "running_projection"
                affine = folding.affine_of(by_key[node.norm.key], own(node.norm.key, *names))
                yield from _affine(*affine, state.dtype)
            if node.activation:
                yield node.activation

    first, last = network.first, network.last
    return Frozen(
        network.inputs,
        network.outputs,
        state.dtype,
        state.result_dtype,
        _affine(first.mean, first.factor, 0.0, np.dtype(np.float64)) if first else (),
        tuple(body(network.nodes)),
        (Rescale(np.zeros(last.width), last.std, last.mean),) if last else (),
    )


def _row_norm(norm: RowNorm, width: int, own: folding.Tensors) -> Iterator[Primitive]:
    yield Normalize(norm.groups, width // norm.groups, norm.centered, norm.eps)
    if own:
        weight, zeros = own["weight"].repeat(norm.length), np.zeros(width)
        yield Rescale(zeros, weight, own["bias"].repeat(norm.length) if norm.bias else zeros)


def _affine(
    mean: np.ndarray, factor: np.ndarray, shift: np.ndarray | float, dtype: np.dtype
) -> tuple[Primitive, ...]:
    """`(x - mean) @ factor + shift`, where the shift makes up for rounding the mean to `dtype`."""
    center, zeros = mean.astype(dtype).astype(np.float64), np.zeros(len(mean))
    if factor.ndim == 1:
        return (Rescale(center, factor, norms.normalize(center, mean, factor, shift)),)
    bias = folding.Affine(mean, factor, shift).times(center - mean) + shift
    return Rescale(center, zeros + 1, zeros), (Product if factor.ndim == 2 else Mix)(factor, bias)
