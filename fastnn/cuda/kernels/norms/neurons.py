"""What follows a block's product, `dropout(activation(norm(x)))`, for a few values at a time.

With a norm, nothing is kept for the backward pass but `x` and its statistics. It works out the
slope and the dropout mask again, which costs less than their trip through memory. A block with no
norm needs nothing from other rows, so all of it runs in the epilogues of the products beside it.
There the slopes, times the mask, are kept in place of `x`.
"""

import functools
from typing import Any, NamedTuple

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction
from fastnn.cuda.kernels import gemm, table
from fastnn.cuda.kernels.gemm import Epilogue, Form, Output, Stored
from fastnn.formulas import norms
from fastnn.formulas.elementary import Formula, Real, formula
from fastnn.formulas.random import keeps, row_key

# The rows of a table of each channel's terms, for `norms.normalize` and its backward.
TERMS = 5
CENTER, SCALE, SHIFT, OFFSET, TILT = range(TERMS)


class Norm(NamedTuple):
    """The addresses of a norm's vectors. `weight` and `bias` may be 0."""

    weight: int = 0
    bias: int = 0
    mean: int = 0  # with `var`: what to normalize by. A forward kernel that sums writes them.
    var: int = 0
    eps: float = 0.0


class Dropout(NamedTuple):
    batch: int = 0  # the address of the batch's record
    salt: int = 0
    threshold: int = 0
    gain: float = 1.0


class Transform(NamedTuple):
    x: Stored
    parameter: float = 0.0  # the activation's
    norm: Norm = Norm()
    dropout: Dropout = Dropout()


class Variant(NamedTuple):
    """What a kernel is compiled for. Sizes and options are arguments."""

    evaluate: Formula
    normalizes: bool
    source: Form  # of `x`
    vector: int = 4  # columns in one access
    drops: bool = False
    ghosted: bool = False  # whether its walks may have several ghosts
    paired: bool = False  # whether a float32 norm sums in pairs of float32 numbers


class Fused(NamedTuple):
    """The arguments of either epilogue. Going forward, any `transform.x` gets the slopes."""

    transform: Transform
    out: Output


@formula
def identity(x: Real, _: Real) -> tuple[Real, Real]:
    return x, type(x)(1)


@formula
def kept_slope(slope: Real, _: Real) -> tuple[Real, Real]:
    """What stands for an activation on the way back, where its slopes were kept."""
    return slope, slope


def _activator(variant: Variant) -> DeviceFunction:
    """`activate(j, (transform, terms, x))` gives the value and the slope in one column."""
    evaluate, normalizes, real = variant.evaluate, variant.normalizes, variant.source.real

    @device_function
    def activate(j: int, args: Any) -> tuple[Real, Real]:
        transform, terms, x = args
        z = x[j]
        if normalizes:
            z = norms.normalize(z, terms[CENTER, j], terms[SCALE, j], terms[SHIFT, j])
        return evaluate(z, real(transform.parameter))

    return activate


def _dropper(variant: Variant) -> DeviceFunction:
    """`drop(dropout, values, row, column)` gives the values times their mask."""
    if not variant.drops:
        return device_function(lambda dropout, values, row, column: values)
    real = variant.source.real

    def drop_one(j: int, args: Any) -> Real:
        dropout, values, key, column = args
        kept = keeps(key, column + j, dropout.threshold)
        return values[j] * (real(dropout.gain) if kept else real(0))

    drop_all = tabulated(variant.vector, drop_one)

    @device_function
    def drop(dropout: Dropout, values: Any, row: int, column: int) -> Any:
        key = row_key(table.noise_of(dropout.batch), dropout.salt, row)
        return drop_all((dropout, values, key, column))

    return drop


@functools.cache
def forward_values(variant: Variant) -> DeviceFunction:
    """`forward(transform, terms, x, row, column)` gives the block's outputs."""
    activate, drop = _activator(variant), _dropper(variant)
    activated = tabulated(variant.vector, lambda j, at: activate(j, at)[0])

    @device_function
    def forward(transform: Transform, terms: Any, x: Any, row: int, column: int) -> Any:
        return drop(transform.dropout, activated((transform, terms, x)), row, column)

    return forward


@functools.cache
def backward_values(variant: Variant) -> DeviceFunction:
    """`backward(transform, terms, x, dy, row, column)` gives the gradients after the norm."""
    activate, drop = _activator(variant), _dropper(variant)

    def times_slope(j: int, args: Any) -> Real:
        dy, at = args
        _, slope = activate(j, at)
        return dy[j] * slope

    sloped = tabulated(variant.vector, times_slope)

    @device_function
    def backward(transform: Transform, terms: Any, x: Any, dy: Any, row: int, column: int) -> Any:
        return drop(transform.dropout, sloped((dy, (transform, terms, x))), row, column)

    return backward


@functools.cache
def forward_epilogue(variant: Variant, target: Form) -> Epilogue:
    """From a product to the outputs of its block, which has no norm."""
    activated, drop = tabulated(4, _activator(variant)), _dropper(variant)
    fetch_bias, field = gemm.store(target).fetch, tabulated(4, lambda j, a: a[0][j][a[1]])
    write_slopes, write_y = gemm.writer(variant.source, 4), gemm.writer(target, 4)
    added = tabulated(4, lambda j, pair: pair[0][j] + pair[1][j])

    @device_function
    def emit(fused: Fused, bias: Any, row: int, column: int, products: Any) -> None:
        kept, _, _, dropout = fused.transform
        pairs = activated((fused.transform, 0, added((products, bias))))
        y = drop(dropout, field((pairs, 0)), row, column)
        slopes = drop(dropout, field((pairs, 1)), row, column)
        write_y(fused.out.stored, row, column, y)
        if kept.address:
            write_slopes(kept, row, column, slopes)

    fetch = device_function(lambda fused, row, column: fetch_bias(fused.out, row, column))
    return Epilogue(Fused, fetch, emit)


@functools.cache
def backward_epilogue(variant: Variant, target: Form) -> Epilogue:
    """From the product that gives a block's `dy` to the gradient of its `x`. It has no norm."""
    backward, itemsize = backward_values(variant), variant.source.itemsize
    read, write = gemm.reader(variant.source, 4), gemm.writer(target, 4)

    @device_function
    def emit(fused: Fused, x: Any, row: int, column: int, dy: Any) -> None:
        write(fused.out.stored, row, column, backward(fused.transform, 0, x, dy, row, column))

    @device_function
    def prefetch(fused: Fused, row: int, column: int) -> None:
        x = fused.transform.x
        ptx.prefetch(x.address + row * x.pitch + column * itemsize)

    fetch = device_function(lambda fused, row, column: read(fused.transform.x, row, column))
    return Epilogue(Fused, fetch, emit, prefetch)
