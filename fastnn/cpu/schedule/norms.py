"""The steps of each kind of norm: those of row norms and whitening, and a table of all."""

from collections.abc import Callable

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, DoubleMatrix, Matrix, address
from fastnn.cpu.kernels.gemm import dense
from fastnn.cpu.kernels.norms import row_norm, whitening
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import BATCH_ROWS
from fastnn.cpu.runtime.workspace import DOUBLE
from fastnn.cpu.schedule.batch_norm import BatchNormSteps, GhostNormSteps
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.cpu.schedule.normalizer import UNSCALED, Context, Normalizer, Scaling
from fastnn.formulas.whitening import Y, backward_table, forward_table, matrices
from fastnn.plan.network import RowNorm, Whitening
from fastnn.plan.operations import Normalize, NormKind
from fastnn.plan.parameters import padded


class RowNormSteps:
    def __init__(self, context: Context, operation: Normalize) -> None:
        (space, buffers, rows, *_), layer, width = context, operation.norm, operation.x.width
        assert isinstance(layer, RowNorm)
        weight, bias = (slot_address(buffers.parameters, s) for s in (layer.weight, layer.bias))
        mean, var = (space.allocate(rows * layer.groups, DOUBLE) for _ in range(2))
        shape = layer.groups, width // layer.groups // layer.length, layer.length
        options = layer.centered, layer.eps, layer.groups
        self._record = row_norm.Segments(ABSENT, ABSENT, weight, bias, mean, var, *shape, *options)

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        self._record = self._record._replace(x=z, out=y)
        routine.add(row_norm.forward, self._record)
        return y, UNSCALED

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        record = self._record._replace(dy=dy, out=dz)
        row_norm.add_backward(routine, record, BATCH_ROWS, dweight, dbias)


class WhiteningSteps:
    def __init__(self, context: Context, operation: Normalize) -> None:
        (space, buffers, rows, *_), layer, width = context, operation.norm, operation.x.width
        assert isinstance(layer, Whitening)
        self._ranks = context.ranks if operation.measures else None
        self._groups, pitch = -(-width // layer.size), padded(layer.size)
        self._tables = forward_table(layer.iterations), backward_table(layer.iterations)
        per_group = (matrices(layer.iterations) - whitening.MEANS) * pitch * pitch
        self._record = whitening.Groups(
            x=ABSENT,
            out=ABSENT,
            weight=slot_address(buffers.parameters, layer.weight),
            bias=slot_address(buffers.parameters, layer.bias),
            stored_mean=slot_address(buffers.statistics, layer.mean),
            stored=DoubleMatrix(
                slot_address(buffers.statistics, layer.projection), layer.projection.pitch
            ),
            squares=DoubleMatrix(space.allocate(self._groups * per_group, DOUBLE), per_group),
            bands=space.doubles_per_part(3 * rows * pitch, 1)[0],
            multiply=dense.multiply[DOUBLE],
            table=address(self._tables[0]),
            products=len(self._tables[0]),
            width=width,
            size=layer.size,
            pitch=pitch,
            measures=operation.measures,
            eps=layer.eps,
            momentum=operation.momentum,
        )

    def _view(self, routine: Routine, number: int, rows: int | None = None) -> np.ndarray:
        """One square of each group, or its first rows."""
        s = self._record
        squares = routine.space.view(s.squares, self._groups, s.squares.pitch)
        by_group = squares.reshape(self._groups, -1, s.pitch, s.pitch)
        return by_group[:, number - whitening.MEANS, : rows or s.size, : s.size]

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        self._record = self._record._replace(x=z, out=y)
        routine.open_rows(z, y)
        if self._record.measures:
            routine.add(whitening.measure, self._record, self._groups)
        if ranks := self._ranks:
            means, covariances = self._view(routine, whitening.MEANS)[:, 0], self._view(routine, Y)
            routine.pause(lambda rows: ranks.merge(rows, means, covariances))
        routine.add(whitening.forward, self._record, self._groups)
        routine.barrier()
        return y, UNSCALED

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        table = self._tables[1]
        record = self._record._replace(dy=dy, out=dz, dweight=dweight, dbias=dbias)
        routine.open_rows(dy, dz)
        routine.add(whitening.correlate, record, self._groups)
        if ranks := self._ranks:
            q = self._view(routine, whitening.Q)
            sums = self._view(routine, whitening.MEANS, 2)[:, 1:]

            def add(rows: int) -> None:
                both = np.concatenate([q, sums], 1)
                ranks.add(both)
                q[:], sums[:] = both[:, :-1], both[:, -1:]

            routine.pause(add)
        record = record._replace(table=address(table), products=len(table))
        routine.add(whitening.backward, record, self._groups)
        routine.barrier()


STEPS: dict[NormKind, Callable[[Context, Normalize], Normalizer]] = {
    NormKind.ROWS: RowNormSteps,
    NormKind.WHITENING: WhiteningSteps,
    NormKind.STORED: BatchNormSteps,
    NormKind.WHOLE_BATCH: BatchNormSteps,
    NormKind.GHOSTS: GhostNormSteps,
    NormKind.RENORM: BatchNormSteps,
}
