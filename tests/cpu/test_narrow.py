"""Layers with the lanes along the rows, on either side of the choice, against the reference."""

import math

import numpy as np
import pytest

import fastnn as nn
from fastnn.cpu.schedule import narrow
from tests.equations import cases
from tests.helpers import assert_close
from tests.twin import Twin

TOLERANCE = {"float32": 3e-5, "float64": 1e-11}


@pytest.fixture
def built(monkeypatch):
    """Takes every plan that has kernels for it this way, and lists the schedules."""
    schedules, build = [], narrow.NarrowSchedule.__init__
    monkeypatch.setattr(narrow, "_gain", lambda *_: 2)
    monkeypatch.setattr(narrow, "_MOST_TILES", 2)
    monkeypatch.setattr(narrow.NarrowSchedule, "__init__", lambda *a: schedules.append(build(*a)))
    return schedules


def test_random_shapes(built, parts, dtype, seeds):
    for rng in seeds(14):
        inputs, hidden, outputs = rng.choice([1, 2, 3, 7, 16, 17, 33, 50], 3).tolist()
        activation, rows = rng.choice([nn.ReLU(), nn.Tanh()]), int(rng.choice([1, 15, 64, 97, 700]))
        skip = nn.Residual(nn.Linear(hidden, hidden, bias=False), activation)
        layers = [nn.Linear(inputs, hidden), activation, skip, nn.Linear(hidden, outputs)]
        x, y = rng.standard_normal((rows, 2 * inputs))[:, ::2], rng.random((rows, outputs))
        x = x if rng.random() < 0.5 else np.ascontiguousarray(x, dtype)
        options = {"loss": "mse", "sample_weight": rng.random(rows) if rng.random() < 0.5 else None}
        if rng.random() < 0.3:
            layers = [nn.Standardize.from_data(x), *layers, nn.Unstandardize.from_data(y)]
        elif outputs > 1 and rng.random() < 0.4:
            options["loss"], y = "cross_entropy", y.argmax(1)
        model = nn.Sequential(*layers, seed=0, precision=dtype)
        steps = {
            "epochs": 2,
            "batch_size": 300,
            "shuffle": rng.random() < 0.5,
            "optimizer": nn.SGD(0.05),
        }
        results, built[:] = [], []
        for each in Twin(model), model:
            losses = [*each.fit(x, y, **options, **steps).loss, each.evaluate(x, y, **options)]
            results.append([np.array(losses), each.predict(x), each.predict(x), each.jacobian(x)])
            results[-1] += each.state_dict().values()
        assert len(built) >= 4
        for expected, found in zip(*results):
            assert_close(found, expected, TOLERANCE[dtype], floor=0.1)
        flat = model._state.buffers.parameters
        assert np.count_nonzero(flat) <= model._state.network.parameter_count  # padding stays 0


@pytest.mark.parametrize("stack", ["hinges", "skips", "whiten", "scaled constants"])
def test_derivatives(built, parts, stack):
    model, (x, y) = cases.shaken(cases.STACKS[stack]), cases.rows(150)
    for equation in cases.coupled, cases.forces:
        cases.check_training(model, nn.LeastSquares(equation), x, y)
        cases.check_inference(model, equation, x, y)
    assert built


def test_lanes_past_the_last_row_count_for_nothing(built):
    model, x = nn.mlp([1, 3, 1], activation="tanh", seed=0), np.float32([[1], [2], [3]])
    assert np.isnan(model.predict(np.full((3, 1), np.nan, np.float32))).all()
    assert np.isfinite(model.predict(x)).all()
    steep = nn.LeastSquares(lambda x, u, y: u[0].diff(x[0]) / x[0])
    assert np.isfinite(model.fit(x, loss=steep, epochs=3).loss).all()
    root = nn.Activation(lambda x: math.sqrt(x + 1), lambda x: 0.5 / math.sqrt(x + 1))
    model = nn.Sequential(nn.Linear(1, 1), root, nn.Linear(1, 1), seed=0)
    model.load_state_dict(model.state_dict() | {"0.weight": [[1.0]], "0.bias": [-4.0]})
    assert np.isfinite(model.fit(x + 4, x, loss="mse", epochs=3).loss).all()  # it has none at x = 0


@pytest.mark.parametrize(
    ("sizes", "rows", "expected"),
    [([3, 7, 5, 1], 4096, True), ([2, 20, 20, 1], 1, False), ([8, 128, 128, 1], 4096, False)],
)
def test_the_choice(sizes, rows, expected):
    model = nn.mlp(sizes, activation="tanh")
    model.predict(np.zeros((rows, sizes[0]), np.float32))
    (program,) = model._predictor._current[1]
    assert any(program._narrow.values()) == expected
