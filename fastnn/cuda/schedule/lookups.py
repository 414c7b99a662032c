"""Launches a plan's operations on its table."""

from collections.abc import Mapping

import numpy as np

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.inputs import lookups
from fastnn.cuda.kernels.inputs.adjustment import Clipping, blocks_for
from fastnn.cuda.kernels.learning import Flat
from fastnn.cuda.kernels.matrices import ABSENT, address_of
from fastnn.cuda.runtime.array import Card
from fastnn.formulas.optimizers import Rule
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.lookups import Gather, Scatter
from fastnn.plan.network import Table
from fastnn.plan.operations import Tensor, Update
from fastnn.plan.passes import Plan

Matrices = Mapping[Tensor, Operand]


class Lookups:
    """If the table's gradient is `sparse`, it stays in the sums, for `measure` and `apply`."""

    def __init__(self, card: Card, plan: Plan, buffers: Buffers, table: Table, rows: int) -> None:
        self._device, self._buffers, self._table = card.device, buffers, table
        self._scatters: list[Scatter] = plan.every(Scatter)
        self._real = buffers.parameters.dtype.type
        owners = np.arange(len(table.groups)).repeat([group.width for group in table.groups])
        self._groups, self._owners = map(card.from_host, (table.words(passing=True), owners))
        self.sparse = bool(self._scatters and plan.every(Update) and not plan.ranks)
        self._blocks = blocks_for(card.device, rows * len(owners))
        self.sums_of_squares = self._blocks * len(self._scatters) * self.sparse
        if self._scatters:
            self._memory = card.zeros(1 + table.weight.width, np.dtype(np.int64))

    def gather(self, gather: Gather, m: Matrices) -> None:
        points, out = self._points(gather, m), m[gather.out]
        kernel = lookups.gather_kernel(out.form, self._table.axes)
        values = address_of(self._buffers.parameters, self._table.weight)
        blocks = blocks_for(self._device, out.rows * -(-out.columns // 2))
        self._device.launch(kernel, blocks, points, values, out.stored)

    def scatter(self, scatter: Scatter, m: Matrices) -> None:
        """The last one does the work of all, since they share a unit."""
        if scatter is not self._scatters[-1]:
            return
        self._device.zero(self._memory.address, 8)
        self._pass(lookups.BOUND, m)
        self._pass(lookups.ADD, m)
        if not self.sparse:
            gradients = address_of(self._buffers.gradients, self._table.weight)
            self._device.zero(gradients, self._table.weight.size * self._real().itemsize)
            self.apply(None, lookups.Step(Flat(0, gradients, 0, 0), 1.0, Clipping(0, 0), 0, 0), m)

    def measure(self, m: Matrices, squares: int) -> None:
        """Leaves its `sums_of_squares` at that address."""
        self._pass(lookups.MEASURE, m, squares)

    def apply(self, rule: Rule | None, step: lookups.Step, m: Matrices) -> None:
        points = self._points(self._scatters[0], m)
        kernel = lookups.take_kernel(rule, self._real, self._table.axes)
        self._device.launch(kernel, self._blocks, points, self._sums(points), step)

    def _pass(self, action: int, m: Matrices, squares: int = 0) -> None:
        for i, scatter in enumerate(self._scatters):
            points, dy = self._points(scatter, m), m[scatter.dy]
            arguments = dy.stored, self._sums(points), action, squares + 8 * i * self._blocks
            kernel = lookups.scatter_kernel(dy.form, self._table.axes)
            self._device.launch(kernel, self._blocks, points, *arguments)

    def _points(self, operation: Gather | Scatter, m: Matrices) -> lookups.Points:
        x, direction = m[operation.x], operation.direction
        ends = x.stored, m[direction].stored if direction else ABSENT
        layout = self._owners.size, self._groups.address, self._owners.address
        return lookups.Points(*ends, x.rows, *layout)

    def _sums(self, points: lookups.Points) -> lookups.Sums:
        terms = points.rows * len(self._scatters) << self._table.axes
        address = self._memory.address
        return lookups.Sums(address + 8, address, 2.0 ** (62 - terms.bit_length()))
