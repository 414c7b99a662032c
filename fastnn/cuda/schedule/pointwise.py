"""Launches an activation and dropout, and their slopes."""

from typing import NamedTuple

from fastnn.cuda.kernels import walk
from fastnn.cuda.kernels.down_columns import Mail, Summer
from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.matrices import shape_of
from fastnn.cuda.kernels.norms import batch_norm, neurons, pairs
from fastnn.cuda.kernels.norms.batch_norm import Gradients, Tracked
from fastnn.cuda.kernels.norms.neurons import Dropout, Norm, Transform, Variant
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.random import drop_threshold
from fastnn.plan.network import Neuron
from fastnn.plan.operations import Kept
from fastnn.plan.ranks import Ranks


class StepContext(NamedTuple):
    """What the launches of one step share."""

    window: Window  # of this step alone
    summer: Summer
    all_rows: int  # of the batch, with those of the other `ranks`
    ranks: Ranks | None
    skipped: int = 0  # the rows of the window's earlier batches


def walk_of(z: Operand, out: Operand, ghosts: int = 1) -> walk.Shape:
    """The walk takes some pad columns along, if that spares memory a sector written in part."""
    return shape_of(z)._replace(ghosts=ghosts, room=out.form.whole_sectors(z.columns))


class Pointwise:
    """`z` is the neuron's input, or on the way back whatever was `kept`."""

    _norm = Norm()
    _ghosted = False

    def __init__(self, device: Device, neuron: Neuron | None, kept: Kept = Kept.INPUT) -> None:
        self._device, self._neuron, self._kept = device, neuron or Neuron("", None, 0.0, 0), kept

    def describe(self, z: Operand, step: StepContext) -> tuple[Variant, Transform]:
        """What a kernel or an epilogue is compiled for, and what it is given."""
        if self._kept is Kept.SLOPE:
            return Variant(neurons.kept_slope, False, z.form), Transform(z.stored)
        (_, activation, rate, salt), normalizes = self._neuron, self._norm != Norm()
        evaluate = type(activation).evaluate if activation else neurons.identity
        variant = Variant(evaluate, normalizes, z.form, drops=bool(rate), ghosted=self._ghosted)
        variant = variant._replace(paired=normalizes and pairs.pay_on(self._device))
        dropout = Dropout(step.window.batches, salt, drop_threshold(rate), 1 / (1 - rate))
        parameter = activation.parameter if activation else 0.0
        return variant, Transform(z.stored, parameter, self._norm, dropout)

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        variant, transform = self.describe(z, step)
        kernel = batch_norm.forward_kernel(variant, y.form)
        walk.launch(self._device, kernel, walk_of(z, y), transform, y.stored, Tracked(), Mail())

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        """`dz` may be `ABSENT`."""
        variant, transform = self.describe(z, step)
        kernel = batch_norm.backward_kernel(variant, dy.form, dz.form)
        gradients = Gradients(dy.stored, dz.stored)
        walk.launch(self._device, kernel, walk_of(z, dz), transform, gradients, Mail())
