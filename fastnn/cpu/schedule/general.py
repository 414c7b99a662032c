"""Lowers a plan to routines of CPU kernels.

Each part takes its own rows of the batch through the whole network, so activations stay in one
core's cache. The parts meet only for batch statistics, for weight gradients and for the update.
"""

import itertools
from collections import Counter
from typing import NamedTuple, assert_never, cast

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, Matrix, Strided
from fastnn.compiler.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.kernels import elementwise, losses, transfer
from fastnn.cpu.kernels.gemm import dense
from fastnn.cpu.kernels.gemm.cells import Product
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import BATCH_ROWS
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.cpu.schedule.blocks import BlockSteps, leaves_zeros
from fastnn.cpu.schedule.linear import AffineSteps, Slope
from fastnn.cpu.schedule.matrices import Matrices
from fastnn.cpu.schedule.ports import Ports
from fastnn.cpu.schedule.update import add_update
from fastnn.formulas.losses import CrossEntropy, ElementwiseLoss
from fastnn.plan import steps
from fastnn.plan.backend import Buffers
from fastnn.plan.network import ALIGNMENT, padded
from fastnn.plan.steps import Plan, Tensor


class Pass(NamedTuple):
    routine: Routine
    ports: list[Ports]


def _neighbours(plan: Plan, uses: Counter[Tensor]) -> dict[steps.Forward, steps.Forward]:
    """For each product whose input's gradient goes only to the block before it: that block."""
    every = [step for part in plan.passes for step in part]
    return {
        step.forward: after.forward
        for step, after in itertools.pairwise(every)
        if isinstance(step, steps.Backward) and isinstance(after, steps.Backward)
        if step.forward.block.affine and after.forward.y is step.forward.x
        if after.dy is step.dx and uses[after.dy] == 1
    }


class Schedule:
    """A routine for each of a plan's passes, on batches of up to `rows` rows in `parts` parts.

    For inference, `prologue` must run whenever the parameters or statistics have changed.
    """

    def __init__(self, plan: Plan, buffers: Buffers, rows: int, parts: int) -> None:
        self._network, self._buffers, self._rows = plan.network, buffers, rows
        self._peers = plan.peers
        self._space = Workspace(buffers.parameters.dtype, parts)
        self._matrices = Matrices(self._space, rows)
        (self._selected,) = self._space.doubles_per_part(rows, 1)  # as large as int64
        self._last_use = {t: s for part in plan.passes for s in part for t in steps.inputs(s)}
        self.prologue = Routine(self._space)
        self._readers = Counter(t for part in plan.passes for s in part for t in steps.inputs(s))
        self._earlier, first = _neighbours(plan, self._readers), plan.passes[0]
        self._followed = set(self._earlier.values())
        self._added = {t for s in first if isinstance(s, steps.Add) for t in steps.inputs(s)}
        self._with_zeros = {s.out for s in first if isinstance(s, steps.Load)}
        self._with_zeros |= {s.y for s in first if isinstance(s, steps.Forward) and leaves_zeros(s)}
        self._blocks = {
            step: self._block(step, plan.passes[0])
            for step in plan.passes[0]
            if isinstance(step, steps.Forward)
        }
        self._affines = {
            s.block.affine: b.affine for s, b in self._blocks.items() if b.affine and s.block.affine
        }
        self._by_columns = {
            s.x for s, b in self._blocks.items() if b.affine and b.affine.gathers_columns
        }
        self.passes = [self._lower(part) for part in plan.passes]
        for routine in (self.prologue, *(part.routine for part in self.passes)):
            routine.finish()

    def _block(self, step: steps.Forward, part: tuple[steps.Step, ...]) -> BlockSteps:
        affine = None
        if step.block.affine:
            update = part[-1] if isinstance(part[-1], steps.Update) and not self._peers else None
            gathered = part[0] == steps.Load("x", step.x) and step.x not in self._added
            zeros = step.x in self._with_zeros
            where = self._space, self._buffers, self._rows
            affine = AffineSteps(*where, step.block.affine, update, gathered, zeros)
        context = self._matrices, self._buffers, self.prologue, affine, self._peers
        return BlockSteps(step, *context, followed=step in self._followed)

    def _lower(self, part: tuple[steps.Step, ...]) -> Pass:
        routine, ports, matrices = Routine(self._space, FLUSH_SUBNORMALS), Ports(), self._matrices
        if isinstance(part[0], steps.Load):
            routine.add(
                transfer.select,
                transfer.Select(ports.rows, bool(self._by_columns), *self._selected),
            )
        for step in part:
            match step:
                case steps.Load():
                    self._load(routine, step, ports)
                case steps.Store(x, column, stride):
                    record = transfer.Scatter(ports.out, column, stride, matrices[x], x.width)
                    routine.add(transfer.scatter, record, dtype=self._dtype(x))
                case steps.Map():
                    self._map(routine, step)
                case steps.Seed(column, out):  # one row serves for all
                    seed = self._space.constant(np.arange(padded(out.width)) == column)
                    matrices.define(out, Matrix(seed, 0))
                case steps.Add(a, b, out):
                    operands = matrices[a], matrices[b], matrices.define(out)
                    routine.add(
                        elementwise.combine, elementwise.Combine(*operands, out.width, False)
                    )
                case steps.Forward():
                    self._blocks[step].forward(routine)
                case steps.Score():
                    self._score(routine, step)
                case steps.Backward(forward):
                    earlier = self._earlier.get(forward)
                    slope = self._blocks[earlier].slope if earlier else Slope()
                    self._blocks[forward].backward(routine, step, slope)
                case steps.AllReduce():
                    self._all_reduce(routine)
                case steps.Update():
                    if not self._peers:
                        self._finish_gradients(routine)
                    add_update(routine, step, self._network, self._buffers, self._affines)
                case _:
                    assert_never(step)
            for tensor in dict.fromkeys(steps.inputs(step)):
                if self._last_use[tensor] is step:
                    matrices.release(matrices[tensor], tensor.width, tensor.wide)
        learns = any(isinstance(step, steps.Backward) and step.learns for step in part)
        if learns and not isinstance(part[-1], steps.Update):
            self._finish_gradients(routine)
        return Pass(routine, [ports])

    def _dtype(self, tensor: Tensor) -> np.dtype:
        return DOUBLE if tensor.wide else self._space.dtype

    def _load(self, routine: Routine, step: steps.Load, ports: Ports) -> None:
        tensor, width, special = step.out, step.out.width, None
        by_columns = tensor in self._by_columns
        if by_columns:
            special = self._space.columns(self._rows, width)
        elif width == 1 and (step.source == "weight" or not tensor.wide):
            special = self._space.run(self._rows, self._dtype(tensor))
        source, out = (
            ports.source(step.source, self._dtype(tensor)),
            self._matrices.define(tensor, special),
        )
        record = transfer.Gather(source, *self._selected, out, width, by_columns)
        reader = self._last_use.get(tensor)
        alone = isinstance(reader, steps.Forward) and self._readers[tensor] == 1
        if alone and (affine := self._blocks[cast(steps.Forward, reader)].affine):
            same = transfer.gather(self._space.dtype)[self._space.dtype]
            record = record._replace(views=affine.borrow_input(), same=same, rows=ports.rows)
        routine.add(transfer.dispatch, record, width if by_columns else BATCH_ROWS)

    def _map(self, routine: Routine, step: steps.Map) -> None:
        matrices, width = self._matrices, step.x.width

        def rescale(x: Tensor, out: Tensor, *vectors: np.ndarray | float) -> None:
            center, factor, shift = (
                self._space.constant(np.broadcast_to(v, width), DOUBLE) for v in vectors
            )
            ends, forms = (matrices[x], matrices.define(out)), (width, x.wide, out.wide)
            record = elementwise.Rescale(*ends, center, factor, shift, *forms)
            routine.add(elementwise.rescale, record)

        if step.factor.ndim == 1:
            rescale(step.x, step.out, step.center, step.factor, step.shift)
            return
        centered, product = Tensor(width, wide=True), Tensor(width, wide=True)
        rescale(step.x, centered, step.center, 1.0, 0.0)
        a, b = (
            Strided(*matrices[centered], 1),
            Strided(self._space.constant(step.factor, DOUBLE), width, 1),
        )
        parts = self._space.parts
        record = Product(a, b, matrices.define(product), 0, BATCH_ROWS, width, width, parts, 1, 1)
        routine.add(dense.multiply, record, parts, DOUBLE)
        rescale(product, step.out, 0.0, 1.0, step.shift)
        for tensor in (centered, product):
            matrices.release(matrices[tensor], width, wide=True)

    def _score(self, routine: Routine, step: steps.Score) -> None:
        width, function, matrices = step.prediction.width, step.loss, self._matrices
        if isinstance(function, CrossEntropy):
            kernel, smoothing = losses.cross_entropy, function.label_smoothing
            tiles = self._space.per_part(padded(width) * ALIGNMENT, 3)
        else:
            assert isinstance(function, ElementwiseLoss)
            kernel, smoothing, tiles = losses.elementwise(type(function)), 0.0, [ABSENT] * 3
        dtype = self._dtype(step.prediction)
        record = losses.Score(
            matrices[step.prediction],
            matrices[step.target],
            matrices[step.weight] if step.weight else ABSENT,
            matrices.define(step.gradient or Tensor(width, step.prediction.wide)),
            self._space.constant(function.constants(width), dtype),
            width,
            step.labels,
            smoothing,
            *tiles,
        )
        routine.add(kernel, record, dtype=dtype)

    def _finish_gradients(self, routine: Routine) -> None:
        routine.resume()
        for affine in self._affines.values():
            affine.finish(routine)

    def _all_reduce(self, routine: Routine) -> None:
        peers, network, gradients = self._peers, self._network, self._buffers.gradients
        assert peers and gradients is not None
        self._finish_gradients(routine)
        routine.pause(lambda rows: peers.add_gradients(network, gradients))
