"""Whether `fit` keeps batch norm's statistics or measures them follows from the data."""

import copy
import functools

import numpy as np
import pytest

import fastnn as nn
from tests.helpers import assert_same_state, wave

(X, Y), (NEW_X, NEW_Y) = wave(), wave(seed=1)
BY_FOURTH = np.argsort(-X[:, 3])


@functools.cache
def _trained(norm):
    model = nn.mlp([10, 64, 64, 1], norm=norm, seed=0)
    model.fit(X, Y, loss="mse", epochs=30)
    return model


def trained(device="cpu", norm="batch"):
    return copy.deepcopy(_trained(norm)).to(device)


@pytest.mark.parametrize("norm", ["batch", "renorm", "whiten"])
def test_fine_tuning_on_part_of_the_range_keeps_the_rest(device, norm):
    for rows in (2, 30, 255, 256, 1023, 1025, 3000, 3900, 3950, 3990):
        model, part = trained(device, norm), BY_FOURTH[:rows]
        model.fit(X[part], Y[part], loss="mse", epochs=1)
        assert model.evaluate(NEW_X, NEW_Y, loss="mse") < 0.08, rows


def test_a_part_that_weights_choose_is_other_data_too():
    model = trained()
    model.fit(X, Y, loss="mse", epochs=1, sample_weight=X[:, 3] > 1)
    assert model.evaluate(NEW_X, NEW_Y, loss="mse") < 0.08


@pytest.mark.parametrize("norm", ["batch", "renorm"])
@pytest.mark.parametrize(("scale", "shift"), [(20, 100), (0.05, 0)])
def test_statistics_that_no_longer_hold_are_replaced(device, norm, scale, shift):
    for rows in (64, 255, 256):
        model = trained(device, norm)
        model.fit(scale * X[:rows] + shift, Y[:rows], loss="mse", epochs=100)
        assert model.evaluate(scale * NEW_X + shift, NEW_Y, loss="mse") < 0.1, rows


def test_much_more_of_the_same_data_trains_as_batch_norm():
    chosen, told = trained(), trained()
    chosen.fit(NEW_X, NEW_Y, loss="mse", epochs=1)
    told.fit(NEW_X, NEW_Y, loss="mse", epochs=1, freeze_statistics=False)
    assert_same_state(chosen.state_dict(), told.state_dict())


def test_weights_that_learned_with_frozen_statistics_keep_them():
    model = nn.mlp([10, 64, 64, 1], norm="batch", seed=0)
    model.fit(X, Y, loss="mse", epochs=30, freeze_statistics=True)
    model.fit(X[BY_FOURTH[:500]], Y[BY_FOURTH[:500]], loss="mse", epochs=1)
    assert model.evaluate(NEW_X, NEW_Y, loss="mse") < 0.2


@pytest.mark.parametrize("recalibrate", [True, False])
@pytest.mark.parametrize("rows", ["narrow", "shifted", "alike"])
def test_tuning_in_several_calls_is_one_run(device, rows, recalibrate, tmp_path):
    part = BY_FOURTH[:300]
    x, y = {"narrow": (X[part], Y[part]), "shifted": (X[:300] + 2, Y[:300])}.get(rows, wave(700, 2))
    options = {"loss": "mse", "recalibrate": recalibrate, "optimizer": nn.Adam(0.01)}
    whole, pieces = trained(device), trained(device)
    whole.fit(x, y, epochs=6, **options)
    for _ in range(6):
        pieces.fit(x.astype(float), y, epochs=1, **options)
        pieces.save(tmp_path / "model")
        pieces = nn.load(tmp_path / "model", device)
    assert_same_state(pieces.state_dict(), whole.state_dict())


@pytest.mark.parametrize("passes", [1, 100])
def test_a_pass_is_no_fit(device, passes):
    passed, fresh = (nn.mlp([10, 64, 64, 1], norm="batch", seed=0, device=device) for _ in "ab")
    for _ in range(passes):
        passed.forward(X[:256])
    for model in passed, fresh:
        model.fit(X[:200], Y[:200], loss="mse", epochs=3)
    np.testing.assert_array_equal(passed.predict(X), fresh.predict(X))


@pytest.mark.parametrize("loaded", [False, True])
def test_statistics_that_are_mostly_the_initial_ones_are_not_kept(loaded):
    chosen = nn.mlp([10, 64, 64, 1], norm="batch", seed=0)
    for _ in range(2):
        chosen.train_step(X, Y, loss="mse")
    if loaded:
        chosen.load_state_dict(chosen.state_dict())
    told = copy.deepcopy(chosen)
    chosen.fit(X[:200], Y[:200], loss="mse", epochs=1)
    told.fit(X[:200], Y[:200], loss="mse", epochs=1, freeze_statistics=False)
    assert_same_state(chosen.state_dict(), told.state_dict())


def test_a_loop_of_the_users_own_counts_as_training():
    model = nn.mlp([10, 64, 1], norm="batch", seed=0)
    for x, y in zip(np.split(X, 80), np.split(Y[:, None], 80)):
        model.backward(2 * (model.forward(x) - y) / len(x))
        model.step(nn.Adam(0.01))
    before = model.predict(X)
    model.fit(X[BY_FOURTH[:300]], Y[BY_FOURTH[:300]], loss="mse", epochs=1, optimizer=nn.SGD(0))
    np.testing.assert_array_equal(model.predict(X), before)
