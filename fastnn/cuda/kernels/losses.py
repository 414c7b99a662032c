"""The loss of a batch together with its gradient. Up to a warp, or else a block, takes each row."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, unroll
from fastnn.cuda.kernels import gemm, within_block
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.table import RESULT_SLOTS
from fastnn.cuda.kernels.within_block import WARP, across, log2, power_of_two
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.elementary import Formula
from fastnn.formulas.losses import (
    CrossEntropy,
    ElementwiseLoss,
    LossFunction,
    cross_entropy_terms,
    softmax_terms,
)
from fastnn.plan.operations import Score, Tensor
from fastnn.plan.parameters import padded

_THREADS = 256
_WIDEST_FOR_WARP = 2048
_ABSENT = Stored(0, 0, 0)
_four = tabulated(4, lambda j, values: values[j])


class _Batch(NamedTuple):
    """All but `gradient` are plain matrices. `weight` and `gradient` may be absent."""

    prediction: Stored
    target: Stored
    weight: Stored
    gradient: Stored
    constants: Stored  # one row
    rows: int
    all_rows: int  # with those of other processes
    width: int
    smoothing: float
    lane_bits: int  # 2**lane_bits threads share a row, four columns at a time


def _elementwise(evaluate: Formula, form: Form) -> DeviceFunction:
    real, read, write = form.real, gemm.reader(Form(form.real, 0), 4), gemm.writer(form, 4)

    @device_function
    def score_row(batch: _Batch, row: int, column: int, scale: Any, keep: bool) -> float:
        slopes, total = cuda.local.array(4, real), 0.0
        scale /= real(batch.width)
        while column < batch.width:
            prediction = read(batch.prediction, row, column)
            target = read(batch.target, row, column)
            constant = read(batch.constants, 0, column)
            for j in unroll(4):
                value, slope = evaluate(prediction[j], target[j], constant[j])
                inside = column + j < batch.width
                total += np.float64(value if inside else real(0))
                slopes[j] = scale * slope if inside else real(0)
            if keep:
                write(batch.gradient, row, column, _four(slopes))
            column += 4 << batch.lane_bits
        return total / batch.width

    return score_row


def _cross_entropy(labels: bool, form: Form) -> DeviceFunction:
    real, read, write = form.real, gemm.reader(Form(form.real, 0), 4), gemm.writer(form, 4)
    row_max, row_sum = (across(f, real, _THREADS) for f in (within_block.larger, within_block.plus))

    def class_terms(j: int, args: Any) -> Any:
        batch, column, largest, logit, target, class_weight = args
        if column + j >= batch.width:
            return real(0), real(0), real(0)
        share = (real(1) if target[0] == real(column + j) else real(0)) if labels else target[j]
        gap, classes = largest - logit[j], real(batch.width)
        odds, mass = softmax_terms(gap, share, class_weight[j], real(batch.smoothing), classes)
        return gap, odds, mass

    four_classes = tabulated(4, class_terms)

    @device_function
    def terms_at(batch: _Batch, row: int, column: int, largest: Any) -> Any:
        """The gap, odds and mass of four classes. They are 0 past the last class."""
        logit = read(batch.prediction, row, column)
        target = read(batch.target, row, 0 if labels else column)
        return four_classes(
            (batch, column, largest, logit, target, read(batch.constants, 0, column))
        )

    @device_function
    def score_row(batch: _Batch, row: int, first: int, scale: Any, keep: bool) -> float:
        lanes, step = 1 << batch.lane_bits, 4 << batch.lane_bits
        largest, column = real(-math.inf), first
        while column < batch.width:
            logit = read(batch.prediction, row, column)
            for j in unroll(4):
                largest = logit[j] if column + j < batch.width and logit[j] > largest else largest
            column += step
        largest = row_max(largest, lanes)

        total_odds, total_mass, column = real(0), real(0), first
        while column < batch.width:
            terms = terms_at(batch, row, column, largest)
            for j in unroll(4):
                total_odds += terms[j][1]
                total_mass += terms[j][2]
            column += step
        total_odds = row_sum(total_odds, lanes)
        log_odds = real(math.log(total_odds))
        mass_per_odds = row_sum(total_mass, lanes) / total_odds

        slopes, total, column = cuda.local.array(4, real), real(0), first
        while column < batch.width:
            terms = terms_at(batch, row, column, largest)
            for j in unroll(4):
                gap, odds, mass = terms[j]
                value, slope = cross_entropy_terms(gap, odds, mass, log_odds, mass_per_odds)
                total += value
                slopes[j] = scale * slope
            if keep:
                write(batch.gradient, row, column, _four(slopes))
            column += step
        return np.float64(total)

    return score_row


@functools.cache
def score_kernel(evaluate: Formula | None, labels: bool, form: Form) -> Kernel:
    """For an elementwise loss's formula, or None for cross-entropy. `form` is the gradient's."""
    real = form.real
    score_row = _elementwise(evaluate, form) if evaluate else _cross_entropy(labels, form)
    block_sum = across(within_block.plus, np.float64, _THREADS)

    @kernel(threads=_THREADS, overlaps=True)
    def score(batch: _Batch, result: int) -> None:
        thread, band = cuda.threadIdx.x, _THREADS >> batch.lane_bits
        column, first = 4 * (thread & ((1 << batch.lane_bits) - 1)), cuda.blockIdx.x * band
        total = 0.0
        ptx.await_predecessor()
        while first < batch.rows:
            # Threads past the last row repeat it in silence, since the reductions need them all.
            wanted = first + (thread >> batch.lane_bits)
            row, weight = min(wanted, batch.rows - 1), real(1)
            if batch.weight.address:
                weight = pointer(batch.weight.address + row * batch.weight.pitch, real)[0]
            keep = wanted == row and batch.gradient.address != 0
            share = score_row(batch, row, column, weight / real(batch.all_rows), keep)
            total += np.float64(weight) * share if wanted == row else 0.0
            first += band * cuda.gridDim.x
        total = block_sum(total, _THREADS)
        if thread == 0:
            pointer(result, np.float64)[cuda.blockIdx.x] = total

    return score


def constants(card: Card, loss: LossFunction, width: int, dtype: Any) -> DeviceArray:
    """The loss's constant for each column, padded with zeros."""
    return card.from_host(np.pad(loss.constants(width), (0, padded(width) - width)).astype(dtype))


def score(
    device: Device,
    step: Score,
    matrices: Mapping[Tensor, Operand],
    constants: DeviceArray,
    all_rows: int,
    result: int,
) -> None:
    """Queues `step`, which leaves its sum in the slots at `result`."""
    prediction, target = matrices[step.prediction], matrices[step.target]
    weight, gradient = (matrices[t] if t else None for t in (step.weight, step.gradient))
    rows, width = prediction.rows, prediction.columns
    lanes = min(power_of_two(-(-width // 4)), WARP) if width <= _WIDEST_FOR_WARP else _THREADS
    batch = _Batch(
        prediction.stored,
        target.stored,
        weight.stored if weight else _ABSENT,
        gradient.stored if gradient else _ABSENT,
        Stored(constants.address, 0, 0),
        rows,
        all_rows,
        width,
        step.loss.label_smoothing if isinstance(step.loss, CrossEntropy) else 0.0,
        log2(lanes),
    )
    blocks = min(-(-rows * lanes // _THREADS), RESULT_SLOTS - 1)
    assert isinstance(step.loss, ElementwiseLoss | CrossEntropy)
    evaluate = type(step.loss).evaluate if isinstance(step.loss, ElementwiseLoss) else None
    variant = score_kernel(evaluate, step.labels, (gradient or prediction).form)
    device.launch(variant, blocks, batch, result)
