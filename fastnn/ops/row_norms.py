"""The norms that take each row on its own: layer, RMS, group and instance norm.

Each returns its result and its `Statistics`. Its backward takes those, and returns the gradients of
the input, the weight and, but for RMS norm, the bias.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.layers.norms import check_group_size, check_groups
from fastnn.ops.call import Call, expect_shape, replayed
from fastnn.ops.norms import Statistics, expect_statistics
from fastnn.plan.backend import DTYPES, Array, NormArrays

_DOUBLE = DTYPES["float64"]


class _Shapes(NamedTuple):
    """The input as `(N, G, C / G, L)`, and the shapes of the weight and of the statistics."""

    kernel: tuple[int, int, int, int]
    weight: tuple[int, ...]
    statistics: tuple[int, ...]
    centered: bool = True


@replayed
def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    axis: int | None = None,
    out: Any = None,
) -> tuple[Any, Statistics]:
    """`(x - mean) / sqrt(var + eps) * weight + bias`, over the axes from `axis` on.

    `weight` and `bias` have the shape of those axes, and the statistics that of the others. With no
    `axis` they are the weight's or the bias's, or else the last one.
    """
    call = Call(x=x)
    shapes = _trailing(call.inputs[0], _axis(axis, bias if weight is None else weight))
    return _forward(call, shapes, weight, bias, eps, out)


@replayed
def layer_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """`(dx, dweight, dbias)` for the `layer_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    expect_statistics(stats, "layer_norm")
    call = Call(dy=dy, x=x)
    return _backward(call, _trailing(call.inputs[1], len(stats.mean.shape)), weight, stats, out)


@replayed
def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float | None = None,
    *,
    axis: int | None = None,
    out: Any = None,
) -> tuple[Any, Statistics]:
    """`x / sqrt(mean(x**2) + eps) * weight`, with shapes as for `layer_norm`.

    An `eps` of None is the dtype's machine epsilon. The statistics are 0 and the mean square.
    """
    call = Call(x=x)
    shapes = _trailing(call.inputs[0], _axis(axis, weight), centered=False)
    return _forward(
        call, shapes, weight, None, np.finfo(call.dtype).eps if eps is None else eps, out
    )


def rms_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any]:
    """`(dx, dweight)` for the `rms_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    return _rms_gradients(dy, x, weight, stats, out=out)[:2]


@replayed  # with the `dbias` that the kernel writes, since a recording must know every array
def _rms_gradients(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any, Any]:
    expect_statistics(stats, "rms_norm")
    call = Call(dy=dy, x=x)
    shapes = _trailing(call.inputs[1], len(stats.mean.shape), centered=False)
    return _backward(call, shapes, weight, stats, out)


@replayed
def group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Statistics]:
    """Layer norm over each of `groups` equal runs of the channels of `(N, C)` or `(N, C, ...)`.

    `weight` and `bias` are `(C,)`, and the statistics `(N, groups)`.
    """
    call = Call(x=x)
    shapes = _grouped(call.inputs[0], arguments.integer("groups", groups))
    return _forward(call, shapes, weight, bias, eps, out)


@replayed
def group_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """`(dx, dweight, dbias)` for the `group_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    expect_statistics(stats, "group_norm")
    call = Call(dy=dy, x=x)
    groups = max(1, math.prod(stats.mean.shape[1:]))
    return _backward(call, _grouped(call.inputs[1], groups), weight, stats, out)


@replayed
def instance_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Statistics]:
    """`group_norm` of `(N, C, ...)` with a group for each channel."""
    call = Call(x=x)
    return _forward(call, _grouped(call.inputs[0], None), weight, bias, eps, out)


@replayed
def instance_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """`(dx, dweight, dbias)` for the `instance_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    expect_statistics(stats, "instance_norm")
    call = Call(dy=dy, x=x)
    return _backward(call, _grouped(call.inputs[1], None), weight, stats, out)


def _axis(axis: int | None, weight: Any) -> int:
    if axis is not None:
        return arguments.integer("axis", axis, -64)
    return -1 if weight is None else -max(1, devices.as_array("weight", weight).ndim)


def _trailing(x: Array, axis: int, centered: bool = True) -> _Shapes:
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"x of shape {x.shape} has no axis {axis} to normalize from")
    outer, inner = x.shape[:axis], x.shape[axis:]
    return _Shapes((math.prod(outer), 1, math.prod(inner), 1), inner, outer, centered)


def _grouped(x: Array, groups: int | None) -> _Shapes:
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C) or (N, C, ...), got {x.shape}")
    (rows, channels), length = x.shape[:2], math.prod(x.shape[2:])
    if groups is None:
        return _Shapes((rows, channels, 1, length), (channels,), (rows, channels))
    check_groups(groups, channels)
    return _Shapes((rows, groups, channels // groups, length), (channels,), (rows, groups))


def _forward(
    call: Call, shapes: _Shapes, weight: Any, bias: Any, eps: Any, out: Any
) -> tuple[Any, Statistics]:
    rows, groups, channels, length = shape = shapes.kernel
    check_group_size(channels * length)
    x, eps = call.operand(call.inputs[0]), arguments.number("eps", eps, "[0, inf)")
    weight = call.vector("weight", weight, shapes.weight)
    bias = call.vector("bias", bias, shapes.weight)
    mean, var = (call.backend.empty((rows * groups,), _DOUBLE) for _ in range(2))
    y = call.result(x.shape, out)
    if x.size:
        arrays = NormArrays(weight, bias, mean, var, eps)
        call.backend.row_norm(x.reshape(shape), arrays, shapes.centered, y.reshape(shape))
    else:
        call.fill(math.nan, mean, var)
    stats = Statistics(mean.reshape(shapes.statistics), var.reshape(shapes.statistics), eps)
    return call.deliver(y, out), stats


def _backward(
    call: Call, shapes: _Shapes, weight: Any, stats: Statistics, out: Any
) -> tuple[Any, Any, Any]:
    expect_shape("dy", call.inputs[0], call.inputs[1].shape)
    (dy, x), shape = map(call.operand, call.inputs), shapes.kernel
    mean = call.vector("stats.mean", stats.mean, shapes.statistics, _DOUBLE)
    var = call.vector("stats.var", stats.var, shapes.statistics, _DOUBLE)
    arrays = NormArrays(call.vector("weight", weight, shapes.weight), None, mean, var, stats.eps)
    dx, channels = call.result(x.shape, out), shape[1] * shape[2]
    dweight, dbias = call.new(channels), call.new(channels)
    if x.size:
        results = dx.reshape(shape), dweight, dbias
        call.backend.row_norm_backward(
            dy.reshape(shape), x.reshape(shape), arrays, shapes.centered, *results
        )
    else:
        call.fill(0.0, dweight, dbias)
    return call.deliver(dx, out), dweight.reshape(shapes.weight), dbias.reshape(shapes.weight)
