"""Matrix products."""

import math
from typing import Any

from fastnn import arguments
from fastnn.ops.call import Call, expect_shape, replayed
from fastnn.plan.backend import DTYPES, Array


@replayed
def matmul(a: Any, b: Any, *, precision: str | None = None, out: Any = None) -> Any:
    """`a @ b`, from `(m, k)` and `(k, n)` to `(m, n)`. Either may be a vector, as in NumPy.

    `precision` follows the inputs unless it is given. "bfloat16" lets a device that has products in
    it round float32 operands; the result is float32.
    """
    call = Call(a=a, b=b)
    precision = _precision(call, precision)
    a, b = call.inputs
    if not (0 < a.ndim < 3 and 0 < b.ndim < 3 and a.shape[-1] == b.shape[0]):
        raise ValueError(f"matmul needs shapes (m, k) and (k, n), got {a.shape} and {b.shape}")
    a, b = call.operand(a, strided=True), call.operand(b, strided=True)
    c = matrix = call.result(a.shape[:-1] + b.shape[1:], out)
    if c.ndim < 2:
        a = a.reshape((1, a.size)) if a.ndim == 1 else a
        b = b.reshape((b.size, 1)) if b.ndim == 1 else b
        matrix = c.reshape((a.shape[0], b.shape[1]))
    call.backend.matmul(a, b, None, matrix, precision)
    return call.deliver(c, out)


@replayed
def linear(
    x: Any, weight: Any, bias: Any = None, *, precision: str | None = None, out: Any = None
) -> Any:
    """`x @ weight.T + bias`, from `(..., in)`, `(out, in)` and `(out,)` to `(..., out)`."""
    call = Call(x=x, weight=weight)
    precision = _precision(call, precision)
    x, weight = call.inputs
    shape = _output_shape(x, weight)
    x, weight = _matrix(call, x), call.operand(weight, strided=True)
    bias = call.vector("bias", bias, shape[-1:])
    y = call.result(shape, out)
    call.backend.matmul(x, weight.T, bias, _flattened(y), precision)
    return call.deliver(y, out)


@replayed
def linear_backward(
    dy: Any, x: Any, weight: Any, *, precision: str | None = None, out: Any = None
) -> tuple[Any, Any, Any]:
    """The gradients `(dx, dweight, dbias)` of `linear`, from `dy` of shape `(..., out)`.

    They are `(..., in)`, `(out, in)` and `(out,)`.
    """
    call = Call(dy=dy, x=x, weight=weight)
    precision = _precision(call, precision)
    dy, x, weight = call.inputs
    expect_shape("dy", dy, _output_shape(x, weight))
    dy, rows = _flattened(call.operand(dy)), _matrix(call, x)
    weight, dx = call.operand(weight, strided=True), call.result(x.shape, out)
    dweight, dbias = call.new(*weight.shape), call.new(weight.shape[0])
    call.backend.matmul(dy, weight, None, _flattened(dx), precision)
    call.backend.matmul(dy.T, rows, None, dweight, precision)
    call.backend.column_sums(dy, dbias)
    return call.deliver(dx, out), dweight, dbias


def _precision(call: Call, precision: str | None) -> str:
    if precision is None:
        return "float32" if call.dtype.itemsize == 4 else "float64"
    call.dtype = DTYPES[arguments.choice("precision", precision, DTYPES)]
    return precision


def _output_shape(x: Array, weight: Array) -> tuple[int, ...]:
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            "x and weight must have shapes (..., in) and (out, in), "
            f"got {x.shape} and {weight.shape}"
        )
    return (*x.shape[:-1], weight.shape[0])


def _flattened(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _matrix(call: Call, x: Array) -> Array:
    return _flattened(call.operand(x, strided=x.ndim == 2))
