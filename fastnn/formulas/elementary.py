"""exp, log1p and the like as branch-free polynomials, since calls to libm do not vectorize.

Each formula takes float32 or float64 and stays in that type. A bare literal would promote to
float64, so constants are written `real(0.5)`, with `real = type(x)`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numba.extending import register_jitable

Real = Any  # np.float32 or np.float64, the same throughout a call
Formula = Callable[..., Any]
F = TypeVar("F", bound=Formula)


def formula(function: F) -> F:
    """Lets kernels on either device inline `function`, which stays plain Python.

    It may contract a multiply and an add, and nothing else: the other fast-math flags drop NaN
    checks or undo the rounding tricks below.
    """
    register_jitable(error_model="numpy", fastmath={"contract"}, forceinline=True)(function)
    return function


@formula
def is_single(x: Real) -> bool:
    """Whether `x` is a float32. The compiler folds this to a constant."""
    real = type(x)
    return real(1) + real(1e-10) == real(1)


@formula
def _horner(total: Real, x: Real, coefficients: tuple[float, ...]) -> Real:
    for i in range(len(coefficients)):
        total = total * x + type(x)(coefficients[i])
    return total


def polynomial(single: list[float], double: list[float]) -> Formula:
    """A polynomial with coefficients for float32 and for float64, highest power first."""
    # In two halves: LLVM unrolls only short loops, and a loop that is left stops it vectorizing.
    half = (len(double) + 1) // 2
    short, upper, lower = tuple(single[1:]), tuple(double[1:half]), tuple(double[half:])
    short_start, long_start = single[0], double[0]

    @formula
    def evaluate(x: Real) -> Real:
        real = type(x)
        if is_single(x):
            return _horner(real(short_start), x, short)
        return _horner(_horner(real(long_start), x, upper), x, lower)

    return evaluate


def series(term: Callable[[int], float], single: int, double: int) -> Formula:
    """The sum of `term(k) * x**k`, with as many terms as float32 or float64 needs."""
    return polynomial(*([term(k) for k in reversed(range(n))] for n in (single, double)))


_exp_series = series(lambda k: 1 / math.factorial(k + 2), 6, 12)
_atanh_series = series(lambda k: 2 / (2 * k + 3), 7, 16)
_sin_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 4, 8)
_cos_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 2), 5, 8)

# Chebyshev fits of Q(a) * exp(a**2 / 2) / t in t - 1/2, where t = 4 / (4 + a) and Q is the normal
# distribution's upper tail, for a up to 14 (float32) and 39 (float64).
# fmt: off
NORMAL_TAIL = [
    -0.0011521926588516777, 0.003087661159319877, -0.0009536561958983414,
    -0.00494692518758364, 0.004702232270523042, 0.004348902024750654, -0.008281420940963517,
    -0.002571232191159359, 0.012112650405959201, 0.0007338142534807293, -0.01799307711607577,
    -0.000488554912131091, 0.02958009900761498, 0.008534039262542729, -0.052186188978941526,
    -0.05567507799056408, 0.06032151170484696, 0.2415862995655013, 0.3730437159195472,
    0.3871374007422045, 0.3039483209859455, 0.18882128260393788,
]
_tail_fit = polynomial(
    [
        0.0153836033, 0.0128807507, -0.0503141721, -0.0564189392, 0.0602340056, 0.241626755,
        0.37304537, 0.387136684, 0.303948309, 0.188821285,
    ],
    NORMAL_TAIL,
)
# fmt: on


@formula
def decay(x: Real, correction: Real) -> tuple[Real, Real]:
    """`exp(-x)` and `expm1(-x)` for `x >= 0`. Results too small to be normal numbers flush to 0.

    A `correction` of up to 0.03 is added to `x` without rounding the sum.
    """
    real = type(x)
    if is_single(x):
        x = real(88) if x > real(88) else x
        # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
        biased = real(12582912 + 127) - x * real(1.4426950408889634)
        k = biased - real(12582912 + 127)
        r = (k * real(-0.693359375) - x) + (k * real(2.1219444005469058e-4) - correction)
        power = real(np.int32(np.float32(biased).view(np.int32) << 23).view(np.float32))
    else:
        x = real(709) if x > real(709) else x
        biased = real(6755399441055744 + 1023) - x * real(1.4426950408889634)
        k = biased - real(6755399441055744 + 1023)
        r = (k * real(-0.6931471803691238) - x) + (k * real(-1.9082149292705877e-10) - correction)
        power = real(np.int64(np.float64(biased).view(np.int64) << 52).view(np.float64))
    growth = power * (r + r * r * _exp_series(r))
    return power + growth, (power - real(1)) + growth


@formula
def log1p(x: Real) -> Real:
    """`log(1 + x)` for `x` in [0, 1], as `2 atanh(x / (2 + x))`."""
    real = type(x)
    s = x / (real(2) + x)
    return (s + s) + s * (s * s) * _atanh_series(s * s)


@formula
def log(x: float) -> float:
    """The logarithm of a finite float64 of at least 1."""
    bits = np.float64(x).view(np.int64)
    mantissa = np.int64(bits & (2**52 - 1) | 1023 << 52).view(np.float64)
    return float(np.int32((bits >> 52) - 1023) * 0.6931471805599453 + log1p(mantissa - 1.0))


@formula
def logistic(x: Real) -> tuple[Real, Real, Real]:
    """`sigmoid(x)`, `sigmoid(-x)` and `exp(-|x|)`, each accurate in its own tail."""
    real = type(x)
    e, _ = decay(abs(x), real(0))
    large = real(1) / (real(1) + e)
    small = e * large
    return (small if x < real(0) else large), (large if x < real(0) else small), e


@formula
def normal_tail(a: Real) -> tuple[Real, Real]:
    """The standard normal's upper tail and its density, for `a` in [0, 39]."""
    real = type(a)
    # A rounded a**2 would cost a**2 ulp. The square of its leading half is exact.
    rounder = real(1.5 * 2.0**15 if is_single(a) else 1.5 * 2.0**32)
    head = (a + rounder) - rounder
    gauss, _ = decay(real(0.5) * head * head, real(0.5) * (a - head) * (a + head))
    t = real(1) / (real(1) + real(0.25) * a)
    return gauss * (t * _tail_fit(t - real(0.5))), gauss * real(0.3989422804014327)


SINCOS_REACH = 1e6


@formula
def sincos(x: Real) -> tuple[Real, Real]:
    """`sin(x)` and `cos(x)` for `|x|` up to `SINCOS_REACH`."""
    real = type(x)
    wide = np.float64(x)
    biased = wide * 0.6366197723675814 + 6755399441055744.0
    k = biased - 6755399441055744.0
    quadrant = np.float64(biased).view(np.int64)
    # pi / 2 in three parts, of which the first two times k are exact.
    r = real(wide - k * 1.5707963267341256 - k * 6.077100506303966e-11 - k * 2.0222662487959506e-21)
    sin = r + r * (r * r) * _sin_series(r * r)
    cos = real(1) + (r * r) * _cos_series(r * r)
    sin, cos = (cos if quadrant & 1 else sin), (-sin if quadrant & 1 else cos)
    return (-sin if quadrant & 2 else sin), (-cos if quadrant & 2 else cos)
