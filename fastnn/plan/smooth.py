"""Layers as operations whose derivatives can be differentiated again.

Those are `Product`, `Mix`, `Rescale`, `Polynomial` and `Derive`. A norm's own kernels have only a
first derivative, so here a norm is spelled out, and its stored statistics are constants.
"""

import math
from dataclasses import dataclass

import numpy as np

from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.elementary import Real, formula
from fastnn.plan import operations as op
from fastnn.plan.inputs.lookups import no_second_derivatives
from fastnn.plan.network import BatchNorm, Network, Neuron, RowNorm, Whitening
from fastnn.plan.operations import Operation, Tensor, Terms
from fastnn.plan.parameters import Slot
from fastnn.plan.polynomials import of


@dataclass(frozen=True)
class InverseRoot(ActivationLayer):
    """`1 / sqrt(x + eps)`."""

    eps: float
    name = "inverse_root"

    @staticmethod
    @formula
    def evaluate(x: Real, eps: Real) -> tuple[Real, Real]:
        y = type(x)(1) / type(x)(math.sqrt(x + eps))
        return y, type(x)(-0.5) * y * y * y

    @staticmethod
    @formula
    def bend(x: Real, _: Real, y: Real, slope: Real) -> tuple[Real, Real]:
        second = type(x)(-1.5) * slope * y * y
        return second, type(x)(-2.5) * second * y * y


def check(network: Network, order: int, learns: bool) -> None:
    """Raises unless the network has derivatives up to `order`, and can learn from them."""
    if order > 1 and network.table and network.table.axes:
        raise no_second_derivatives()
    neurons = [info for info in network.layers if isinstance(info.layer, ActivationLayer)]
    curved = [info for info in neurons if not getattr(info.layer, "straight", False)]
    for key, layer, *_ in curved if order + learns > 1 else ():
        if not getattr(layer, "bend", None):
            raise ValueError(
                f"this needs more than the first derivative of layer {key}, {layer}; write its "
                "function with SymPy and give no derivative, so that they are worked out"
            )
    has_row_norms = any(isinstance(info.node, RowNorm) for info in network.layers)
    if order > 1 and neurons and not (curved or has_row_norms):
        raise ValueError(
            f"a second derivative through {type(neurons[0].layer).__name__} alone is 0 everywhere; "
            'use a smooth activation, such as activation="tanh" or "silu"'
        )


class Smooth:
    """Appends to `operations`. `stored` is the statistics buffer, as bytes."""

    def __init__(self, operations: list[Operation], stored: bytes) -> None:
        self._add, self._statistics = operations.append, np.frombuffer(stored)

    def neuron(self, neuron: Neuron, x: Tensor) -> Tensor:
        if neuron.activation:
            return self._derive(neuron.activation, x)
        self._add(op.Constant(np.ones(x.width), ones := x.like()))
        self._add(op.Activate(ones, mask := x.like(), None, neuron))
        return self._polynomial(of(x, mask))

    def norm(self, norm: BatchNorm | RowNorm | Whitening, x: Tensor) -> Tensor:
        y = self._row_norm(norm, x) if isinstance(norm, RowNorm) else self._stored_norm(norm, x)
        if not norm.weight:
            return y
        terms = of(y, self._parameter(norm.weight, x.width))
        return self._polynomial(terms + of(norm.bias and self._parameter(norm.bias, x.width)))

    def _row_norm(self, norm: RowNorm, x: Tensor) -> Tensor:
        spread = _repeater(norm.groups, x.width)
        average = spread.T * (norm.groups / x.width)
        if norm.centered:
            x = self._polynomial(of(x) + of(self._mix(self._mix(x, average), spread), times=-1.0))
        variance = self._mix(self._polynomial(of(x, x)), average)
        scale = self._derive(InverseRoot(norm.eps), variance)
        return self._polynomial(of(x, self._mix(scale, spread)))

    def _stored_norm(self, norm: BatchNorm | Whitening, x: Tensor) -> Tensor:
        mean, out = norm.mean.view(self._statistics)[0], x.like()
        if isinstance(norm, BatchNorm):
            var = norm.var.view(self._statistics)[0]
            self._add(op.Rescale(x, out, mean, 1 / np.sqrt(var + norm.eps)))
            return out
        self._add(op.Rescale(x, out, mean))
        groups, places = np.divmod(np.arange(x.width), norm.size)
        blocks = norm.projection.view(self._statistics)[places] * (groups[:, None] == groups)
        return self._mix(out, blocks)

    def _derive(self, activation: ActivationLayer, x: Tensor) -> Tensor:
        bends = (None, None) if activation.straight else (x.like(), x.like())
        self._add(op.Derive(x, (y := x.like(), x.like(), *bends), activation))
        return y

    def _polynomial(self, terms: Terms) -> Tensor:
        self._add(op.Polynomial(terms, out := terms[0][1][0].like()))
        return out

    def _mix(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        self._add(op.Mix(x, out := Tensor(matrix.shape[1]), matrix))
        return out

    def _parameter(self, slot: Slot, width: int) -> Tensor:
        self._add(op.Parameter(slot, out := Tensor(slot.width)))
        return out if slot.width == width else self._mix(out, _repeater(slot.width, width))


def _repeater(count: int, width: int) -> np.ndarray:
    """The matrix that repeats each of `count` values, to `width` in all."""
    return np.eye(count).repeat(width // count, 1)
