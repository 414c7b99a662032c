"""The speed targets of `as_njit` and of a user's own activation."""

import timeit

import numba
import numpy as np

import fastnn
from bench import cases, with_fastnn
from fastnn import interop
from tests.helpers import assert_close

ROWS = 2000


def least_seconds(*calls, rounds):
    """Each call's least time. They take turns, so that a change in the machine's speed hits all."""
    return np.min([[timeit.timeit(call, number=1) for call in calls] for _ in range(rounds)], 0)


def test_one_row_against_onnx_runtime(on_the_cpu, report, tmp_path):
    import onnxruntime

    model = with_fastnn.model_of(cases.NETS["approx"])
    x = np.random.default_rng(0).standard_normal((ROWS, 2), np.float32)
    network, out = model.as_njit(), np.empty((ROWS, 1), np.float32)
    interop.to_onnx(model, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    feeds = [{"input": row[None]} for row in x]

    @numba.njit
    def with_fastnn_rows(x, out):
        for i in range(len(x)):
            network(x[i], out[i])

    def with_runtime():
        return [session.run(["output"], feed)[0] for feed in feeds]

    own, peer = least_seconds(lambda: with_fastnn_rows(x, out), with_runtime, rounds=30) / ROWS
    assert_close(out, np.concatenate(with_runtime()), 1e-5)
    print(f"as_njit: {1e6 * own:.3f} µs a row; ONNX Runtime: {1e6 * peer:.2f} µs")
    report("One row of 2-32-32-1 from @njit, against ONNX Runtime from Python", own / peer, 0.1)


def test_a_polynomial_activation_against_leaky_relu(device, precision, report):
    """That is the cheapest built-in one that leaves no zeros for the products to skip."""
    relu = cases.NETS["tabular"]._replace(precision=precision, activation="leaky_relu")
    polynomial = fastnn.Activation(
        lambda x: 0.5 * x + 0.2 * x**2 - 0.002 * x**4, lambda x: 0.5 + 0.4 * x - 0.008 * x**3
    )
    data = cases.epoch_of_data(relu, device)
    nets = relu._replace(activation=polynomial), relu
    calls = [with_fastnn.trainer(net, *data, device)[0] for net in nets]
    for call in calls:
        losses = call()
        assert losses[-1] < losses[0]
    own, built_in = least_seconds(*calls, rounds=8)
    report("Training `tabular` with a custom polynomial, against LeakyReLU", own / built_in, 1.1)
