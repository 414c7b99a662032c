"""The optimizer's step over the flat buffers. It also writes the products' copy of the weights."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, pointer, unroll
from fastnn.cuda.kernels import gemm, table, within_block
from fastnn.cuda.kernels.gemm import Epilogue, Form, Operand, Stored
from fastnn.cuda.kernels.learning import Flat, learner
from fastnn.cuda.kernels.matrices import ABSENT
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.optimizers import Rule, clip_factor
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Update
from fastnn.plan.parameters import Slot, decay_end, stretches

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 64  # many more than fit, so that all multiprocessors finish together


class _Addresses(NamedTuple):
    """The addresses that one update works on."""

    flat: Flat
    weights: Stored  # the products' copy of the decayed parameters, as one row
    batch: int
    result: int


class _WeightAddresses(NamedTuple):
    step: _Addresses
    offset: int  # of the weight in the flat buffers
    pitch: int


@functools.cache
def squares_kernel(real: type) -> Kernel:
    load, size = ptx.loader(real, 4), np.dtype(real).itemsize
    block_sum = within_block.across(within_block.plus, np.float64, _THREADS)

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
    (real, planes), size = form, np.dtype(form.real).itemsize
    (fetch, apply), load, write = learner(rule, real), ptx.loader(real, 4), gemm.writer(form, 4)
    total, scaled = within_block.total_of(_THREADS), tabulated(4, lambda j, a: a[0][j] * a[1])

    @kernel(threads=_THREADS, overlaps=True, quick_division=True)
    def update(
        step: _Addresses, start: int, stop: int, decayed: int, squares: int, parts: int
    ) -> None:
        """With `parts`, that many sums of the gradients' `squares` decide the clipping."""
        (flat, weights, batch, result), factor = step, real(1)
        i = start + 4 * (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x)
        ptx.await_predecessor()
        coefficients = table.coefficients_of(batch, factor)
        if parts:
            factor = real(clip_factor(total(squares, parts), table.clip_norm_of(batch)))
        while i < stop:
            state, gradient = fetch(flat, i), scaled((load(flat.gradients + i * size), factor))
            new = apply(flat, i, state, gradient, i < decayed, coefficients, result)
            if planes > 0 and i < decayed:
                write(weights, 0, i, new)
            i += 4 * _THREADS * cuda.gridDim.x

    return update


@functools.cache
def update_epilogue(rule: Rule, form: Form) -> Epilogue:
    """From the product that gives a weight's gradient to the new weight."""
    (real, planes), write = form, gemm.writer(form, 4)
    fetch_state, apply = learner(rule, real)

    @device_function
    def fetch(at: _WeightAddresses, row: int, column: int) -> Any:
        return fetch_state(at.step.flat, at.offset + row * at.pitch + column)

    @device_function
    def emit(at: _WeightAddresses, state: Any, row: int, column: int, gradient: Any) -> None:
        (flat, weights, batch, result), i = at.step, at.offset + row * at.pitch + column
        new = apply(flat, i, state, gradient, True, table.coefficients_of(batch, real(0)), result)
        if planes > 0:
            write(weights, 0, i, new)

    return Epilogue(_WeightAddresses, fetch, emit)


class Updater:
    """Applies an `Update` to a model's buffers, and keeps `weights` in `form` equal to them.

    `enqueue` leaves out the `early` weights, which each need a call to `learn`.
    """

    def __init__(
        self,
        device: Device,
        buffers: Buffers,
        update: Update,
        weights: Operand | None = None,
        early: Collection[Slot] = (),
    ) -> None:
        self._device, self._size, self._rule = device, buffers.parameters.size, update.kind.rule
        self._form = weights.form if weights else Form(buffers.parameters.dtype.type, 0)
        self._buffers = Flat.of(buffers), weights.stored if weights else ABSENT
        self._stretches = stretches(slot for slot, _ in update.segments if slot not in early)
        self._decayed = decay_end(update.segments)
        self._parts = self._blocks(self._size, 4) if update.kind.clip else 0
        self._squares = device.allocate(8 * self._parts)

    def learn(self, weight: Slot, x: Operand, dz: Operand, batch: int, result: int) -> None:
        """Queues the update of one weight by the gradient `x.T @ dz`, which is never stored."""
        arguments = _WeightAddresses(
            _Addresses(*self._buffers, batch, result), weight.offset, weight.pitch
        )
        epilogue = update_epilogue(self._rule, self._form)
        room = self._form.whole_sectors(weight.width)
        gemm.multiply(self._device, x.T, dz, epilogue, arguments, room=room)

    def enqueue(self, batch: int, result: int) -> None:
        """Queues one update, by the batch record and into the result slots at these addresses."""
        step, squares = _Addresses(*self._buffers, batch, result), self._squares.address
        if self._parts:
            arguments = step.flat.gradients, self._size, squares
            self._device.launch(squares_kernel(self._form.real), self._parts, *arguments)
        chosen, rest = update_kernel(self._rule, self._form), (self._decayed, squares)
        for start, _, size in self._stretches:
            blocks = self._blocks(size, _BLOCKS_PER_PROCESSOR)
            self._device.launch(chosen, blocks, step, start, start + size, *rest, self._parts)

    def _blocks(self, size: int, per_processor: int) -> int:
        return min(-(-size // (4 * _THREADS)), per_processor * self._device.processors)
