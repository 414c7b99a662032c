"""The core of normalization: moments that merge, the normalizing map, and its backward.

Statistics are float64 throughout. Only the three maps applied to each value are in its own type.
"""

import math
from typing import Any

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


def merge_jointly(
    count: float, mean: Any, m2: Any, other_count: float, other_mean: Any, other_m2: Any
) -> Moments:
    """`merge` for NumPy stacks of vectors, whose M2 are matrices of sums of products."""
    gap, share = other_mean - mean, other_count / (count + other_count)
    between = gap[..., None] * gap[..., None, :] * (count * share)
    return count + other_count, mean + gap * share, m2 + other_m2 + between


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
    """The `center`, `scale` and `shift` of `normalize`. The shift has what center lost."""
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


@formula
def ghost_count(rows: int, ghost_size: int) -> int:
    """How many ghost batches there are. Number `i` starts at row `rows * i // count`."""
    return max(1, rows // ghost_size)


@formula
def renorm_terms(
    mean: float,
    var: float,
    stored_mean: float,
    stored_var: float,
    eps: float,
    opening: float,
    r_max: float,
    d_max: float,
) -> tuple[float, float]:
    """Batch Renormalization's `r` and `d`, within limits that are `opening` of the way open.

    The layer is then a batch norm with `weight * r` and `bias + weight * d`, in which `r` and `d`
    are constants. So the weight's gradient is `r * dweight + d * dbias` of that batch norm.
    """
    r_limit, d_limit = 1.0 + opening * (r_max - 1.0), opening * d_max
    stored_rstd = inverse_deviation(stored_var, eps)
    r, d = math.sqrt(var + eps) * stored_rstd, (mean - stored_mean) * stored_rstd
    return min(max(r, 1.0 / r_limit), r_limit), min(max(d, -d_limit), d_limit)


@formula
def renorm_schedule(tracked: int, warmup: int, momentum: float) -> tuple[float, float]:
    """The `opening` of `renorm_terms`, and the momentum for `track`, after `tracked` batches.

    The momentum starts at 1, which leaves nothing of the initial 0 and 1, and falls so that the
    average covers about the last tenth of the training, until it is down to the layer's own.
    """
    opening = 1.0 if tracked >= 2 * warmup else max(0.0, (tracked - warmup) / warmup)
    return opening, max(momentum, 10.0 / (tracked + 10))


@formula
def weight_norm_scale(squares: float, magnitude: float) -> float:
    """What turns a column `v`, with this sum of squares, into its weights. Zeros stay zeros."""
    return magnitude / math.sqrt(squares) if squares != 0.0 else 0.0


@formula
def weight_norm_backward(
    squares: float, magnitude: float, dot: float
) -> tuple[float, float, float]:
    """From `dot`, the sum of `dw * v`: the magnitude's gradient, and a, b of `dv = a dw - b v`."""
    inverse = weight_norm_scale(squares, 1.0)
    return dot * inverse, magnitude * inverse, magnitude * inverse * dot * inverse * inverse
