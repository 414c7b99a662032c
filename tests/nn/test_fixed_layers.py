"""Standardize, Whiten and Unstandardize, and the folding of affine layers for inference."""

import pickle

import numpy as np
import pandas as pd
import pytest

import fastnn as nn
from fastnn.export.folding import fold
from tests import reference
from tests.helpers import assert_close, table

UNIT = table(500)[0].astype(float)
SCALE, OFFSET = np.array([1, 1e-15, 1e200, 1e-200, 3]), np.array([1e9, 0, 0, 0, -7])
AWKWARD = UNIT * SCALE + OFFSET


def applied(layer, x, device="cpu"):
    """What the layer hands to a float32 model."""
    model = nn.Sequential(layer, nn.Linear(layer.width, layer.width, False), device=device, seed=0)
    model.load_state_dict({"1.weight": np.eye(layer.width)})
    return model.predict(x)


def test_standardize_applies_before_the_data_is_rounded(device):
    x = np.column_stack([AWKWARD, np.full(500, 1000.1), np.where(UNIT[:, 0] > 0, 0.3, 0.1 + 0.2)])
    y = applied(nn.Standardize.from_data(x), x, device)
    assert y.dtype == np.float32
    assert_close(
        y, np.column_stack([(UNIT - UNIT.mean(0)) / UNIT.std(0), np.zeros((500, 2))]), 1e-6
    )


def test_whiten_gives_an_identity_covariance(device):
    mixed = UNIT @ np.triu(np.ones((5, 5)))
    mixed[:, 2] = mixed[:, 1] + 1e-4 * UNIT[:, 2]
    x = mixed * SCALE + OFFSET
    y = applied(nn.Whiten.from_data(x), x, device)
    assert_close(y.mean(0, float), np.zeros(5), 1e-6, floor=1)
    assert_close(np.cov(y.T, ddof=0), np.eye(5), 1e-5)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_whiten_leaves_out_constant_and_repeated_columns(kind):
    a, b = UNIT[:, :2].T
    x = np.column_stack([a, a, 3 * a + 1e4, np.full(500, 7), b]).astype(kind)
    variances = np.linalg.eigvalsh(np.cov(applied(nn.Whiten.from_data(x), x).T, ddof=0))
    assert_close(variances, [0, 0, 0, 1, 1], 1e-5)


@pytest.mark.parametrize("first", [nn.Standardize, nn.Whiten])
def test_training_on_awkward_data_is_training_on_tame_data(device, first):
    targets = np.sin(UNIT[:, :2])
    runs = []
    for x, y in [(UNIT, targets), (AWKWARD, targets * SCALE[:2] + OFFSET[:2])]:
        hidden = nn.mlp([5, 20, 2], activation="tanh", norm="batch", seed=0).layers
        model = nn.Sequential(
            first.from_data(x), *hidden, nn.Unstandardize.from_data(y), seed=0, device=device
        )
        history = model.fit(
            x, y, loss="mse", epochs=3, optimizer=nn.SGD(0.1), validation_data=(x, y)
        )
        runs.append((np.array([history.loss, history.val_loss]), model.predict(x)))
    assert_close(runs[1][0], runs[0][0], 1e-5)
    assert runs[1][1].dtype == np.float64
    assert_close((runs[1][1] - OFFSET[:2]) / SCALE[:2], runs[0][1], 1e-5)


@pytest.mark.parametrize("first", [nn.Standardize, nn.Whiten])
@pytest.mark.parametrize("offset", [0, 1e3])
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_derivatives_are_in_the_units_of_the_data(device, first, offset, kind):
    x, y = UNIT @ np.triu(np.ones((5, 5))) + offset, (UNIT[:, :3] * [1, 10, 100] + 5).astype(kind)
    hidden = nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 3)
    model = nn.Sequential(
        first.from_data(x), *hidden, nn.Unstandardize.from_data(y), seed=0, device=device
    )
    twin = reference.Model(model)
    expected, backward = twin.forward(x)
    found = model.predict(x), model.jacobian(x), model.forward(x), model.backward(y)
    for ours, theirs in zip(found, (expected, twin.jacobian(x), expected, backward(y, {}))):
        assert ours.dtype == kind
        assert_close(ours, theirs, 5e-6)


def folded_kinds(model):
    layers, _ = fold(model.layers, model.state_dict(), model.precision)
    return [type(layer).__name__ for layer in layers]


def test_every_affine_layer_folds():
    x = np.float32(UNIT + 1)
    model = nn.Sequential(
        *(
            nn.Whiten.from_data(x),
            nn.BatchNorm(5),
            nn.Linear(5, 20, weight_norm=True),
            nn.Dropout(),
        ),
        *(nn.BatchWhitening(20, group_size=8), nn.Tanh(), nn.BatchRenorm(20), nn.Linear(20, 5)),
        nn.Unstandardize.from_data(x),
        seed=0,
    )
    for _ in range(2):
        model.fit(x, x, loss="mse", epochs=1)
        assert folded_kinds(model) == ["Linear", "Tanh", "Linear"]
        assert_close(model.predict(x), reference.Model(model).predict(x), 2e-6)


def test_a_mean_far_larger_than_the_spread_does_not_fold(device):
    x = np.float32(UNIT + 30000)
    model = nn.Sequential(nn.BatchNorm(5), nn.Linear(5, 2), seed=0, device=device)
    assert folded_kinds(model) == ["Linear"]
    model.predict(x)
    model.fit(x, UNIT[:, :2], loss="mse", epochs=1)
    assert folded_kinds(model) == ["BatchNorm", "Linear"]
    assert_close(model.predict(x), reference.Model(model).predict(x), 2e-6)


def test_they_are_immutable_values_made_from_any_data():
    counts = np.arange(12).reshape(4, 3) ** 2
    layer = nn.Standardize.from_data(counts)
    assert (
        layer == nn.Standardize.from_data(pd.DataFrame(counts)) == pickle.loads(pickle.dumps(layer))
    )
    assert layer != nn.Standardize.from_data(counts + 1)
    assert nn.Unstandardize.from_data([True, False]).mean == 0.5
    with pytest.raises(ValueError, match="read-only"):
        layer.mean[0] = 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Whiten.from_data([[1, 2], [3, np.inf]]), "inf at row 1, column 1"),
        (lambda: nn.Standardize.from_data(np.zeros((0, 3))), r"shape \(rows, features\)"),
        (lambda: nn.Standardize([0, 0], [1, 0]), "std must be above 0"),
        (
            lambda: nn.Sequential(nn.Linear(2, 1), nn.Standardize([0], [1]), seed=0),
            "model's first layer",
        ),
        (
            lambda: nn.Sequential(nn.Unstandardize([0], [1]), nn.Linear(1, 1), seed=0),
            "model's last layer",
        ),
        (
            lambda: nn.Sequential(nn.Standardize([0], [1]), nn.Linear(2, 1), seed=0),
            "takes 2 features",
        ),
        (
            lambda: nn.Sequential(nn.Linear(1, 1), nn.Unstandardize([0], [1]), seed=0).evaluate(
                [1], [1], loss="poisson"
            ),
            "Unstandardize is for targets of any size",
        ),
    ],
)
def test_misuse_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def relative_error():
    return nn.Loss(lambda p, t: (p / t - 1) ** 2, lambda p, t: 2 * (p / t - 1) / t)


@pytest.mark.parametrize(("outputs", "weighted"), [(1, False), (1, True), (19, True)])
def test_a_users_loss_gets_the_users_units(device, outputs, weighted):
    rng, loss = np.random.default_rng(0), relative_error()
    x, y = rng.normal(size=(50, 3)), 1e9 + 10 * rng.normal(size=(50, outputs))
    weight = rng.uniform(0.5, 2, 50) if weighted else np.ones(50)
    options = {"loss": loss, "sample_weight": weight if weighted else None}
    layers = nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, outputs), nn.Unstandardize.from_data(y)
    model, twin = (nn.Sequential(*layers, seed=0, device=device) for _ in "ab")
    errors = model.predict(x) / y - 1
    expected = np.average(np.square(errors).mean(1), weights=weight)
    assert model.evaluate(x, y, **options) == pytest.approx(expected, rel=1e-5, abs=0)
    found = model.train_step(x, y, optimizer=nn.SGD(1e15), **options)
    assert found == pytest.approx(expected, rel=1e-5, abs=0)
    twin.forward(x)
    twin.backward(2 * errors / y * (weight / weight.sum() / outputs)[:, None])
    twin.step(nn.SGD(1e15))
    for key, value in twin.state_dict().items():
        assert_close(model.state_dict()[key], value, 1e-5)
