"""`DeviceArray` and the back end's array methods, against NumPy."""

import copy
import pickle

import numpy as np
import pytest

from fastnn.cuda.kernels import strided
from tests.cuda.harness import TARGETS, assemble, simulated_backend

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-2, 1:, ::-1],
    "column": lambda x: x[:, 2, None],
    "element": lambda x: x[1, 2, 3, ...],
    "empty": lambda x: x[:0].T,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_match_numpy(backend, view):
    x = np.arange(105, dtype=np.float32).reshape(5, 3, 7)
    actual, expected = view(backend.from_host(x)), view(x)
    assert (actual.shape, actual.size) == (expected.shape, expected.size)
    assert actual.contiguous == expected.flags.c_contiguous
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def test_reshape_gives_a_view_or_refuses(simulated):
    x = np.arange(12.0).reshape(3, 4)
    array = simulated.from_host(x)
    np.testing.assert_array_equal(array.reshape(-1, 6).numpy(), x.reshape(2, 6))
    np.testing.assert_array_equal(array[:, 1].reshape((3, 1)).numpy(), x[:, 1:2])
    with pytest.raises(ValueError, match="would need a copy"):
        array.T.reshape(12)
    with pytest.raises(ValueError, match="cannot reshape"):
        array.reshape(5, -1)
    with pytest.raises(TypeError, match="integers and slices"):
        array[[0, 1]]


def test_repr_length_and_pickling(simulated):
    array = simulated.from_host(np.eye(2, 3, dtype=np.float32))
    assert repr(array) == "DeviceArray(shape=(2, 3), dtype=float32, device='cuda:0')"
    assert len(array) == 2
    for clone in (pickle.loads(pickle.dumps(array)), copy.deepcopy(array)):
        np.testing.assert_array_equal(clone, np.eye(2, 3))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [("?", "f4"), ("u1", "f8"), ("i2", "f4"), ("q", "f8"), ("f8", "f4"), ("f4", "i8"), ("f4", "?")],
)
def test_copy_converts_between_any_strides(backend, given, wanted):
    x = (np.arange(1500) % 7).astype(given).reshape(50, 30)
    out = backend.zeros(30 * 100, wanted).reshape(30, 100)
    backend.copy(backend.from_host(x)[::-1], out[:, 1::2].T)
    expected = np.zeros((30, 100), wanted)
    expected[:, 1::2] = x[::-1].T
    np.testing.assert_array_equal(out.numpy(), expected)


def test_find_invalid_gives_the_first_in_row_major_order(backend):
    x = np.ones((90, 100), np.float32)
    assert backend.find_invalid(backend.from_host(x), 0, 2, True) == -1
    assert backend.find_invalid(backend.from_host(x[:0]), 0, 2, True) == -1
    x[89, 1], x[3, 50], x[2, 70], x[1, 99] = np.nan, 3, -np.inf, 1.5
    array = backend.from_host(x)
    assert backend.find_invalid(array, 0, 2, True) == 199
    assert backend.find_invalid(array, 0, 2, False) == 270
    assert backend.find_invalid(array, -np.inf, 2, False) == 350
    assert backend.find_invalid(array.T, -np.inf, np.inf, False) == 179
    assert backend.find_invalid(backend.from_host(np.array([[0, 2, -1]])), 0, 2, True) == 2


def test_overlap(simulated):
    x, other = simulated.zeros(10, np.float32), simulated.zeros(10, np.float32)
    assert simulated.overlap(x[:6], x[::-1][:5])
    assert not simulated.overlap(x[:5], x[5:])
    assert not simulated.overlap(x, other)
    assert not simulated.overlap(x, x[:0])


def test_stage_leaves_on_the_host_what_does_not_fit(monkeypatch):
    monkeypatch.setattr("fastnn.cuda.schedule.streaming.PIECE_BYTES", 100)
    backend = simulated_backend(memory=10_000)
    small, large = np.asfortranarray(np.arange(60.0).reshape(6, 10)), np.ones((100, 10))
    np.testing.assert_array_equal(backend.stage(small).numpy(), small)
    assert backend.stage(large) is large


def test_offsets_past_2_to_the_31(gpu):
    if gpu.device.free_memory() < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    x = gpu.zeros(2**31 + 10, np.uint8).reshape(-1, 2)
    gpu.copy(gpu.from_host(np.array([7.0])), x[-1, 1:])
    out = gpu.empty(x.shape, np.float32)
    gpu.copy(x, out)
    assert gpu.find_invalid(out, 0, 1, False) == 2**31 + 9


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_kernels_assemble(target):
    copies = (
        strided.copy_kernel(np.int64, np.float32, 3),
        strided.copy_kernel(np.float64, np.bool_, 1),
    )
    for kernel in (*copies, strided.search_kernel(np.float32, 2)):
        assert assemble(kernel, target).stack == 0
