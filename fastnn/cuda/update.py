"""The optimizer's step over the flat buffers. It also writes the products' copy of the weights."""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastnn.cuda import gemm, ptx, reductions, table
from fastnn.cuda.gemm import Form, Stored
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.toolchain import cuda, device_function, pointer, tabulated, unroll
from fastnn.formulas.optimizers import Rule, clip_factor
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Network
from fastnn.plan.steps import Update

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 64  # many more than fit, so that all multiprocessors finish together


class _State(NamedTuple):
    """The addresses of the flat buffers."""

    parameters: int
    gradients: int
    first: int
    second: int
    weights: Stored  # the products' copy of `[0, decayed)`, as one row
    decayed: int
    size: int


@functools.cache
def squares_kernel(real: type) -> Kernel:
    load, size = ptx.loader(real, 4), np.dtype(real).itemsize
    block_sum = reductions.across(reductions.plus, np.float64, _THREADS)

    @kernel(threads=_THREADS, overlaps=True)
    def sum_squares(gradients: int, count: int, squares: int) -> None:
        i, total = 4 * (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x), 0.0
        ptx.await_predecessor()
        while i < count:
            values = load(gradients + i * size)
            for j in unroll(4):
                total += np.float64(values[j]) * np.float64(values[j])
            i += 4 * _THREADS * cuda.gridDim.x
        total = block_sum(total, _THREADS)
        if cuda.threadIdx.x == 0:
            pointer(squares, np.float64)[cuda.blockIdx.x] = total

    return sum_squares


@functools.cache
def update_kernel(rule: Rule, form: Form) -> Kernel:
    (apply, moments), (real, planes) = rule, form
    load, store, size = ptx.loader(real, 4), ptx.storer(real, 4), np.dtype(real).itemsize
    write, total = gemm.writer(form, 4), reductions.total_of(_THREADS)

    def apply_one(j: int, args: Any) -> Any:
        parameter, gradient, first, second, factor, decays, coefficients = args
        return apply(parameter[j], factor * gradient[j], first[j], second[j], decays, coefficients)

    apply_all, field = tabulated(4, apply_one), tabulated(4, lambda j, args: args[0][j][args[1]])

    @device_function
    def update_four(state: _State, i: int, factor: Any, coefficients: Any) -> Any:
        """Returns 0 if all that it stored is finite, and otherwise NaN."""
        offset, zero = i * size, real(0)
        parameter, gradient = load(state.parameters + offset), load(state.gradients + offset)
        first = load(state.first + offset) if moments > 0 else (zero, zero, zero, zero)
        second = load(state.second + offset) if moments > 1 else (zero, zero, zero, zero)
        decays = real(1) if i < state.decayed else zero
        new = apply_all((parameter, gradient, first, second, factor, decays, coefficients))
        store(state.parameters + offset, field((new, 0)))
        if moments > 0:
            store(state.first + offset, field((new, 1)))
        if moments > 1:
            store(state.second + offset, field((new, 2)))
        if planes > 0 and i < state.decayed:
            write(state.weights, 0, i, field((new, 0)))
        check = zero
        for j in unroll(4):
            for k in unroll(1 + moments):
                check += zero * new[j][k]
        return check

    @kernel(threads=_THREADS, overlaps=True, quick_division=True)
    def update(state: _State, squares: int, parts: int, batch: int, result: int) -> None:
        """With `parts`, that many sums of the gradients' `squares` decide the clipping."""
        i = 4 * (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x)
        factor, check = real(1), real(0)
        ptx.await_predecessor()
        coefficients = table.coefficients_of(batch, factor)
        if parts:
            factor = real(clip_factor(total(squares, parts), table.clip_norm_of(batch)))
        while i < state.size:
            check += update_four(state, i, factor, coefficients)
            i += 4 * _THREADS * cuda.gridDim.x
        if check != real(0):
            table.flag_not_finite(result)

    return update


class Updater:
    """Applies an `Update` to a model's buffers, and keeps `weights` in `form` equal to them."""

    def __init__(
        self,
        backend: "CudaBackend",
        network: Network,
        buffers: Buffers,
        update: Update,
        weights: gemm.Operand | None = None,
    ) -> None:
        self._device, self._real = backend.device, buffers.parameters.dtype.type
        self._kernel = update_kernel(update.rule, weights.form if weights else Form(self._real, 0))
        arrays = buffers.parameters, buffers.gradients, *buffers.moments, None, None
        parameters, gradients, first, second = (0 if a is None else a.address for a in arrays[:4])
        stored = weights.stored if weights else Stored(0, 0, 0)
        self._state = _State(
            parameters, gradients, first, second, stored, network.decayed, network.size
        )
        self._parts = self._blocks(4) if update.clip else 0
        self._squares = self._device.allocate(8 * self._parts)

    def enqueue(self, batch: int, result: int) -> None:
        """Queues one update, by the batch record and into the result slots at these addresses."""
        squares = self._squares.address
        if self._parts:
            arguments = self._state.gradients, self._state.size, squares
            self._device.launch(squares_kernel(self._real), self._parts, *arguments)
        blocks = self._blocks(_BLOCKS_PER_PROCESSOR)
        self._device.launch(self._kernel, blocks, self._state, squares, self._parts, batch, result)

    def _blocks(self, per_processor: int) -> int:
        return min(-(-self._state.size // (4 * _THREADS)), per_processor * self._device.processors)
