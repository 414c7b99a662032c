"""The schedule that runs any plan: a product or a trip over memory for each of its operations."""

import contextlib
import itertools
from typing import Any

import numpy as np

from fastnn.cuda.kernels import (
    addition,
    gather,
    gemm,
    losses,
    polynomials,
    rescale,
    row_formulas,
    walk,
)
from fastnn.cuda.kernels.down_columns import Summer
from fastnn.cuda.kernels.gemm import Epilogue, Form, Operand, Output
from fastnn.cuda.kernels.matrices import ABSENT, address_of, below, flat, shape_of, within
from fastnn.cuda.kernels.norms import neurons
from fastnn.cuda.kernels.norms.weight_norm import Weights
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.kernels.within_block import power_of_two
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.schedule import matrices, norms, order
from fastnn.cuda.schedule.learning import Learner
from fastnn.cuda.schedule.lookups import Lookups
from fastnn.cuda.schedule.pointwise import Pointwise, StepContext
from fastnn.plan import operations as op
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.lookups import Gather, Scatter
from fastnn.plan.operations import Fused, Operation, Tensor
from fastnn.plan.parameters import Slot, padded
from fastnn.plan.passes import Plan

_LONGEST_WINDOW = 16
_WINDOW_OPERATIONS = 512  # longer graphs only take longer to capture
_LOADED_VALUES = 1 << 25  # in a window's batches together
_BIAS_LANE = 2

Matrices = dict[Tensor, Operand]


class GeneralSchedule:
    """A window of up to `window` steps loads all its batches at once, and then runs them in turn.

    Nothing waits for a parameter's gradient until the update, so those that are too little work to
    fill the card run on branches of the graph.
    """

    def __init__(
        self,
        card: Card,
        plan: Plan,
        buffers: Buffers,
        rows: int,
        longest_window: int = _LONGEST_WINDOW,
    ) -> None:
        device, network = card.device, plan.network
        self._device, self._buffers, self._early = device, buffers, order.updated_early(plan, rows)
        form = self._form = matrices.product_form(device, buffers.precision, plan, rows)
        plan = self.plan = order.arranged(plan, self._early, bool(form.planes))
        loaded = rows * sum(padded(load.out.width) for load in plan.every(op.Load))
        steps = min(
            _LOADED_VALUES // max(loaded, 1), _WINDOW_OPERATIONS // (len(plan.operations) or 1)
        )
        steps = min(steps, longest_window) if len(plan.stages) == 1 and not plan.ranks else 1
        self.window = max(power_of_two(steps + 1) // 2, 1)

        self._matrices = matrices.allocate(device, plan, form, rows, self.window)
        form = form if plan.every(op.Product) else Form(form.real, 0)
        self._weights = Weights(device, network, buffers, form)
        self._last_gradients = {each.affine.weight: each for each in plan.every(op.WeightGradient)}
        self._lanes = dict(zip(self._last_gradients, itertools.cycle(range(_BIAS_LANE))))
        loads = {load.out for load in plan.every(op.Load)}
        self._norms: dict[tuple[Tensor, object], norms.Normalizer] = {}
        self._lookups = network.table and Lookups(card, plan, buffers, network.table, rows)
        self._constants: dict[object, Any] = {}
        for operation in plan.operations:
            match operation.parts:
                case op.Normalize() as norm, *then:
                    neuron = next((getattr(each, "neuron", None) for each in then), None)
                    launcher = norms.LAUNCHERS[norm.kind](card, buffers, norm, neuron, rows)
                    self._norms[norm.x, norm.norm] = launcher
                case (op.AllReduce(),):
                    self._staging = device.pinned(network.size, buffers.parameters.dtype)
                case (op.Rescale(constants=constants),):
                    self._constants[operation] = rescale.table(card, constants)
                case (op.Mix(x, _, matrix),):
                    real = self._matrices[x].form.real
                    key = matrix.ctypes.data, matrix.shape, matrix.strides, real
                    if key not in self._constants:
                        self._constants[key] = rescale.table(card, matrix, real)
                    self._constants[operation] = self._constants[key]
                case (op.Constant(values),):  # this first row, times 0, plus itself
                    self._constants[operation] = rescale.table(card, [values, 0 * values, values])
                case (op.Parameter(slot),):
                    self._constants[operation] = rescale.table(card, np.eye(3)[[1] * slot.width].T)
                case op.Polynomial(), *_:
                    members: Any = operation.parts
                    self._constants[operation] = polynomials.table(
                        card, members, self._matrices, loads
                    )
                case (op.Evaluate() as formula,):
                    arguments = card, formula, self._matrices, loads, rows
                    self._constants[operation] = row_formulas.Evaluator(*arguments)
                case (op.Score(prediction=y, loss=loss),):
                    real = self._matrices[y].form.real
                    self._constants[operation] = losses.constants(card, loss, y.width, real)
                case (op.Update() as update,):
                    others = self._weights.planes, self._early, self._lookups
                    self._learner = Learner(card, buffers, network, update, *others)

    def refresh(self) -> None:
        self._weights.refresh()

    def enqueue(self, stage: int, rows: int, window: Window, all_rows: int = 0) -> None:
        """With other ranks, whose batches together have `all_rows`, it waits for them."""
        if not rows and self._buffers.gradients is not None:
            self._device.zero(self._buffers.gradients.address, self._buffers.gradients.nbytes)
        loads = [each for each in self.plan.stages[stage] if isinstance(each, op.Load)]
        for load in loads:
            gather.gather(self._device, window, load.source, rows, self._matrices[load.out])
        heads = {tensor: matrix.head(rows) for tensor, matrix in self._matrices.items()}
        # Bias gradients are summed on a branch, and so need mailboxes of their own.
        summer, self._bias_summer = Summer(self._device), Summer(self._device)
        for index in range(window.count):
            whole, ranks = max(all_rows, rows), self.plan.ranks
            step = StepContext(window.part(index, 1), summer, whole, ranks, index * rows)
            for operation in self.plan.stages[stage]:
                if rows or self._is_collective(operation):
                    self._launch(operation, heads, step)
            self._device.join()
            for load in loads:
                heads[load.out] = below(heads[load.out])

    def _is_collective(self, operation: Operation) -> bool:
        """Whether it has work to do even when all the rows are other ranks'."""
        for part in operation.parts:
            if isinstance(part, op.Normalize | op.NormGradient):
                return self._norms[part.x, part.norm].measures
        return isinstance(operation, op.AllReduce | op.Update)

    def _launch(self, operation: Operation, m: Matrices, step: StepContext) -> None:
        device, window = self._device, step.window
        match operation:
            case op.Load():
                pass  # with the whole window
            case op.Product():
                self._multiply(operation, None, m, step)
            case Fused(op.Product() as product, op.Activate() | op.Slope() as then):
                self._multiply(product, then, m, step)
            case op.WeightGradient():
                self._learn(operation, m, step)
            case op.Activate(x, out, _, neuron):
                Pointwise(device, neuron).forward(m[x], m[out], step)
            case op.Slope(dy, source, dx, neuron, kept):
                Pointwise(device, neuron, kept).backward(m[dy], m[source], m[dx], step, False)
            case op.Normalize(x, out, norm) | Fused(op.Normalize(x, _, norm), op.Activate(_, out)):
                self._norms[x, norm].forward(m[x], m[out], step)
            case (op.NormGradient(dy=dy) as back) | Fused(op.Slope(dy), op.NormGradient() as back):
                result = m[back.dx] if back.dx else m[dy]._replace(stored=ABSENT)
                self._norms[back.x, back.norm].backward(m[dy], m[back.x], result, step, back.learns)
            case op.Score():
                constants = self._constants[operation]
                losses.score(device, operation, m, constants, step.all_rows, window.results)
            case op.AllReduce():
                self._add_gradients()
            case op.Update():
                device.join()
                self._learner.enqueue(window.batches, window.results, m)
                self._weights.normalize(step.summer)
            case op.Add(a, b, out):
                kernel = addition.add_kernel(m[a].form, m[b].form, m[out].form)
                walk.launch(device, kernel, shape_of(m[a]), m[a].stored, m[b].stored, m[out].stored)
            case op.Rescale(x, out):
                rescale.scale(device, m[x], self._constants[operation], m[out])
            case op.Mix(x, out):
                self._emit(m[x], self._constants[operation], m[out])
            case op.Constant(_, out):
                rescale.repeat(device, terms := self._constants[operation], terms, m[out])
            case op.Parameter(slot, out):
                row = within(flat(self._buffers.parameters), slot)
                rescale.repeat(device, row, self._constants[operation], m[out])
            case op.ParameterGradient(dy, slot):
                self._sum_columns(m[dy], slot)
            case Gather() if self._lookups:
                self._lookups.gather(operation, m)
            case Scatter() if self._lookups:
                self._lookups.scatter(operation, m)
            case op.Derive():
                polynomials.derive(device, operation, m)
            case op.Polynomials((first, *_)):
                words = self._constants[operation]
                polynomials.add_up(device, self._form, words, m[first.out], step.skipped)
            case op.Evaluate(operands, results):
                rows = m[(operands + results)[0]].rows
                self._constants[operation].launch(rows, step.all_rows, step.skipped, window.results)
            case op.Store(x, column, stride):
                gather.scatter(device, window, m[x], column, stride)
            case _:
                raise TypeError(f"the GPU has no kernel for {operation}")

    def _add_gradients(self) -> None:
        gradients, staging = self._buffers.gradients, self._staging
        assert gradients is not None and self.plan.ranks
        self._device.copy(staging.ctypes.data, gradients.address, staging.nbytes)
        self._device.synchronize()
        self.plan.ranks.add_gradients(self.plan.network, staging)
        self._device.copy(gradients.address, staging.ctypes.data, staging.nbytes)

    def _emit(
        self, a: Operand, b: Operand, out: Operand, epilogue: Epilogue | None = None, to: Any = None
    ) -> None:
        epilogue, to = epilogue or gemm.store(out.form), to or Output(out.stored, 0)
        gemm.multiply(self._device, a, b, epilogue, to, room=out.form.whole_sectors(out.columns))

    def _multiply(
        self,
        product: op.Product,
        then: op.Activate | op.Slope | None,
        m: Matrices,
        step: StepContext,
    ) -> None:
        x = m[product.x]
        weight = self._weights.of(product.affine)
        out = m[(then or product).writes[0]]
        slot = None if product.transposed else product.affine.bias
        bias = address_of(self._buffers.parameters, slot)
        weight, output = weight.T if product.transposed else weight, Output(out.stored, bias)
        if then is None:
            self._emit(x, weight, out, to=output)
            return
        if isinstance(then, op.Slope):
            pointwise, kept = Pointwise(self._device, then.neuron, then.kept), m[then.source]
        else:
            pointwise = Pointwise(self._device, then.neuron)
            kept = m[then.slope] if then.slope else Operand(Form(x.form.real, 0), ABSENT, 0, 0)
        variant, transform = pointwise.describe(kept, step)
        make = neurons.backward_epilogue if product.transposed else neurons.forward_epilogue
        self._emit(x, weight, out, make(variant, out.form), neurons.Fused(transform, output))

    def _learn(self, operation: op.WeightGradient, m: Matrices, step: StepContext) -> None:
        affine, x, dy = operation.affine, m[operation.x], m[operation.dy]
        device, gradients = self._device, self._buffers.gradients
        assert gradients is not None
        if affine.bias:
            self._sum_columns(dy, affine.bias)
        if affine.weight in self._early:
            updater, window = self._learner.plain, step.window
            updater.learn(affine.weight, x, dy, window.batches, window.results)
            return
        dw = within(flat(gradients), affine.weight)
        stays = order.fills_card(affine) or affine.magnitude
        with contextlib.nullcontext() if stays else device.branch(self._lanes[affine.weight]):
            self._emit(x.T, dy, dw, gemm.accumulate(dw.form.real) if operation.adds else None)
        if affine.magnitude and operation is self._last_gradients[affine.weight]:
            self._weights.normalize_backward(step.summer, affine, dw)

    def _sum_columns(self, dy: Operand, slot: Slot) -> None:
        kernel, total = (
            addition.column_sums_kernel(dy.form, 4),
            address_of(self._buffers.gradients, slot),
        )
        with self._device.branch(_BIAS_LANE):
            self._bias_summer.launch(kernel, shape_of(dy), dy.stored, total, for_all=False)
