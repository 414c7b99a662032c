import numpy as np
import pytest

from fastnn import ops
from fastnn.cpu.runtime import team
from tests import reference
from tests.helpers import TOLERANCE, assert_close, host, on

SHAPES = [(3, 1), (5, 33), (33, 129), (129, 16), (70000, 2), (4, 70000), (1, 3, 40), (5, 4, 3)]
SHAPES += [(6, 7, 1), (3, 5, 7, 9), (2, 1, 4100), (17, 33, 2, 1, 8)]
SHAPES += [(1031, 3), (400, 63), (389, 5, 3), (7, 130, 9), (40, 50, 63), (20, 2, 70), (9, 40, 65)]


def columns(device, values):
    """`values` as one channel in both layouts: down a column, and along a plane."""
    x = np.array(values, np.float32)
    return [on(device, x.reshape(shape)) for shape in [(-1, 1), (1, 1, -1)]]


@pytest.mark.parametrize("shape", SHAPES)
def test_against_the_reference(device, dtype, shape):
    rng = np.random.default_rng(0)
    x, dy = (3 + 2 * rng.standard_normal((2, *shape))).astype(dtype)
    w, b = rng.standard_normal((2, shape[1])).astype(dtype)
    expected, mean, var, backward = reference.batch_norm(x, w, b)
    x_, dy_, w_, b_ = (on(device, array) for array in (x, dy, w, b))

    y, stats = ops.batch_norm(x_, w_, b_)
    assert (y.dtype, stats.mean.dtype, stats.var.dtype) == (dtype, np.float64, np.float64)
    assert_close(y, expected, TOLERANCE[dtype])
    assert_close(stats.mean, mean, TOLERANCE[dtype])
    assert_close(stats.var, var, TOLERANCE[dtype])
    assert_close(ops.batch_norm_inference(x_, w_, b_, mean, var), expected, TOLERANCE[dtype])
    assert_close(ops.batch_norm(x_)[0], reference.batch_norm(x, 1, 0)[0], TOLERANCE[dtype])
    floor = (x.size / shape[1]) ** 0.5
    for ours, theirs in zip(ops.batch_norm_backward(dy_, x_, w_, stats), backward(dy)):
        assert_close(ours, theirs, 10 * TOLERANCE[dtype], floor)


@pytest.mark.parametrize("shape", [(6, 3), (3, 2, 4)])
def test_backward_matches_finite_differences(device, shape):
    rng = np.random.default_rng(1)
    (x, dy, direction), w = rng.standard_normal((3, *shape)), rng.standard_normal(shape[1])

    def total(step):
        return (host(ops.batch_norm(on(device, x + step * direction), w, eps=0.1)[0]) * dy).sum()

    stats = ops.batch_norm(on(device, x), w, eps=0.1)[1]
    dx = host(ops.batch_norm_backward(on(device, dy), on(device, x), w, stats)[0])
    assert (dx * direction).sum() == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, 1e-7)


@pytest.mark.parametrize(
    "values", [[30000, 30001, 30002], [30000, 30001, 30001], [-3e19, 3e19], [1e6] + [0, 1] * 500]
)
def test_hard_columns(device, values):
    expected = reference.batch_norm(np.array(values, np.float32)[:, None], 1, 0)[0].ravel()
    for x in columns(device, values):
        assert_close(host(ops.batch_norm(x)[0]).ravel(), expected, 1e-6)


def test_hard_planes(device):
    far, huge = 30000 + np.arange(300) % 3, np.resize([-3e19, 3e19], 300)
    x = np.float32([far, huge, np.full(300, 1000.1)])[None]
    assert_close(ops.batch_norm(on(device, x))[0], reference.batch_norm(x, 1, 0)[0], 1e-6)


def test_backward_of_a_column_far_from_zero(device):
    values, dy = [30000, 30001, 30001, 30003, 30002], [1, -2, 0.5, 3, 1]
    expected = reference.batch_norm(np.float32(values)[:, None], 1, 0)[3](np.float32(dy)[:, None])
    for x, gradient in zip(columns(device, values), columns(device, dy)):
        found = ops.batch_norm_backward(gradient, x, None, ops.batch_norm(x)[1])
        for ours, theirs in zip(found, expected):
            assert_close(host(ours).ravel(), theirs.ravel(), 2e-6)


def test_a_constant_column_gives_exactly_the_bias(device):
    for x in columns(device, [1000.1] * 100):
        y, stats = ops.batch_norm(x, [2.0], [0.25])
        assert (host(y) == 0.25).all()
        assert host(stats.var) == 0


def test_nan_stays_in_its_channel(device):
    x = np.random.default_rng(2).standard_normal((40, 20), np.float32)
    x[17, 3] = np.nan
    y = host(ops.batch_norm(on(device, x))[0])
    assert np.array_equal(np.isnan(y), np.broadcast_to(np.arange(20) == 3, y.shape))


def test_sums_do_not_drift_over_tens_of_millions_of_rows(device):
    values = 100 + np.random.default_rng(3).random(20_000_000, np.float32)
    for x in columns(device, values):
        _, stats = ops.batch_norm(x)
        dbias = ops.batch_norm_backward(x, x, None, stats)[2]
        found = [host(array)[0] for array in (stats.mean, stats.var, dbias)]
        expected = [f(values, dtype=float) for f in (np.mean, np.var, np.sum)]
        np.testing.assert_allclose(found, expected, 1e-6)


@pytest.mark.parametrize("shape", [(0, 3), (4, 0), (2, 3, 0)])
def test_empty_in_empty_out(device, shape):
    x = on(device, np.zeros(shape, np.float32))
    y, stats = ops.batch_norm(x)
    dx, dweight, _ = ops.batch_norm_backward(x, x, None, stats)
    assert y.shape == dx.shape == shape
    assert np.array_equal(host(dweight), np.zeros(shape[1]))


def test_bad_arguments():
    x = np.ones((4, 3))
    with pytest.raises(ValueError, match="more than one value"):
        ops.batch_norm(x[:1])
    with pytest.raises(ValueError, match=r"\(N, C\)"):
        ops.batch_norm(x[0])
    with pytest.raises(ValueError, match=r"weight must have shape \(3,\), got \(4,\)"):
        ops.batch_norm(x, np.ones(4))
    with pytest.raises(ValueError, match="eps must be"):
        ops.batch_norm(x, eps=-1)
    with pytest.raises(ValueError, match=r"mean must have shape \(3,\)"):
        ops.batch_norm_backward(x, x, None, ops.batch_norm(x.T)[1])
    with pytest.raises(TypeError, match="what batch_norm returned"):
        ops.batch_norm_backward(x, x, None, (0, 1))


@pytest.mark.parametrize("shape", [(200, 3000), (9, 4, 3000), (2, 3, 100), (130, 600, 5), (5, 2)])
def test_parts_that_cut_both_rows_and_channels(many_parts, monkeypatch, shape):
    monkeypatch.setattr(team, "_threads", 12)
    test_against_the_reference("cpu", "float32", shape)
