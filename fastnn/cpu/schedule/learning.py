"""The end of a step: the dense update, and what the layers that read the inputs add to it."""

from dataclasses import replace

import numpy as np

from fastnn.compiler.cpu.kernel import leaves
from fastnn.compiler.cpu.pointers import ABSENT, DoubleMatrix, Matrix, aligned_zeros
from fastnn.cpu.kernels import update
from fastnn.cpu.kernels.inputs import lookups, scattering
from fastnn.cpu.kernels.inputs.adjustment import Adjust, adjust
from fastnn.cpu.kernels.inputs.scattering import ADD, CLEAR, MEASURE, UPDATE, Log, Values
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.cpu.schedule.linear import LinearSteps
from fastnn.cpu.schedule.matrices import Matrices, slot_address
from fastnn.cpu.schedule.update import add_update
from fastnn.formulas.optimizers import Rule
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.lookups import Scatter
from fastnn.plan.inputs.updates import divide
from fastnn.plan.network import Network, Table
from fastnn.plan.operations import Update
from fastnn.plan.parameters import ALIGNMENT, Segment, Slot, padded, stretches
from fastnn.plan.passes import Plan

_WORDS = np.dtype(np.int64)
_NO_SQUARES = DoubleMatrix(0, 0)


def layout(
    space: Workspace, table: Table, passing: bool, block: int = lookups.BLOCK
) -> lookups.Layout:
    """With or without the groups that are only `passing` inputs on."""
    words = table.words(passing)
    groups = space.constant(words, _WORDS)
    return lookups.Layout(groups, len(words), table.axes, lookups.locate[space.dtype], block)


class Learner:
    """The routine that ends the step is one of `space`. Others may `keep` rows for it."""

    def __init__(self, space: Workspace, buffers: Buffers, network: Network) -> None:
        self._space, self._buffers, self._network = space, buffers, network
        self._logs: dict[Scatter, Log] = {}
        self._is_whole = False  # whether the gradient buffer has all of the table's gradient

    def expect(self, plan: Plan, rows: int, term: int = 0) -> None:
        """Makes room for a plan's batch. `term` is the address of its `chunks.Term`, if any."""
        space, pitch = self._space, padded(rows) | ALIGNMENT
        for scatter in plan.every(Scatter):
            term = term or space.constant(np.array([0, 1.0]), DOUBLE)
            lines = scatter.table.axes or len(scatter.table.words(passing=False))
            x, direction = (space.allocate(lines * pitch, space.dtype) for _ in range(2))
            dy = space.allocate(scatter.dy.width * pitch, space.dtype)
            directed = Matrix(direction, pitch) if scatter.direction else ABSENT
            self._logs[scatter] = Log(Matrix(x, pitch), directed, dy, term)

    def keep(self, routine: Routine, scatter: Scatter, matrices: Matrices) -> None:
        table, direction = scatter.table, scatter.direction
        operands = matrices[scatter.x], matrices[direction] if direction else ABSENT
        groups = layout(self._space, table, passing=False)
        record = scattering.Keep(groups, *operands, matrices[scatter.dy], self._logs[scatter])
        routine.add(scattering.keep(*lookups.variant(table.axes, table.width)), record)

    def write_gradient(self, routine: Routine) -> None:
        """Leaves all of any table's gradient in the buffer. It needs a barrier before it."""
        self._is_whole = True
        if self._logs:
            self._scatter(routine, CLEAR | ADD)

    def update(self, routine: Routine, operation: Update, layers: dict[Slot, LinearSteps]) -> None:
        """As `add_update`."""
        plain, adjusted, penalties, table, clips = divide(operation, self._network)
        buffers, squares = self._buffers, _NO_SQUARES
        self._is_whole |= not self._logs
        passes = 0 if self._is_whole else CLEAR | ADD
        if plain:
            add_update(routine, plain, buffers, layers)
        if clips:
            squares, passes = self._measure(routine, stretches(penalties), table and passes), 0
        if table:
            values = self._values(table, operation.kind.rule._replace(muon=None))
            self._scatter(routine, passes | UPDATE, values, squares)
        if adjusted:
            self._copy = aligned_zeros(self._network.dense_size, self._space.dtype)
            self._adjust(routine, penalties, squares)
            add_update(routine, adjusted, replace(buffers, gradients=self._copy), layers)

    def _values(self, segment: Segment, rule: Rule) -> Values:
        buffers, table = self._buffers, self._network.table
        assert table
        _, unrolled = lookups.variant(table.axes, table.width)
        learn, sweep = (scattering.learn(rule, each)[self._space.dtype] for each in (unrolled, 0))
        arrays = buffers.gradients, buffers.parameters, *buffers.moments[:2]
        values = Values(*(slot_address(array, segment.slot) for array in arrays))
        return values._replace(learn=learn, sweep=sweep, rate=segment.rate)

    def _measure(self, routine: Routine, slots: list[Slot], passes: int | None) -> DoubleMatrix:
        """With `passes`, the table counts too, after those."""
        (squares,) = self._space.doubles_per_part(1, 1)
        routine.barrier()
        if passes is not None:
            self._scatter(routine, passes | MEASURE, squares=squares)
        for i, slot in enumerate(slots, passes is not None):
            record = update.Squares(
                slot_address(self._buffers.gradients, slot), squares, adds=i > 0
            )
            routine.add(update.sum_squares, record, slot.size // ALIGNMENT)
        routine.barrier()
        return squares

    def _adjust(
        self, routine: Routine, penalties: dict[Slot, float], squares: DoubleMatrix
    ) -> None:
        arrays = self._buffers.gradients, self._buffers.parameters, self._copy
        if not squares.data:
            routine.barrier()
        for slot, l1 in penalties.items():
            gradients, parameters, out = (slot_address(array, slot) for array in arrays)
            routine.add(
                adjust, Adjust(gradients, parameters, out, l1, squares), slot.size // ALIGNMENT
            )
        routine.barrier()

    def _scatter(
        self,
        routine: Routine,
        passes: int,
        values: Values | None = None,
        squares: DoubleMatrix = _NO_SQUARES,
    ) -> None:
        space, table, logs = self._space, self._network.table, tuple(self._logs.values())
        assert table
        record = scattering.Scatter(
            layout=layout(space, table, passing=False),
            logs=space.constant(np.array(leaves(logs), _WORDS), _WORDS),
            count=len(logs),
            values=values or Values(slot_address(self._buffers.gradients, table.weight)),
            passes=passes,
            whole=self._is_whole,
            squares=squares,
        )
        routine.add(scattering.scatter(*lookups.variant(table.axes, table.width)), record)
