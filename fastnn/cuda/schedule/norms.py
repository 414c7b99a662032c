"""Launches what follows a block's product, for each kind of batch norm that it may have."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastnn.cuda.kernels import addition, walk
from fastnn.cuda.kernels.down_columns import Mail, Summer
from fastnn.cuda.kernels.gemm import Operand, Stored
from fastnn.cuda.kernels.matrices import ABSENT, address_of, shape_of
from fastnn.cuda.kernels.norms import batch_norm, neurons, renorm
from fastnn.cuda.kernels.norms.batch_norm import Gradients, Tracked
from fastnn.cuda.kernels.norms.neurons import Dropout, Norm, Transform, Variant
from fastnn.formulas.norms import ghost_count, track
from fastnn.formulas.random import drop_threshold
from fastnn.plan import network
from fastnn.plan.backend import Buffers
from fastnn.plan.steps import Forward, Peers, Statistics

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_DOUBLE = np.dtype(np.float64)


class Turn(NamedTuple):
    """What the launches of one step share."""

    batch: int  # the address of its record
    summer: Summer
    all_rows: int  # of the batch, with those of the `peers`
    peers: Peers | None


def finisher(backend: "CudaBackend", buffers: Buffers, forward: Forward, rows: int) -> "Finisher":
    """For batches of up to `rows` rows. The block's norm is a batch norm, or None."""
    layer = forward.block.norm
    if layer is None:
        return Finisher(backend, buffers, forward)
    assert isinstance(layer, network.Norm)
    if forward.statistics is Statistics.STORED:
        return _StoredNorm(backend, buffers, forward, layer)
    if forward.statistics is Statistics.TRACK and layer.ghost_size:
        return _GhostNorm(backend, buffers, forward, layer, rows)
    if forward.statistics is Statistics.TRACK and layer.renorm:
        return _Renorm(backend, buffers, forward, layer)
    return _BatchNorm(backend, buffers, forward, layer)


def _shape(z: Operand, out: Operand, ghosts: int = 1) -> walk.Shape:
    """The walk takes some pad columns along, if that spares memory a sector written in part."""
    return shape_of(z)._replace(ghosts=ghosts, room=out.form.whole_sectors(z.columns))


class Finisher:
    """A block's activation and dropout."""

    _norm = Norm()
    _ghosted = False
    measures = False  # whether it needs the rest of the batch, and so must run even with no rows

    def __init__(self, backend: "CudaBackend", buffers: Buffers, forward: Forward) -> None:
        self._device, self._buffers, self._block = backend.device, buffers, forward.block
        self._rate = forward.block.dropout if forward.training else 0.0

    def describe(self, z: Operand, turn: Turn) -> tuple[Variant, Transform]:
        """What a kernel or an epilogue is compiled for, and what it is given."""
        activation, rate = self._block.activation, self._rate
        evaluate = type(activation).evaluate if activation else neurons.identity
        variant = Variant(evaluate, bool(self._block.norm), z.form, 4, bool(rate), self._ghosted)
        dropout = Dropout(turn.batch, self._block.index, drop_threshold(rate), 1 / (1 - rate))
        parameter = activation.parameter if activation else 0.0
        return variant, Transform(z.stored, parameter, self._norm, dropout)

    def describe_backward(self, z: Operand, turn: Turn) -> tuple[Variant, Transform]:
        return self.describe(z, turn)

    def forward(self, z: Operand, y: Operand, turn: Turn) -> None:
        variant, transform = self.describe(z, turn)
        kernel = batch_norm.forward_kernel(variant, y.form)
        walk.launch(self._device, kernel, _shape(z, y), transform, y.stored, Tracked(), Mail())

    def backward(self, dy: Operand, z: Operand, dz: Operand, turn: Turn, learns: bool) -> None:
        """`dz` may be `ABSENT`."""
        variant, transform = self.describe_backward(z, turn)
        kernel = batch_norm.backward_kernel(variant, dy.form, dz.form)
        gradients = Gradients(dy.stored, dz.stored)
        walk.launch(self._device, kernel, _shape(z, dz), transform, gradients, Mail())


class EpilogueFinisher(Finisher):
    """It runs forward within its block's product, which leaves the slopes in `z`."""

    def describe_backward(self, z: Operand, turn: Turn) -> tuple[Variant, Transform]:
        return Variant(neurons.kept_slope, False, z.form), Transform(z.stored)


class _StoredNorm(Finisher):
    def __init__(
        self, backend: "CudaBackend", buffers: Buffers, forward: Forward, layer: network.Norm
    ) -> None:
        super().__init__(backend, buffers, forward)
        weight, bias = (address_of(buffers.parameters, s) for s in (layer.weight, layer.bias))
        mean, var = (address_of(buffers.statistics, s) for s in (layer.mean, layer.var))
        self._layer, self._norm = layer, Norm(weight, bias, mean, var, layer.eps)

    def backward(self, dy: Operand, z: Operand, dz: Operand, turn: Turn, learns: bool) -> None:
        if learns or self.measures:
            self._sum_backward(dy, z, dz, turn, self._learned(learns))
        else:
            super().backward(dy, z, dz, turn, learns)

    def _learned(self, learns: bool) -> tuple[int, int]:
        """Where the gradients of the weight and the bias go, if anywhere."""
        gradients = self._buffers.gradients if learns else None
        return address_of(gradients, self._layer.weight), address_of(gradients, self._layer.bias)

    def _sum_backward(
        self, dy: Operand, z: Operand, dz: Operand, turn: Turn, learned: tuple[int, int]
    ) -> None:
        variant, transform = self.describe(z, turn)
        kernel = batch_norm.backward_kernel(variant, dy.form, dz.form)
        shape = _shape(z, dz, self._ghosts(z.rows))
        gradients = Gradients(dy.stored, dz.stored, *learned, turn.all_rows if self.measures else 0)
        if not (turn.peers and self.measures) or self._ghosted:
            turn.summer.launch(kernel, shape, transform, gradients)
            return
        sums = np.zeros((2, z.columns))
        memory = self._device.allocate(sums.nbytes)
        if z.rows:
            summing = Gradients(dy.stored, ABSENT, sums=memory.address)
            turn.summer.launch(kernel, shape, transform, summing)
            self._device.download(sums, memory.address)
        turn.peers.add(sums)
        self._device.upload(memory.address, sums)
        gradients = gradients._replace(sums=memory.address)
        walk.launch(self._device, kernel, shape, transform, gradients, Mail())

    def _ghosts(self, rows: int) -> int:
        return 1


class _BatchNorm(_StoredNorm):
    measures = True

    def __init__(
        self,
        backend: "CudaBackend",
        buffers: Buffers,
        forward: Forward,
        layer: network.Norm,
        ghosts: int = 1,
    ) -> None:
        super().__init__(backend, buffers, forward, layer)
        momentum = layer.momentum if forward.statistics is Statistics.TRACK else 1.0
        self._tracked = Tracked(self._norm.mean, self._norm.var, momentum)
        both = self._measured = backend.empty((2, ghosts, layer.mean.width), _DOUBLE)
        self._norm = self._norm._replace(mean=both[0].address, var=both[1].address)

    def forward(self, z: Operand, y: Operand, turn: Turn) -> None:
        if turn.peers:
            self._survey(z, y, turn, self._tracked)
            super().forward(z, y, turn)
        else:
            self._measure(z, y, turn, self._tracked)

    def _survey(self, z: Operand, y: Operand, turn: Turn, tracked: Tracked) -> None:
        """Only measures the whole batch, and moves the stored statistics if they are `tracked`."""
        if z.rows:
            self._measure(z, y._replace(stored=ABSENT), turn, Tracked() if turn.peers else tracked)
        if not turn.peers:
            return
        with self._on_host(self._norm.mean, self._norm.var) as (mean, var):
            turn.peers.merge(z.rows, mean, var)
        if tracked.mean:
            with self._on_host(tracked.mean, tracked.var) as stored:
                count = turn.all_rows
                stored[:] = track(stored[0], stored[1], count, mean, var * count, tracked.momentum)

    @contextlib.contextmanager
    def _on_host(self, *addresses: int) -> Iterator[np.ndarray]:
        """Float64 vectors of the device, to be changed in place."""
        vectors = np.empty((len(addresses), self._block.outputs))
        for vector, address in zip(vectors, addresses):
            self._device.download(vector, address)
        yield vectors
        for vector, address in zip(vectors, addresses):
            self._device.upload(address, vector)

    def _measure(
        self, z: Operand, y: Operand, turn: Turn, tracked: Tracked, ghosts: int = 1
    ) -> None:
        """`y` may be `ABSENT`."""
        variant, transform = self.describe(z, turn)
        kernel = batch_norm.forward_kernel(variant, y.form)
        turn.summer.launch(kernel, _shape(z, y, ghosts), transform, y.stored, tracked)


class _GhostNorm(_BatchNorm):
    """Each ghost batch has statistics and parameter gradients of its own. Peers share none."""

    _ghosted = True

    def __init__(
        self,
        backend: "CudaBackend",
        buffers: Buffers,
        forward: Forward,
        layer: network.Norm,
        rows: int,
    ) -> None:
        self._size = layer.ghost_size or rows
        super().__init__(backend, buffers, forward, layer, self._ghosts(rows))
        self._shares = backend.empty(self._measured.shape, buffers.parameters.dtype)

    def _ghosts(self, rows: int) -> int:
        return ghost_count(rows, self._size)

    def forward(self, z: Operand, y: Operand, turn: Turn) -> None:
        self._survey(z, y, turn, self._tracked)
        if z.rows:
            self._measure(z, y, turn, Tracked(), self._ghosts(z.rows))

    def backward(self, dy: Operand, z: Operand, dz: Operand, turn: Turn, learns: bool) -> None:
        if not z.rows:
            return
        shares, size = (self._shares[0].address, self._shares[1].address), self._shares.strides[2]
        self._sum_backward(dy, z, dz, turn, shares)
        kernel = addition.column_sums_kernel(z.form._replace(planes=0), 1)
        shape = walk.Shape(self._ghosts(z.rows), z.columns, 1, 1, size)
        for share, total in zip(shares, self._learned(learns)):
            if total:
                stored = Stored(share, z.columns * size, 0)
                turn.summer.launch(kernel, shape, stored, total, for_all=False)


class _Renorm(_BatchNorm):
    """It measures, works out the corrected weight and bias, and then normalizes with those."""

    def __init__(
        self, backend: "CudaBackend", buffers: Buffers, forward: Forward, layer: network.Norm
    ) -> None:
        super().__init__(backend, buffers, forward, layer)
        width, self._real = layer.mean.width, buffers.parameters.dtype.type
        self._vectors = backend.empty((4, width), _DOUBLE)
        self._terms = renorm.Corrections(width, *(self._vectors[i].address for i in range(4)))
        self._given, self._blocks = self._norm, -(-width // renorm.THREADS)
        self._norm = self._norm._replace(weight=self._terms.weight, bias=self._terms.bias)

    def forward(self, z: Operand, y: Operand, turn: Turn) -> None:
        self._survey(z, y, turn, Tracked())
        arguments = (
            self._terms,
            self._given,
            self._tracked,
            self._layer.renorm,
            turn.all_rows,
            turn.batch,
        )
        self._device.launch(renorm.forward_kernel(self._real), self._blocks, *arguments)
        Finisher.forward(self, z, y, turn)

    def backward(self, dy: Operand, z: Operand, dz: Operand, turn: Turn, learns: bool) -> None:
        super().backward(dy, z, dz, turn, learns)
        dweight, dbias = self._learned(learns)
        if dweight:
            kernel = renorm.backward_kernel(self._real)
            self._device.launch(kernel, self._blocks, self._terms, dweight, dbias)
