"""What each member of the normalization family is for. The reference tests have their maths."""

import numpy as np
import pytest

import fastnn as nn
from fastnn import ops
from tests import reference
from tests.helpers import assert_close, table

X, Y = table(600)
CORRELATED = X @ np.triu(np.ones((5, 5), np.float32)) + 3
STILL = {"loss": "mse", "optimizer": nn.SGD(0.0)}


@pytest.mark.parametrize("norm", ["renorm", "whiten", "layer", "rms", "group", "weight"])
def test_each_learns(device, norm):
    model = nn.mlp([5, 64, 64, 3], norm=norm, seed=0, device=device)
    assert model.layers[0].bias == (norm not in ("renorm", "whiten"))
    model.fit(X, Y, loss="cross_entropy", epochs=25, batch_size=32)
    assert model.evaluate(X, Y, loss="cross_entropy") < 0.15


@pytest.mark.parametrize(
    ("width", "groups"), [(2, 1), (16, 1), (64, 2), (100, 4), (101, 1), (202, 2), (256, 8)]
)
def test_mlp_picks_groups_that_suit_the_width(width, groups):
    assert nn.mlp([3, width, 1], norm="group", seed=0).layers[1] == nn.GroupNorm(groups, width)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LayerNorm(1),
        lambda: nn.RMSNorm(1),
        lambda: nn.GroupNorm(4, 4),
        lambda: nn.InstanceNorm(4, 1),
    ],
)
def test_a_group_of_one_value_is_refused(make):
    with pytest.raises(ValueError, match="erase the signal"):
        make()


def test_a_fused_block_equals_its_ops(device):
    model = nn.Sequential(nn.Linear(5, 48), nn.GroupNorm(3, 48), nn.GELU(), seed=0, device=device)
    w, b, scale, shift = model.state_dict().values()
    z = ops.linear(X, w, b)
    normed, stats = ops.group_norm(z, 3, scale, shift)
    y = ops.gelu(normed)
    dz, *vectors = ops.group_norm_backward(ops.gelu_backward(y, normed), z, scale, stats)
    dx, *weights = ops.linear_backward(dz, X, w)
    found = model.forward(X), model.backward(y), *model.gradients().values()
    for ours, theirs in zip(found, (y, dx, *weights, *vectors), strict=True):
        assert_close(ours, theirs, 1e-5)


def test_row_norms_train_on_one_row(device):
    model = nn.mlp([5, 8, 3], norm="layer", seed=0, device=device)
    assert model.fit(X[:50], Y[:50], loss="cross_entropy", epochs=3, batch_size=1).loss[-1] < 1


def test_each_ghost_batch_is_normalized_alone(device):
    y = nn.Sequential(nn.BatchNorm(5, ghost_size=4), device=device, seed=0).forward(X[:13])
    for rows in (slice(0, 4), slice(4, 8), slice(8, 13)):
        assert_close(y[rows], reference.batch_norm(X[rows], 1, 0)[0], 1e-5)


def test_after_its_warm_up_renorm_trains_as_it_infers(device):
    model = nn.Sequential(nn.BatchRenorm(5, warmup=10), device=device, seed=0)
    assert_close(
        model.forward(CORRELATED[:16]), reference.batch_norm(CORRELATED[:16], 1, 0)[0], 1e-5
    )
    model.fit(CORRELATED, CORRELATED, epochs=1, batch_size=16, **STILL)
    inferred = model.predict(CORRELATED[:16])
    assert_close(model.forward(CORRELATED[:16]), inferred, 1e-5)


def test_renorm_keeps_its_own_averages_which_forget_their_start_at_once(device):
    layers = nn.BatchRenorm(5), nn.BatchNorm(5)
    kept, recalibrated = (nn.Sequential(*layers, seed=0, device=device) for _ in "ab")
    kept.fit(X + 100, X, epochs=1, batch_size=120, recalibrate=False, **STILL)
    recalibrated.fit(X + 100, X, epochs=1, batch_size=120, **STILL)
    np.testing.assert_array_equal(
        kept.state_dict()["0.running_var"], recalibrated.state_dict()["0.running_var"]
    )
    assert_close(kept.state_dict()["0.running_mean"], X.mean(0) + 100, 3e-3)


def test_whitening_decorrelates_in_training_and_inference(device):
    model = nn.Sequential(nn.BatchWhitening(5, iterations=14), device=device, seed=0)
    x = np.tile(CORRELATED, (8, 1))
    assert_close(np.cov(model.forward(x).T, ddof=0), np.eye(5), 1e-3)
    model.fit(x, x, epochs=1, **STILL)
    assert_close(np.cov(model.predict(x).T), np.eye(5), 1e-2)


def test_whitening_takes_constant_repeated_and_huge_columns(device):
    x = np.column_stack([X[:, 0], X[:, 0], np.full(600, 1000.1, np.float32), 3e19 * X[:, 1]])
    model = nn.Sequential(nn.BatchWhitening(4, group_size=3, iterations=20), device=device, seed=0)
    y = model.forward(x)
    assert (y[:, 2] == 0).all()
    assert_close(y.var(0), [0.5, 0.5, 0, 1], 1e-3)
    assert np.isfinite(model.backward(y)).all()


def test_weight_norm_starts_as_a_plain_linear_and_survives_zeros(device):
    plain, normed = (
        nn.Sequential(nn.Linear(5, 3, True, flag), seed=0, device=device) for flag in (False, True)
    )
    assert_close(normed.predict(X), plain.predict(X), 1e-6)
    normed.load_state_dict({key: 0 * value for key, value in normed.state_dict().items()})
    assert normed.train_step(X, Y, loss="cross_entropy") == pytest.approx(np.log(3))


@pytest.mark.parametrize("frequency", [1, 30])
def test_a_siren_keeps_its_spread_at_depth_and_fits_fine_detail(device, frequency):
    x = np.linspace(-1, 1, 512)
    y = np.sin(40 * x) * np.cos(11 * x)
    model = nn.mlp([1, *[96] * 6, 1], activation=nn.Sine(frequency), seed=0, device=device)
    recorder = nn.Recorder(x, q=[16, 84])
    recorder(model)
    low, high = recorder.percentiles["11"][0].mean(1) * frequency
    assert 0.7 < (high - low) / 2 < 1.2
    history = model.fit(x, y, loss="mse", epochs=60, optimizer=nn.Adam(2e-3 / frequency))
    assert history.loss[-1] < 1e-3
