"""Each entry point, for one contender. Each result is checked before it is timed."""

import math

import numpy as np
import pytest

import fastnn
from bench import cases, with_fastnn
from tests import reference

TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "bfloat16": 2e-2}
FEW = 4  # rows or columns, on which a large result is checked
QUEUED = 30  # a GPU is given many calls at once, as a program would

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def check(case, actual, expected):
    assert np.shape(actual) == np.shape(expected)
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert error < TOLERANCE[case.precision]


def expected_of(op, x, dy, weight, bias):
    """Where to look in the op's last result, and what is there, in float64."""
    rows, columns = np.s_[:FEW], np.s_[:, :FEW]
    if op.is_product:
        return rows, (x if op.name == "matmul" else dy)[rows].astype(float) @ weight
    if op.name == "batch_norm":
        return columns, reference.batch_norm(x[columns], weight[rows], bias[rows])[3](dy[columns])[
            0
        ]
    if op.name == "batch_norm_inference":
        stored = bias.astype(float), np.square(weight).astype(float)
        return rows, reference.batch_norm(x[rows], weight, bias, statistics=stored)[0]
    if op.name.endswith("norm"):
        groups = {"group_norm": cases.NORM_GROUPS, "instance_norm": x.shape[1]}.get(op.name, 1)
        backward = reference.group_norm(x[rows], groups, weight, bias, 1e-5, op.name != "rms_norm")
        return rows, backward[3](dy[rows])[0]
    return rows, dy[rows] * reference.ACTIVATIONS[op.name](x[rows].astype(float))[1]


def test_op(benchmark, contender, device, case):
    kernel, arrays = contender.kernel, cases.operands(case)
    call, (place, expected) = kernel(case, arrays, device), expected_of(case, *arrays)
    check(case, contender.to_numpy(call())[place], expected)
    benchmark.extra_info["count"] = 1 if device == "cpu" else QUEUED

    def queued():
        for _ in range(QUEUED):
            result = call()
        contender.wait(result, device)

    benchmark(call if device == "cpu" else queued)


def test_fit(benchmark, contender, device, case):
    call, steps = contender.trainer(case, *cases.epoch_of_data(case, device), device)
    losses = call()
    benchmark.extra_info["count"] = len(losses) * steps
    benchmark(lambda: losses.extend(call()))
    assert losses[-1] < losses[0]


def start(net):
    """The weights that every contender starts from, their reference, and a batch."""
    model = with_fastnn.model_of(net)
    return model.state_dict(), reference.Model(model), *cases.rows_of_data(net, net.batch)


def test_train_step(benchmark, contender, case):
    state, exact, x, y = start(case)
    step = contender.stepper(case, state)
    loss = fastnn.MSE() if case.regression else fastnn.CrossEntropy()
    first = step(x, y)
    check(case, first, exact.train_step(x, y, loss, with_fastnn.optimizer_of(case)))
    assert benchmark(step, x, y) < first


def test_backward(benchmark, contender, case):
    state, exact, x, _ = start(case)
    passes, (y, backward) = contender.differentiator(case, state), exact.forward(x)
    dy = np.cos(y).astype(x.dtype)
    check(case, passes(x, dy), backward(dy, {}))
    benchmark(passes, x, dy)


def test_predict(benchmark, contender, case):
    state, exact, x, _ = start(case)
    predict = contender.predictor(case, state)
    check(case, predict(x)[-FEW:], exact.predict(x[-FEW:]))
    benchmark(predict, x)


def test_jacobian(benchmark, contender, case):
    state, exact, x, _ = start(case)
    jacobian = contender.jacobian(case, state)
    check(case, jacobian(x)[-FEW:], exact.jacobian(x[-FEW:]))
    benchmark(jacobian, x)


def fitted(contender, net, rows):
    """One plain network that has trained for all its epochs, and its data."""
    estimator = contender.estimator(
        "MLPRegressor" if net.regression else "MLPClassifier",
        hidden_layer_sizes=net.sizes[1:-1],
        activation=net.activation,
        batch_size=200,
        max_iter=cases.ESTIMATOR_EPOCHS,
        early_stopping=False,
        n_iter_no_change=math.inf,
        random_state=0,
    )
    x, y = cases.rows_of_data(net, rows)
    assert estimator.fit(x, y.ravel()).score(x, y.ravel()) > 0.3
    return estimator, x, y.ravel()


def test_estimator_fit(benchmark, contender, case):
    estimator, x, y = fitted(contender, case, cases.ESTIMATOR_ROWS)
    benchmark.extra_info["count"] = cases.ESTIMATOR_EPOCHS * len(x) // case.batch
    benchmark(estimator.fit, x, y)


def test_estimator_predict(benchmark, contender, case):
    estimator, x, _ = fitted(contender, case, cases.ESTIMATOR_ROWS // 2)
    benchmark(estimator.predict, np.resize(x, (case.batch, x.shape[1])))
