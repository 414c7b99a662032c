"""Kernels, training and inference, for one contender. Each result is checked before it is timed."""

import numpy as np
import pytest

from bench import cases, with_fastnn
from tests import reference


def expected_result(op, a, b, weight, bias):
    """The product or the input's gradient, for the first few columns, in float64."""
    if op == "matmul":
        return a.astype(float) @ b[:, :4]
    if op == "batch_norm":
        return reference.batch_norm(a[:, :4], weight[:4], bias[:4])[3](b[:, :4])[0]
    return b[:, :4] * reference.ACTIVATIONS[op](a[:, :4].astype(float))[1]


def test_kernels(benchmark, contender, where, op, shape):
    module, rng, (device, precision) = contender("kernel"), np.random.default_rng(0), where
    shapes = [shape[:2], shape[1:]] if op == "matmul" else [shape, shape]
    arrays = [rng.standard_normal(s, np.float32) for s in [*shapes, shape[1], shape[1]]]
    call, expected = module.kernel(op, arrays, *where), expected_result(op, *arrays)
    error = np.linalg.norm(module.to_numpy(call())[:, :4] - expected) / np.linalg.norm(expected)
    assert error < (1e-2 if precision == "bfloat16" else 1e-5)
    # A GPU is given many calls at once, as a program would.
    count = benchmark.extra_info["count"] = 1 if device == "cpu" else 30

    def calls():
        for _ in range(count):
            result = call()
        module.wait(result, device)

    benchmark(calls)


def test_training(benchmark, contender, where, trained):
    net = cases.NETS[trained]
    x, y = cases.epoch_of_data(net, where[0])
    call = contender("trainer").trainer(net, x, y, *where)
    losses = call()
    benchmark.extra_info["count"] = len(losses) * len(x) // net.batch
    while len(losses) < 8:
        losses += call()
    untrained = np.square(y).mean() if net.regression else np.log(net.sizes[-1])
    assert losses[-1] < 0.8 * untrained
    benchmark(call)


@pytest.mark.parametrize("rows", [1, 16384])
@pytest.mark.parametrize("name", ["approx", "paper", "tabular"])
def test_inference(benchmark, contender, where, name, rows):
    """NumPy in and NumPy out."""
    if where != ("cpu", "float32"):
        pytest.skip("measured on the CPU in float32")
    net = cases.NETS[name]
    model = with_fastnn.model_of(net)
    x = np.random.default_rng(0).standard_normal((rows, net.sizes[0]), np.float32)
    predict = contender("predictor").predictor(net, model.state_dict())
    np.testing.assert_allclose(predict(x), reference.Model(model).predict(x), atol=1e-5)
    benchmark(predict, x)
