"""exp, log1p and the like as branch-free polynomials, since calls to libm do not vectorize.

Each formula takes float32 or float64 and stays in that type. A bare literal would promote to
float64, so constants are written `real(0.5)`, with `real = type(x)`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.compiler.jit import formula as formula

Real = Any  # np.float32 or np.float64, the same throughout a call
Formula = Callable[..., Any]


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


_sin_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 3), 4, 8)
_cos_series = series(lambda k: (-1) ** (k + 1) / math.factorial(2 * k + 2), 5, 8)

# These fits have the least greatest relative error in the function that each one is a part of.
# fmt: off
_exp_fit = polynomial(  # (exp(r) - 1 - r) / r**2, for |r| up to ln(2) / 2 + 0.03
    [0.00138813662, 0.00837252101, 0.0416674101, 0.166664952, 0.49999997],
    [
        2.5054205157447083e-08, 2.763845445259066e-07, 2.7557441890143405e-06,
        2.4801472972122176e-05, 0.00019841269640443455, 0.0013888888959104914,
        0.008333333333442626, 0.041666666666491985, 0.16666666666666488, 0.5000000000000012,
    ],
)
_atanh_fit = polynomial(  # (2 atanh(s) - 2 s) / s**3 in s**2, for s up to 1 / 3
    [0.280251321, 0.27999012, 0.400217065, 0.66666413],
    [
        0.1701984611144879, 0.08339382851652913, 0.12106260660913866, 0.1330094987329771,
        0.15386561900257884, 0.1818174382097737, 0.2222222397313911, 0.2857142854778766,
        0.4000000000015792, 0.666666666666663,
    ],
)
# The ratio of these two is the standard normal's upper tail times exp(a**2 / 2), until that tail
# underflows.
NORMAL_TAIL = (
    [
        1.3742709785301135e-06, 3.6997216812126756e-05, 0.00048758602646190377,
        0.004069721044508892, 0.023530122344733326, 0.09739705001559673, 0.2886587387406871,
        0.5931022792398641, 0.7742219981699302, 0.5,
    ],
    [
        3.4447864917997387e-06, 9.273826974161364e-05, 0.0012256417069498053,
        0.010294016097908441, 0.06019657776891718, 0.2541539885305244, 0.7801317326883733,
        1.7113458938853152, 2.558303888795073, 2.346328557142716, 1.0,
    ],
)
_tail_numerator = polynomial(
    [0.00402008162, 0.0399835486, 0.181305075, 0.435684311, 0.5], NORMAL_TAIL[0]
)
_tail_denominator = polynomial(
    [0.010076707, 0.100231274, 0.464375839, 1.19447765, 1.66925354, 1.0], NORMAL_TAIL[1]
)
# fmt: on


@formula
def exp_minus(x: Real, correction: Real) -> tuple[Real, Real]:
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
    growth = power * (r + r * r * _exp_fit(r))
    return power + growth, (power - real(1)) + growth


@formula
def exp(x: Real) -> Real:
    real = type(x)
    root, _ = exp_minus(real(0.5) * abs(x), real(0))  # a normal number wherever exp is finite
    root = root if x < real(0) else real(1) / root
    return root * root


@formula
def log1p(x: Real) -> Real:
    """`log(1 + x)` for `x` in [0, 1], as `2 atanh(x / (2 + x))`."""
    real = type(x)
    s = x / (real(2) + x)
    return (s + s) + s * (s * s) * _atanh_fit(s * s)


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
    e, _ = exp_minus(abs(x), real(0))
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
    half = real(0.5) * head
    gauss, _ = exp_minus(half * head, (a - head) * (real(0.5) * a + half))
    ratio = _tail_numerator(a) * (real(1) / _tail_denominator(a))  # a GPU divides more slowly
    return gauss * ratio, gauss * real(0.3989422804014327)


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
