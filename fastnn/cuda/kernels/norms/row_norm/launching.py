"""Queues the row norm's kernels, for the back end's ops and for a plan's steps."""

from typing import TYPE_CHECKING, Any

import numpy as np

from fastnn.cuda.kernels.down_columns import Summer
from fastnn.cuda.kernels.gemm import Operand, Stored
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.kernels.norms.neurons import Norm
from fastnn.cuda.kernels.norms.row_norm import kernels, teams
from fastnn.cuda.kernels.norms.row_norm.kernels import Pass
from fastnn.cuda.kernels.norms.row_norm.teams import Groups
from fastnn.cuda.kernels.walk import Shape
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.device import Device
from fastnn.plan.backend import Buffers, NormArrays
from fastnn.plan.network import RowNorm
from fastnn.plan.steps import Forward

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend


def row_norm(
    device: Device, x: DeviceArray, norm: NormArrays, centered: bool, out: DeviceArray
) -> None:
    _forward(device, x.dtype.type, _groups(x, centered), Pass(_rows(x), _rows(out), _norm(norm)))


def row_norm_backward(
    device: Device,
    dy: DeviceArray,
    x: DeviceArray,
    norm: NormArrays,
    centered: bool,
    out: DeviceArray,
    dweight: DeviceArray,
    dbias: DeviceArray,
) -> None:
    groups = _groups(x, centered)
    terms = device.allocate(groups.total * kernels.TERMS * x.dtype.itemsize)
    arrays = Pass(_rows(x), _rows(out), _norm(norm), _rows(dy), terms.address)
    _backward(device, x.dtype.type, groups, arrays, dweight.address, dbias.address)


def _groups(x: DeviceArray, centered: bool) -> Groups:
    rows, per_row, channels, length = x.shape
    return Groups(rows * per_row, per_row, channels * length, length, centered)


def _rows(array: DeviceArray) -> Stored:
    return Stored(array.address, array.nbytes // array.shape[0], 0)


def _norm(norm: NormArrays) -> Norm:
    weight, bias, mean, var = (0 if vector is None else vector.address for vector in norm[:4])
    return Norm(weight, bias, mean, var, norm.eps)


class RowNormalizer:
    """The norm of one `Forward` step. It keeps its groups' statistics for the way back."""

    def __init__(
        self, backend: "CudaBackend", buffers: Buffers, forward: Forward, rows: int
    ) -> None:
        layer = forward.block.norm
        assert isinstance(layer, RowNorm)
        self._device, self._buffers, self._layer = backend.device, buffers, layer
        self._statistics = backend.empty((2, rows * layer.groups), np.dtype(np.float64))
        kept = rows * layer.groups if forward.training and layer.weight else 0
        self._terms = backend.empty((kept, kernels.TERMS), buffers.parameters.dtype)
        weight, bias = (address_of(buffers.parameters, slot) for slot in (layer.weight, layer.bias))
        mean, var = self._statistics[0].address, self._statistics[1].address
        self._norm = Norm(weight, bias, mean, var, layer.eps)

    def forward(self, z: Operand, out: Operand) -> None:
        _forward(self._device, z.form.real, self._groups(z), Pass(z.stored, out.stored, self._norm))

    def backward(self, dy: Operand, z: Operand, dz: Operand | None, learns: bool) -> None:
        layer, gradients = self._layer, self._buffers.gradients if learns else None
        dweight, dbias = address_of(gradients, layer.weight), address_of(gradients, layer.bias)
        out, terms = dz.stored if dz else Stored(0, 0, 0), self._terms.address if dweight else 0
        arrays = Pass(z.stored, out, self._norm, dy.stored, terms)
        _backward(self._device, z.form.real, self._groups(z), arrays, dweight, dbias)

    def _groups(self, z: Operand) -> Groups:
        layer = self._layer
        size = z.columns // layer.groups
        return Groups(z.rows * layer.groups, layer.groups, size, layer.length, layer.centered)


def _vector(groups: Groups, arrays: Pass) -> int:
    """Four values at a time, where no access then straddles two groups or two weights."""
    x, out, norm, dy, _ = arrays
    aligned = not (x.address | out.address | dy.address | norm.weight | norm.bias) % 16
    return 4 if aligned and (groups.length if groups.length > 1 else groups.size) % 4 == 0 else 1


def _forward(device: Device, real: Any, groups: Groups, arrays: Pass) -> None:
    vector = _vector(groups, arrays)
    teams.launch(device, kernels.forward_kernel(real, vector), groups, vector, arrays)


def _backward(
    device: Device, real: Any, groups: Groups, arrays: Pass, dweight: int, dbias: int
) -> None:
    """The parameters get their gradients unless `dweight` is 0."""
    vector, itemsize = _vector(groups, arrays), np.dtype(real).itemsize
    teams.launch(device, kernels.backward_kernel(real, vector), groups, vector, arrays)
    if dweight:
        rows, width = groups.total // groups.per_row, groups.per_row * groups.size
        shape = Shape(rows, width // groups.length, groups.length, vector, itemsize)
        kernel = kernels.parameters_kernel(real, vector)
        Summer(device).launch(kernel, shape, groups, arrays, dweight, dbias, for_all=False)
