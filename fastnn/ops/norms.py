"""Batch norm of `(N, C)` or `(N, C, ...)`, over every axis but the channels'."""

import math
from typing import Any, NamedTuple

from fastnn import arguments
from fastnn.ops.call import Call, expect_shape, replayed
from fastnn.plan.backend import DTYPES, Array, NormArrays

_DOUBLE = DTYPES["float64"]


class Statistics(NamedTuple):
    """A norm's mean and biased variance, in float64, and the `eps` that went with them."""

    mean: Any
    var: Any
    eps: float


def expect_statistics(stats: object, source: str) -> None:
    if not isinstance(stats, Statistics):
        raise TypeError(f"stats must be what {source} returned, got {type(stats).__name__}")


@replayed
def batch_norm(
    x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None
) -> tuple[Any, Statistics]:
    """`(x - mean) / sqrt(var + eps) * weight + bias` with the statistics of `x`, and those.

    `x` is `(N, C, ...)`. `weight`, `bias` and the statistics are `(C,)`. With no rows, the
    statistics are NaN.
    """
    call = Call(x=x)
    x, (rows, channels, length) = _planes(call, call.inputs[0])
    if rows * length == 1:
        raise ValueError(
            f"batch statistics need more than one value in each channel, got shape {x.shape}; "
            "use batch_norm_inference for a single row"
        )
    mean, var = (call.backend.empty((channels,), _DOUBLE) for _ in range(2))
    norm = _arrays(call, channels, weight, bias, mean, var, eps)
    y = call.result(x.shape, out)
    if x.size:
        shape = rows, channels, length
        call.backend.batch_norm(x.reshape(shape), norm, True, y.reshape(shape))
    else:
        call.fill(math.nan, mean, var)
    return call.deliver(y, out), Statistics(mean, var, norm.eps)


@replayed
def batch_norm_inference(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, eps: float = 1e-5, *, out: Any = None
) -> Any:
    """`batch_norm` of `(N, C, ...)` by `(C,)` statistics. `weight` and `bias` may be None."""
    call = Call(x=x)
    x, shape = _planes(call, call.inputs[0])
    norm = _arrays(call, shape[1], weight, bias, mean, var, eps)
    y = call.result(x.shape, out)
    if x.size:
        call.backend.batch_norm(x.reshape(shape), norm, False, y.reshape(shape))
    return call.deliver(y, out)


@replayed
def batch_norm_backward(
    dy: Any, x: Any, weight: Any, stats: Statistics, *, out: Any = None
) -> tuple[Any, Any, Any]:
    """The gradients `(dx, dweight, dbias)` of the `batch_norm` call that returned `stats`.

    `dy` and `dx` have the shape of `x`, and the other two are `(C,)`.
    """
    expect_statistics(stats, "batch_norm")
    call = Call(dy=dy, x=x)
    expect_shape("dy", call.inputs[0], call.inputs[1].shape)
    dy, (x, shape) = call.operand(call.inputs[0]), _planes(call, call.inputs[1])
    norm = _arrays(call, shape[1], weight, None, *stats)
    dx, dweight, dbias = call.result(x.shape, out), call.new(shape[1]), call.new(shape[1])
    if x.size:
        call.backend.batch_norm_backward(
            dy.reshape(shape), x.reshape(shape), norm, dx.reshape(shape), dweight, dbias
        )
    else:
        call.fill(0.0, dweight, dbias)
    return call.deliver(dx, out), dweight, dbias


def _planes(call: Call, x: Array) -> tuple[Array, tuple[int, int, int]]:
    """`x` as an operand, and its shape as `(N, C, L)`."""
    if x.ndim < 2:
        raise ValueError(f"x must have shape (N, C) or (N, C, ...), got {x.shape}")
    return call.operand(x), (x.shape[0], x.shape[1], math.prod(x.shape[2:]))


def _arrays(
    call: Call, channels: int, weight: Any, bias: Any, mean: Any, var: Any, eps: float
) -> NormArrays:
    if mean is None or var is None:
        raise TypeError("mean and var must be arrays, got None")
    return NormArrays(
        call.vector("weight", weight, (channels,)),
        call.vector("bias", bias, (channels,)),
        call.vector("mean", mean, (channels,), _DOUBLE),
        call.vector("var", var, (channels,), _DOUBLE),
        arguments.number("eps", eps, "[0, inf)"),
    )
