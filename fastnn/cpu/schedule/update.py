"""Puts an optimizer's step into a routine."""

from fastnn.compiler.cpu.pointers import DoubleMatrix, address
from fastnn.cpu.kernels import update
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.schedule.linear import LinearSteps
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Update
from fastnn.plan.parameters import ALIGNMENT, Slot, stretches


def add_update(
    routine: Routine, operation: Update, buffers: Buffers, layers: dict[Slot, LinearSteps]
) -> None:
    """Each part updates its own rows of each weight, and the last one all the vectors.

    `layers` are those whose weights' gradients this routine has worked out.
    """
    (rule, clip), squares = operation.kind, DoubleMatrix(0, 0)
    if clip or not all(layer.by_rows for layer in layers.values()):
        routine.barrier()
    if clip:
        (squares,) = routine.space.doubles_per_part(1, 1)
        record = update.Squares(address(buffers.gradients), squares)
        routine.add(update.sum_squares, record, buffers.parameters.size // ALIGNMENT)
        routine.barrier()
    weights = [slot for slot, decays in operation.segments if decays]
    vectors = stretches(slot for slot, decays in operation.segments if not decays)
    arrays = (*(buffers.parameters, *buffers.moments, None, None)[:3], buffers.gradients)
    for slot in weights + vectors:
        parameters, first, second, gradients = (slot_address(array, slot) for array in arrays)
        apply = update.Apply(parameters, first, second, gradients, slot.pitch, squares)
        apply = apply._replace(decays=slot not in vectors, travels=routine.space.parts > 1)
        if slot in layers:
            layers[slot].apply(routine, rule, apply)
        else:
            routine.add(update.update(rule, False), apply, slot.rows)
