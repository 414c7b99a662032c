import numpy as np
import pytest

from fastnn import ops
from tests.helpers import TOLERANCE, assert_close, host, on

SIZES = [0, 1, 2, 3, 5, 7, 8, 15, 16, 17, 33, 47, 49, 64, 65, 100, 129, 257, 530]


def layouts(rng, shape, dtype):
    """A random matrix, in a random one of the layouts that NumPy can make."""
    rows, columns = shape
    big = rng.standard_normal((2 * rows + 1, 3 * columns + 1)).astype(dtype)
    return [
        big[:rows, :columns].copy(),
        big[:rows, :columns].copy(order="F"),
        big[1 : rows + 1, 1 : columns + 1],
        big[::-2, ::3][:rows, :columns],
        big[:rows, ::-1][:, :columns],
        np.broadcast_to(big[0, :columns], shape),
    ][rng.integers(6)]


def test_any_shape_and_layout(device, dtype):
    rng = np.random.default_rng(0)
    for _ in range(250):
        m, k, n = rng.choice(SIZES, 3)
        a, b = layouts(rng, (m, k), dtype), layouts(rng, (k, n), dtype)
        c = ops.matmul(on(device, a), on(device, b))
        assert c.dtype == dtype
        assert_close(c, a.astype(float) @ b.astype(float), TOLERANCE[dtype], floor=k**0.5)


@pytest.mark.parametrize(
    "shape", [(70000, 2, 3), (2, 3, 70000), (3, 70000, 2), (300, 1100, 600), (1024, 64, 1024)]
)
@pytest.mark.parametrize("order", ["CC", "CF", "FC", "FF"])
def test_shapes_of_many_blocks(device, shape, order):
    rng, (m, k, n) = np.random.default_rng(1), shape
    a = rng.standard_normal((m, k), np.float32).copy(order[0])
    b = rng.standard_normal((k, n), np.float32).copy(order[1])
    c = ops.matmul(on(device, a), on(device, b))
    assert_close(c, a.astype(float) @ b.astype(float), 2e-6, floor=k**0.5)


def test_float32_accuracy_on_positive_data(device):
    a, b = np.random.default_rng(2).random((2, 96, 4096), np.float32)
    exact = a.astype(float) @ b.T.astype(float)
    error = host(ops.matmul(on(device, a), on(device, b.T))) - exact
    assert np.linalg.norm(error) < 1.5e-6 * np.linalg.norm(exact)


def test_bfloat16_is_close_and_returns_float32(device):
    a, b = np.random.default_rng(3).standard_normal((2, 70, 70))
    c = ops.matmul(on(device, a), on(device, b), precision="bfloat16")
    assert c.dtype == np.float32
    assert_close(c, a @ b, 1e-2)


def test_nan_and_infinity_stay_in_their_rows(device):
    a = np.ones((20, 40), np.float32)
    a[3, 5], a[7, 0] = np.nan, np.inf
    expected = np.full((20, 33), 40, np.float32)
    expected[3], expected[7] = np.nan, np.inf
    c = ops.matmul(on(device, a), on(device, np.ones((40, 33), np.float32)))
    np.testing.assert_array_equal(host(c), expected)


def test_vectors_follow_numpy(device):
    rng = np.random.default_rng(4)
    a, v = rng.standard_normal((40, 40)), rng.standard_normal(80)[::2]
    for x, y in [(a, v), (v, a), (v, v)]:
        assert_close(ops.matmul(on(device, x), on(device, y)), x @ y, 1e-13)


@pytest.mark.parametrize("lead", [(37,), (4, 9), (), (0,)])
@pytest.mark.parametrize("outputs", [1, 21])
def test_linear_and_its_backward(device, dtype, lead, outputs):
    rng = np.random.default_rng(5)
    shapes = [(*lead, 50), (outputs, 50), (outputs,), (*lead, outputs)]
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    x, w, b, dy = (array.astype(float) for array in arrays)
    dx, dw, db, ddy = (on(device, array) for array in arrays)
    assert_close(ops.linear(dx, dw, db), x @ w.T + b, TOLERANCE[dtype], floor=7)
    assert_close(ops.linear(dx, dw), x @ w.T, TOLERANCE[dtype], floor=7)
    rows, gradient = x.reshape(-1, 50), dy.reshape(-1, outputs)
    expected = dy @ w, gradient.T @ rows, gradient.sum(0)
    for ours, theirs in zip(ops.linear_backward(ddy, dx, dw), expected):
        assert_close(ours, theirs, TOLERANCE[dtype], floor=7)


def test_gradients_do_not_drift_over_tens_of_millions_of_rows(device):
    dy = np.random.default_rng(6).random((20_000_000, 1), np.float32)
    ones = np.ones((1, 1), np.float32)
    _, dweight, dbias = ops.linear_backward(on(device, dy), on(device, dy), on(device, ones))
    np.testing.assert_allclose(host(dbias), [dy.sum(dtype=float)], rtol=1e-6)
    np.testing.assert_allclose(host(dweight), [[np.square(dy, dtype=float).sum()]], rtol=1e-6)


@pytest.mark.parametrize("shapes", [[(2, 3), (4, 5)], [(2, 2, 2), (2, 2)], [(), (2, 2)]])
def test_wrong_shapes_are_named(shapes):
    with pytest.raises(ValueError, match=r"\(m, k\) and \(k, n\), got"):
        ops.matmul(*map(np.ones, shapes))


def test_linear_checks_its_arguments():
    x, w = np.ones((2, 3)), np.ones((4, 3))
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(3, 4\)"):
        ops.linear(x, w.T)
    with pytest.raises(ValueError, match=r"bias must have shape \(4,\)"):
        ops.linear(x, w, np.ones(3))
    with pytest.raises(ValueError, match=r"dy must have shape \(2, 4\)"):
        ops.linear_backward(x, x, w)
    with pytest.raises(ValueError, match="precision must be one of"):
        ops.linear(x, w, precision="tf32")
