import functools
import inspect

import mpmath as mp
import numpy as np
import pytest

from fastnn import ops
from fastnn.formulas.activations import ACTIVATIONS
from tests import reference
from tests.helpers import assert_close, host, on

each_activation = pytest.mark.parametrize("name", ACTIVATIONS)


def value_and_slope(name, device, x, **options):
    x, ones = on(device, x), on(device, np.ones_like(x))
    backward = getattr(ops, f"{name}_backward")
    return host(getattr(ops, name)(x, **options)), host(backward(ones, x, **options))


EXACT = {  # float64 is too coarse a reference for itself
    "sigmoid": lambda x: 1 / (1 + mp.exp(-x)),
    "tanh": mp.tanh,
    "gelu": lambda x: x * mp.ncdf(x),
    "silu": lambda x: x / (1 + mp.exp(-x)),
    "mish": lambda x: x * mp.tanh(mp.log1p(mp.exp(x))),
    "softplus": lambda x: mp.log1p(mp.exp(x)),
}


@functools.cache
def known_values(name, dtype):
    rng, count = np.random.default_rng(0), 20000 if dtype == "float32" else 250
    sizes = np.concatenate([rng.uniform(0, 6, count), 10 ** rng.uniform(-30, 0, count // 5)])
    sizes = np.concatenate([sizes, rng.uniform(6, 100, count // 5 + 1)])
    x = (sizes * rng.choice([-1, 1], len(sizes))).astype(dtype)
    if dtype == "float32" or name not in EXACT:
        return x, *reference.ACTIVATIONS[name](x.astype(float))
    with mp.workdps(130):
        pairs = [(EXACT[name](value), mp.diff(EXACT[name], value)) for value in map(mp.mpf, x)]
    return x, *np.array(pairs, float).T


@each_activation
def test_within_a_few_ulp(device, dtype, name, capfd):
    x, exact, exact_slope = known_values(name, dtype)
    value, slope = value_and_slope(name, device, x)
    assert "not vectorized" not in capfd.readouterr().err
    info = np.finfo(dtype)
    flushed = 1000 * info.tiny  # results this near to the subnormal numbers may be 0
    assert (abs(value - exact) <= 4 * info.eps * abs(exact) + flushed).all()
    # These slopes cross 0, and near there only the absolute error can be small.
    scale = abs(exact_slope) + (abs(x) < 3) * (name in ("gelu", "silu", "mish")) * 0.25
    assert (abs(slope - exact_slope) <= 6 * info.eps * scale + flushed).all()


@each_activation
def test_slope_matches_finite_differences(device, name):
    x, h = np.linspace(-5, 5, 64), 1e-6
    above, below = (value_and_slope(name, device, x + step)[0] for step in (h, -h))
    assert_close(value_and_slope(name, device, x)[1], (above - below) / (2 * h), 1e-8)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("leaky_relu", {"negative_slope": 0.25}),
        ("elu", {"alpha": 0.5}),
        ("softplus", {"beta": 4.0}),
        ("sine", {"frequency": 32.0}),
    ],
)
def test_options(device, dtype, name, options):
    x = np.linspace(-3, 3, 101, dtype=dtype)
    expected = reference.ACTIVATIONS[name](x.astype(float), **options)
    for ours, theirs in zip(value_and_slope(name, device, x, **options), expected):
        assert_close(ours, theirs, 4 * np.finfo(dtype).eps)
    assert set(options) < set(inspect.signature(getattr(ops, name)).parameters)


@each_activation
def test_nan_is_passed_on_and_spoils_no_neighbour(device, dtype, name):
    x = np.tile(np.array([np.nan, -1, 2], dtype), 13)
    value = value_and_slope(name, device, x)[0]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(value, reference.ACTIVATIONS[name](x.astype(float))[0], 1e-6)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"sine"}))
def test_limits_at_huge_and_infinite_inputs(device, dtype, name):
    far = np.array([-1e30, 1e30], dtype)
    value, slope = value_and_slope(name, device, np.concatenate([far, far * np.inf]))
    exact, exact_slope = reference.ACTIVATIONS[name](far.astype(float))
    limit = np.where(abs(exact) > 1e20, np.copysign(np.inf, exact), exact)
    np.testing.assert_allclose(value, [*exact, *limit], 1e-6)
    np.testing.assert_allclose(slope, [*exact_slope, *exact_slope], 1e-6)


def test_exp_does_not_overflow_in_any_lane(device):
    assert np.array_equal(value_and_slope("softplus", device, np.float32([90])), [[90], [1]])
    assert (value_and_slope("gelu", device, np.full(37, 25, np.float32))[0] == 25).all()


def test_sine_of_huge_angles(device, dtype):
    x = np.array([1.0, np.nan, 3e6, -7e12, 1e30, 999_999.0] * 7, dtype)
    value, slope = value_and_slope("sine", device, x)
    np.testing.assert_allclose(value, np.sin(x.astype(float)), 4 * np.finfo(dtype).eps)
    np.testing.assert_allclose(slope, np.cos(x.astype(float)), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "shape", [(), (0,), (3, 0), (1,), (33,), (129, 9), (2, 3, 4, 5), (70000, 2), (2, 70000)]
)
def test_any_shape(device, shape):
    x, dy = (np.asarray(a) for a in np.random.default_rng(1).standard_normal((2, *shape)))
    assert_close(ops.tanh(on(device, x)), np.tanh(x), 1e-15)
    assert_close(ops.tanh_backward(on(device, dy), on(device, x)), dy / np.cosh(x) ** 2, 1e-14)


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"dy must have shape \(3,\), got \(3, 1\)"):
        ops.relu_backward(np.ones((3, 1)), np.ones(3))
    with pytest.raises(ValueError, match="beta must be"):
        ops.softplus([1.0], beta=0)
    with pytest.raises(AttributeError, match="no function 'swish'"):
        _ = ops.swish
