"""A repeated op skips its Python, and still works on the arrays that it is given now."""

import numpy as np
import pytest

from fastnn import ops


def normalize_and_back(x, dy, weight):
    y, statistics = ops.batch_norm(x, weight, None, 0.5)
    return y, statistics.var, *ops.batch_norm_backward(dy, x, weight, statistics)


CASES = {
    "matmul": (lambda a, b: [ops.matmul(a[::-1], b.T)], [(5, 8), (3, 8)]),
    "linear_backward": (ops.linear_backward, [(4, 3), (4, 5), (3, 5)]),
    "batch_norm": (normalize_and_back, [(6, 4), (6, 4), (4,)]),
    "layer_norm": (lambda x, weight: ops.layer_norm(x, weight)[:1], [(3, 8), (8,)]),
    "keywords": (lambda x, b: ops.layer_norm(x, bias=b, eps=0.5)[:1], [(3, 8), (8,)]),
    "leaky_relu": (lambda x: [ops.leaky_relu(x, slope) for slope in (0.1, 0.2)], [(12,)]),
}


def drawn(seed, shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_a_replay_takes_new_arrays_and_leaves_old_results(backend, name, monkeypatch):
    op, shapes = CASES[name]
    given = [[backend.from_host(array) for array in drawn(seed, shapes)] for seed in range(2)]
    results = [op(*given[0])]
    monkeypatch.setattr(backend.device, "launch", lambda *_: pytest.fail("not replayed"))
    results.append(op(*given[1]))
    for seed, arrays in enumerate(results):
        for actual, expected in zip(arrays, op(*drawn(seed, shapes)), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("starts", [[(0, 0), (0, 8)], [(0, 8), (0, 0)], [(0, 4), (8, 0), (1, 10)]])
def test_arguments_that_overlap_or_lose_their_alignment(backend, starts):
    (x,) = drawn(0, [20])
    whole = backend.from_host(x)
    for i, j in starts:
        actual = ops.tanh_backward(whole[i : i + 8], whole[j : j + 8])
        np.testing.assert_allclose(actual, x[i : i + 8] / np.cosh(x[j : j + 8]) ** 2, atol=1e-6)


def test_a_result_that_came_from_the_host_is_made_again(backend):
    for _ in range(2):
        _, statistics = ops.batch_norm(backend.empty((0, 3), np.float32))
        assert np.isnan(statistics.mean.numpy()).all()
        backend.device.zero(statistics.mean.address, statistics.mean.nbytes)
        _, _, dbias = ops.batch_norm_backward(*[backend.empty((0, 3), "f4")] * 2, None, statistics)
        assert not dbias.numpy().any()
