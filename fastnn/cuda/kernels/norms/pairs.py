"""Sums to 48 bits in pairs of float32 numbers, for cards on which float64 is 32 or 64 times slower.

A thread's `pairs` are `(2, 2, vector)`: for each of two sums, the high parts and the low ones.
Where float32 lacks the range, a sum ends as NaN or infinity, and the thread starts over in float64.
"""

import math
from typing import Any

import numpy as np

from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import instruction
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.elementary import Real

_FAST_FLOAT64 = ((8, 0), (9, 0), (10, 0))  # A100, H100, B200
_LEAST_PRODUCT = np.float32(2.0**-100)  # whose rounding error is still a float32 number

# A product and its rounding error. As two expressions, the compiler might fuse them with others.
_two_product = instruction(
    "mul.rn.f32 $0, $2, $3; neg.f32 $1, $0; fma.rn.f32 $1, $2, $3, $1;", "ff", "ff", pure=True
)


def pay_on(device: Device) -> bool:
    return device.capability not in _FAST_FLOAT64


@device_function
def two_sum(a: Real, b: Real) -> tuple[Real, Real]:
    """`a + b` and its rounding error (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@device_function
def product(a: Real, b: Real) -> tuple[Real, Real]:
    high, low = _two_product(a, b)
    underflows = (abs(high) < _LEAST_PRODUCT) & (a != np.float32(0)) & (b != np.float32(0))
    return (np.float32(math.nan) if underflows else high), low


@device_function
def add(pairs: Any, which: int, j: int, high: Real, low: Real) -> None:
    total, error = two_sum(pairs[which, 0, j], high)
    error += pairs[which, 1, j] + low
    pairs[which, 0, j] = total + error
    pairs[which, 1, j] = error - (pairs[which, 0, j] - total)
