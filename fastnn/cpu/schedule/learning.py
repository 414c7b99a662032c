"""The end of a step: the dense update, and what the layers that read the inputs add to it."""

from dataclasses import replace

from fastnn.compiler.cpu.pointers import DoubleMatrix, aligned_zeros
from fastnn.cpu.kernels import update
from fastnn.cpu.kernels.inputs.adjustment import Adjust, Clipping, adjust
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.cpu.schedule.linear import LinearSteps
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.cpu.schedule.update import add_update
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.updates import divide
from fastnn.plan.network import Network
from fastnn.plan.operations import Update
from fastnn.plan.parameters import ALIGNMENT, Slot, stretches


class Learner:
    """The routines that it adds to are those of `space`, and last only as long as it does."""

    def __init__(self, space: Workspace, buffers: Buffers, network: Network) -> None:
        self._space, self._buffers, self._network = space, buffers, network

    def update(self, routine: Routine, operation: Update, layers: dict[Slot, LinearSteps]) -> None:
        """As `add_update`."""
        plain, adjusted, penalties, clips = divide(operation, self._network)
        buffers = self._buffers
        if plain:
            add_update(routine, plain, buffers, layers)
        if not adjusted:
            return
        routine.barrier()
        clipping = self._measure(routine, stretches(penalties)) if clips else Clipping()
        self._copy = aligned_zeros(self._network.size, self._space.dtype)
        arrays = buffers.gradients, buffers.parameters, self._copy
        for slot, l1 in penalties.items():
            gradients, parameters, out = (slot_address(array, slot) for array in arrays)
            record = Adjust(gradients, parameters, out, l1, clipping)
            routine.add(adjust, record, slot.size // ALIGNMENT)
        routine.barrier()
        add_update(routine, adjusted, replace(buffers, gradients=self._copy), layers)

    def _measure(self, routine: Routine, slots: list[Slot]) -> Clipping:
        (squares,) = self._space.doubles_per_part(len(slots), 1)
        for i, slot in enumerate(slots):
            own = DoubleMatrix(squares.data + i * DOUBLE.itemsize, squares.pitch)
            record = update.Squares(slot_address(self._buffers.gradients, slot), own)
            routine.add(update.sum_squares, record, slot.size // ALIGNMENT)
        routine.barrier()
        return Clipping(squares, len(slots))
