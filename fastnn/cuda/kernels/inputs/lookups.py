"""Reads a table, and adds up and applies its gradient.

The sums are in fixed point, so the order of the atomic additions changes no bit. Their unit follows
the batch's largest term. Whoever reads a sum last swaps it for 0, so that exactly one thread gets
it, and the next step finds the memory clear.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, instruction, pointer, unroll
from fastnn.cuda.kernels import gemm, table, within_block
from fastnn.cuda.kernels.gemm import Form, Stored
from fastnn.cuda.kernels.inputs.adjustment import THREADS, Clipping, factor_of
from fastnn.cuda.kernels.learning import Flat
from fastnn.formulas.inputs import MOST_AXES, Group, along, code, where_used
from fastnn.formulas.optimizers import Rule, at_rate

BOUND, ADD, MEASURE = range(3)  # the passes of `scatter_kernel`
_COLUMN, _OUT, _WIDTH, _START, _SIZE, _RESOLUTION, _MASK, _STRIDES = range(len(Group._fields))
_GROUP_BYTES = 8 * (_STRIDES + MOST_AXES)
_LEAST_BOUND = 1e-280  # so that the unit stays a normal number

_atomic_add = instruction("red.global.add.u64 [$0], $1;", "", "ll")
_atomic_max = instruction("red.global.max.s64 [$0], $1;", "", "ll")
_exchange = instruction("atom.global.exch.b64 $0, [$1], $2;", "l", "ll")


class Points(NamedTuple):
    """Both matrices are plain. `owners` has the number of each output column's group."""

    x: Stored
    direction: Stored
    rows: int
    columns: int
    groups: int
    owners: int


class Sums(NamedTuple):
    """Addresses: an int64 for each of the table's values, and the float64 of the largest term.

    That term counts as `steps`, which is few enough that no sum overflows.
    """

    totals: int
    bound: int
    steps: float


@device_function
def _group(points: Points, column: int) -> int:
    return points.groups + pointer(points.owners, np.int64)[column] * _GROUP_BYTES


@device_function
def _first() -> int:
    return cuda.blockIdx.x * THREADS + cuda.threadIdx.x


@functools.cache
def _locator(real: Any, axes: int) -> DeviceFunction:
    """`locate(points, row, column, corner)` gives a value's place in the table, and its factor."""

    @device_function
    def locate(points: Points, row: int, column: int, corner: int) -> tuple[int, Any]:
        group = pointer(_group(points, column), np.int64)
        x = pointer(points.x.address + row * points.x.pitch, real)
        direction = pointer(points.direction.address + row * points.direction.pitch, real)
        entry, weight, slope, directed = (
            np.int32(0),
            real(1),
            real(0),
            points.direction.address != 0,
        )
        if axes == 0:
            entry, weight = code(x[group[_COLUMN]], group[_SIZE])
        for axis in range(axes):
            level = group[_RESOLUTION], group[_STRIDES + axis], group[_MASK]
            change, side = direction[axis] if directed else real(0), corner >> axis & 1
            entry, weight, slope = along(x[axis], change, entry, weight, slope, side, level)
        place = group[_START] + np.int64(entry) * group[_WIDTH] + column - group[_OUT]
        return place, slope if directed else weight

    return locate


@device_function
def _is_looked_up(points: Points, column: int) -> bool:
    return pointer(_group(points, column), np.int64)[_SIZE] > 0


@functools.cache
def gather_kernel(form: Form, axes: int) -> Kernel:
    """A thread writes two adjacent values."""
    real, write, locate = form.real, gemm.writer(form, 2), _locator(form.real, axes)
    corners = 1 << axes

    @device_function
    def value(points: Points, values: int, row: int, column: int) -> Any:
        total = real(0)
        if column >= points.columns:
            return total
        if not _is_looked_up(points, column):
            group = pointer(_group(points, column), np.int64)
            x = pointer(points.x.address + row * points.x.pitch, real)
            return x[group[_COLUMN] + column - group[_OUT]]
        for corner in unroll(corners):
            place, factor = locate(points, row, column, corner)
            total += factor * pointer(values, real)[place]
        return total

    @kernel(threads=THREADS)
    def gather_entries(points: Points, values: int, out: Stored) -> None:
        pairs = (points.columns + 1) // 2
        for i in range(_first(), points.rows * pairs, cuda.gridDim.x * THREADS):
            row, column = i // pairs, i % pairs * 2
            pair = value(points, values, row, column), value(points, values, row, column + 1)
            write(out, row, column, pair)

    return gather_entries


@device_function
def _unit(sums: Sums) -> float:
    """It is not finite if a term is not, and then no sum is."""
    bound = pointer(sums.bound, np.float64)[0]
    return (_LEAST_BOUND if bound < _LEAST_BOUND else bound) / sums.steps


@functools.cache
def scatter_kernel(form: Form, axes: int) -> Kernel:
    """One pass over the terms. `MEASURE` leaves a sum in `squares` for each block.

    The sum of squares is that of each term times its total, so repeats need no finding.
    """
    read, locate, corners = gemm.reader(form, 2), _locator(form.real, axes), 1 << axes
    block_sum = within_block.across(within_block.plus, np.float64, THREADS)
    block_max = within_block.across(within_block.larger, np.int64, THREADS)

    @kernel(threads=THREADS)
    def scatter_terms(points: Points, dy: Stored, sums: Sums, action: int, squares: int) -> None:
        largest, total, unit = np.int64(0), 0.0, 1.0 if action == BOUND else _unit(sums)
        for i in range(_first(), points.rows * points.columns, cuda.gridDim.x * THREADS):
            row, column = i // points.columns, i % points.columns
            if not _is_looked_up(points, column):
                continue
            even, odd = read(dy, row, column & -2)
            for corner in range(corners):
                place, factor = locate(points, row, column, corner)
                term = np.float64(factor) * np.float64(odd if column & 1 else even)
                if action == BOUND:  # the bits have the order of the numbers, with NaN last
                    largest = max(largest, np.float64(term).view(np.int64) & 0x7FFFFFFFFFFFFFFF)
                    continue
                steps = np.int64(term / unit) if math.isfinite(unit) else np.int64(1)
                if action == MEASURE:
                    total += (steps * unit) * (pointer(sums.totals, np.int64)[place] * unit)
                elif steps:
                    _atomic_add(sums.totals + 8 * place, steps)
        largest, total = block_max(largest, THREADS), block_sum(total, THREADS)
        if cuda.threadIdx.x == 0 and action == BOUND:
            _atomic_max(sums.bound, largest)
        if cuda.threadIdx.x == 0 and action == MEASURE:
            pointer(squares, np.float64)[cuda.blockIdx.x] = total

    return scatter_terms


class Step(NamedTuple):
    """`flat` has the table's own addresses."""

    flat: Flat
    rate: float
    clipping: Clipping
    batch: int
    result: int


@functools.cache
def _applier(rule: Rule | None, real: Any) -> DeviceFunction:
    """`apply(step, place, gradient)` updates one value, or with no rule stores its gradient."""

    def store(step: Step, place: int, gradient: Any) -> None:
        pointer(step.flat.gradients, real)[place] = gradient

    if not rule:
        return device_function(store)
    apply_rule, moments, zero = where_used(rule), rule.moments, real(0)

    @device_function
    def apply(step: Step, place: int, gradient: Any) -> None:
        values = pointer(step.flat.parameters, real)
        coefficients = at_rate(table.coefficients_of(step.batch, zero), real(step.rate))
        first = pointer(step.flat.first, real)[place] if moments > 0 else zero
        second = pointer(step.flat.second, real)[place] if moments > 1 else zero
        new = apply_rule(values[place], gradient, first, second, coefficients)
        values[place] = new[0]
        if moments > 0:
            pointer(step.flat.first, real)[place] = new[1]
        if moments > 1:
            pointer(step.flat.second, real)[place] = new[2]
        if math.isnan(new[0] * zero + new[1] * zero + new[2] * zero):
            table.flag_not_finite(step.result)

    return apply


@functools.cache
def take_kernel(rule: Rule | None, real: Any, axes: int) -> Kernel:
    """Empties the sums that the points have used, into the rule or else the gradient buffer."""
    apply, locate, corners = _applier(rule, real), _locator(real, axes), 1 << axes

    @kernel(threads=THREADS)
    def take_sums(points: Points, sums: Sums, step: Step) -> None:
        unit = _unit(sums) * factor_of(step.clipping, step.batch)
        for i in range(_first(), points.rows * points.columns, cuda.gridDim.x * THREADS):
            row, column = i // points.columns, i % points.columns
            for corner in range(corners if _is_looked_up(points, column) else 0):
                place, _ = locate(points, row, column, corner)
                steps = _exchange(sums.totals + 8 * place, 0)
                if steps:
                    apply(step, place, real(steps * unit))

    return take_sums


@functools.cache
def sweep_kernel(rule: Rule, real: Any) -> Kernel:
    """Applies the rule to all `count` values, by the gradient buffer."""
    apply = _applier(rule, real)

    @kernel(threads=THREADS)
    def sweep_table(count: int, step: Step) -> None:
        factor = real(factor_of(step.clipping, step.batch))
        for place in range(_first(), count, cuda.gridDim.x * THREADS):
            gradient = pointer(step.flat.gradients, real)[place]
            if gradient != real(0):
                apply(step, place, gradient * factor)

    return sweep_table
