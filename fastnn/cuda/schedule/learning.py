"""The end of a step: the dense update, and what the layers that read the inputs add to it."""

from collections.abc import Collection
from dataclasses import replace

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.inputs.adjustment import Clipping, adjust_kernel, blocks_for
from fastnn.cuda.kernels.inputs.lookups import Step, sweep_kernel
from fastnn.cuda.kernels.learning import Flat
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.kernels.update import Updater, squares_kernel
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.schedule.lookups import Lookups, Matrices
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.updates import divide
from fastnn.plan.network import Network
from fastnn.plan.operations import Update
from fastnn.plan.parameters import Segment, Slot, stretches


class Learner:
    """As `Updater`. The `early` weights are those of `plain`."""

    def __init__(
        self,
        card: Card,
        buffers: Buffers,
        network: Network,
        update: Update,
        weights: Operand | None,
        early: Collection[Slot],
        lookups: Lookups | None,
    ) -> None:
        device, dtype = card.device, buffers.parameters.dtype
        self._rule = update.kind.rule._replace(muon=None)
        self._device, self._buffers, self._real = device, buffers, dtype.type
        self._division = plain, adjusted, penalties, table, clips = divide(update, network)
        self._sparse = lookups if lookups and lookups.sparse else None
        if plain:
            self.plain = Updater(device, buffers, plain, weights, early)
        if adjusted:
            self._copy = card.zeros(network.dense_size, dtype)
            own = replace(buffers, gradients=self._copy)
            self._adjusted = Updater(device, own, adjusted, weights)
        dense = stretches([*penalties, *([table.slot] if table and not self._sparse else [])])
        self._measured = {slot: blocks_for(device, slot.size // 4) for slot in dense if clips}
        sums = sum(self._measured.values())
        sums += self._sparse.sums_of_squares if self._sparse and clips else 0
        self._squares = device.allocate(8 * sums)
        self._clipping = Clipping(self._squares.address, sums)

    def enqueue(self, batch: int, result: int, m: Matrices) -> None:
        (plain, adjusted, penalties, table, clips), device = self._division, self._device
        buffers, squares = self._buffers, self._squares.address
        if plain:
            self.plain.enqueue(batch, result)
        for slot, blocks in self._measured.items():
            gradients = address_of(buffers.gradients, slot)
            device.launch(squares_kernel(self._real), blocks, gradients, slot.size, squares)
            squares += 8 * blocks
        if clips and self._sparse:
            self._sparse.measure(m, squares)
        if table:
            self._update_table(table, batch, result, m)
        for slot, l1 in penalties.items():
            arrays = buffers.gradients, buffers.parameters, self._copy
            ends = tuple(address_of(array, slot) for array in arrays)
            arguments = ends, slot.size, l1, self._clipping, batch
            device.launch(adjust_kernel(self._real), blocks_for(device, slot.size), *arguments)
        if adjusted:
            self._adjusted.enqueue(batch, result)

    def _update_table(self, table: Segment, batch: int, result: int, m: Matrices) -> None:
        offset, count = table.slot.offset * self._real().itemsize, table.slot.width
        flat = Flat._make(start and start + offset for start in Flat.of(self._buffers))
        step = Step(flat, table.rate, self._clipping, batch, result)
        if self._sparse:
            self._sparse.apply(self._rule, step, m)
        else:
            kernel = sweep_kernel(self._rule, self._real)
            self._device.launch(kernel, blocks_for(self._device, count), count, step)
