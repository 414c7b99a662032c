"""Exports, as ONNX Runtime runs them."""

import numpy as np
import pytest

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from fastnn.interop import to_onnx
from tests import zoo
from tests.helpers import assert_close

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


@pytest.fixture
def exported(tmp_path):
    def export(model, **options):
        path = tmp_path / "model.onnx"
        to_onnx(model, path, **options)
        onnx.checker.check_model(path, full_check=True)
        session = onnxruntime.InferenceSession(path)
        return lambda x: session.run(["output"], {"input": x})[0]

    return export


@pytest.mark.parametrize("name", zoo.STACKS)
def test_every_layer_matches_predict_for_any_rows(name, dtype, exported):
    model, x = zoo.trained(name, dtype)
    run, x = exported(model), x.astype(dtype)
    for rows in (len(x), 1, 0):
        assert run(x[:rows]).dtype == model.predict(x).dtype
        assert_close(run(x[:rows]), model.predict(x[:rows]), TOLERANCE[dtype])


@pytest.mark.parametrize("name", ["standardize", "whiten", "folded"])
def test_float64_input_reaches_a_fixed_layer_unrounded(name, exported, device):
    model, x = zoo.trained(name)
    expected = model.predict(x)
    assert abs(exported(model.to(device), input_dtype="float64")(x) - expected).max() < 1e-5


def test_a_bfloat16_model_exports_its_float32_weights(exported):
    model, x = zoo.trained("batch norm", "bfloat16")
    twin = nn.Sequential(*model.layers)
    twin.load_state_dict(model.state_dict())
    assert_close(exported(model)(np.float32(x)), twin.predict(x), 1e-5)


@pytest.mark.parametrize("norm", [nn.LayerNorm(3), nn.GroupNorm(1, 3), nn.RMSNorm(3)], ids=str)
def test_norms_survive_large_values(norm, exported):
    model = nn.Sequential(norm)
    x = np.float32(
        [[5000, 5001, 5002], [1000.1] * 3, [-3e19, 0, 3e19], [0, 0, 0], [3e7, 3e7 + 2, 3e7]]
    )
    assert_close(exported(model)(x), model.predict(x), 1e-5)


def test_a_batch_norm_far_from_zero(exported):
    x, model = np.float32(zoo.X + 1e4), nn.Sequential(nn.BatchNorm(5), nn.Linear(5, 3), seed=0)
    model.fit(x, zoo.Y, loss="mse", epochs=1)
    assert_close(exported(model)(x), model.predict(x), 1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_in_their_tails(name, dtype, exported):
    model = nn.Sequential(nn.Linear(1, 1), ACTIVATIONS[name](), precision=dtype)
    model.load_state_dict({"0.weight": [[1.0]], "0.bias": [0.0]})
    x, tolerance = np.array([-1e4, -90, -25, -3, -1e-3, 0, 1, 25, 90, 1e4], dtype), TOLERANCE[dtype]
    found = exported(model)(x[:, None])
    np.testing.assert_allclose(found, model.predict(x), tolerance, tolerance, equal_nan=False)


def test_refusals_write_nothing(tmp_path):
    class Estimator:
        def get_params(self):
            return {}

    own = nn.mlp([2, 3, 1], activation=nn.Activation(lambda x: x, lambda x: 1, name="mine"))
    with pytest.raises(ValueError, match=r"no operator for Activation\('mine'\)"):
        to_onnx(own, tmp_path / "a")
    with pytest.raises(ValueError, match="no operator for Capped"):
        to_onnx(nn.mlp([2, 3, 1], activation=type("Capped", (nn.ReLU,), {})()), tmp_path / "a")
    with pytest.raises(TypeError, match=r"must be a fastnn.Sequential.*networks_"):
        to_onnx(Estimator(), tmp_path / "a")
    with pytest.raises(ValueError, match="input_dtype must be one of"):
        to_onnx(nn.mlp([2, 1]), tmp_path / "a", input_dtype=int)
    assert not list(tmp_path.iterdir())
