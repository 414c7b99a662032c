"""Launches a plan's layer, RMS, group or instance norm."""

import numpy as np

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.kernels.norms.neurons import Norm
from fastnn.cuda.kernels.norms.row_norm import kernels, launching
from fastnn.cuda.kernels.norms.row_norm.kernels import Pass
from fastnn.cuda.kernels.norms.row_norm.teams import Groups
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.schedule.pointwise import StepContext
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Neuron, RowNorm
from fastnn.plan.operations import Normalize


class RowNormalizer:
    """It keeps its groups' statistics for the way back."""

    measures = False

    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        layer = operation.norm
        assert isinstance(layer, RowNorm)
        self._device, self._buffers, self._layer = card.device, buffers, layer
        self._statistics = card.empty((2, rows * layer.groups), np.dtype(np.float64))
        kept = rows * layer.groups if layer.weight and buffers.gradients is not None else 0
        self._terms = card.empty((kept, kernels.TERMS), buffers.parameters.dtype)
        weight, bias = (address_of(buffers.parameters, slot) for slot in (layer.weight, layer.bias))
        mean, var = self._statistics[0].address, self._statistics[1].address
        self._norm = Norm(weight, bias, mean, var, layer.eps)

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        arrays = Pass(z.stored, y.stored, self._norm)
        launching.forward(self._device, z.form.real, self._groups(z), arrays)

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        layer, gradients = self._layer, self._buffers.gradients if learns else None
        dweight, dbias = address_of(gradients, layer.weight), address_of(gradients, layer.bias)
        arrays = Pass(z.stored, dz.stored, self._norm, dy.stored, dweight and self._terms.address)
        launching.backward(self._device, z.form.real, self._groups(z), arrays, dweight, dbias)

    def _groups(self, z: Operand) -> Groups:
        layer = self._layer
        size = z.columns // layer.groups
        return Groups(z.rows * layer.groups, layer.groups, size, layer.length, layer.centered)
