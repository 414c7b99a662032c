"""Losses with their gradients. Items are rows, and each part adds its sum to its result."""

import functools
import math
from typing import NamedTuple

from fastnn.cpu.kernel import Kernel, Ref
from fastnn.cpu.pointers import Matrix, Reals, present, row
from fastnn.cpu.simd import (
    first_lanes,
    lane_max,
    lane_sum,
    lanes,
    lanewise,
    load,
    ramp,
    splat,
    store,
    widen,
)
from fastnn.cpu.walker import kernel
from fastnn.formulas.elementary import Real, formula
from fastnn.formulas.losses import ElementwiseLoss, cross_entropy_terms, softmax_terms


class Score(NamedTuple):
    """`weight` may be absent. `labels` and `smoothing` are for cross-entropy."""

    prediction: Matrix
    target: Matrix
    weight: Matrix
    gradient: Matrix
    constants: Reals
    width: int
    labels: int
    smoothing: float


@formula
def _weight(s: Score, i: int) -> Real:
    return row(s.weight, i)[0] if present(s.weight.data) else type(s.constants[0])(1)


@functools.cache
def elementwise(kind: type[ElementwiseLoss]) -> Kernel:
    evaluate = kind.evaluate

    @kernel(Score, kind)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        share = splat(s.constants, 1.0 / (p.rows * s.width))
        total = widen(splat(s.constants, 0))
        for i in range(p.first, p.last):
            weight = _weight(s, i)
            for j in range(0, s.width, lanes(s.constants)):
                n = s.width - j
                prediction, target = load(row(s.prediction, i), j, n), load(row(s.target, i), j, n)
                value, slope = lanewise(evaluate, prediction, target, load(s.constants, j, n))
                total += widen(first_lanes(value, n, 0) * weight)
                store(row(s.gradient, i), j, n, slope * (share * weight))
        p.result[0] += lane_sum(total) / s.width

    return run


@formula
def _indicator(lane: Real, label: Real) -> Real:
    return type(lane)(lane == label)


@formula
def _larger(a: Real, b: Real) -> Real:
    return a if a > b else b


@formula
def _class_terms(s: Score, i: int, j: int, largest: Real) -> tuple[Real, Real, Real]:
    """The gap, odds and mass of one vector of classes. Past the last class, the last two are 0."""
    real, n = type(largest), s.width - j
    gap = largest - load(row(s.prediction, i), j, n)
    if s.labels:
        target = lanewise(_indicator, ramp(gap), row(s.target, i)[0] - real(j))
    else:
        target = load(row(s.target, i), j, n)
    weights = load(s.constants, j, n)
    odds, mass = lanewise(softmax_terms, gap, target, weights, real(s.smoothing), real(s.width))
    return gap, first_lanes(odds, n, 0), mass


@kernel(Score)
def cross_entropy(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    vector = lanes(s.constants)
    share = splat(s.constants, 1.0 / p.rows)
    total = widen(splat(s.constants, 0))
    for i in range(p.first, p.last):
        gradient, weight = row(s.gradient, i), _weight(s, i)
        peaks = splat(s.constants, -math.inf)
        for j in range(0, s.width, vector):
            logits = first_lanes(load(row(s.prediction, i), j, s.width - j), s.width - j, -math.inf)
            peaks = lanewise(_larger, logits, peaks)
        largest = lane_max(peaks)
        all_odds = all_mass = splat(s.constants, 0)
        for j in range(0, s.width, vector):
            _, odds, mass = _class_terms(s, i, j, largest)
            store(gradient, j, vector, odds)  # kept here for the last pass; rows are padded
            all_odds += odds
            all_mass += mass
        total_odds = lane_sum(all_odds)
        log_odds, mass_per_odds = math.log(total_odds), lane_sum(all_mass) / total_odds
        for j in range(0, s.width, vector):
            gap, _, mass = _class_terms(s, i, j, largest)
            odds = load(gradient, j, vector)
            value, slope = cross_entropy_terms(gap, odds, mass, log_odds, mass_per_odds)
            total += widen(value * weight)
            store(gradient, j, vector, slope * (share * weight))
    p.result[0] += lane_sum(total)
