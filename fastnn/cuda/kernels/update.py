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
from fastnn.cuda.kernels.gemm.orthogonal import Orthogonalizer
from fastnn.cuda.kernels.learning import Flat, learner
from fastnn.cuda.kernels.matrices import ABSENT
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.optimizers import Rule, at_rate, clip_factor
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Update
from fastnn.plan.parameters import Segment, Slot, decay_end, stretches, stretches_by_rate

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 64  # many more than fit, so that all multiprocessors finish together
_LANES = 3  # branches of the graph, for Muon's weights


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
        step: _Addresses, start: int, stop: int, rate: float, decayed: int, squares: int, parts: int
    ) -> None:
        """With `parts`, that many sums of the gradients' `squares` decide the clipping."""
        (flat, weights, batch, result), factor = step, real(1)
        i = start + 4 * (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x)
        ptx.await_predecessor()
        coefficients = at_rate(table.coefficients_of(batch, factor), real(rate))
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


@functools.cache
def blend_kernel(real: type) -> Kernel:
    load, store, size = ptx.loader(real, 4), ptx.storer(real, 4), np.dtype(real).itemsize

    def blend_one(j: int, args: Any) -> Any:
        other, value, factor, fades = args
        return value[j] + factor * (other[j] - value[j] if fades else other[j])

    blended = tabulated(4, blend_one)

    @kernel(threads=_THREADS)
    def blend(source: int, out: int, count: int, factor: float, fades: int) -> None:
        i = 4 * (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x)
        if i < count:
            pair = load(source + i * size), load(out + i * size)
            store(out + i * size, blended((pair[0], pair[1], real(factor), fades)))

    return blend


def blend(source: DeviceArray, out: DeviceArray, factor: float, fades: bool) -> None:
    """See `Backend.blend`."""
    real: Any = out.dtype.type
    arguments = source.address, out.address, out.size, factor, int(fades)
    out.backend.device.launch(blend_kernel(real), -(-out.size // (4 * _THREADS)), *arguments)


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
        (rule, clip), segments = update.kind, update.segments
        self._device, self._rule, self._muon = device, rule._replace(muon=None), rule.muon
        self._form = weights.form if weights else Form(buffers.parameters.dtype.type, 0)
        self._buffers = Flat.of(buffers), weights.stored if weights else ABSENT
        plain = [each for each in segments if not (each.orthogonal or each.slot in early)]
        self._stretches, self._decayed = stretches_by_rate(plain), decay_end(segments)
        clipped = stretches(each.slot for each in segments if clip)
        self._clipped = {slot: self._blocks(slot.size, 4) for slot in clipped}
        self._squares = device.allocate(8 * sum(self._clipped.values()))
        form = gemm.form(device, buffers.precision)
        self._orthogonal = {
            each: Orthogonalizer(device, form, each.slot, muon, self._blocks(each.slot.size, 4))
            for each in segments
            if (muon := rule.muon) and each.orthogonal
        }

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
        step, parts = _Addresses(*self._buffers, batch, result), 0
        for slot, blocks in self._clipped.items():
            gradients = step.flat.gradients + slot.offset * np.dtype(self._form.real).itemsize
            self._sum_squares(gradients, slot.size, self._squares.address + 8 * parts, blocks)
            parts += blocks
        for i, (segment, matrix) in enumerate(self._orthogonal.items()):
            with self._device.branch(i % _LANES):
                self._take_muon_step(step, segment, matrix, parts)
        for slot, rate in self._stretches:
            self._apply(self._rule, self._form, step, slot, rate, parts)
        if self._orthogonal:
            self._device.join()

    def _take_muon_step(
        self, step: _Addresses, segment: Segment, matrix: Orthogonalizer, parts: int
    ) -> None:
        assert self._muon
        slot, plain = segment.slot, Form(self._form.real, 0)
        shifted = matrix.address - slot.offset * plain.itemsize  # as if it were in a flat buffer
        before = step._replace(flat=step.flat._replace(parameters=shifted))
        self._apply(self._muon.before, plain, before, slot, 1.0, parts)
        self._sum_squares(matrix.address, slot.size, matrix.squares.address, matrix.parts)
        matrix.enqueue()
        after = step._replace(flat=step.flat._replace(gradients=shifted))
        self._apply(self._muon.after, self._form, after, slot, segment.rate, 0)

    def _sum_squares(self, values: int, count: int, out: int, blocks: int) -> None:
        self._device.launch(squares_kernel(self._form.real), blocks, values, count, out)

    def _apply(
        self, rule: Rule, form: Form, step: _Addresses, slot: Slot, rate: float, parts: int
    ) -> None:
        blocks, end = self._blocks(slot.size, _BLOCKS_PER_PROCESSOR), slot.offset + slot.size
        rest = rate, self._decayed, self._squares.address, parts
        self._device.launch(update_kernel(rule, form), blocks, step, slot.offset, end, *rest)

    def _blocks(self, size: int, per_processor: int) -> int:
        return min(-(-size // (4 * _THREADS)), per_processor * self._device.processors)
