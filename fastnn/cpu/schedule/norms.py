"""Puts the kernels of a batch norm on `(rows, width)` into a routine, for a model or for an op."""

import copy
import functools

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, DoubleMatrix, Matrix, slot_address
from fastnn.cpu.kernels import elementwise
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.formulas.norms import ghost_count
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Norm, Renorm
from fastnn.plan.steps import Peers, Statistics

Scaling = tuple[Matrix, Matrix, Matrix]  # the terms of `norms.normalize`, with a row for each part
UNSCALED: Scaling = ABSENT, ABSENT, ABSENT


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
        return elementwise.Activate(x, y, ABSENT, *self.scaling, self.width, 0.0, 0.0)

    def sums(self, dy: Matrix, x: Matrix) -> batch_norm.Sums:
        return batch_norm.Sums(dy, x, self.scaling[0], self.total, self.moment, self.width)

    def gradient(
        self,
        g: Matrix,
        x: Matrix,
        dx: Matrix,
        dweight: int,
        dbias: int,
        measured: bool,
        alone: bool = False,
    ) -> batch_norm.Gradient:
        sums, terms = (self.total, self.moment), (self.mean, self._rstd, *self.scaling[:2])
        results = self._offset, self._tilt, dweight, dbias
        return batch_norm.Gradient._make(
            [g, x, dx, *sums, *terms, *results, self.width, measured, alone]
        )


class _Placed:
    """A norm's places in a model's buffers."""

    def __init__(self, buffers: Buffers, layer: Norm, peers: Peers | None) -> None:
        self._layer, self._peers = layer, peers
        self._weight = Matrix(slot_address(buffers.parameters, layer.weight), 0)
        self._bias = Matrix(slot_address(buffers.parameters, layer.bias), 0)
        statistics = buffers.statistics
        self._stored = slot_address(statistics, layer.mean), slot_address(statistics, layer.var)

    def _merge_once(self, routine: Routine, vectors: Vectors, ghost_size: int = 0) -> None:
        """Gives `vectors` one copy of the moments of the whole batch, the peers' rows included."""
        space, peers = routine.space, self._peers
        vectors.use(*(space.allocate(vectors.width, DOUBLE) for _ in range(2)))
        routine.add(batch_norm.merge, vectors.merge(ghost_size=ghost_size), 1)
        if peers:
            mean, var = (
                space.view(each, 1, vectors.width)[0] for each in (vectors.mean, vectors.var)
            )
            routine.pause(lambda rows: peers.merge(rows, mean, var))

    def _track(self, routine: Routine, vectors: Vectors, momentum: float, warmup: int = -1) -> None:
        record = batch_norm.Track(
            vectors.mean, vectors.var, *self._stored, vectors.width, momentum, warmup
        )
        routine.add(batch_norm.track, record, 1)


class BatchNormSteps(_Placed):
    """With a `prologue`, stored statistics become terms there and not on each batch."""

    def __init__(
        self,
        space: Workspace,
        buffers: Buffers,
        rows: int,
        width: int,
        layer: Norm,
        statistics: Statistics,
        prologue: Routine | None,
        peers: Peers | None,
    ) -> None:
        super().__init__(buffers, layer, peers)
        self._statistics, self._prologue = statistics, prologue
        self._vectors = Vectors(space, width, layer.eps)
        self._renorm: batch_norm.Renormalize | None = None

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        self._z, vectors, layer = z, self._vectors, self._layer
        weight, bias = self._weight, self._bias
        if self._statistics is Statistics.STORED:
            vectors.use(*self._stored)
            routine = routine if self._prologue is None else self._prologue
        else:
            routine.add(batch_norm.measure, vectors.measure(z))
            routine.barrier()
            if self._peers:
                self._merge_once(routine, vectors)
            else:
                routine.add(batch_norm.merge, vectors.merge(), routine.space.parts)
            if self._statistics is Statistics.MEASURE:
                self._track(routine, vectors, 1.0)
            elif layer.renorm:
                weight, bias = self._renormalize(routine, layer.renorm)
            else:
                self._track(routine, vectors, layer.momentum)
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
        self._track(routine, vectors, layer.momentum, limits.warmup)
        return weight, bias

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        vectors, measured = self._vectors, self._statistics is not Statistics.STORED
        routine.add(batch_norm.sum_columns, vectors.sums(dy, self._z))
        routine.barrier()
        if measured and (peers := self._peers):
            pair = (
                routine.space.view(m, routine.space.parts, vectors.width)
                for m in (vectors.total, vectors.moment)
            )
            routine.pause(functools.partial(_add_over_peers, peers, list(pair)))
        routine.add(
            batch_norm.backward, vectors.gradient(dy, self._z, dz, dweight, dbias, measured)
        )
        if self._renorm and dweight:
            routine.add(
                batch_norm.renormalize_backward,
                self._renorm._replace(weight=dweight, bias=dbias),
                1,
            )


def _add_over_peers(peers: Peers, sums: list[np.ndarray], rows: int) -> None:
    """Leaves the totals of all peers' parts as the first part's sums, and zeros as the others'."""
    totals = np.array([by_part.sum(0) for by_part in sums])
    peers.add(totals)
    for by_part, total in zip(sums, totals):
        by_part[0], by_part[1:] = total, 0


class GhostNormSteps(_Placed):
    """The same kernels, with each ghost batch in the role of a part. A part takes whole ones."""

    def __init__(
        self,
        space: Workspace,
        buffers: Buffers,
        rows: int,
        width: int,
        layer: Norm,
        peers: Peers | None,
    ) -> None:
        super().__init__(buffers, layer, peers)
        self._size = layer.ghost_size or rows
        self._vectors = Vectors(space, width, layer.eps, ghost_count(rows, self._size))

    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        self._z, vectors, size = z, self._vectors, self._size
        routine.open_rows(z, y)
        routine.add_for_ghosts(batch_norm.measure, vectors.measure(z), size)
        routine.add_for_ghosts(batch_norm.merge, vectors.merge(alone=True), size)
        routine.add_for_ghosts(batch_norm.prepare, vectors.terms(self._weight, self._bias), size)
        routine.add_for_ghosts(elementwise.activate(None, "value"), vectors.normalize(z, y), size)
        routine.barrier()
        whole = copy.copy(vectors)
        self._merge_once(routine, whole, size)
        self._track(routine, whole, self._layer.momentum)
        return y, UNSCALED

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        vectors, size = self._vectors, self._size
        routine.open_rows(dy, dz)
        routine.add_for_ghosts(batch_norm.sum_columns, vectors.sums(dy, self._z), size)
        routine.add_for_ghosts(
            batch_norm.backward, vectors.gradient(dy, self._z, dz, 0, 0, True, True), size
        )
        routine.barrier()
        if dweight:
            routine.add(
                batch_norm.sum_parts,
                batch_norm.Total(vectors.moment, dweight, vectors.width, size),
                1,
            )
            routine.add(
                batch_norm.sum_parts, batch_norm.Total(vectors.total, dbias, vectors.width, size), 1
            )
