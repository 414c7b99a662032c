"""The core of normalization: moments that merge, the normalizing map, and its backward.

Statistics are float64 throughout. Only the three maps applied to each value are in its own type.
"""

import math

import numpy as np

from fastnn.formulas.elementary import Real, formula

Moments = tuple[float, float, float]  # count, mean, and M2: the sum of squares about the mean


@formula
def from_shifted_sums(count: float, shift: float, total: float, squares: float) -> Moments:
    """Moments from the sums of `x - shift` and its square, where `shift` is one of the values."""
    offset = total / count
    spread = squares - total * offset
    return count, shift + offset, (0.0 if spread < 0.0 else spread)


@formula
def merge(
    count: float, mean: float, m2: float, other_count: float, other_mean: float, other_m2: float
) -> Moments:
    """The moments of two groups together (Chan et al.). One may be empty, with all three 0."""
    share = other_count / (count + other_count)
    gap = other_mean - mean
    return count + other_count, mean + gap * share, m2 + other_m2 + (gap * count) * (gap * share)


@formula
def track(
    stored_mean: float, stored_var: float, count: float, mean: float, m2: float, momentum: float
) -> tuple[float, float]:
    """The stored statistics, moved toward a batch's mean and unbiased variance."""
    keep = 1.0 - momentum
    return keep * stored_mean + momentum * mean, keep * stored_var + momentum * m2 / (count - 1.0)


@formula
def inverse_deviation(var: float, eps: float) -> float:
    return 1.0 / math.sqrt(var + eps)


@formula
def forward_terms(mean: float, rstd: float, weight: Real, bias: Real) -> tuple[Real, Real, Real]:
    """The `center`, `scale` and `shift` of `normalize`. The shift makes up for rounding the mean."""
    real = type(weight)
    center = real(mean)
    scale = np.float64(weight) * rstd
    return center, real(scale), real(np.float64(bias) - (mean - np.float64(center)) * scale)


@formula
def normalize(x: Real, center: Real, scale: Real, shift: Real) -> Real:
    return (x - center) * scale + shift


@formula
def backward_terms(
    total: float, moment: float, share: float, mean: float, rstd: float, center: Real
) -> tuple[Real, Real, Real, Real]:
    """`dweight`, `dbias`, and the `offset` and `tilt` of `normalize_backward`.

    `total` and `moment` are the sums of `dy` and of `dy * (x - center)`. `share` is one over the
    count, or 0 if the statistics were stored ones and so do not depend on `x`.
    """
    real = type(center)
    rounding = mean - np.float64(center)
    dweight = (moment - rounding * total) * rstd
    tilt = dweight * rstd * share
    return real(dweight), real(total), real(total * share - rounding * tilt), real(tilt)


@formula
def normalize_backward(
    dy: Real, x: Real, center: Real, scale: Real, offset: Real, tilt: Real
) -> Real:
    return (dy - offset - (x - center) * tilt) * scale
