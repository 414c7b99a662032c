"""Puts one block of a plan into routines: its product, norm, activation and dropout."""

from typing import Protocol

from fastnn.compiler.cpu.pointers import ABSENT, Matrix, slot_address
from fastnn.cpu.kernels import elementwise
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.kernels.norms.row_norm import RowNormSteps
from fastnn.cpu.kernels.norms.whitening import WhiteningSteps
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.schedule.linear import AffineSteps, Slope
from fastnn.cpu.schedule.matrices import Matrices
from fastnn.cpu.schedule.norms import UNSCALED, BatchNormSteps, GhostNormSteps, Scaling
from fastnn.formulas import random
from fastnn.plan.backend import Buffers
from fastnn.plan.network import RowNorm, Whitening
from fastnn.plan.steps import Backward, Forward, Peers, Statistics


class Normalizer(Protocol):
    def forward(self, routine: Routine, z: Matrix, y: Matrix) -> tuple[Matrix, Scaling]:
        """Gives what the activation is to read, `z` or `y`, and how it is to scale that first."""

    def backward(self, routine: Routine, dy: Matrix, dz: Matrix, dweight: int, dbias: int) -> None:
        """`dz` may be `dy`."""


def leaves_zeros(step: Forward) -> bool:
    """Whether many of the block's results, and of its slopes, may be 0."""
    block = step.block
    return bool((block.activation and block.activation.gates) or (step.training and block.dropout))


class BlockSteps:
    """`prologue` takes the steps that need to run only when the model has changed.

    If the block is `followed`, the next block's product applies its slope on the way back.
    """

    def __init__(
        self,
        step: Forward,
        matrices: Matrices,
        buffers: Buffers,
        prologue: Routine,
        affine: AffineSteps | None,
        peers: Peers | None,
        followed: bool,
    ) -> None:
        self._followed = followed
        self._step, self._matrices, self._buffers, self.affine = step, matrices, buffers, affine
        self._width = step.block.outputs
        self._norm = self._normalizer(prologue, peers)

    def _normalizer(self, prologue: Routine, peers: Peers | None) -> Normalizer | None:
        layer, statistics = self._step.block.norm, self._step.statistics
        where = self._matrices.space, self._buffers, self._matrices.rows, self._width
        if layer is None:
            return None
        if isinstance(layer, RowNorm):
            return RowNormSteps(*where, layer)
        if isinstance(layer, Whitening):
            return WhiteningSteps(*where, layer, statistics, peers)
        if layer.ghost_size and statistics is Statistics.TRACK:
            return GhostNormSteps(*where, layer, peers)
        return BatchNormSteps(
            *where, layer, statistics, None if self._step.training else prologue, peers
        )

    def forward(self, routine: Routine) -> None:
        step, matrices, width = self._step, self._matrices, self._width
        block, activation = step.block, step.block.activation
        drops = step.training and block.dropout
        x, y, scaling = matrices[step.x], matrices.define(step.y), UNSCALED
        if self.affine:
            z = matrices.take(width) if self._norm and step.training else y
            self.affine.forward(routine, x, z)
            x = self._z = z
        if self._norm:
            x, scaling = self._norm.forward(routine, x, y)
        # The slope of activation and dropout together is all that their backward needs.
        gated = self._followed and activation is not None and activation.gates
        sloped = step.training and (activation or drops)
        slope = matrices.take(width) if sloped and not gated else ABSENT
        if activation or scaling is not UNSCALED:
            keeps_slope = activation and slope is not ABSENT
            kernel = elementwise.activate(
                type(activation) if activation else None, "both" if keeps_slope else "value"
            )
            options = (activation.parameter, activation.reach) if activation else (0.0, 0.0)
            routine.add(kernel, elementwise.Activate(x, y, slope, *scaling, width, *options))
            x = y
        if drops:
            mask = block.index, random.drop_threshold(block.dropout), 1 / (1 - block.dropout)
            earlier = slope if activation else ABSENT
            routine.add(elementwise.drop, elementwise.Drop(x, y, earlier, slope, width, *mask))
        self.slope = Slope(y, 1 / (1 - drops), True) if gated else Slope(slope, 0.0, bool(drops))

    def backward(self, routine: Routine, step: Backward, earlier: Slope) -> None:
        """`earlier` is the slope of the block that this one follows, if any."""
        block, matrices, width = step.forward.block, self._matrices, self._width
        gradients = self._buffers.gradients if step.learns else None
        given = matrices[step.dy]
        dy = dz = self._apply_slope(routine, given, step.learns)
        if self._norm and block.norm:
            if dy is given and not self._followed:  # another step may read it too
                dz = matrices.take(width)
            slots = block.norm.weight, block.norm.bias
            self._norm.backward(routine, dy, dz, *(slot_address(gradients, s) for s in slots))
            if self.affine and step.learns:
                matrices.release(self._z, width)
        if dbias := slot_address(gradients, block.affine and block.affine.bias):
            total, moment = matrices.space.doubles_per_part(width, 2)
            routine.add(
                batch_norm.sum_columns, batch_norm.Sums(dz, ABSENT, ABSENT, total, moment, width)
            )
            routine.defer(batch_norm.sum_parts, batch_norm.Total(total, dbias, width), 1)
        if self.affine:
            dx = matrices.define(step.dx) if step.dx else None
            if step.learns:
                matrices.pinned.update(
                    self.affine.learn(routine, matrices[step.forward.x], dz, bool(dx))
                )
            if dx:
                zeros = not self._norm and leaves_zeros(step.forward)
                self.affine.backward(routine, dz, zeros, dx, earlier)
            if dz is not given:
                matrices.release(dz, width)
        elif step.dx:
            matrices[step.dx] = dz
            if dz is given:  # it lives on, under its new name
                matrices.pinned.add(dz)

    def _apply_slope(self, routine: Routine, dy: Matrix, last_use: bool) -> Matrix:
        """The matrix that will hold the gradient before the activation. It may be `dy` itself."""
        slope, matrices = self.slope.factor, self._matrices
        if slope is ABSENT or self.slope.gate:
            return dy
        if self._followed:
            if last_use:
                matrices.release(slope, self._width)
            return dy
        out = slope if last_use else matrices.take(self._width)
        routine.add(elementwise.combine, elementwise.Combine(dy, slope, out, self._width, True))
        return out
