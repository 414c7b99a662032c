"""What a user's function calls in place of some functions of `math` and NumPy.

numba-cuda lacks most of NumPy's, Numba's `where` and `clip` need arrays, and the C library's `exp`
and `tanh` do not vectorize.
"""

import math
import operator
from typing import Any

import numpy as np

from fastnn.formulas.activations import Tanh
from fastnn.formulas.elementary import Real, formula
from fastnn.formulas.elementary import exp as _exp

_tanh = Tanh.evaluate


@formula
def _float(x: Any) -> Real:
    return x * np.float32(1)


@formula
def exp(x: Any) -> Real:
    return _exp(_float(x))


@formula
def tanh(x: Any) -> Real:
    return _tanh(_float(x), _float(x))[0]


@formula
def maximum(a: Real, b: Real) -> Real:
    return a if a > b or a != a else b


@formula
def minimum(a: Real, b: Real) -> Real:
    return a if a < b or a != a else b


@formula
def clip(x: Real, low: Real, high: Real) -> Real:
    above = x if low is None else maximum(x, low)
    return above if high is None else minimum(above, high)


@formula
def where(condition: bool, a: Real, b: Real) -> Real:
    return a if condition else b


@formula
def sign(x: Real) -> Real:
    return type(x)(1) if x > 0 else type(x)(-1) if x < 0 else x


@formula
def square(x: Real) -> Real:
    return x * x


@formula
def floor(x: Real) -> Real:
    return x // type(x)(1) if abs(x) < math.inf else x


@formula
def ceil(x: Real) -> Real:
    return -floor(-x)


@formula
def logaddexp(a: Real, b: Real) -> Real:
    gap = abs(a - b)
    return maximum(a, b) + math.log1p(exp(-(type(gap)(0) if a == b else gap)))


_FROM_MATH = ("copysign", "expm1", "fabs", "isfinite", "isinf", "isnan", "log1p", "sqrt")
_OWN = (exp, tanh, maximum, minimum, clip, where, sign, square, floor, ceil, logaddexp)

STAND_INS: dict[Any, Any] = {
    math.exp: exp,
    math.tanh: tanh,
    np.absolute: abs,
    np.negative: operator.neg,
    np.power: operator.pow,
    **{getattr(np, name): getattr(math, name) for name in _FROM_MATH},
    **{getattr(np, function.__name__): function for function in _OWN},
}
