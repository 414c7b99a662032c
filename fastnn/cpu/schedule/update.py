"""Puts an optimizer's step into a routine."""

from fastnn.compiler.cpu.pointers import DoubleMatrix, address, slot_address
from fastnn.cpu.kernels import update
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.schedule.linear import AffineSteps
from fastnn.plan.backend import Buffers
from fastnn.plan.network import ALIGNMENT, Affine, Network, Slot
from fastnn.plan.steps import Update


def add_update(
    routine: Routine,
    step: Update,
    network: Network,
    buffers: Buffers,
    affines: dict[Affine, AffineSteps],
) -> None:
    """Each part updates its own rows of each weight, and the last one all the vectors.

    `affines` are the layers whose gradients this routine has worked out.
    """
    if step.clip or not all(affine.by_rows for affine in affines.values()):
        routine.barrier()
    squares = DoubleMatrix(0, 0)
    if step.clip:
        (squares,) = routine.space.doubles_per_part(1, 1)
        record = update.Squares(address(buffers.gradients), squares)
        routine.add(update.sum_squares, record, network.size // ALIGNMENT)
        routine.barrier()
    stretches = [(b.affine.weight, affines.get(b.affine)) for b in network.blocks if b.affine]
    vectors = Slot(network.decayed, 1, network.size - network.decayed)
    arrays = (*(buffers.parameters, *buffers.moments, None, None)[:3], buffers.gradients)
    for slot, affine in [*stretches, (vectors, None)]:
        parameters, first, second, gradients = (slot_address(array, slot) for array in arrays)
        options = slot.pitch, slot is not vectors, routine.space.parts > 1, squares
        apply = update.Apply(parameters, first, second, gradients, 0, 1, *options)
        if affine:
            affine.apply(routine, step.rule, apply)
        else:
            routine.add(update.update(step.rule, False), apply, slot.rows)
