"""The schedule that runs any plan: a product or a pass over memory for each of its operations."""

import contextlib
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple, assert_never

from fastnn.cuda.kernels import addition, gather, gemm, losses, rescale, walk
from fastnn.cuda.kernels.down_columns import Summer
from fastnn.cuda.kernels.gemm import Epilogue, Form, Operand, Output
from fastnn.cuda.kernels.matrices import ABSENT, address_of, below, flat, shape_of, within
from fastnn.cuda.kernels.norms import neurons
from fastnn.cuda.kernels.norms.row_norm import RowNormalizer
from fastnn.cuda.kernels.norms.weight_norm import Weights
from fastnn.cuda.kernels.norms.whitening import Whitener
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.kernels.update import Updater
from fastnn.cuda.kernels.within_block import power_of_two
from fastnn.cuda.schedule import matrices, operations
from fastnn.cuda.schedule.norms import EpilogueFinisher, Finisher, Turn, finisher
from fastnn.cuda.schedule.operations import (
    Finish,
    FinishBackward,
    Learn,
    Mix,
    Normalize,
    NormalizeBackward,
    Operation,
    Project,
    Scale,
)
from fastnn.plan.backend import Buffers
from fastnn.plan.network import RowNorm, padded
from fastnn.plan.steps import (
    Add,
    AllReduce,
    Forward,
    Load,
    Plan,
    Score,
    Seed,
    Store,
    Tensor,
    Update,
)

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_LONGEST_WINDOW = 16
_WINDOW_OPERATIONS = 512  # longer graphs only take longer to capture
_LOADED_VALUES = 1 << 25  # in a window's batches together
_BIAS_LANE = 2


class _Step(NamedTuple):
    """One step of a window."""

    matrices: dict[Tensor, Operand]
    window: Window  # of this step alone
    turn: Turn
    bias_summer: Summer  # it works on a branch, and so needs mailboxes of its own


class GeneralSchedule:
    """A window of up to `window` steps loads all its batches at once, and then runs them in turn.

    Nothing waits for a parameter's gradient until the update, so those that are too little work to
    fill the card run on branches of the graph.
    """

    def __init__(self, backend: "CudaBackend", plan: Plan, buffers: Buffers, rows: int) -> None:
        device = self._device = backend.device
        self._buffers, self._passes = buffers, operations.expand(plan, rows)
        self._network, self._peers = plan.network, plan.peers
        everything = [operation for part in self._passes for operation in part]
        loaded = rows * sum(padded(op.out.width) for op in everything if isinstance(op, Load))
        steps = min(_LOADED_VALUES // max(loaded, 1), _WINDOW_OPERATIONS // len(everything))
        steps = min(steps, _LONGEST_WINDOW) if len(plan.passes) == 1 and not plan.peers else 1
        self.window = max(power_of_two(steps + 1) // 2, 1)

        form = matrices.product_form(device, buffers.precision, everything, rows)
        self._matrices = matrices.allocate(device, everything, form, rows, self.window)
        multiplies = any(isinstance(operation, Project) for operation in everything)
        network = self._network
        self._weights = Weights(
            device, network, buffers, form if multiplies else Form(form.real, 0)
        )
        self._lanes = itertools.cycle(range(_BIAS_LANE))  # for weight gradients
        self._finishers: dict[Forward, Finisher] = {}
        self._normalizers: dict[Forward, RowNormalizer | Whitener] = {}
        self._constants: dict[Operation, Any] = {}
        for operation in everything:
            match operation:
                case Project(then=Finish(forward)):
                    self._finishers[forward] = EpilogueFinisher(backend, buffers, forward)
                case Finish(forward):
                    self._finishers[forward] = finisher(backend, buffers, forward, rows)
                case Normalize(forward) if isinstance(forward.block.norm, RowNorm):
                    self._normalizers[forward] = RowNormalizer(backend, buffers, forward, rows)
                case Normalize(forward):
                    self._normalizers[forward] = Whitener(
                        backend, buffers, forward, rows, plan.peers
                    )
                case AllReduce():
                    self._staging = device.pinned(network.size, buffers.parameters.dtype)
                case Scale(constants=constants) | Mix(constants=constants):
                    self._constants[operation] = rescale.table(backend, constants)
                case Score(loss, prediction):
                    width, dtype = prediction.width, self._matrices[prediction].form.real
                    self._constants[operation] = losses.constants(backend, loss, width, dtype)
                case Update():
                    learns = (op for op in everything if isinstance(op, Learn))
                    early = [learn.affine.weight for learn in learns if learn.updates]
                    planes = self._weights.planes
                    self._updater = Updater(backend, network, buffers, operation, planes, early)

    def refresh(self) -> None:
        self._weights.refresh()

    def enqueue(self, part: int, rows: int, window: Window, all_rows: int = 0) -> None:
        """With peers, whose batches together have `all_rows`, it waits and cannot be captured."""
        if not rows and self._buffers.gradients is not None:
            self._device.zero(self._buffers.gradients.address, self._buffers.gradients.nbytes)
        loads = [operation for operation in self._passes[part] if isinstance(operation, Load)]
        for load in loads:
            gather.gather(self._device, window, load.source, rows, self._matrices[load.out])
        matrices = {tensor: matrix.head(rows) for tensor, matrix in self._matrices.items()}
        summer, bias_summer = Summer(self._device), Summer(self._device)
        for index in range(window.count):
            turn = Turn(window.batch(index), summer, max(all_rows, rows), self._peers)
            step = _Step(matrices, window.part(index, 1), turn, bias_summer)
            for operation in self._passes[part]:
                if rows or self._is_collective(operation):
                    self._launch(operation, step)
            self._device.join()
            for load in loads:
                matrices[load.out] = below(matrices[load.out])

    def _is_collective(self, operation: Operation) -> bool:
        """Whether it has work to do even when all the rows are the peers'."""
        if isinstance(operation, Finish | FinishBackward):
            return self._finishers[operation.forward].measures
        if isinstance(operation, Normalize | NormalizeBackward):
            return isinstance(self._normalizers[operation.forward], Whitener)
        return isinstance(operation, AllReduce | Update)

    def _launch(self, operation: Operation, step: _Step) -> None:
        device, (matrices, window, turn, _) = self._device, step
        match operation:
            case Load():
                pass  # with the whole window
            case Project():
                self._project(operation, step)
            case Learn():
                self._learn(operation, step)
            case Finish(forward, z):
                self._finishers[forward].forward(matrices[z], matrices[forward.y], turn)
            case FinishBackward(forward, z, dy, dz, learns):
                result = matrices[dz] if dz else matrices[dy]._replace(stored=ABSENT)
                self._finishers[forward].backward(matrices[dy], matrices[z], result, turn, learns)
            case Normalize(forward, z, out):
                self._normalizers[forward].forward(matrices[z], matrices[out])
            case NormalizeBackward(forward, z, dy, dz, learns):
                norm = self._normalizers[forward]
                arguments = matrices[dy], matrices[z], matrices[dz] if dz else None, learns
                if isinstance(norm, Whitener):
                    norm.backward(*arguments, turn.all_rows)
                else:
                    norm.backward(*arguments)
            case Score():
                constants = self._constants[operation]
                losses.score(device, operation, matrices, constants, turn.all_rows, window.results)
            case AllReduce():
                self._add_gradients()
            case Update():
                device.join()
                self._updater.enqueue(window.batches, window.results)
                self._weights.normalize(turn.summer)
            case Add(a, b, out):
                three = matrices[a], matrices[b], matrices[out]
                kernel = addition.add_kernel(*(matrix.form for matrix in three))
                walk.launch(device, kernel, shape_of(three[0]), *(m.stored for m in three))
            case Scale(x, out):
                rescale.scale(device, matrices[x], self._constants[operation], matrices[out])
            case Mix(x, out):
                self._multiply(matrices[x], self._constants[operation], matrices[out])
            case Seed(column, out):
                rescale.seed(device, column, matrices[out])
            case Store(x, column, stride):
                gather.scatter(device, window, matrices[x], column, stride)
            case _:
                assert_never(operation)

    def _add_gradients(self) -> None:
        gradients, staging = self._buffers.gradients, self._staging
        assert gradients is not None and self._peers
        self._device.copy(staging.ctypes.data, gradients.address, staging.nbytes)
        self._device.synchronize()
        self._peers.add_gradients(self._network, staging)
        self._device.copy(gradients.address, staging.ctypes.data, staging.nbytes)

    def _multiply(self, a: Operand, b: Operand, out: Operand, bias: int = 0) -> None:
        self._emit(a, b, out, gemm.store(out.form), Output(out.stored, bias))

    def _emit(self, a: Operand, b: Operand, out: Operand, epilogue: Epilogue, to: Any) -> None:
        gemm.multiply(self._device, a, b, epilogue, to, room=out.form.whole_sectors(out.columns))

    def _project(self, operation: Project, step: _Step) -> None:
        affine, then, matrices = operation.affine, operation.then, step.matrices
        x, weight = matrices[operation.x], self._weights.of(affine)
        weight = weight.T if operation.back else weight
        bias = 0 if operation.back else address_of(self._buffers.parameters, affine.bias)
        out = matrices[operations.traffic(operation)[1][-1]]
        if then is None:
            self._multiply(x, weight, out, bias)
            return
        unkept = Operand(Form(x.form.real, 0), ABSENT, 0, 0)  # inference has no use for z
        z, finisher = matrices.get(then.z, unkept), self._finishers[then.forward]
        if operation.back:
            variant, transform = finisher.describe_backward(z, step.turn)
            epilogue = neurons.backward_epilogue(variant, out.form)
        else:
            variant, transform = finisher.describe(z, step.turn)
            epilogue = neurons.forward_epilogue(variant, out.form)
        self._emit(x, weight, out, epilogue, neurons.Fused(transform, Output(out.stored, bias)))

    def _learn(self, operation: Learn, step: _Step) -> None:
        affine, x, dz = operation.affine, step.matrices[operation.x], step.matrices[operation.dz]
        device, gradients = self._device, self._buffers.gradients
        assert gradients is not None
        if affine.bias:
            kernel, dbias = (
                addition.column_sums_kernel(dz.form, 4),
                address_of(gradients, affine.bias),
            )
            with device.branch(_BIAS_LANE):
                step.bias_summer.launch(kernel, shape_of(dz), dz.stored, dbias, for_all=False)
        if operation.updates:
            self._updater.learn(affine.weight, x, dz, step.window.batches, step.window.results)
            return
        dw = within(flat(gradients), affine.weight)
        stays = operations.fills_card(operation) or affine.magnitude
        with contextlib.nullcontext() if stays else device.branch(next(self._lanes)):
            self._multiply(x.T, dz, dw)
        if affine.magnitude:
            self._weights.normalize_backward(step.turn.summer, affine, dw)
