"""Losses with their gradients. Items are rows, and each part adds its sum to its result."""

from typing import NamedTuple

from fastnn.cache import memoized
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import ABSENT, Matrix, Reals, advance, present, row
from fastnn.compiler.cpu.shuffles import transpose_square
from fastnn.compiler.cpu.simd import (
    first_lanes,
    lane_by_lane,
    lane_sum,
    lanes,
    lanewise,
    load,
    splat,
    store,
    widen,
)
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import Real, formula, log
from fastnn.formulas.losses import ElementwiseLoss, cross_entropy_terms, softmax_terms


class Score(NamedTuple):
    """`weight` may be absent. It, and a `target` of labels, have a pitch of 1.

    The fields from `labels` on are for cross-entropy. The last three have a vector for each class.
    """

    prediction: Matrix
    target: Matrix
    weight: Matrix
    gradient: Matrix
    constants: Reals
    width: int
    labels: int = 0
    smoothing: float = 0.0
    gaps: Matrix = ABSENT
    odds: Matrix = ABSENT
    masses: Matrix = ABSENT


@memoized
def elementwise(kind: type[ElementwiseLoss]) -> Kernel:
    evaluate, each = kind.evaluate, lanewise if kind.vectorizes else lane_by_lane

    @kernel(Score, kind)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        share = splat(s.constants, 1.0 / (p.all_rows * s.width))
        total = widen(splat(s.constants, 0))
        for i in range(p.first, p.last):
            weight = s.weight.data[i] if present(s.weight.data) else type(s.constants[0])(1)
            for j in range(0, s.width, lanes(s.constants)):
                n = s.width - j
                prediction, target = load(row(s.prediction, i), j, n), load(row(s.target, i), j, n)
                value, slope = each(evaluate, prediction, target, load(s.constants, j, n))
                total += widen(first_lanes(value, n, 0) * weight)
                store(row(s.gradient, i), j, n, slope * (share * weight))
        p.result[0] += lane_sum(total) / s.width

    return run


@memoized
def elementwise_with_lanes(kind: type[ElementwiseLoss]) -> Kernel:
    """For matrices whose lanes lie along the batch's rows; see `gemm/narrow.py`."""
    evaluate, each = kind.evaluate, lanewise if kind.vectorizes else lane_by_lane

    @kernel(Score, kind)
    def run(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        vector, share = lanes(s.constants), splat(s.constants, 1.0 / (p.all_rows * s.width))
        total, weight = widen(splat(s.constants, 0)), splat(s.constants, 1)
        for i in range(p.last):
            rows = p.rows - i * vector
            if present(s.weight.data):
                weight = load(row(s.weight, i), 0, vector)
            for j in range(s.width):
                prediction = load(row(s.prediction, i), j * vector, vector)
                target = load(row(s.target, i), j * vector, vector)
                value, slope = each(evaluate, prediction, target, s.constants[j])
                total += widen(first_lanes(value * weight, rows, 0))
                slope = first_lanes(slope * (share * weight), rows, 0)
                store(row(s.gradient, i), j * vector, vector, slope)
        p.result[0] += lane_sum(total) / s.width

    return run


@formula
def _indicator(label: Real, number: Real) -> Real:
    return type(label)(label == number)


@formula
def _larger(a: Real, b: Real) -> Real:
    return a if a > b else b


@formula
def _to_lanes(x: Matrix, top: int, rows: int, width: int, out: Reals) -> None:
    """Writes a vector for each column of `x`, with a lane for each of `rows` rows from `top`."""
    vector = lanes(out)
    for j in range(0, width, vector):
        source, target = advance(row(x, top), j), advance(out, j * vector)
        transpose_square(source, x.pitch, rows, width - j, target, vector)


@kernel(Score)
def cross_entropy(step: Ref, part: Ref) -> None:
    """Works on transposed tiles with a lane for each row, so that few classes fill vectors too."""
    s, p = step[0], part[0]
    real, vector = type(s.constants[0]), lanes(s.constants)
    gaps, odds, masses = row(s.gaps, p.number), row(s.odds, p.number), row(s.masses, p.number)
    zero, smoothing, classes = splat(gaps, 0), real(s.smoothing), real(s.width)
    total = widen(zero)
    for top in range(p.first, p.last, vector):
        rows = min(vector, p.last - top)
        _to_lanes(s.prediction, top, rows, s.width, gaps)
        labels = load(s.target.data, top, rows if s.labels else 0)
        if not s.labels:
            _to_lanes(s.target, top, rows, s.width, masses)
        weight = load(s.weight.data, top, rows) if present(s.weight.data) else splat(gaps, 1)
        largest = load(gaps, 0, vector)
        for c in range(1, s.width):
            largest = lanewise(_larger, load(gaps, c * vector, vector), largest)
        all_odds = all_mass = widen(zero)
        for c in range(s.width):
            at = c * vector
            gap = largest - load(gaps, at, vector)
            target = lanewise(_indicator, labels, real(c)) if s.labels else load(masses, at, vector)
            odd, mass = lanewise(softmax_terms, gap, target, s.constants[c], smoothing, classes)
            store(gaps, at, vector, gap)
            store(odds, at, vector, odd)
            store(masses, at, vector, mass)
            all_odds += widen(odd)
            all_mass += widen(mass)
        log_odds, mass_per_odds = lanewise(_row_terms, all_odds, all_mass, zero)
        share, losses = weight * (1.0 / p.all_rows), widen(zero)
        for at in range(0, s.width * vector, vector):
            gap = load(gaps, at, vector)
            odd = load(odds, at, vector)
            mass = load(masses, at, vector)
            value, slope = cross_entropy_terms(gap, odd, mass, log_odds, mass_per_odds)
            losses += widen(value)
            store(gaps, at, vector, slope * share)
        total += first_lanes(losses * widen(weight), rows, 0)
        for j in range(0, s.width, vector):
            transpose_square(advance(gaps, j * vector), vector, s.width - j, vector, odds, vector)
            for i in range(rows):
                store(row(s.gradient, top + i), j, s.width - j, load(odds, i * vector, vector))
    p.result[0] += lane_sum(total)


@formula
def _row_terms(odds: float, mass: float, like: Real) -> tuple[Real, Real]:
    return type(like)(log(odds)), type(like)(mass / odds)
