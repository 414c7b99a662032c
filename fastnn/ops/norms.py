"""The norms. Each returns its result and its `Statistics`.

Its backward takes those, and returns the gradients of the input, the weight and any bias.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.layers.norms import check_group_size, check_groups
from fastnn.ops.call import Call, expect_shape, replayed
from fastnn.plan.backend import DTYPES, Array, NormArrays

__all__ = [
    "Statistics", "batch_norm", "batch_norm_backward", "batch_norm_inference", "group_norm",
    "group_norm_backward", "instance_norm", "instance_norm_backward", "layer_norm",
    "layer_norm_backward", "rms_norm", "rms_norm_backward",
]  # fmt: skip

_DOUBLE = DTYPES["float64"]
Gradients = tuple[Any, Any, Any]


class Statistics(NamedTuple):
    """A norm's mean and biased variance, in float64, and the `eps` that went with them."""

    mean: Any
    var: Any
    eps: float


class _Shapes(NamedTuple):
    """Of the input as the kernels take it, of the weight, and of the statistics."""

    kernel: tuple[int, ...]  # `(N, C, L)` for batch norm, and otherwise `(N, G, C / G, L)`
    weight: tuple[int, ...]
    statistics: tuple[int, ...]
    centered: bool = True


@replayed
def batch_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Statistics]:
    """`(x - mean) / sqrt(var + eps) * weight + bias` with the statistics of `x`, and those.

    `x` is `(N, C, ...)`. `weight`, `bias` and the statistics are `(C,)`. With no rows, the
    statistics are NaN.
    """
    call = Call(x=x)
    shapes = _planes(x := call.inputs[0])
    if shapes.kernel[0] * shapes.kernel[2] == 1:
        raise ValueError(
            f"batch statistics need more than one value in each channel, got shape {x.shape}; "
            "use batch_norm_inference for a single row"
        )
    return _forward(call, shapes, weight, bias, eps, out)


@replayed
def batch_norm_inference(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`batch_norm` of `(N, C, ...)` by `(C,)` statistics. `weight` and `bias` may be None."""
    call = Call(x=x)
    return _forward(call, _planes(call.inputs[0]), weight, bias, eps, out, (mean, var))[0]


@replayed
def batch_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> Gradients:
    """The gradients `(dx, dweight, dbias)` of the `batch_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the other two are `(C,)`.
    """
    call = _going_back(dy, x, stats, "batch_norm")
    return _backward(call, _planes(call.inputs[1]), weight, stats, out)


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
) -> Gradients:
    """`(dx, dweight, dbias)` for the `layer_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    call = _going_back(dy, x, stats, "layer_norm")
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
    eps = float(np.finfo(call.dtype).eps) if eps is None else eps
    return _forward(call, shapes, weight, None, eps, out)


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
) -> Gradients:
    call = _going_back(dy, x, stats, "rms_norm")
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
) -> Gradients:
    """`(dx, dweight, dbias)` for the `group_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    call = _going_back(dy, x, stats, "group_norm")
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
) -> Gradients:
    """`(dx, dweight, dbias)` for the `instance_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the others that of a weight.
    """
    call = _going_back(dy, x, stats, "instance_norm")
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
    rows, channels, length = _planes(x).kernel
    if groups is None:
        return _Shapes((rows, channels, 1, length), (channels,), (rows, channels))
    check_groups(groups, channels)
    return _Shapes((rows, groups, channels // groups, length), (channels,), (rows, groups))


def _planes(x: Array) -> _Shapes:
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C) or (N, C, ...), got {x.shape}")
    return _Shapes((*x.shape[:2], math.prod(x.shape[2:])), x.shape[1:2], x.shape[1:2])


def _going_back(dy: Any, x: Any, stats: object, source: str) -> Call:
    if not isinstance(stats, Statistics):
        raise TypeError(f"stats must be what {source} returned, got {type(stats).__name__}")
    call = Call(dy=dy, x=x)
    expect_shape("dy", call.inputs[0], call.inputs[1].shape)
    return call


def _given(call: Call, shapes: _Shapes, prefix: str, mean: Any, var: Any) -> Iterator[Array]:
    for name, values in ("mean", mean), ("var", var):
        if values is None:
            raise TypeError("mean and var must be arrays, got None")
        yield call.vector(prefix + name, values, shapes.statistics, _DOUBLE)


def _shaped(shape: tuple[int, ...], *arrays: Array) -> list[Array]:
    return [array if array.shape == shape else array.reshape(shape) for array in arrays]


def _run(call: Call, shapes: _Shapes, arrays: NormArrays, eps: float, measure: bool) -> None:
    if len(shapes.kernel) == 3:
        call.backend.batch_norm(arrays, eps, measure)
    else:
        call.backend.row_norm(arrays, eps, shapes.centered)


def _forward(
    call: Call, shapes: _Shapes, weight: Any, bias: Any, eps: Any, out: Any, stored: Any = ()
) -> tuple[Any, Statistics]:
    if len(shapes.kernel) == 4:
        check_group_size(math.prod(shapes.kernel[2:]))
    x, eps = call.operand(call.inputs[0]), arguments.number("eps", eps, "[0, inf)")
    weight = call.vector("weight", weight, shapes.weight)
    bias = call.vector("bias", bias, shapes.weight)
    new = (call.backend.empty((math.prod(shapes.statistics),), _DOUBLE) for _ in range(2))
    mean, var = _given(call, shapes, "", *stored) if stored else new
    y = call.result(x.shape, out)
    if x.size:
        x, result = _shaped(shapes.kernel, x, y)
        arrays = NormArrays(x, None, result, weight, bias, None, None, mean, var)
        _run(call, shapes, arrays, eps, measure=not stored)
    elif not stored:
        call.fill(math.nan, mean, var)
    mean, var = _shaped(shapes.statistics, mean, var)
    return call.deliver(y, out), Statistics(mean, var, eps)


def _backward(call: Call, shapes: _Shapes, weight: Any, stats: Statistics, out: Any) -> Gradients:
    (dy, x), eps = map(call.operand, call.inputs), arguments.number("eps", stats.eps, "[0, inf)")
    mean, var = _given(call, shapes, "stats.", stats.mean, stats.var)
    weight, dx = call.vector("weight", weight, shapes.weight), call.result(x.shape, out)
    dweight, dbias = (call.new(math.prod(shapes.weight)) for _ in range(2))
    if x.size:
        x, dy, result = _shaped(shapes.kernel, x, dy, dx)
        arrays = NormArrays(x, dy, result, weight, None, dweight, dbias, mean, var)
        _run(call, shapes, arrays, eps, measure=False)
    else:
        call.fill(0.0, dweight, dbias)
    dweight, dbias = _shaped(shapes.weight, dweight, dbias)
    return call.deliver(dx, out), dweight, dbias
