"""Lowers a plan to routines of CPU kernels.

Each part takes its own rows of the batch through the whole network, so activations stay in one
core's cache. The parts meet only for batch statistics, for weight gradients and for the update.
"""

from collections import defaultdict
from typing import NamedTuple

from fastnn.cpu import elementwise, loss, norm, transfer, update
from fastnn.cpu.affine_steps import AffineSteps
from fastnn.cpu.norm_steps import NormSteps
from fastnn.cpu.pointers import ABSENT, DoubleMatrix, Matrix, address
from fastnn.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.routine import Routine
from fastnn.cpu.walker import BATCH_ROWS
from fastnn.cpu.workspace import Workspace
from fastnn.formulas import random
from fastnn.formulas.losses import CrossEntropy
from fastnn.plan import steps
from fastnn.plan.backend import Array, Buffers
from fastnn.plan.network import ALIGNMENT, Block, Slot, padded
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
        (self._selected,) = self._space.doubles_per_part(rows, 1)  # as large as int64
        self._matrices: dict[Tensor, Matrix] = {}
        self._spare: dict[int, list[Matrix]] = defaultdict(list)
        self._pinned: set[Matrix] = set()
        self._kept: dict[steps.Forward, _Kept] = {}
        self._last_use = {t: s for part in plan.passes for s in part for t in steps.inputs(s)}
        self._plan_products(plan)
        self.selects_all = self._by_columns is not None
        self.prologue = Routine(self._space)
        self.passes = [self._lower(part) for part in plan.passes]
        for routine in (self.prologue, *(part.routine for part in self.passes)):
            routine.finish()

    def _lower(self, part: tuple[steps.Step, ...]) -> Pass:
        routine = self._routine = Routine(self._space, FLUSH_SUBNORMALS)
        select, loads, store = None, [], None
        for step in part:
            match step:
                case steps.Load(source, out):
                    if select is None:
                        select = routine.add(
                            transfer.select, transfer.Select(0, 0, 0, *self._selected)
                        )
                    loads.append((source, self._load(out)))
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
                    self._update(step)
            for tensor in dict.fromkeys(steps.inputs(step)):
                if self._last_use[tensor] is step:
                    self._release(self._matrices[tensor], tensor.width)
        if any(isinstance(step, steps.Backward) for step in part) and self._needs_gradients:
            routine.resume()
        return Pass(routine, select, loads, store)

    def _load(self, tensor: Tensor) -> int:
        width, by_columns = tensor.width, tensor is self._by_columns
        if by_columns or width == 1:
            space, rows = self._space, self._rows
            matrix = space.columns(rows, width) if by_columns else space.run(rows)
            self._matrices[tensor] = matrix
            self._pinned.add(matrix)  # it has a layout of its own
        else:
            matrix = self._define(tensor)
        gather = transfer.Gather(0, 0, 0, *self._selected, matrix, width, by_columns)
        kernel = transfer.gather(self._space.dtype)
        return self._routine.add(kernel, gather, width if by_columns else BATCH_ROWS)

    def _plan_products(self, plan: Plan) -> None:
        """Decides how to share out each `Linear`, and whether the input is gathered by columns."""
        self._affines: dict[Block, AffineSteps] = {}
        self._by_columns: Tensor | None = None
        load, *rest = plan.passes[0]
        last = plan.passes[0][-1]
        learns = isinstance(last, steps.Update)
        self._needs_gradients = not isinstance(last, steps.Update) or last.clip
        for step in rest:
            if isinstance(step, steps.Forward) and (affine := step.block.affine):
                users = (
                    s
                    for s in rest
                    if step.x in steps.inputs(s) and not isinstance(s, steps.Backward)
                )
                gathered = (
                    isinstance(load, steps.Load) and step.x is load.out and list(users) == [step]
                )
                weight = Matrix(_at(self._buffers.parameters, affine.weight), affine.weight.pitch)
                shape = self._rows, step.block.inputs, step.block.outputs
                products = AffineSteps(self._space, weight, shape, learns, gathered)
                self._affines[step.block] = products
                if products.gathers_columns:
                    self._by_columns = step.x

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
            self._affines[block].forward(routine, x, bias, z)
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

    def _score(self, step: steps.Score) -> None:
        width, function = step.prediction.width, step.loss
        if isinstance(function, CrossEntropy):
            kernel, smoothing = loss.cross_entropy, function.label_smoothing
            tiles = self._space.per_part(padded(width) * ALIGNMENT, 3)
        else:
            kernel, smoothing, tiles = loss.elementwise(type(function)), 0.0, [ABSENT] * 3
        record = loss.Score(
            self._matrices[step.prediction],
            self._matrices[step.target],
            self._matrices[step.weight] if step.weight else ABSENT,
            self._define(step.gradient or Tensor(width)),
            self._space.constant(function.constants(width)),
            width,
            step.labels,
            smoothing,
            *tiles,
        )
        self._routine.add(kernel, record)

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
                self._routine.defer(norm.sum_parts, record, 1)
        if affine:
            x, dx = self._matrices[step.forward.x], self._define(step.dx) if step.dx else None
            products, dweight = self._affines[block], _at(gradients, affine.weight)
            held = products.backward(self._routine, x, dz, dweight, dx, self._needs_gradients)
            self._pinned.update(held)
            if dz is not dy:
                self._release(dz, width)
        elif step.dx:
            self._matrices[step.dx] = dz

    def _update(self, step: steps.Update) -> None:
        """Each part updates its own rows of each weight, and the last one all the vectors."""
        routine, buffers, network = self._routine, self._buffers, self._network
        routine.resume()
        if step.clip or not all(affine.by_rows for affine in self._affines.values()):
            routine.barrier()
        squares = DoubleMatrix(0, 0)
        if step.clip:
            (squares,) = self._space.doubles_per_part(1, 1)
            record = update.Squares(address(buffers.gradients), squares)
            routine.add(update.sum_squares, record, network.size // ALIGNMENT)
            routine.barrier()
        stretches = [(b.affine.weight, self._affines.get(b)) for b in network.blocks if b.affine]
        vectors = Slot(network.decayed, 1, network.size - network.decayed)
        arrays = (buffers.parameters, *buffers.moments, None, None)[:3]
        for slot, affine in [*stretches, (vectors, None)]:
            gradient = _at(buffers.gradients, slot), 0, 1
            if affine and affine.slices:
                gradient = affine.slices.first.data, affine.slices.spacing, affine.slices.cuts
            travels = self._parts > 1 and not (affine and affine.resident)
            state = (_at(array, slot) for array in arrays)
            apply = update.Apply(
                *state, *gradient, slot.pitch, slot is not vectors, travels, squares
            )
            routine.add(update.update(step.rule), apply, slot.rows)


def _at(buffer: Array | None, slot: Slot | None) -> int:
    """The address of a slot in a flat buffer, or 0 if either is absent."""
    return 0 if buffer is None or slot is None else address(buffer) + slot.offset * buffer.itemsize
