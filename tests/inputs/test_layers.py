"""What the layers refuse, and their ways out: files, pickles, `as_njit` and ONNX."""

import pickle

import numpy as np
import pytest

import fastnn as nn
from fastnn import interop
from fastnn.nn.training.journal import Journal
from tests.equations.cases import shaken
from tests.helpers import assert_close, assert_same_state
from tests.inputs import cases
from tests.inputs.cases import FIRST, model_of, rows_for


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Scale(0), "features must be at least 1"),
        (lambda: nn.Scale(3, -1), "l1 must be"),
        (lambda: nn.Embedding(3, {}), "columns must map"),
        (lambda: nn.Embedding(3, [0, 1]), "columns must map"),
        (lambda: nn.Embedding(3, {3: 5}), "each of columns must be at most 2"),
        (lambda: nn.Embedding(3, {"a": 5}), "each of columns must be an integer"),
        (lambda: nn.Embedding(3, {0: 2**24 + 1}), "count of column 0 must be at most 16777216"),
        (lambda: nn.HashGrid(5), "in_features must be at most 4"),
        (lambda: nn.HashGrid(2, table_size=1000), "power of two"),
        (lambda: nn.HashGrid(2, resolution=64), "resolution must be a pair"),
        (lambda: nn.HashGrid(2, resolution=(64, 16)), "finest resolution must be at least 64"),
        (lambda: nn.Sequential(nn.Tanh(), FIRST["grid"]), "layer 1, .* must be the model's first"),
        (lambda: nn.Sequential(nn.Residual(FIRST["grid"])), "must be the model's first"),
        (lambda: nn.Sequential(FIRST["grid"], nn.Linear(2, 1)), "the layer before it gives 6"),
        (lambda: model_of("grid").hessian([[0.5, 0.5]]), "HashGrid has only first derivatives"),
        (lambda: model_of("grid").as_njit(hessian=True), "HashGrid has only first derivatives"),
        (lambda: interop.to_torch(model_of("grid")), "no module for layer 0, HashGrid"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_recorder_needs_a_second_derivative_only_before_the_grid():
    model, loss = model_of("grid"), nn.LeastSquares(cases.flux)
    x, y = rows_for(model, 4)
    (recorder := nn.Recorder(x, y, loss=loss, layers=1))(model)
    assert recorder.gradient_norms["1"][0] > 0
    with pytest.raises(ValueError, match="HashGrid has only first derivatives"):
        nn.Recorder(x, y, loss=loss, layers=0)(model)


def test_shapes_and_first_values():
    layer = nn.Embedding(5, {3: 3000, 0: 1000})
    assert (layer.out_features, nn.HashGrid(3).out_features) == (19, 32)
    assert nn.Embedding(1, {0: 2**24}).columns == ((0, 2**24),)
    assert nn.HashGrid(1, levels=8).resolutions == (16, 32, 64, 128, 256, 512, 1024, 2048)
    model = nn.Sequential(layer, nn.Scale(19), seed=0)
    table, factors = model.state_dict().values()
    assert table.shape == (4000, 8) and abs(table.std() - 1) < 0.02 and (factors == 1).all()
    assert "Embedding(5, {0: 1000, 3: 3000})  (rows, 19)      32,000" in repr(model)
    assert 9e-5 < abs(nn.Sequential(FIRST["grid"]).state_dict()["0.weight"]).max() <= 1e-4


@pytest.mark.parametrize(("first", "column"), [("embedding", 3), ("grid", 1)])
def test_training_names_a_bad_row(device, first, column):
    model = model_of(first, device)
    (x, y), before, bad = rows_for(model, 8), model.state_dict(), cases.with_bad_rows(model)
    for row in bad[2:]:
        x[5] = row
        with pytest.raises(ValueError, match=f"X must hold .* at row 5, column {column}"):
            model.fit(x, y, loss="mse", epochs=1)
    x[5] = bad[2]
    for call in model.forward, lambda x: model.train_step(x, y, loss="mse"):
        with pytest.raises(ValueError, match=f"for {type(model.layers[0]).__name__}, got"):
            call(x)
    assert_same_state(model.state_dict(), before)
    model.evaluate(bad[:2], y[:2], loss="mse")  # the two ends of the range


def test_integer_codes_in_any_layout(device):
    model = model_of("embedding", device)
    x, y = rows_for(model, 8)
    x = np.floor(x)
    for form in x.astype(int).tolist(), np.asfortranarray(x, np.int64):
        assert model.evaluate(form, y, loss="mse") == model.evaluate(x, y, loss="mse")
    with pytest.raises(ValueError, match=r"codes from 0 to 1 .* at row 0, column 0"):
        model.evaluate(x.astype(int) + 2, y, loss="mse")


@pytest.mark.parametrize("first", ["embedding", "grid"])
def test_files_and_pickles_resume(first, tmp_path):
    model = cases.penalized(first=FIRST[first])
    x, y = rows_for(model, 20)
    model.fit(x, y, loss="mse", epochs=1, batch_size=8)
    model.save(tmp_path / "model")
    copies = nn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))
    for each in model, *copies:
        each.fit(x, y, loss="mse", epochs=1, batch_size=8)
        assert each.layers == model.layers
        assert_same_state(each.state_dict(), model.state_dict())


def test_snapshots_come_as_the_steps_pay_for_them():
    small, large = (Journal(model_of(nn.Embedding(1, {0: n}))._state) for n in (10, 10_000))
    assert small.is_due(128, 1) and not small.is_due(127, 1000)
    assert large.is_due(400, 100) and not large.is_due(399, 100)


def between_activations(first, outputs=2):
    """Only its last `Scale` can be folded."""
    width = first.out_features
    layers = nn.Scale(width), nn.Tanh(), nn.Linear(width, outputs), nn.Scale(outputs)
    return shaken([first, *layers])


@pytest.mark.parametrize(("first", "outputs"), [("embedding", 2), ("grid", 1), ("grid", 3)])
def test_as_njit(first, outputs):
    model = between_activations(FIRST[first], outputs)
    x, function = cases.with_bad_rows(model), model.as_njit(jacobian=True)
    out, jac = np.empty((len(x), outputs)), np.empty((len(x), outputs, x.shape[1]))
    for each in zip(x, out, jac):
        function(*each)
    cases.check_bad_rows(model, lambda _: out)
    assert_close(jac[:2], model.jacobian(x[:2]), 1e-12)


@pytest.mark.parametrize("first", ["embedding", "grid", "four axes"])
def test_onnx(first, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), between_activations(FIRST[first])
    interop.to_onnx(model, tmp_path / "model")
    session, (x, _) = runtime.InferenceSession(tmp_path / "model"), rows_for(model, 50)
    assert_close(session.run(None, {"input": x})[0], model.predict(x), 1e-12)
    cases.check_bad_rows(model, lambda x: session.run(None, {"input": x})[0])
