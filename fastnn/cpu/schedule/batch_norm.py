"""Puts the kernels of a batch norm into a routine."""

import copy
import functools

import numpy as np

from fastnn.compiler.cpu.pointers import DoubleMatrix, Matrix
from fastnn.cpu.kernels import elementwise
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.cpu.schedule.normalizer import UNSCALED, Context, Scaling
from fastnn.formulas.norms import ghost_count
from fastnn.plan.network import BatchNorm, Renorm
from fastnn.plan.operations import Normalize, NormKind
from fastnn.plan.ranks import Ranks


class Vectors:
    """One batch norm's vectors, for each part or ghost batch, and the records that use them."""

    def __init__(self, space: Workspace, width: int, eps: float, ghosts: int | None = None) -> None:
        self.width, self._eps = width, eps
        self._rstd, self.mean, self.var = space.doubles_per_part(width, 3, ghosts)
        # What other parts read lies apart from what they do not.
        self._part_mean, self._part_m2 = space.doubles_per_part(width, 2, ghosts)
        self.total, self.moment = space.doubles_per_part(width, 2, ghosts)
        center, scale, shift, self._offset, self._tilt = space.per_part(width, 5, ghosts)
        self.scaling = center, scale, shift

    def use(self, mean: int, var: int) -> None:
        """Keeps one copy of the statistics, at these addresses."""
        self.mean, self.var = DoubleMatrix(mean, 0), DoubleMatrix(var, 0)

    def measure(self, x: Matrix) -> batch_norm.Measure:
        return batch_norm.Measure(x, self._part_mean, self._part_m2, self.width)

    def merge(self, alone: bool = False, ghost_size: int = 0) -> batch_norm.Merge:
        moments = self._part_mean, self._part_m2, self.mean, self.var
        return batch_norm.Merge(*moments, self.width, alone, ghost_size)

    def terms(self, weight: Matrix, bias: Matrix) -> batch_norm.Terms:
        statistics = self.mean, self.var, self._rstd
        return batch_norm.Terms(weight, bias, *statistics, *self.scaling, self.width, self._eps)

    def normalize(self, x: Matrix, y: Matrix) -> elementwise.Activate:
        return elementwise.Activate(x, y, self.width, *self.scaling)

    def sums(self, dy: Matrix, x: Matrix) -> batch_norm.Sums:
        return batch_norm.Sums(dy, x, self.scaling[0], self.total, self.moment, self.width)

    def gradient(
        self, ends: tuple[Matrix, ...], dweight: int, dbias: int, measured: bool
    ) -> batch_norm.Gradient:
        """`ends` are `dy`, `x` and `dx`."""
        given = *ends, self.total, self.moment, self.mean, self._rstd, *self.scaling[:2]
        results = self._offset, self._tilt, dweight, dbias
        return batch_norm.Gradient._make([*given, *results, self.width, measured, False])


class _BatchNorm:
    """What its variants share."""

    def __init__(self, context: Context, operation: Normalize) -> None:
        layer, parameters = operation.norm, context.buffers.parameters
        assert isinstance(layer, BatchNorm)
        self._context, self._operation, self._layer = context, operation, layer
        self._ranks, statistics = context.ranks, context.buffers.statistics
        self._weight = Matrix(slot_address(parameters, layer.weight), 0)
        self._bias = Matrix(slot_address(parameters, layer.bias), 0)
        self._stored = slot_address(statistics, layer.mean), slot_address(statistics, layer.var)

    def _merge_once(self, routine: Routine, vectors: Vectors, ghost_size: int = 0) -> None:
        """Gives `vectors` one copy of the moments of the whole batch, the ranks' rows included."""
        space, ranks = routine.space, self._ranks
        vectors.use(*(space.allocate(vectors.width, DOUBLE) for _ in range(2)))
        routine.add(batch_norm.merge, vectors.merge(ghost_size=ghost_size), 1)
        if ranks:
            mean, var = (space.view(m, 1, vectors.width)[0] for m in (vectors.mean, vectors.var))
            routine.pause(lambda rows: ranks.merge(rows, mean, var))

    def _track(self, routine: Routine, vectors: Vectors, warmup: int = -1) -> None:
        mean, var, momentum = vectors.mean, vectors.var, self._operation.momentum
        record = batch_norm.Track(mean, var, *self._stored, vectors.width, momentum, warmup)
        routine.add(batch_norm.track, record, 1)


class BatchNormSteps(_BatchNorm):
    """With a prologue, stored statistics become terms there and not on each batch."""

    _renorm: batch_norm.Renormalize | None = None

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        (space, _, _, prologue, ranks), layer = self._context, self._layer
        vectors = self._vectors = Vectors(space, layer.mean.width, layer.eps)
        self._z, weight, bias = z, self._weight, self._bias
        if self._operation.kind is NormKind.STORED:
            vectors.use(*self._stored)
            routine = routine if prologue is None else prologue
        else:
            routine.add(batch_norm.measure, vectors.measure(z))
            routine.barrier()
            if ranks:
                self._merge_once(routine, vectors)
            else:
                routine.add(batch_norm.merge, vectors.merge(), space.parts)
            if self._operation.kind is NormKind.RENORM and layer.renorm:
                weight, bias = self._renormalize(routine, layer.renorm)
            else:
                self._track(routine, vectors)
        routine.add(batch_norm.prepare, vectors.terms(weight, bias))
        return z, vectors.scaling

    def _renormalize(self, routine: Routine, limits: Renorm) -> tuple[Matrix, Matrix]:
        vectors, layer = self._vectors, self._layer
        weight, bias, r, d = routine.space.per_part(vectors.width, 4)
        given = vectors.mean, vectors.var, *self._stored, self._weight.data, self._bias.data
        self._renorm = batch_norm.Renormalize(
            *given, weight, bias, r, d, vectors.width, layer.eps, *limits
        )
        routine.add(batch_norm.renormalize, self._renorm)
        routine.barrier()  # every part has read the stored statistics before they move
        self._track(routine, vectors, limits.warmup)
        return weight, bias

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        vectors, measured = self._vectors, self._operation.measures
        routine.add(batch_norm.sum_columns, vectors.sums(dy, self._z))
        routine.barrier()
        if measured and (ranks := self._ranks):
            space, width = routine.space, vectors.width
            pair = [space.view(m, space.parts, width) for m in (vectors.total, vectors.moment)]
            routine.pause(functools.partial(_add_over_ranks, ranks, pair))
        record = vectors.gradient((dy, self._z, dz), dweight, dbias, measured)
        routine.add(batch_norm.backward, record)
        if self._renorm and dweight:
            gradients = self._renorm._replace(weight=dweight, bias=dbias)
            routine.add(batch_norm.renormalize_backward, gradients, 1)


def _add_over_ranks(ranks: Ranks, sums: list[np.ndarray], rows: int) -> None:
    """Leaves the totals of all ranks' parts as the first part's sums, and zeros as the others'."""
    totals = np.array([by_part.sum(0) for by_part in sums])
    ranks.add(totals)
    for by_part, total in zip(sums, totals):
        by_part[0], by_part[1:] = total, 0


class GhostNormSteps(_BatchNorm):
    """The same kernels, with each ghost batch in the role of a part. A part takes whole ones."""

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        layer, rows = self._layer, self._context.rows
        self._z, size = z, layer.ghost_size or rows
        vectors = Vectors(routine.space, layer.mean.width, layer.eps, ghost_count(rows, size))
        self._vectors, self._size = vectors, size
        routine.open_rows(z, y)
        routine.add_for_ghosts(batch_norm.measure, vectors.measure(z), size)
        routine.add_for_ghosts(batch_norm.merge, vectors.merge(alone=True), size)
        routine.add_for_ghosts(batch_norm.prepare, vectors.terms(self._weight, self._bias), size)
        routine.add_for_ghosts(elementwise.activate(None, "value"), vectors.normalize(z, y), size)
        routine.barrier()
        whole = copy.copy(vectors)
        self._merge_once(routine, whole, size)
        self._track(routine, whole)
        return y, UNSCALED

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        vectors, size = self._vectors, self._size
        routine.open_rows(dy, dz)
        routine.add_for_ghosts(batch_norm.sum_columns, vectors.sums(dy, self._z), size)
        record = vectors.gradient((dy, self._z, dz), 0, 0, measured=True)._replace(alone=True)
        routine.add_for_ghosts(batch_norm.backward, record, size)
        routine.barrier()
        for sums, out in [(vectors.moment, dweight), (vectors.total, dbias)] * bool(dweight):
            routine.add(batch_norm.sum_parts, batch_norm.Total(sums, out, vectors.width, size), 1)
