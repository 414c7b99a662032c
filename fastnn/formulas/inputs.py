"""The maths of the layers that learn how to read the inputs.

An `Embedding` and a `HashGrid` both give weighted sums of a table's entries. `code` and `along`
say which entries, and whatever the input is, they name only entries that exist.
"""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.formulas.elementary import Formula, Real, formula
from fastnn.formulas.optimizers import Coefficients, Rule

MOST_AXES = 4
PRIMES = 1, 2654435761, 805459861, 3674653429  # of the hash (Müller et al., 2022)


class Group(NamedTuple):
    """`width` outputs from `out` on: a grid's level, or the vector for the code in `column`.

    It has `size` entries of that width, from the table's value `start` on. With none, it passes
    the inputs on, from `column`. A level is hashed unless its `mask` is -1.
    """

    column: int
    out: int
    width: int
    start: int = 0
    size: int = 0
    resolution: int = 0
    mask: int = -1
    strides: tuple[int, int, int, int] = (0, 0, 0, 0)


@formula
def code(x: Real, size: int) -> tuple[np.int32, Real]:
    """Its entry and its weight, which is NaN for what is no code."""
    real = type(x)
    entry = np.int32(x if (x >= real(0)) & (x < real(size)) else real(0))
    return entry, real(1) if real(entry) == x else real(np.nan)


@formula
def along(
    x: Real,
    change: Real,
    entry: np.int32,
    weight: Real,
    slope: Real,
    side: int,
    axis: tuple[int, int, int],
) -> tuple[np.int32, Real, Real]:
    """Takes a corner of the point's cell one axis further, to its `side` 0 or 1.

    A corner starts as entry 0, with a weight of 1 and a slope of 0. The slope is the weight's, as
    the coordinates `change`. `axis` is the level's resolution, this axis's stride, and the mask.
    """
    real, (resolution, stride, mask) = type(x), axis
    cells, outside = real(resolution), (x < real(0)) | (x > real(1))
    position = (real(0) if x < real(0) else real(1) if x > real(1) else x) * cells
    cell = np.int32(position if position < cells else cells - real(1))
    fraction, rate = position - real(cell), real(0) if outside else change * cells
    share, rate = (fraction, rate) if side else (real(1) - fraction, -rate)
    term = (np.int64(cell) + side) * stride
    joined = np.int32(entry + term if mask < 0 else (entry ^ term) & mask)
    return joined, weight * share, slope * share + weight * rate


@formula
def penalized(gradient: Real, parameter: Real, l1: Real) -> Real:
    """With the slope of `l1 * abs(parameter)`, which is 0 at 0 and so in all padding."""
    zero = type(parameter)(0)
    return gradient + (l1 if parameter > zero else -l1 if parameter < zero else zero)


@functools.cache
def where_used(rule: Rule) -> Formula:
    """The rule for a table: with no decay, and only for a value whose gradient is not 0."""
    apply = rule.apply

    @formula
    def apply_if_used(
        value: Real, gradient: Real, first: Real, second: Real, c: Coefficients
    ) -> tuple[Real, Real, Real]:
        real = type(value)
        new, new_first, new_second = apply(value, gradient, first, second, real(0), c)
        used = gradient != real(0)
        return new if used else value, new_first if used else first, new_second if used else second

    return apply_if_used
