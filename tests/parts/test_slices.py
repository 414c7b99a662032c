"""Slices of models, models of models, and `blend`."""

import copy
import threading

import numpy as np
import pytest

import fastnn as nn
from tests.helpers import assert_close, assert_same_state
from tests.inputs import cases
from tests.parts.peer import data

X, Y = data(200)


def trained(device="cpu", seed=0):
    block = nn.Residual(nn.Linear(6, 6, weight_norm=True), nn.BatchNorm(6), nn.Tanh())
    hidden = nn.Linear(5, 6), nn.BatchNorm(6), nn.Tanh(), block, nn.Linear(6, 3)
    ends = nn.Unstandardize.from_data(Y + 9), nn.Constants(0.5)
    layers = nn.Standardize.from_data(X + 9), *hidden, *ends
    model = nn.Sequential(*layers, seed=seed, device=device, precision="float64")
    model.fit(X + 9, Y + 9, loss="mse", epochs=2)
    model.load_state_dict(model.state_dict() | {"7.values": [seed + 2.0]})
    return model


@pytest.mark.parametrize("cut", [2, 3, 4, -3])
def test_two_slices_make_the_whole(device, cut):
    model = trained(device)
    front, back = model[:cut], model[cut:]
    assert front.layers + back.layers == model.layers
    assert (back.device, back.precision, back.steps) == (model.device, "float64", 0)
    assert_close(back.predict(front.predict(X + 9)), model.predict(X + 9), 1e-12)
    joined = nn.Sequential(front, back)
    assert (joined.layers, joined.device) == (model.layers, model.device)
    assert_same_state(joined.state_dict(), model.state_dict())


def test_a_part_is_a_copy_that_trains_and_saves(tmp_path):
    model = trained()
    before, parts = model.state_dict(), [model[:-1], model[:-1], nn.Sequential(model[:-1])]
    for part in parts:
        part.fit(X + 9, Y + 9, loss="mse", epochs=1)
    assert_same_state(model.state_dict(), before)
    assert_same_state(parts[0].state_dict(), parts[1].state_dict())
    parts[2].save(tmp_path / "part.safetensors")
    assert_same_state(nn.load(tmp_path / "part.safetensors").state_dict(), parts[2].state_dict())


def test_new_layers_start_from_the_seed():
    encoder, head = trained()[:5], (nn.Linear(6, 4), nn.BatchNorm(4))
    fresh = nn.Sequential(*encoder.layers, *head, seed=3, precision="float64")
    joined = nn.Sequential(encoder, *head, seed=3)
    assert_same_state(joined.state_dict(), fresh.state_dict() | encoder.state_dict())


def test_statistics_keep_their_worth_and_new_ones_have_none():
    model = nn.mlp([5, 6, 3], activation="tanh", norm="batch", seed=0, precision="float64")
    model.fit(X, X[:, :3], loss="mse", epochs=30, optimizer=nn.Adam(0.03))
    narrow, mean = X[np.argsort(X[:, 0])[:20]], model.state_dict()["1.running_mean"]
    kept, extended = nn.Sequential(model[:2], model[2:]), nn.Sequential(model, nn.BatchNorm(3))
    for each in kept, extended:
        each.fit(narrow, narrow[:, :3], loss="mse", epochs=1)
    assert_close(kept.state_dict()["1.running_mean"], mean, 0)
    assert_close(extended.state_dict()["4.running_mean"], extended[:4].predict(narrow).mean(0), 0.1)
    assert extended.state_dict()["4.num_batches_tracked"] == 1


def test_precisions_are_never_mixed_unasked():
    double, single = nn.mlp([5, 4], precision="float64"), nn.mlp([4, 3])
    with pytest.raises(ValueError, match=r"differ in precision, \['float32', 'float64'\]"):
        nn.Sequential(double, single)
    joined = nn.Sequential(double, single, precision="float64")
    assert_close(joined[1:].vector(), single.vector(), 0)
    double.load_vector(double.vector() * 1e100)
    with pytest.raises(ValueError, match="finite in float32"):
        nn.Sequential(double, precision="float32")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda m: m[0], TypeError, "index model.layers"),
        (lambda m: m[::2], ValueError, "step of 1"),
        (lambda m: m[3:3], ValueError, "none of the model's 8 layers"),
        (lambda m: m["0":], TypeError, "slice indices"),
        (lambda m: m[3:4], ValueError, "needs a Linear"),
        (lambda m: m[-1:], ValueError, "needs a Linear"),
        (lambda m: nn.Sequential(m[:-1], nn.Linear(3, 1)), ValueError, "(?s)last layer.*a slice"),
        (lambda m: nn.Sequential(m[:6], m.layers[7], m[1:2]), ValueError, "very last"),
        (lambda m: nn.Sequential(nn.Linear(2, 5), m), ValueError, "first layer"),
        (lambda m: nn.Sequential(m[:2], nn.Linear(7, 1)), ValueError, "gives 6"),
        (lambda m: m.blend(m[:-1], 0.5), ValueError, "this has 8 and the other 7"),
        (lambda m: m.blend(nn.mlp([5, 3]), 0.5), ValueError, "layer 0 is Standardize"),
        (lambda m: m.blend(m.state_dict(), 0.5), TypeError, "needs a model"),
        (lambda m: m.blend(trained(seed=1), 1.01), ValueError, "fraction"),
        (lambda m: m.blend(trained(seed=1), np.nan), ValueError, "fraction"),
    ],
)
def test_refusals(make, error, message):
    model = trained()
    before = model.state_dict()
    with pytest.raises(error, match=message):
        make(model)
    assert_same_state(model.state_dict(), before)


def test_blend_refuses_other_units():
    ours, theirs = (nn.Sequential(nn.Standardize.from_data(x), nn.Linear(5, 1)) for x in (X, X + 1))
    with pytest.raises(ValueError, match="other numbers"):
        ours.blend(theirs, 0.5)


def test_blend(device):
    model, other = trained(device), trained(seed=1)
    other.fit(X + 9, Y + 9, loss="mse", epochs=1)
    for fraction in 0.25, 0.125:  # from the CPU, and then from its own device
        ours, theirs, before = model.state_dict(), other.state_dict(), model.predict(X + 9)
        model.blend(other, fraction)
        for key, value in model.state_dict().items():
            expected = ours[key] + fraction * (theirs[key] - ours[key])
            assert_close(value, theirs[key] if key.endswith("tracked") else expected, 1e-15)
        assert_close(model.predict(X + 9), copy.deepcopy(model).predict(X + 9), 0)
        assert not np.allclose(model.predict(X + 9), before)
        assert_same_state(other.to(device).state_dict(), theirs)
    ours = model.state_dict()
    model.blend(other, 0)
    model.blend(model, 0.5)
    assert_same_state(model.state_dict(), ours)
    model.blend(other, 1)
    assert_same_state(model.state_dict(), other.state_dict())


def test_blend_between_precisions():
    single, double = nn.mlp([5, 3], seed=0), nn.mlp([5, 3], seed=1, precision="float64")
    middle = (single.vector() + double.vector()) / 2
    single.blend(double, 0.5)
    assert_close(single.vector(), middle, 2e-7)
    double.load_vector(double.vector() * 1e100)
    with pytest.raises(ValueError, match="beyond the range of float32"):
        single.blend(double, 0.5)


def test_two_threads_blend_two_models_into_each_other():
    """Each sees the other whole, so all the parameters of a model stay equal."""
    models = [nn.mlp([300, 300], precision="float64") for _ in range(2)]
    for i, model in enumerate(models):
        model.load_vector(np.full(90300, float(i)))

    def work(model, other):
        for _ in range(300):
            model.blend(other, 0.001)

    threads = [threading.Thread(None, work, None, p, daemon=True) for p in (models, models[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    (low,), (high,) = (np.unique(model.vector()) for model in models)
    assert 0.15 < low < high < 0.85


@pytest.mark.parametrize("first", ["embedding", "scale"])
def test_a_layer_that_reads_the_inputs_is_a_part_like_any_other(first):
    source = cases.model_of(first)
    (x, y), key = cases.rows_for(source, 9), "0.weight"
    model = nn.Sequential(source[:1], nn.Linear(source.layers[1].in_features, 6), source[2:])
    model.fit(x, y, loss="mse", steps=2, optimizer=nn.Muon(0.1, clip_norm=1), rates={"0": 0})
    assert_close(model.state_dict()[key], source.state_dict()[key], 0)
    middle = (model.vector() + source.vector()) / 2
    model.blend(source, 0.5)
    assert_close(model.vector(), middle, 1e-15)
    for rows in slice(4), slice(4, 9):
        model.vjp(x[rows], 2 * (model.predict(x[rows]) - y[rows]) / y.size, accumulate=True)
    gradient = np.concatenate([each.ravel() for each in model.gradients().values()])
    assert_close(model.loss_and_gradient(x, y, loss="mse")[1], gradient, 1e-12)
    model.step(nn.SGD(1))
    assert_close(model.vector(), middle - gradient, 1e-12)
