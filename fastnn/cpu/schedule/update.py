"""Puts an optimizer's step into a routine."""

from fastnn.compiler.cpu.pointers import DoubleMatrix, Matrix, Strided
from fastnn.cpu.kernels import update
from fastnn.cpu.kernels.gemm.cells import Gemm
from fastnn.cpu.kernels.gemm.choice import Multiplier
from fastnn.cpu.runtime import sharing
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.schedule.linear import LinearSteps
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.formulas.optimizers import Orthogonal, Rule
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Update
from fastnn.plan.parameters import ALIGNMENT, Slot, padded, stretches, stretches_by_rate

_NO_SQUARES = DoubleMatrix(0, 0)


def add_update(
    routine: Routine, operation: Update, buffers: Buffers, layers: dict[Slot, LinearSteps]
) -> None:
    """Each part updates its own rows of each weight, and the last one all the vectors.

    `layers` are those whose weights' gradients this routine has worked out.
    """
    (rule, clip), segments, squares = operation.kind, operation.segments, _NO_SQUARES
    muon, rule, space = rule.muon, rule._replace(muon=None), routine.space
    if clip or not all(layer.by_rows for layer in layers.values()):
        routine.barrier()
    if clip:
        (squares,) = space.doubles_per_part(1, 1)
        for i, slot in enumerate(stretches(segment.slot for segment in segments)):
            summing = update.Squares(slot_address(buffers.gradients, slot), squares, adds=i > 0)
            routine.add(update.sum_squares, summing, slot.size // ALIGNMENT)
        routine.barrier()
    arrays = (*(buffers.parameters, *buffers.moments, None, None)[:3], buffers.gradients)

    def record(slot: Slot, decays: bool, rate: float) -> update.Apply:
        parameters, first, second, gradients = (slot_address(array, slot) for array in arrays)
        apply = update.Apply(parameters, first, second, gradients, slot.pitch, squares)
        return apply._replace(decays=decays, rate=rate, travels=space.parts > 1)

    def add(slot: Slot, rule: Rule, apply: update.Apply) -> None:
        if slot in layers:
            layers[slot].apply(routine, rule, apply)
        else:
            routine.add(update.update(rule, False), apply, slot.rows)

    waiting = []
    for slot, _, rate, orthogonal in (segment for segment in segments if segment.decays):
        apply = record(slot, True, rate)
        if muon and orthogonal:
            x = Matrix(space.allocate(slot.size, space.dtype), slot.pitch)
            add(slot, muon.before, apply._replace(parameters=x.data))
            waiting.append((muon, slot, x, apply._replace(squares=_NO_SQUARES)))
        else:
            add(slot, rule, apply)
    for slot, rate in stretches_by_rate([each for each in segments if not each.decays]):
        add(slot, rule, record(slot, False, rate))
    for muon, slot, x, apply in waiting:
        x = _orthogonalize(routine, muon, x, slot, buffers.precision)
        routine.add(update.update(muon.after, False), apply._replace(gradients=x.data), slot.rows)


def _orthogonalize(
    routine: Routine, muon: Orthogonal, x: Matrix, slot: Slot, precision: str
) -> Matrix:
    """Returns where the result is. Parts share each product by its rows, if it is large enough.

    The kernels and their sums do not depend on the parts, so all ranks get the same bits.
    """
    space, (side, longer), wide = routine.space, sorted(slot[1:]), slot.rows <= slot.width
    multiplier = Multiplier(space.dtype, precision)
    cuts = min(space.parts, sharing.parts_for(sharing.product_work(side, side, longer)))
    cuts = max(1, min(cuts, side // ALIGNMENT))

    def multiply(a: Strided, b: Strided, c: Matrix, shape: tuple[int, int, int]) -> None:
        if cuts > 1:
            routine.barrier()
        for kernel, product, _ in multiplier.steps(Gemm(a, b, c, *shape)):
            routine.add(kernel, product.cut(cuts, 1) if cuts > 1 else product, cuts)

    def shift(square: Matrix, terms: tuple[float, float]) -> None:
        """With the cuts of the product before it, each part has the rows that it has written."""
        routine.add(update.shift, update.Shift(square, side, cuts, *terms), cuts)

    other = Matrix(space.allocate(slot.size, space.dtype), x.pitch)
    gram, factor = (
        Matrix(space.allocate(side * padded(side), space.dtype), padded(side)) for _ in range(2)
    )
    (squares,) = space.doubles_per_part(1, 1)
    routine.barrier()
    routine.add(update.sum_squares, update.Squares(x.data, squares, unit=slot.size), 1)
    routine.barrier()
    routine.add(update.shift, update.Shift(x, slot.rows, cuts, 1.0, 0.0, squares), cuts)
    for of_gram, of_factor in muon.iterations(longer):
        own, turned, p = Strided(*x, 1), Strided(x.data, 1, x.pitch), Strided(*factor, 1)
        multiply(*((own, turned) if wide else (turned, own)), gram, (side, side, longer))
        shift(gram, of_gram)
        multiply(Strided(*gram, 1), Strided(*gram, 1), factor, (side, side, side))
        shift(factor, of_factor)
        multiply(*((p, own) if wide else (own, p)), other, (slot.rows, slot.width, side))
        x, other = other, x
    routine.barrier()
    return x
