"""Launches each kind of norm. A batch norm takes its activation and dropout along."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from fastnn.cuda.kernels import addition, walk
from fastnn.cuda.kernels.down_columns import Mail
from fastnn.cuda.kernels.gemm import Operand, Stored
from fastnn.cuda.kernels.matrices import ABSENT, address_of
from fastnn.cuda.kernels.norms import batch_norm, renorm
from fastnn.cuda.kernels.norms.batch_norm import Gradients, Tracked
from fastnn.cuda.kernels.norms.neurons import Norm
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.schedule.pointwise import Pointwise, StepContext, walk_of
from fastnn.cuda.schedule.row_norm import RowNormalizer
from fastnn.cuda.schedule.whitening import Whitener
from fastnn.formulas.norms import ghost_count, track
from fastnn.plan.backend import Buffers
from fastnn.plan.network import BatchNorm, Neuron
from fastnn.plan.operations import Normalize, NormKind

_DOUBLE = np.dtype(np.float64)


class Normalizer(Protocol):
    """The launches of one `Normalize`, and of its `NormGradient`, whose `dz` may be `ABSENT`."""

    measures: bool  # whether it needs the rest of the batch, and so must run even with no rows

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None: ...

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None: ...


class _StoredNorm(Pointwise):
    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        super().__init__(card.device, neuron)
        layer, self._buffers, self.measures = operation.norm, buffers, operation.measures
        assert isinstance(layer, BatchNorm)
        weight, bias = (address_of(buffers.parameters, s) for s in (layer.weight, layer.bias))
        mean, var = (address_of(buffers.statistics, s) for s in (layer.mean, layer.var))
        self._layer, self._norm = layer, Norm(weight, bias, mean, var, layer.eps)

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        if learns or self.measures:
            self._sum_backward(dy, z, dz, step, self._learned(learns))
        else:
            super().backward(dy, z, dz, step, learns)

    def _learned(self, learns: bool) -> tuple[int, int]:
        """Where the gradients of the weight and the bias go, if anywhere."""
        gradients = self._buffers.gradients if learns else None
        return address_of(gradients, self._layer.weight), address_of(gradients, self._layer.bias)

    def _sum_backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learned: tuple[int, int]
    ) -> None:
        variant, transform = self.describe(z, step)
        kernel = batch_norm.backward_kernel(variant, dy.form, dz.form)
        shape = walk_of(z, dz, self._ghosts(z.rows))
        gradients = Gradients(dy.stored, dz.stored, *learned, step.all_rows if self.measures else 0)
        if not (step.ranks and self.measures) or self._ghosted:
            step.summer.launch(kernel, shape, transform, gradients)
            return
        sums = np.zeros((2, z.columns))
        memory = self._device.allocate(sums.nbytes)
        if z.rows:
            summing = Gradients(dy.stored, ABSENT, sums=memory.address)
            step.summer.launch(kernel, shape, transform, summing)
            self._device.download(sums, memory.address)
        step.ranks.add(sums)
        self._device.upload(memory.address, sums)
        gradients = gradients._replace(sums=memory.address)
        walk.launch(self._device, kernel, shape, transform, gradients, Mail())

    def _ghosts(self, rows: int) -> int:
        return 1


class _BatchNorm(_StoredNorm):
    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        super().__init__(card, buffers, operation, neuron, rows)
        self._tracked = Tracked(self._norm.mean, self._norm.var, operation.momentum)
        both = self._measured = card.empty((2, self._ghosts(rows), operation.x.width), _DOUBLE)
        self._norm = self._norm._replace(mean=both[0].address, var=both[1].address)

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        if step.ranks:
            self._survey(z, y, step, self._tracked)
            super().forward(z, y, step)
        else:
            self._measure(z, y, step, self._tracked)

    def _survey(self, z: Operand, y: Operand, step: StepContext, tracked: Tracked) -> None:
        """Only measures the whole batch, and moves the stored statistics if they are `tracked`."""
        if z.rows:
            self._measure(z, y._replace(stored=ABSENT), step, Tracked() if step.ranks else tracked)
        if not step.ranks:
            return
        with self._on_host(self._norm.mean, self._norm.var) as (mean, var):
            step.ranks.merge(z.rows, mean, var)
        if tracked.mean:
            with self._on_host(tracked.mean, tracked.var) as stored:
                count = step.all_rows
                stored[:] = track(stored[0], stored[1], count, mean, var * count, tracked.momentum)

    @contextlib.contextmanager
    def _on_host(self, *addresses: int) -> Iterator[np.ndarray]:
        """Float64 vectors of the device, to be changed in place."""
        vectors = np.empty((len(addresses), self._layer.mean.width))
        for vector, address in zip(vectors, addresses):
            self._device.download(vector, address)
        yield vectors
        for vector, address in zip(vectors, addresses):
            self._device.upload(address, vector)

    def _measure(
        self, z: Operand, y: Operand, step: StepContext, tracked: Tracked, ghosts: int = 1
    ) -> None:
        """`y` may be `ABSENT`."""
        variant, transform = self.describe(z, step)
        kernel = batch_norm.forward_kernel(variant, y.form)
        step.summer.launch(kernel, walk_of(z, y, ghosts), transform, y.stored, tracked)


class _GhostNorm(_BatchNorm):
    """Each ghost batch has statistics and parameter gradients of its own. Ranks share none."""

    _ghosted = True

    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        super().__init__(card, buffers, operation, neuron, rows)
        self._shares = card.empty(self._measured.shape, buffers.parameters.dtype)

    def _ghosts(self, rows: int) -> int:
        return ghost_count(rows, self._layer.ghost_size or rows)

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        self._survey(z, y, step, self._tracked)
        if z.rows:
            self._measure(z, y, step, Tracked(), self._ghosts(z.rows))

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        if not z.rows:
            return
        shares, size = (self._shares[0].address, self._shares[1].address), self._shares.strides[2]
        self._sum_backward(dy, z, dz, step, shares)
        kernel = addition.column_sums_kernel(z.form._replace(planes=0), 1)
        shape = walk.Shape(self._ghosts(z.rows), z.columns, 1, 1, size)
        for share, total in zip(shares, self._learned(learns)):
            if total:
                stored = Stored(share, z.columns * size, 0)
                step.summer.launch(kernel, shape, stored, total, for_all=False)


class _Renorm(_BatchNorm):
    """It measures, works out the corrected weight and bias, and then normalizes with those."""

    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        super().__init__(card, buffers, operation, neuron, rows)
        width, self._real = operation.x.width, buffers.parameters.dtype.type
        self._vectors = card.empty((4, width), _DOUBLE)
        self._terms = renorm.Corrections(width, *(self._vectors[i].address for i in range(4)))
        self._given, self._blocks = self._norm, -(-width // renorm.THREADS)
        self._norm = self._norm._replace(weight=self._terms.weight, bias=self._terms.bias)

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        self._survey(z, y, step, Tracked())
        layer = self._terms, self._given, self._tracked, self._layer.renorm
        arguments = *layer, step.all_rows, step.window.batches
        self._device.launch(renorm.forward_kernel(self._real), self._blocks, *arguments)
        Pointwise.forward(self, z, y, step)

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        super().backward(dy, z, dz, step, learns)
        dweight, dbias = self._learned(learns)
        if dweight:
            kernel = renorm.backward_kernel(self._real)
            self._device.launch(kernel, self._blocks, self._terms, dweight, dbias)


LAUNCHERS: dict[NormKind, Callable[[Card, Buffers, Normalize, Neuron | None, int], Normalizer]] = {
    NormKind.ROWS: RowNormalizer,
    NormKind.WHITENING: Whitener,
    NormKind.STORED: _StoredNorm,
    NormKind.WHOLE_BATCH: _BatchNorm,
    NormKind.GHOSTS: _GhostNorm,
    NormKind.RENORM: _Renorm,
}
