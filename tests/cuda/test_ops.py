"""Activations, column sums and batch norm at the back end's interface, against float64 NumPy."""

import numpy as np
import pytest

import fastnn
from fastnn.cuda.eager import routines
from fastnn.cuda.kernels import walk
from fastnn.plan.backend import NormArrays

EPS = 1e-5
TOLERANCE = {np.float32: 2e-6, np.float64: 1e-13}


def place(backend, array, skew=0):
    """`array` on the device, `skew` elements past an aligned address."""
    padded = np.concatenate([np.zeros(skew, array.dtype), array.ravel()])
    return backend.from_host(padded)[skew:].reshape(array.shape)


def assert_close(actual, expected):
    actual = np.asarray(actual)
    limit = TOLERANCE[actual.dtype.type] * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit)


def normalize(backend, x, weight=None, bias=None, skew=0):
    channels = (x.shape[1],)
    vectors = (None if v is None else backend.from_host(v) for v in (weight, bias))
    mean, var = (backend.empty(channels, np.float64) for _ in range(2))
    out = backend.empty(x.shape, x.dtype)
    norm = NormArrays(place(backend, x, skew), None, out, *vectors, None, None, mean, var)
    backend.batch_norm(norm, EPS, True)
    return out.numpy(), norm


@pytest.mark.parametrize(
    ("shape", "dtype", "skew"),
    [
        ((33, 12, 1), np.float32, 0),  # one launch, and a strip that is not full
        ((2100, 8, 1), np.float32, 0),  # several blocks on a strip
        ((1030, 3, 1), np.float32, 0),  # rows too odd for wide accesses
        ((5, 300, 1), np.float64, 0),
        ((9, 8, 1), np.float32, 1),
        ((3, 2, 20), np.float32, 0),  # a channel is a run of columns
        ((70, 1, 49), np.float64, 0),
        ((1, 1, 5000), np.float32, 0),  # several blocks along a run
    ],
)
def test_batch_norm_and_its_backward(backend, shape, dtype, skew):
    rng = np.random.default_rng(0)
    x, dy = (rng.normal(3, 2, shape).astype(dtype) for _ in range(2))
    weight, bias = rng.normal(size=(2, shape[1])).astype(dtype)
    y, norm = normalize(backend, x, weight, bias, skew)
    dx, dweight, dbias = (backend.empty(a.shape, dtype) for a in (x, weight, bias))
    back = norm._replace(dy=place(backend, dy, skew), out=dx, dweight=dweight, dbias=dbias)
    backend.batch_norm(back, EPS, False)

    x, dy, over = x.astype(float), dy.astype(float), {"axis": (0, 2), "keepdims": True}
    rstd = 1 / np.sqrt(x.var(**over) + EPS)
    unit, scale = (x - x.mean(**over)) * rstd, weight[:, None] * rstd
    assert_close(norm.mean, x.mean((0, 2)))
    assert_close(norm.var, x.var((0, 2)))
    assert_close(y, unit * weight[:, None] + bias[:, None])
    assert_close(dx, (dy - dy.mean(**over) - unit * (dy * unit).mean(**over)) * scale)
    assert_close(dweight, (dy * unit).sum((0, 2)))
    assert_close(dbias, dy.sum((0, 2)))


def test_batch_norm_by_given_statistics(backend):
    x = np.random.default_rng(0).normal(size=(5, 3, 8)).astype(np.float32)
    mean, var = np.array([1.0, -2.0, 0.5]), np.array([4.0, 0.25, 1.0])
    out, _ = backend.empty(x.shape, x.dtype), None
    given, *statistics = map(backend.from_host, (x, mean, var))
    backend.batch_norm(NormArrays(given, _, out, _, _, _, _, *statistics), EPS, False)
    assert_close(out, (x - mean[:, None]) / np.sqrt(var[:, None] + EPS))


def test_batch_norm_of_hard_columns(backend):
    cancels, constant, overflows = [30000, 30001, 30002], [1000.1] * 3, [-3e19, 0, 3e19]
    x = np.tile(np.float32([cancels, constant, overflows, [1, np.nan, 2]]).T, (400, 1))
    bias = np.float32([0, 0.3, 0, 0])
    y = normalize(backend, x[..., None], np.ones(4, np.float32), bias)[0][..., 0]
    np.testing.assert_allclose(y[:3, [0, 2]].T, [[-1.2247, 0, 1.2247]] * 2, atol=1e-4)
    assert (y[:, 1] == bias[1]).all()
    assert np.isnan(y[:, 3]).all()


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3000, 5), (40, 72)])
def test_column_sums(backend, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    x[:1] += 1e8
    x[-1:] -= 1e8
    out = backend.empty(shape[1:], x.dtype)
    backend.column_sums(backend.from_host(x), out)
    assert_close(out, x.sum(0, dtype=float))


@pytest.mark.parametrize(("size", "skew"), [(0, 0), (37, 0), (64, 1), (9000, 0), (103, 0)])
def test_activation_and_its_backward(backend, monkeypatch, size, skew):
    monkeypatch.setattr(routines, "_WORTH_A_TAIL", 100)
    x, dy = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    x[:1] = np.nan
    layer, (y, dx) = fastnn.LeakyReLU(0.25), (backend.empty(x.shape, x.dtype) for _ in range(2))
    backend.activate(layer, place(backend, x, skew), None, y)
    backend.activate(layer, place(backend, x, skew), place(backend, dy), dx)
    np.testing.assert_array_equal(y, np.where(x > 0, x, x / 4))
    np.testing.assert_array_equal(dx[1:], np.where(x > 0, dy, dy / 4)[1:])


@pytest.mark.parametrize("rows", [1, 1025, 70_000, 2**33])
@pytest.mark.parametrize(("channels", "run"), [(1, 1), (2, 2), (70_000, 1), (2**31, 1), (1, 2**33)])
def test_grids_stay_within_their_limits(rows, channels, run):
    shape = walk.Shape(rows, channels, run, 1, 4)
    _, (strips, *others) = walk.summing_layout(shape, 132)
    assert others == [1, 1] or strips * np.prod(others) <= 132  # all run at once
    assert 1 <= strips < 2**31
    assert all(1 <= extent <= 65535 for extent in others)


def test_sums_do_not_drift_over_many_rows(gpu):
    x = (np.random.default_rng(0).random((30_000_000, 2, 1), np.float32) + 100).astype(np.float32)
    _, norm = normalize(gpu, x)
    np.testing.assert_allclose(norm.mean, x.mean((0, 2), dtype=float), rtol=1e-10)
    np.testing.assert_allclose(norm.var, x.var((0, 2), dtype=float), rtol=1e-8)


def test_more_than_two_billion_elements(gpu):
    rows, columns = 2**21 + 3, 1024
    if gpu.device.free_memory() < 3 * 4 * rows * columns:
        pytest.skip("needs 26 GB on the GPU")
    x = gpu.zeros(rows * columns, np.float32).reshape(rows, columns)
    gpu.copy(gpu.from_host(np.float32([[-2, 3] * (columns // 2)])), x[-1:])
    y, sums = gpu.empty(x.shape, x.dtype), gpu.empty((columns,), x.dtype)
    gpu.activate(fastnn.ReLU(), x, None, y)
    gpu.column_sums(y, sums)
    np.testing.assert_array_equal(sums, [0, 3] * (columns // 2))

    norm = NormArrays(None, None, *(gpu.empty((columns,), np.float64) for _ in range(2)), 0.0)
    gpu.batch_norm(x.reshape(rows, columns, 1), norm, True, y.reshape(rows, columns, 1))
    np.testing.assert_allclose(y[-1, :2], np.sqrt(rows - 1) * np.array([-1, 1]), rtol=1e-6)
