"""The schedule that runs any plan: a product or a pass over memory for each of its operations."""

import contextlib
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastnn.cuda import gather, gemm, losses, operations, pointwise, sums, transforms, walk
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.gemm import Form, Operand, Output, Stored
from fastnn.cuda.operations import Finish, FinishBackward, Learn, Operation, Project, Retire
from fastnn.cuda.pointwise import Dropout, Fused, Norm, Transform, Variant
from fastnn.cuda.reductions import power_of_two
from fastnn.cuda.table import Window
from fastnn.cuda.transforms import Gradients, Tracked
from fastnn.cuda.update import Updater
from fastnn.formulas.random import drop_threshold
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Affine, Slot, padded
from fastnn.plan.steps import Add, Forward, Load, Plan, Score, Statistics, Store, Tensor, Update

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_LONGEST_WINDOW = 16  # steps of some tens of kernels: longer graphs only take longer to capture
_LOADED_VALUES = 1 << 23  # in a window's batches together
_LARGE_WEIGHT = 1 << 21  # values, from which an update is worth hiding behind the next products
_ABSENT = Stored(0, 0, 0)


class _Step(NamedTuple):
    """One step of a window."""

    matrices: dict[Tensor, Operand]
    window: Window  # of this step alone
    updated: list[range]  # the parameters whose update is already queued


class GeneralSchedule:
    """A window of up to `window` steps loads all its batches at once, and then runs them in turn.

    The gradients of small weights are too little work to fill the card, so they run on a branch of
    the graph. Large ones fill it, and there the branch takes their update, which needs only memory.
    """

    def __init__(self, backend: "CudaBackend", plan: Plan, buffers: Buffers, rows: int) -> None:
        device = self._device = backend.device
        self._network, self._buffers = plan.network, buffers
        self._form = gemm.form(device, buffers.precision)
        self._passes = operations.expand(plan)
        everything = [operation for part in self._passes for operation in part]

        loaded = rows * sum(padded(op.out.width) for op in everything if isinstance(op, Load))
        fitting = power_of_two(_LOADED_VALUES // max(loaded, 1) + 1) // 2
        self.window = min(max(fitting, 1), _LONGEST_WINDOW) if len(plan.passes) == 1 else 1
        forms = operations.choose_forms(everything, self._form)
        self._matrices = operations.allocate(device, everything, forms, rows, self.window)
        self._measured = backend.empty(buffers.statistics.shape, np.dtype(np.float64))

        self._planes = None  # the weights as the products read them, laid out like the parameters
        if self._form.planes and any(isinstance(op, Project) for op in everything):
            self._planes = Operand.allocate(device, self._form, 1, plan.network.decayed)
        self._updater, self._updates_early = None, False
        for operation in everything:
            if isinstance(operation, Score):
                width, dtype = operation.prediction.width, buffers.parameters.dtype
                self._constants = losses.constants(backend, operation.loss, width, dtype)
            elif isinstance(operation, Update):
                self._updater = Updater(backend, plan.network, buffers, operation, self._planes)
                self._updates_early = not operation.clip

    def refresh(self) -> None:
        if self._planes:
            weights = self._buffers.parameters[: self._network.decayed].reshape(1, -1)
            gemm.convert(self._device, (weights, self._planes))

    def enqueue(self, part: int, rows: int, window: Window) -> None:
        loads = [operation for operation in self._passes[part] if isinstance(operation, Load)]
        for load in loads:
            gather.gather(self._device, window, load.source, rows, self._matrices[load.out])
        matrices = {tensor: matrix.head(rows) for tensor, matrix in self._matrices.items()}
        for index in range(window.count):
            step = _Step(matrices, window.part(index, 1), [])
            for operation in self._passes[part]:
                self._launch(operation, step)
            self._device.join()
            for load in loads:
                matrices[load.out] = _below(matrices[load.out])

    def _launch(self, operation: Operation, step: _Step) -> None:
        device, matrices = self._device, step.matrices
        match operation:
            case Project():
                self._project(operation, step)
            case Finish():
                self._finish(operation, step)
            case FinishBackward():
                self._finish_backward(operation, step)
            case Learn(affine, x, dz):
                self._learn(affine, matrices[x], matrices[dz])
            case Retire(affine) if self._updates_early and _is_large(affine):
                span = range(affine.weight.offset, affine.weight.offset + affine.weight.size)
                step.updated.append(span)
                with device.branch():
                    self._update(step, span, quiet=True)
            case Update():
                self._update_the_rest(step)
            case Score():
                losses.score(device, operation, matrices, self._constants, step.window.results)
            case Add(a, b, out):
                three = matrices[a], matrices[b], matrices[out]
                kernel = sums.add_kernel(*(matrix.form for matrix in three))
                walk.launch(device, kernel, _shape(three[0]), *(matrix.stored for matrix in three))
            case Store(x):
                gather.scatter(device, step.window, matrices[x].rows, matrices[x])

    def _project(self, operation: Project, step: _Step) -> None:
        (affine, back, x, result, then), matrices = operation, step.matrices
        parameters, plain = self._buffers.parameters, Form(self._form.real, 0)
        flat = self._planes.stored if self._planes else Stored(parameters.address, 0, 0)
        weight, bias = _within(flat, self._form, affine.weight), _at(parameters, affine.bias)
        factors = matrices[x], weight.T if back else weight
        if then is None:
            out = matrices[result]
            epilogue, arguments = gemm.store(out.form), Output(out.stored, 0 if back else bias)
            gemm.multiply(self._device, *factors, epilogue, arguments)
            return
        out = matrices[then.forward.y if isinstance(then, Finish) else then.dz or result]
        z = matrices.get(then.z) or out._replace(form=plain, stored=_ABSENT)  # inference keeps none
        variant, transform = self._transform(then.forward, z, step)
        fuse = pointwise.backward_epilogue if back else pointwise.forward_epilogue
        fused = Fused(transform, Output(out.stored, bias))
        gemm.multiply(self._device, *factors, fuse(variant, out.form), fused)

    def _learn(self, affine: Affine, x: Operand, dz: Operand) -> None:
        device, gradients = self._device, self._buffers.gradients
        assert gradients is not None
        out = _within(Stored(gradients.address, 0, 0), Form(self._form.real, 0), affine.weight)
        if affine.bias:
            kernel, dbias = sums.column_sums_kernel(dz.form, 4), _at(gradients, affine.bias)
            with device.branch():
                walk.launch_summing(device, kernel, _shape(dz), dz.stored, dbias, revisits=False)
        with contextlib.nullcontext() if _is_large(affine) else device.branch():
            gemm.multiply(device, x.T, dz, gemm.store(out.form), Output(out.stored))

    def _update(self, step: _Step, span: range, quiet: bool = False) -> None:
        assert self._updater
        self._updater.enqueue(step.window.batches, step.window.results, span, quiet)

    def _update_the_rest(self, step: _Step) -> None:
        self._device.join()
        start = 0
        for done in sorted(step.updated, key=lambda span: span.start):
            self._update(step, range(start, done.start))
            start = done.stop
        self._update(step, range(start, self._network.size))

    def _transform(self, forward: Forward, z: Operand, step: _Step) -> tuple[Variant, Transform]:
        block, buffers = forward.block, self._buffers
        activation, norm, dropout = block.activation, Norm(), Dropout()
        if layer := block.norm:
            stored = forward.statistics is Statistics.STORED
            statistics = buffers.statistics if stored else self._measured
            weight, bias = (_at(buffers.parameters, slot) for slot in (layer.weight, layer.bias))
            mean, var = (_at(statistics, slot) for slot in (layer.mean, layer.var))
            norm = Norm(weight, bias, mean, var, layer.eps)
        if block.dropout and forward.training:
            threshold, gain = drop_threshold(block.dropout), 1 / (1 - block.dropout)
            dropout = Dropout(step.window.batches, block.index, threshold, gain)
        evaluate = type(activation).evaluate if activation else pointwise.identity
        transform = Transform(z.stored, activation.parameter if activation else 0.0, norm, dropout)
        return Variant(evaluate, bool(block.norm), z.form, drops=bool(dropout.batch)), transform

    def _finish(self, operation: Finish, step: _Step) -> None:
        forward, z = operation.forward, step.matrices[operation.z]
        y, layer = step.matrices[forward.y], forward.block.norm
        variant, transform = self._transform(forward, z, step)
        launch, tracked = walk.launch, Tracked()
        if layer and forward.statistics is not Statistics.STORED:
            mean, var = (_at(self._buffers.statistics, slot) for slot in (layer.mean, layer.var))
            momentum = layer.momentum if forward.statistics is Statistics.TRACK else 1.0
            launch, tracked = walk.launch_summing, Tracked(mean, var, momentum)
        kernel = transforms.forward_kernel(variant, y.form)
        launch(self._device, kernel, _shape(z), transform, y.stored, tracked)

    def _finish_backward(self, operation: FinishBackward, step: _Step) -> None:
        forward, layer = operation.forward, operation.forward.block.norm
        z, dy = step.matrices[operation.z], step.matrices[operation.dy]
        dz = step.matrices[operation.dz] if operation.dz else dy._replace(stored=_ABSENT)
        variant, transform = self._transform(forward, z, step)
        launch, gradients = walk.launch, Gradients(dy.stored, dz.stored)
        if layer:
            dweight, dbias = (_at(self._buffers.gradients, s) for s in (layer.weight, layer.bias))
            share = 0.0 if forward.statistics is Statistics.STORED else 1 / z.rows
            gradients = Gradients(dy.stored, dz.stored, dweight, dbias, share)
            launch = walk.launch_summing
        kernel = transforms.backward_kernel(variant, dy.form, dz.form)
        launch(self._device, kernel, _shape(z), transform, gradients)


def _is_large(affine: Affine) -> bool:
    return affine.weight.size >= _LARGE_WEIGHT


def _at(buffer: DeviceArray | None, slot: Slot | None) -> int:
    """The address of a slot in a flat buffer, or 0 if either is absent."""
    if buffer is None or slot is None:
        return 0
    return buffer.address + slot.offset * buffer.dtype.itemsize


def _within(flat: Stored, form: Form, slot: Slot) -> Operand:
    """A slot of a flat buffer, as a matrix."""
    address, pitch = flat.address + slot.offset * form.itemsize, slot.pitch * form.itemsize
    return Operand(form, Stored(address, pitch, flat.plane), slot.rows, slot.width)


def _below(matrix: Operand) -> Operand:
    """The matrix of the same shape that follows this one."""
    address, pitch, plane = matrix.stored
    return matrix._replace(stored=Stored(address + matrix.rows * pitch, pitch, plane))


def _shape(matrix: Operand) -> walk.Shape:
    return walk.Shape(matrix.rows, matrix.columns, 1, 4, matrix.form.itemsize)
