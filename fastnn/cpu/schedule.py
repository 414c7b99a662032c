"""Lowers a plan to routines of CPU kernels.

Each part takes its own rows of the batch through the whole network, so activations stay in one
core's cache. The parts meet only for batch statistics, for weight gradients and for the update.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from fastnn.cpu import elementwise, gemm, loss, norm, sharing, transfer, update
from fastnn.cpu.norm_steps import NormSteps
from fastnn.cpu.pointers import ABSENT, DoubleMatrix, Matrix, Strided, address
from fastnn.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.routine import DOUBLE, Routine, Workspace
from fastnn.cpu.walker import BATCH_ROWS
from fastnn.formulas import random
from fastnn.formulas.losses import CrossEntropy, ElementwiseLoss
from fastnn.plan import steps
from fastnn.plan.backend import Array, Buffers
from fastnn.plan.network import ALIGNMENT, Affine, Slot
from fastnn.plan.steps import Plan, Statistics, Tensor


class Pass(NamedTuple):
    """A routine, and the places of its steps that touch the `Feed`."""

    routine: Routine
    select: int | None
    loads: list[tuple[str, int]]
    store: tuple[int, int] | None  # with the width


class _Kept(NamedTuple):
    """What a block's backward step needs from its forward one."""

    z: Matrix  # the norm's input
    slope: Matrix  # of activation and dropout together
    norm: NormSteps | None


class Schedule:
    """A routine for each of a plan's passes, on batches of up to `rows` rows in `parts` parts.

    For inference, `prologue` must run whenever the parameters or statistics have changed.
    """

    def __init__(self, plan: Plan, buffers: Buffers, rows: int, parts: int) -> None:
        self._network, self._buffers, self._rows, self._parts = plan.network, buffers, rows, parts
        self._space = Workspace(buffers.parameters.dtype, parts)
        self._selected = self._space.allocate(rows, DOUBLE)
        self._matrices: dict[Tensor, Matrix] = {}
        self._spare: dict[int, list[Matrix]] = defaultdict(list)
        self._pinned: set[Matrix] = set()
        self._kept: dict[steps.Forward, _Kept] = {}
        self._last_use = {t: s for part in plan.passes for s in part for t in steps.inputs(s)}
        self.prologue = Routine(self._space)
        self.passes = [self._lower(part) for part in plan.passes]
        self.prologue.finish()

    def _lower(self, part: tuple[steps.Step, ...]) -> Pass:
        routine = self._routine = Routine(self._space, FLUSH_SUBNORMALS)
        self._deferred: list[Callable[[], object]] = []  # steps that need every part's rows
        select, loads, store = None, [], None
        for step in part:
            match step:
                case steps.Load(source, out):
                    if select is None:
                        select = routine.add(
                            transfer.select, transfer.Select(0, 0, 0, self._selected)
                        )
                    gather = transfer.Gather(0, 0, 0, self._selected, self._define(out), out.width)
                    loads.append((source, routine.add(transfer.gather(self._space.dtype), gather)))
                case steps.Store(x):
                    scatter = transfer.Scatter(ABSENT, 0, self._matrices[x], x.width)
                    store = routine.add(transfer.scatter, scatter), x.width
                case steps.Add(a, b, out):
                    operands = self._matrices[a], self._matrices[b], self._define(out)
                    routine.add(elementwise.add, elementwise.Sum(*operands, out.width))
                case steps.Forward():
                    self._forward(step)
                case steps.Score():
                    self._score(step)
                case steps.Backward():
                    self._backward(step)
                case steps.Update():
                    self._finish_gradients()
                    self._update(step)
            for tensor in dict.fromkeys(steps.inputs(step)):
                if self._last_use[tensor] is step:
                    self._release(self._matrices[tensor], tensor.width)
        self._finish_gradients()
        return Pass(routine.finish(), select, loads, store)

    def _take(self, width: int) -> Matrix:
        """A matrix for the batch. The one released last is the likeliest to be in the cache."""
        spare = self._spare[width]
        return spare.pop() if spare else self._space.matrix(self._rows, width)

    def _release(self, matrix: Matrix, width: int) -> None:
        if matrix not in self._pinned:
            self._spare[width].append(matrix)

    def _define(self, tensor: Tensor) -> Matrix:
        matrix = self._matrices[tensor] = self._take(tensor.width)
        return matrix

    def _forward(self, step: steps.Forward) -> None:
        block, routine = step.block, self._routine
        width, activation = block.outputs, block.activation
        drops = step.training and block.dropout
        x, y = self._matrices[step.x], self._define(step.y)
        if block.affine:
            z = self._take(width) if block.norm and step.training else y
            bias = _at(self._buffers.parameters, block.affine.bias)
            self._project(x, self._weight(block.affine), z, bias, width, block.inputs)
            x = z
        terms = self._normalizer(step, x) if block.norm else None
        slope = self._take(width) if step.training and (activation or drops) else ABSENT
        self._kept[step] = _Kept(x, slope, terms)
        if activation or terms:
            mode = "both" if activation and step.training else "value"
            kernel = elementwise.activate(type(activation) if activation else None, mode)
            scaling = terms.scaling if terms else (ABSENT, ABSENT, ABSENT)
            options = (activation.parameter, activation.reach) if activation else (0.0, 0.0)
            routine.add(kernel, elementwise.Activate(x, y, slope, *scaling, width, *options))
            x = y
        if drops:
            mask = block.index, random.drop_threshold(block.dropout), 1 / (1 - block.dropout)
            earlier = slope if activation else ABSENT
            routine.add(elementwise.drop, elementwise.Drop(x, y, earlier, slope, width, *mask))

    def _normalizer(self, step: steps.Forward, z: Matrix) -> NormSteps:
        layer = step.block.norm
        assert layer
        weight, bias = (_at(self._buffers.parameters, s) for s in (layer.weight, layer.bias))
        stored = _at(self._buffers.statistics, layer.mean), _at(self._buffers.statistics, layer.var)
        terms = NormSteps(self._space, step.block.outputs, weight, bias, layer.eps)
        if step.statistics is Statistics.STORED:
            terms.use(self._routine if step.training else self.prologue, *stored)
        else:
            momentum = layer.momentum if step.statistics is Statistics.TRACK else 1.0
            terms.track(self._routine, z, *stored, momentum)
        return terms

    def _weight(self, affine: Affine) -> Strided:
        return Strided(_at(self._buffers.parameters, affine.weight), affine.weight.pitch, 1)

    def _project(self, x: Matrix, b: Strided, out: Matrix, bias: int, n: int, k: int) -> None:
        """`out = x @ b + bias`. Few rows are shared out by columns, which takes two barriers."""
        m_cuts, n_cuts = sharing.grid(self._rows, n, self._parts)
        product = gemm.Product(Strided(*x, 1), b, out, bias, BATCH_ROWS, n, k, m_cuts, n_cuts, 1)
        if n_cuts > 1:
            self._routine.barrier()
        self._routine.add(gemm.multiply, product, self._parts)
        if n_cuts > 1:
            self._routine.barrier()

    def _score(self, step: steps.Score) -> None:
        width = step.prediction.width
        record = loss.Score(
            self._matrices[step.prediction],
            self._matrices[step.target],
            self._matrices[step.weight] if step.weight else ABSENT,
            self._define(step.gradient or Tensor(width)),
            self._space.constant(step.loss.constants(width)),
            width,
            step.labels,
            step.loss.label_smoothing if isinstance(step.loss, CrossEntropy) else 0.0,
        )
        separable = isinstance(step.loss, ElementwiseLoss)
        self._routine.add(
            loss.elementwise(type(step.loss)) if separable else loss.cross_entropy, record
        )

    def _backward(self, step: steps.Backward) -> None:
        block, gradients = step.forward.block, self._buffers.gradients
        width, affine = block.outputs, block.affine
        z, slope, terms = self._kept[step.forward]
        dy = dz = self._matrices[step.dy]
        if terms and block.norm:
            dz = self._take(width) if slope is ABSENT else slope
            dweight, dbias = _at(gradients, block.norm.weight), _at(gradients, block.norm.bias)
            measured = step.forward.statistics is not Statistics.STORED
            terms.backward(self._routine, dy, slope, z, dz, dweight, dbias, measured)
            slope = ABSENT
            if affine:
                self._release(z, width)
        if slope is not ABSENT or (affine and affine.bias):
            total, moment = self._space.doubles_per_part(width, 2)
            sums = norm.Sums(dz, slope, ABSENT, ABSENT, total, moment, width)
            self._routine.add(norm.sum_columns, sums)
            dz = dz if slope is ABSENT else slope
            if affine and affine.bias:
                record = norm.Total(total, _at(gradients, affine.bias), width)
                self._deferred.append(lambda: self._routine.add(norm.sum_parts, record, 1))
        if affine:
            self._weight_gradient(self._matrices[step.forward.x], dz, affine.weight)
            if step.dx:
                data, pitch, _ = self._weight(affine)
                transposed = Strided(data, 1, pitch)
                self._project(dz, transposed, self._define(step.dx), 0, block.inputs, width)
            if dz is not dy:
                self._release(dz, width)
        elif step.dx:
            self._matrices[step.dx] = dz

    def _weight_gradient(self, x: Matrix, dz: Matrix, slot: Slot) -> None:
        routine, parts, m, n = self._routine, self._parts, slot.rows, slot.width
        out = Matrix(_at(self._buffers.gradients, slot), slot.pitch)
        a, b = Strided(x.data, 1, x.pitch), Strided(*dz, 1)
        cuts = sharing.depth_cuts(m, n, self._rows, parts)
        if cuts > 1:  # each part multiplies its own rows now, and the results are added later
            slices = self._space.matrix(cuts * m, n)
            routine.add(
                gemm.multiply, gemm.Product(a, b, slices, 0, m, n, BATCH_ROWS, 1, 1, cuts), cuts
            )
            record = gemm.Slices(slices, out, m, n, cuts)
            self._deferred.append(lambda: routine.add(gemm.sum_slices, record, m))
            return
        product = gemm.Product(a, b, out, 0, m, n, BATCH_ROWS, *sharing.grid(m, n, parts), 1)
        if parts == 1:
            routine.add(gemm.multiply, product, 1)
        else:
            self._pinned |= {x, dz}
            self._deferred.append(lambda: routine.add(gemm.multiply, product, parts))

    def _finish_gradients(self) -> None:
        if self._deferred:
            self._routine.barrier()
        while self._deferred:
            self._deferred.pop(0)()

    def _update(self, step: steps.Update) -> None:
        routine, buffers, network = self._routine, self._buffers, self._network
        routine.barrier()
        squares = DoubleMatrix(0, 0)
        if step.clip:
            (squares,) = self._space.doubles_per_part(1, 1)
            record = update.Squares(address(buffers.gradients), squares)
            routine.add(update.sum_squares, record, network.size // ALIGNMENT)
            routine.barrier()
        # Weight by weight, so that a part updates the rows whose gradients are in its cache.
        weights = [block.affine.weight for block in network.blocks if block.affine]
        vectors = Slot(network.decayed, 1, network.size - network.decayed)
        arrays = (buffers.parameters, buffers.gradients, *buffers.moments, None, None)[:4]
        for slot in [*weights, vectors]:
            parameters, gradients, first, second = (_at(array, slot) for array in arrays)
            apply = update.Apply(parameters, gradients, first, second, squares, slot is not vectors)
            routine.add(update.update(step.rule), apply, slot.size // ALIGNMENT)


def _at(buffer: Array | None, slot: Slot | None) -> int:
    """The address of a slot in a flat buffer, or 0 if either is absent."""
    return 0 if buffer is None or slot is None else address(buffer) + slot.offset * buffer.itemsize
