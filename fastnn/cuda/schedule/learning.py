"""The end of a step: the dense update, and what the layers that read the inputs add to it."""

from collections.abc import Collection
from dataclasses import replace

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.inputs.adjustment import THREADS, Clipping, adjust_kernel
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.kernels.update import Updater, squares_kernel
from fastnn.cuda.runtime.array import Card
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.updates import divide
from fastnn.plan.network import Network
from fastnn.plan.operations import Update
from fastnn.plan.parameters import Slot, stretches

_BLOCKS_PER_PROCESSOR = 4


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
    ) -> None:
        device, dtype = card.device, buffers.parameters.dtype
        self._device, self._buffers, self._real = device, buffers, dtype.type
        self._division = plain, adjusted, penalties, clips = divide(update, network)
        if plain:
            self.plain = Updater(device, buffers, plain, weights, early)
        if adjusted:
            self._copy = card.zeros(network.size, dtype)
            own = replace(buffers, gradients=self._copy)
            self._adjusted = Updater(device, own, adjusted, weights)
        self._measured = {slot: self._blocks(slot.size) for slot in stretches(penalties) if clips}
        self._squares = device.allocate(8 * (sums := sum(self._measured.values())))
        self._clipping = Clipping(self._squares.address, sums)

    def enqueue(self, batch: int, result: int) -> None:
        launch, buffers, squares = self._device.launch, self._buffers, self._squares.address
        if self._division.plain:
            self.plain.enqueue(batch, result)
        for slot, blocks in self._measured.items():
            gradients = address_of(buffers.gradients, slot)
            launch(squares_kernel(self._real), blocks, gradients, slot.size, squares)
            squares += 8 * blocks
        for slot, l1 in self._division.penalties.items():
            arrays = buffers.gradients, buffers.parameters, self._copy
            ends = [address_of(array, slot) for array in arrays]
            arguments = tuple(ends), slot.size, l1, self._clipping, batch
            launch(adjust_kernel(self._real), self._blocks(slot.size), *arguments)
        if self._division.adjusted:
            self._adjusted.enqueue(batch, result)

    def _blocks(self, count: int) -> int:
        return min(-(-count // THREADS), _BLOCKS_PER_PROCESSOR * self._device.processors)
