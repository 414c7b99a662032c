"""The row norm's kernels against float64 NumPy, for each way that threads share the groups."""

import numpy as np
import pytest

from fastnn.cuda.kernels.norms.row_norm import kernels
from fastnn.plan.backend import NormArrays
from tests.cuda.harness import TARGETS, assemble

EPS = 1e-5


def reference(x, dy, weight, bias, centered):
    """`(y, mean, var, dx, dweight, dbias)` for `(N, G, C / G, L)`."""
    x, dy, within = x.astype(np.float64), dy.astype(np.float64), {"axis": (2, 3), "keepdims": True}
    weight, bias = (v.reshape(*x.shape[1:3], 1) for v in (weight, bias))
    mean = x.mean(**within) * centered
    var = np.square(x - mean).mean(**within)
    unit, g = (x - mean) / np.sqrt(var + EPS), dy * weight
    dx = (g - centered * g.mean(**within) - unit * (g * unit).mean(**within)) / np.sqrt(var + EPS)
    return unit * weight + bias, mean, var, dx, (dy * unit).sum((0, 3)), dy.sum((0, 3))


def run(backend, x, dy, weight, bias, centered, skew=0):
    """The same results from the kernels. `skew` moves the input off its alignment."""
    flat = backend.from_host(np.concatenate([np.zeros(skew, x.dtype), x.ravel()]))
    x, dy = flat[skew:].reshape(x.shape), backend.from_host(dy)
    weight, bias = (None if v is None else backend.from_host(v) for v in (weight, bias))
    mean, var = (backend.empty((x.shape[0] * x.shape[1],), np.float64) for _ in range(2))
    y, dx = (backend.empty(x.shape, x.dtype) for _ in range(2))
    dweight, dbias = (backend.empty((x.shape[1] * x.shape[2],), x.dtype) for _ in range(2))
    backend.row_norm(NormArrays(x, None, y, weight, bias, None, None, mean, var), EPS, centered)
    backend.row_norm(NormArrays(x, dy, dx, weight, bias, dweight, dbias, mean, var), EPS, centered)
    return [array.numpy() for array in (y, mean, var, dx, dweight, dbias)]


def check(backend, shape, dtype=np.float32, centered=True, affine=True, skew=0):
    rng, channels = np.random.default_rng(0), shape[1] * shape[2]
    x, dy = 3 + rng.standard_normal(shape, dtype), 0.5 + rng.standard_normal(shape, dtype)
    weight, bias = rng.standard_normal((2, channels), dtype) if affine else (None, None)
    actual = run(backend, x, dy, weight, bias, centered, skew)
    weight, bias = (weight, bias) if affine else (np.ones(channels), np.zeros(channels))
    limit = 2e-6 if dtype == np.float32 else 1e-13
    for ours, exact in zip(actual, reference(x, dy, weight, bias, centered)):
        assert np.linalg.norm(ours.ravel() - exact.ravel()) <= limit * np.linalg.norm(exact)


SHAPES = {
    "a lane for each group": (37, 9, 3, 1),
    "a few lanes": (5, 1, 100, 1),
    "a warp, unaligned rows": (3, 2, 131, 1),
    "channels of several values": (3, 2, 3, 8),
    "channels that split an access": (3, 2, 2, 6),
    "a block": (2, 1, 3, 700),
    "parts": (1, 2, 1, 9001),
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_way_to_share_the_groups(backend, shape):
    check(backend, shape)


@pytest.mark.parametrize(
    "options", [{"dtype": np.float64}, {"centered": False}, {"affine": False}, {"skew": 1}], ids=str
)
def test_options(backend, options):
    check(backend, (7, 2, 12, 1), **options)


def test_values_that_cancel_or_overflow(backend):
    x = np.array([[30000, 30001, 30002], [1000.1] * 3, [-3e19, 0, 3e19]], np.float32)
    y = run(backend, x.reshape(3, 1, 3, 1), np.ones((3, 1, 3, 1), np.float32), None, None, True)[0]
    np.testing.assert_allclose(y.reshape(3, 3), np.outer([1, 0, 1], [-1, 0, 1]) * 1.5**0.5, 1e-5)


@pytest.mark.parametrize(
    "shape",
    [
        (70000, 1, 4, 1),
        (2, 70000, 1, 3),
        (2, 1, 3_000_000, 1),
        (3, 2, 5, 400_000),
        (900, 8, 4, 196),
    ],
    ids=str,
)
def test_large_shapes(gpu, shape):
    check(gpu, shape)


@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize(("real", "vector"), [(np.float32, 4), (np.float64, 1)])
def test_the_kernels_assemble(target, real, vector):
    for factory in (kernels.forward_kernel, kernels.backward_kernel, kernels.parameters_kernel):
        assert assemble(factory(real, vector), target).stack == 0
