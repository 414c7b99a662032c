"""What every op does with the arrays that it is given, and with `out`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from fastnn import ops
from tests.helpers import assert_close, host, on

SQUARE = np.random.default_rng(0).integers(-9, 9, (34, 34)).astype(np.float32)
OPS = {
    "matmul": lambda x, **out: ops.matmul(x, x, **out),
    "linear": lambda x, **out: ops.linear(x, x, **out),
    "linear_backward": lambda x, **out: ops.linear_backward(x, x, x, **out)[0],
    "gelu": ops.gelu,
    "batch_norm_inference": lambda x, **out: ops.batch_norm_inference(
        x, None, None, SQUARE[0], abs(SQUARE[1]), **out
    ),
    "layer_norm": lambda x, **out: ops.layer_norm(x, **out)[0],
    "group_norm_backward": lambda x, **out: ops.group_norm_backward(
        x, x, None, ops.group_norm(x, 2, eps=9)[1], **out
    )[0],
    "gelu_backward": lambda x, **out: ops.gelu_backward(x, x, **out),
    "batch_norm": lambda x, **out: ops.batch_norm(x, **out)[0],
    "batch_norm_backward": lambda x, **out: ops.batch_norm_backward(
        x, x, None, ops.batch_norm(x, eps=9)[1], **out
    )[0],
}


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[:] = x
    return moved


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda x: np.repeat(x[::-1], 2, 0)[::-2],
        read_only,
        unaligned,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(np.float16),
        pd.DataFrame,
    ],
)
def test_any_layout_gives_the_same_bits(op, form):
    np.testing.assert_array_equal(op(form(SQUARE)), op(SQUARE), strict=True)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.int64, lambda x: x.astype(object)])
def test_other_numbers_become_float64(op, form):
    np.testing.assert_array_equal(op(form(SQUARE)), op(np.float64(SQUARE)), strict=True)


def test_out_is_written_and_returned(device, op):
    x = on(device, SQUARE)
    for out in (on(device, np.zeros_like(SQUARE)), on(device, np.zeros_like(SQUARE)).T):
        assert op(x, out=out) is out
        np.testing.assert_array_equal(host(out), host(op(x)))


def test_a_strided_out_leaves_its_neighbours_alone(op):
    buffer = np.full((68, 34), 7, np.float32)
    op(SQUARE, out=buffer[::2])
    np.testing.assert_array_equal(buffer[::2], op(SQUARE))
    assert (buffer[1::2] == 7).all()


def test_out_may_be_an_input(device, op):
    x = on(device, SQUARE.copy())
    expected = host(op(x))
    op(x, out=x)
    assert_close(x, expected, 0)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((34, 33), np.float32), ValueError, "out must have shape"),
        (np.zeros((34, 34)), TypeError, "dtype, float32, got float64"),
        (read_only(SQUARE), ValueError, "writable"),
        (np.lib.stride_tricks.as_strided(SQUARE.copy(), strides=(0, 4)), ValueError, "broadcast"),
        ([0.0], TypeError, "got list"),
    ],
)
def test_a_bad_out_is_refused(op, out, error, message):
    with pytest.raises(error, match=message):
        op(SQUARE, out=out)


@pytest.mark.parametrize("x", [[[1j]], [["a"]], [[1, 2], [3]], {}])
def test_what_is_not_real_numbers_is_refused(x):
    with pytest.raises(
        (TypeError, ValueError), match=r"x must (hold real|be a rectangular array of) num"
    ):
        ops.relu(x)


def test_offsets_past_32_bits(tmp_path):
    """A sparse file of 2**31 + 2**27 floats, of which only the pages in use take up memory."""
    pitch = 2**27
    whole = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(17, pitch))
    x = whole[:, -34:]
    x[:] = SQUARE[:17]
    np.testing.assert_array_equal(ops.matmul(x, SQUARE), SQUARE[:17] @ SQUARE)
    np.testing.assert_array_equal(ops.matmul(x.T, x), SQUARE[:17].T @ SQUARE[:17])
    np.testing.assert_array_equal(ops.matmul(x, x.T), SQUARE[:17] @ SQUARE[:17].T)


def test_a_repeated_call_gives_fresh_results_for_new_data(parts, op):
    """The second call of a form is replayed from the first, which a list's never is."""
    inputs = [np.float64(np.roll(SQUARE, shift)) for shift in range(3)]
    results = [op(x) for x in inputs]
    for x, result in zip(inputs, results):
        np.testing.assert_array_equal(result, op(x.tolist()), strict=True)
        out = np.empty_like(x)
        assert op(x, out=out) is out
        np.testing.assert_array_equal(out, result)


def test_a_repeated_call_converts_its_new_data(parts):
    for shift in range(3):
        x = np.roll(np.tile(SQUARE, (2, 40)), shift)
        for view in (x[::-1, ::3], x.T, np.float64(x)[:, 5:]):
            np.testing.assert_array_equal(ops.relu(view), np.maximum(view, 0), strict=True)
        np.testing.assert_array_equal(ops.relu_backward(x, np.float64(x)), x * (x > 0))
        product = ops.matmul(np.float64(x), x.T, precision="float32")
        np.testing.assert_array_equal(product, x @ x.T, strict=True)


def test_a_repeated_call_sees_how_its_arrays_overlap():
    memory, other = np.tile(SQUARE, (3, 1)), SQUARE.T.copy()
    for a, b, out in [
        (0, 0, 68),
        (0, 34, 68),
        (0, 1, 68),
        (0, 34, 0),
        (0, 34, 50),
        (34, 0, 68),
    ] * 2:
        memory[:68] = np.vstack([SQUARE, other])
        a, b, out = (memory[start : start + 34] for start in (a, b, out))
        expected = a @ b
        np.testing.assert_array_equal(ops.matmul(a, b, out=out), expected)


def test_a_repeated_call_checks_what_has_changed():
    x, out = SQUARE.reshape(2, 17, 34), np.empty_like(SQUARE)
    for axis, shape in [(-1, (2, 17)), (-2, (2,))] * 2:
        assert ops.layer_norm(x, axis=axis)[1].mean.shape == shape
    for eps in (1, 2.0, 1.0, 2.0):
        assert ops.batch_norm(x, None, None, eps)[1].eps == eps
    ops.relu(SQUARE, out=out)
    out.flags.writeable = False
    for bad in [
        lambda: ops.relu(SQUARE, out=out),
        lambda: ops.layer_norm(x, axis=2**64 - 1),
        lambda: ops.batch_norm(x, None, None, True),
    ]:
        with pytest.raises((TypeError, ValueError)):
            bad()
    masked = np.ma.masked_array(np.float64([1, 2]), False)
    assert ops.relu(masked).tolist() == [1, 2]
    masked[0] = np.ma.masked
    assert np.isnan(ops.relu(masked)[0])


def test_arrays_of_many_axes():
    for shape in [(2,) * 8, (2,) * 7 + (3,)]:
        np.testing.assert_array_equal(ops.relu(np.ones(shape)), np.ones(shape), strict=True)


def test_threads_repeat_one_call_at_once():
    def repeat(shift):
        x = np.roll(SQUARE, shift)
        expected = ops.batch_norm(x)[0]
        return all(np.array_equal(ops.batch_norm(x)[0], expected) for _ in range(500))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))


def test_a_large_result_keeps_its_memory_while_any_view_of_it_lives():
    x = np.ones((600, 1000), np.float32)
    views = [ops.relu(x * i)[::2].T for i in range(6)]
    buffers = [memoryview(ops.relu(x * i)) for i in range(6)]
    for i in range(6):
        ops.relu(-x)
        assert (views[i] == i).all() and (np.asarray(buffers[i]) == i).all()
    result = ops.relu(x)
    for writeable in (False, True):
        result.flags.writeable = writeable
    dropped = ops.relu(x).ctypes.data
    assert ops.tanh(x).ctypes.data == dropped
