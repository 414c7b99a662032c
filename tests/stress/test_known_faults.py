"""Faults that are known from other libraries, in every layer that could have them.

The ops' own tests have the same inputs.
"""

import numpy as np
import pytest

import fastnn as nn
from fastnn import ops
from tests import reference, zoo
from tests.helpers import assert_close, table
from tests.stress.models import NORMS

ACROSS_ROWS = ["batch", "plain batch", "ghost", "renorm", "whiten"]
HARD = {
    "far from zero": [30000, 30001, 30002] * 4,
    "squares overflow": [-3e19, 3e19] * 6,
    "constant": [1000.1] * 100,
}


@pytest.mark.parametrize("values", HARD)
@pytest.mark.parametrize("norm", NORMS)
def test_a_layer_normalizes_hard_values(device, norm, values):
    x = np.float32([HARD[values]] * 2)
    x = x.T[:, :1] if norm in ACROSS_ROWS else x
    model = nn.Sequential(NORMS[norm](x.shape[1]), device=device, seed=0)
    expected, backward = reference.Model(model).forward(x)
    dy = np.random.default_rng(0).standard_normal(x.shape, np.float32)
    y = model.forward(x)
    assert_close(y, expected, 2e-6, floor=1)
    assert values != "constant" or norm == "rms" or not y.any()
    assert_close(model.backward(dy), backward(dy, {}), 1e-5)


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_gradients_do_not_drift_in_a_batch_of_millions(device, norm):
    rng = np.random.default_rng(0)
    x, dy = rng.random((2, 2_000_000, 2), np.float32)
    model = nn.Sequential(NORMS[norm](2), nn.Linear(2, 2), device=device, seed=0)
    identity = {"1.weight": np.eye(2), "1.bias": [0, 0]}
    model.load_state_dict(model.state_dict() | {"0.bias": [3, 3]} | identity)
    hidden = model.forward(x).astype(np.float64)
    model.backward(dy)
    found = model.gradients()
    assert_close(found["1.weight"], dy.T @ hidden, 1e-6)
    for key in ("0.bias", "1.bias"):
        assert_close(found[key], dy.sum(0, np.float64), 1e-6)


@pytest.mark.parametrize("name", zoo.STACKS)
def test_a_row_gives_the_same_alone_and_beside_nan(device, name):
    model, x = zoo.trained(name)
    alone, spoiled = model.to(device).predict(x[:1]), x.copy()
    spoiled[1:, 0] = np.nan
    assert_close(alone, model.predict(x)[:1], 1e-5, floor=1)
    assert_close(alone, model.predict(spoiled)[:1], 1e-5, floor=1)
    assert np.isnan(model.predict(spoiled)[1:]).all()


@pytest.mark.parametrize("norm", ACROSS_ROWS)
def test_batch_statistics_meet_few_rows(device, norm):
    x, y = table(300)
    model = nn.Sequential(nn.Linear(5, 8), NORMS[norm](8), nn.Linear(8, 3), seed=0, device=device)
    with pytest.raises(ValueError, match="at least 2 rows"):
        model.train_step(x[:1], y[:1], loss="cross_entropy")
    model.fit(x[:33], y[:33], loss="cross_entropy", epochs=1, batch_size=32)
    assert model.steps == 1
    model.fit(x, y, loss="cross_entropy", epochs=1)
    before = model.predict(x)
    model.fit(x[:8], y[:8], loss="cross_entropy", epochs=1, optimizer=nn.SGD(0.0))
    np.testing.assert_array_equal(model.predict(x), before)


@pytest.mark.parametrize("norm", ACROSS_ROWS)
def test_stored_statistics_forget_their_start(device, norm):
    x, model = 100 + table(320)[0], nn.Sequential(NORMS[norm](5), device=device, seed=0)
    model.fit(x, 0 * x, loss="mse", epochs=1, batch_size=64, optimizer=nn.SGD(0.0))
    assert abs(model.predict(x).mean(0)).max() < 0.3


@pytest.mark.parametrize("norm", NORMS)
def test_no_norm_decays(device, norm):
    model = nn.Sequential(NORMS[norm](12), nn.Linear(12, 3), device=device, seed=0)
    model.load_state_dict(before := {key: 1 + 0 * v for key, v in model.state_dict().items()})
    model.backward(0 * model.forward(table(20, 12)[0]))
    model.step(nn.AdamW(0.5, weight_decay=0.5))
    changed = [key for key in model.gradients() if (model.state_dict()[key] != before[key]).any()]
    assert changed == ["1.weight"]


def test_transposed_arrays_survive_a_file(tmp_path):
    x = np.asfortranarray(table(50)[0] @ np.triu(np.ones((5, 5))))
    model = nn.Sequential(nn.Whiten.from_data(x), nn.Linear(5, 5), seed=0)
    model.load_state_dict(model.state_dict() | {"1.weight": np.arange(25.0).reshape(5, 5).T})
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(nn.load(tmp_path / "model").predict(x), model.predict(x))


def test_a_product_of_layers_that_would_overflow_is_not_folded():
    model = nn.Sequential(nn.Linear(1, 1, weight_norm=True), nn.BatchNorm(1), seed=0)
    model.load_state_dict(model.state_dict() | {"0.bias": [0], "1.weight": [1e30]})
    small = model.state_dict()
    model.load_state_dict(small | {f"0.{reference.MAGNITUDE}": [[1e30]]})
    assert_close(model.predict([[1e-30]]), reference.Model(model).predict([[1e-30]]), 1e-6)
    model.load_state_dict(small)
    assert_close(model.predict([[1]]), reference.Model(model).predict([[1]]), 1e-6)


@pytest.fixture
def huge(request):
    """Zeros, but for the last row. It starts past element 2**31."""
    if request.config.getoption("--stress") == 1:
        pytest.skip("takes 9 GB; run it with --stress=2")
    x = np.zeros((2**21 + 1, 1024), np.float32)
    x[-1] = np.linspace(-1, 2, 1024)
    return x


def test_more_than_two_billion_elements(huge):
    ends, model = huge[[0, -1]], nn.mlp([1024, 2], seed=0)
    for call in [ops.relu, lambda x: ops.layer_norm(x)[0], model.predict]:
        assert_close(call(huge)[[0, -1]], call(ends), 1e-6)
    assert_close(ops.batch_norm(huge)[1].mean, huge[-1] / len(huge), 1e-6)
    assert_close(ops.matmul(huge.T, huge[:, -1]), 2 * huge[-1], 1e-6)
    huge[-1, -1] = np.nan
    with pytest.raises(ValueError, match=f"row {2**21}, column 1023"):
        model.fit(huge, huge[:, :2], loss="mse", epochs=1)
