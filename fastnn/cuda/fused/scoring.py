"""The loss of a row whose outputs are in the registers of a few adjacent lanes."""

import math
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, unroll
from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.staging import StagedStep, pitch_of
from fastnn.cuda.fused.tiles import SIDE, ZERO, lane_sum
from fastnn.cuda.kernels.within_block import among_lanes, larger
from fastnn.formulas.elementary import Real
from fastnn.formulas.losses import (
    CrossEntropy,
    ElementwiseLoss,
    cross_entropy_terms,
    softmax_terms,
)
from fastnn.plan.lowering import Objective

_ONE, _LOWEST = np.float32(1), np.float32(-np.inf)
_lane_max = among_lanes(larger)


class Scorer(NamedTuple):
    """A row's lanes share each 16 of its columns evenly, and so have `values` columns each.

    `fetch(wanted, step, row)` starts to load what the loss needs into a local array of `wanted`
    floats. `score(outputs, wanted, step, row)` turns a local array of the lane's outputs into their
    gradients, and returns the lane's part of the weighted loss. Rows past the batch give zeros.
    """

    values: int
    wanted: int
    fetch: DeviceFunction
    score: DeviceFunction


def scorer(objective: Objective, outputs: int, lanes: int) -> Scorer:
    (loss, labels, weighted, _), run = objective, SIDE // lanes
    values = run * tiles.count(outputs)
    pitch, weight_pitch = pitch_of(1 if labels else outputs), pitch_of(1)

    @device_function
    def column_of(i: int) -> int:
        return i // run * SIDE + (cuda.threadIdx.x & lanes - 1) * run + i % run

    @device_function
    def fetch(wanted: np.ndarray, step: StagedStep, row: int) -> None:
        row = min(row, step.rows - 1)
        for i in unroll(values):
            column = min(column_of(i), outputs - 1)
            wanted[i] = pointer(step.y, np.float32)[row * pitch + (0 if labels else column)]
            wanted[values + i] = pointer(step.constants, np.float32)[column]
        wanted[2 * values] = (
            pointer(step.weight, np.float32)[row * weight_pitch] if weighted else _ONE
        )

    if isinstance(loss, ElementwiseLoss):
        evaluate = _elementwise(loss, outputs, values, column_of)
    else:
        assert isinstance(loss, CrossEntropy)
        evaluate = _cross_entropy(loss, labels, outputs, values, column_of, lanes)

    @device_function
    def finish(x: np.ndarray, wanted: np.ndarray, step: StagedStep, row: int) -> float:
        weight, live = wanted[2 * values], row < step.rows
        value = evaluate(x, wanted)
        for i in unroll(values):
            x[i] = x[i] * (weight * step.share) if live & (column_of(i) < outputs) else ZERO
        return np.float64(value * weight if live else ZERO)

    return Scorer(values, 2 * values + 1, fetch, finish)


def _elementwise(
    loss: ElementwiseLoss, outputs: int, values: int, column_of: DeviceFunction
) -> DeviceFunction:
    formula, share = type(loss).evaluate, np.float32(1 / outputs)

    @device_function
    def evaluate(x: np.ndarray, wanted: np.ndarray) -> Real:
        total = ZERO
        for i in unroll(values):
            value, slope = formula(x[i], wanted[i], wanted[values + i])
            total += value if column_of(i) < outputs else ZERO
            x[i] = slope * share
        return total * share

    return evaluate


def _cross_entropy(
    loss: CrossEntropy,
    labels: bool,
    outputs: int,
    values: int,
    column_of: DeviceFunction,
    lanes: int,
) -> DeviceFunction:
    smoothing, classes = np.float32(loss.label_smoothing), np.float32(outputs)

    @device_function
    def terms(gap: Real, wanted: np.ndarray, i: int) -> tuple[Real, Real]:
        target = wanted[i]
        if labels:
            target = _ONE if target == np.float32(column_of(i)) else ZERO
        odds, mass = softmax_terms(gap, target, wanted[values + i], smoothing, classes)
        return (odds, mass) if column_of(i) < outputs else (ZERO, ZERO)

    @device_function
    def evaluate(x: np.ndarray, wanted: np.ndarray) -> Real:
        largest = _LOWEST
        for i in unroll(values):
            largest = larger(x[i] if column_of(i) < outputs else _LOWEST, largest)
        largest = _lane_max(largest, lanes)

        all_odds, all_mass = ZERO, ZERO
        for i in unroll(values):
            odds, mass = terms(largest - x[i], wanted, i)
            all_odds, all_mass = all_odds + odds, all_mass + mass
        all_odds, all_mass = lane_sum(all_odds, lanes), lane_sum(all_mass, lanes)

        total, log_odds, ratio = ZERO, np.float32(math.log(all_odds)), all_mass / all_odds
        for i in unroll(values):
            gap = largest - x[i]
            odds, mass = terms(gap, wanted, i)
            value, x[i] = cross_entropy_terms(gap, odds, mass, log_odds, ratio)
            total += value
        return total

    return evaluate
