"""The options of `fit`."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn.training import fitting
from tests.helpers import assert_close, assert_same_state, host, on, table

X, Y = table(300)
STILL = nn.SGD(0.0)


def normed(device, **options):
    return nn.mlp([5, 24, 3], norm="batch", seed=0, device=device, **options)


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, **{"loss": "cross_entropy", "epochs": 2, "batch_size": 32} | options)


def constant(device, value):
    """A model whose output is `value` for any input."""
    model = nn.Sequential(nn.Linear(1, 1), device=device, seed=0)
    model.load_state_dict({"0.weight": [[0.0]], "0.bias": [value]})
    return model


def test_it_learns(device):
    model = normed(device, dropout=0.1)
    history = fit(model, epochs=30, optimizer=nn.Adam(0.01), validation_data=table(200, seed=1))
    assert len(history.loss) == len(history.val_loss) == 30
    assert history.val_loss[-1] == model.evaluate(*table(200, seed=1), loss="cross_entropy") < 0.25
    assert history.best_epoch == np.argmin(history.val_loss)


def test_each_epoch_visits_each_row_once_in_a_new_order(device):
    """At this rate the bias is the mean of the last batch, and at 0 the loss is the whole mean."""
    model, y = constant(device, 0), np.arange(1001.0)
    history = model.fit(0 * y, y, loss="mse", epochs=3, batch_size=64, optimizer=STILL)
    np.testing.assert_allclose(history.loss, np.mean(y**2), 1e-6)
    last = []
    watch = [lambda model, _: last.append(model.state_dict()["0.bias"][0])]
    model.fit(
        0 * y, y, loss="mse", epochs=6, batch_size=100, optimizer=nn.SGD(0.5), callbacks=watch
    )
    assert len(set(np.round(last))) == 6


@pytest.mark.parametrize("recalibrate", [True, False])
@pytest.mark.parametrize(
    "carry", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_resuming_is_the_same_run(device, recalibrate, carry):
    options = {"optimizer": nn.AdamW(nn.schedules.Cosine(0.01, 40, 5)), "recalibrate": recalibrate}
    whole, halves = normed(device, dropout=0.2), normed(device, dropout=0.2)
    losses = fit(halves, **options).loss
    halves = carry(halves)
    losses += fit(halves, **options).loss
    assert fit(whole, epochs=4, **options).loss == losses
    assert_same_state(whole.state_dict(), halves.state_dict())


@pytest.mark.parametrize("recalibrate", [True, False])
def test_watching_and_timing_change_no_bits(device, recalibrate, monkeypatch):
    plain, watched = normed(device, dropout=0.2), normed(device, dropout=0.2)
    expected = fit(plain, recalibrate=recalibrate).loss
    monkeypatch.setattr(fitting, "_CALL_STEPS", 3)
    assert fit(watched, recalibrate=recalibrate, validation_data=(X, Y)).loss == expected
    assert_same_state(plain.state_dict(), watched.state_dict())


def test_moments_restart_with_another_kind_or_a_reset(device):
    def last_step(*before):
        model = nn.mlp([5, 8, 3], seed=0, device=device)
        start = model.state_dict()
        for action in before:
            action(model)
        model.load_state_dict(start)
        model.train_step(X, Y, loss="cross_entropy")
        return model.state_dict()["0.weight"]

    def step(optimizer):
        return lambda model: model.train_step(
            X[:9], Y[:9], loss="cross_entropy", optimizer=optimizer
        )

    fresh = last_step()
    assert not np.allclose(last_step(step(nn.Adam(0.1))), fresh, rtol=0, atol=1e-5)
    assert np.array_equal(last_step(step(nn.Adam()), step(nn.SGD(0.1, 0.9))), fresh)
    assert np.array_equal(last_step(step(nn.Adam()), nn.Sequential.reset_optimizer), fresh)


def test_a_spent_schedule_raises(device):
    model, optimizer = normed(device), nn.SGD(nn.schedules.Cosine(0.1, steps=20))
    fit(model)  # these steps do not count toward it
    fit(model, optimizer=optimizer)
    before = model.state_dict()
    for options in ({}, {"callbacks": [lambda *_: None]}):
        with pytest.raises(ValueError, match="decayed to zero"):
            fit(model, optimizer=optimizer, **options)
    assert_same_state(model.state_dict(), before)
    model.reset_optimizer()
    assert len(fit(model, optimizer=optimizer).loss) == 2


def test_a_lone_last_row_joins_the_batch_before_it(device):
    joined, whole = normed(device), normed(device)
    fit(joined, X[:33], Y[:33], batch_size=32)
    fit(whole, X[:33], Y[:33], batch_size=33)
    assert_same_state(joined.state_dict(), whole.state_dict())


@pytest.mark.parametrize("recalibrate", [True, False])
def test_validation_and_callbacks_see_the_statistics_of_the_data(device, recalibrate):
    model, seen = nn.Sequential(nn.BatchNorm(5), device=device, seed=0), []
    x, unit = X + 100, (X - X.mean(0)) / X.std(0, ddof=1)
    history = model.fit(
        x, unit, loss="mse", epochs=1, batch_size=60, optimizer=STILL, recalibrate=recalibrate,
        validation_data=(x, unit), callbacks=[lambda model, _: seen.append(model.predict(x))],
    )  # fmt: skip
    assert history.val_loss[0] < 1e-8
    assert_close(seen[0], unit, 1e-4)
    share = 1 if recalibrate else 1 - 0.9**5
    assert_close(model.state_dict()["0.running_mean"], share * x.mean(0), 2e-3)


def test_population_statistics_leave_out_dropout_and_rows_of_no_weight(device):
    x = np.sort(table(5000)[0], axis=0) * 3 + 7
    weight = np.arange(5000) % 5 > 0
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm(5), nn.BatchNorm(5), device=device, seed=0)
    model.fit(x, x, loss="mse", epochs=1, optimizer=STILL, sample_weight=weight, shuffle=False)
    state = model.state_dict()
    assert_close(state["1.running_mean"], x[weight].mean(0, float), 1e-6)
    assert_close(state["1.running_var"], x[weight].var(0, float, ddof=1), 1e-6)
    assert_close(state["2.running_var"], np.ones(5), 1e-3)


def test_population_statistics_sample_all_of_sorted_data(device):
    x = np.linspace(0, 1, 100_000)
    model = nn.Sequential(nn.BatchNorm(1), device=device, seed=0)
    model.fit(x, x, loss="mse", epochs=1, batch_size=10_000, optimizer=STILL, shuffle=False)
    assert model.state_dict()["0.running_mean"] == pytest.approx(0.5, abs=0.01)


def test_fine_tuning_on_a_few_rows_keeps_the_statistics(device):
    model, loaded = normed(device), normed(device)
    fit(model)
    loaded.load_state_dict(model.state_dict())
    before = model.predict(X)
    for tuned in (model, loaded):
        fit(tuned, X[:8], Y[:8], optimizer=STILL)
        fit(tuned, X[:1], Y[:1], optimizer=STILL)
        np.testing.assert_array_equal(tuned.predict(X), before)
    fit(model, X[:8], Y[:8], optimizer=STILL, freeze_statistics=False)
    assert not np.allclose(model.predict(X), before, atol=1e-2)


@pytest.mark.parametrize(("epochs", "patience", "run"), [(3, 5, 3), (9, 2, 4)])
def test_the_best_epoch_is_restored(device, epochs, patience, run):
    model, states = nn.Sequential(nn.BatchNorm(1), device=device, seed=0), []
    x, biases = X[:, :1], iter([1, 2, 5, 0])

    def steer(model, _):
        """Sets the next epoch's validation loss, and marks its statistics."""
        states.append(model.state_dict())
        model.load_state_dict(
            states[-1] | {"0.bias": [next(biases)], "0.running_mean": [len(states)]}
        )

    model.load_state_dict(model.state_dict() | {"0.weight": [0], "0.bias": [3]})
    history = model.fit(
        x, 0 * x, loss="mae", epochs=epochs, optimizer=STILL, validation_data=(x, 0 * x),
        patience=patience, callbacks=[steer], freeze_statistics=True,
    )  # fmt: skip
    assert (history.val_loss, history.best_epoch) == ([3, 1, 2, 5][:run], 1)
    assert_same_state(model.state_dict(), states[1])


def test_the_restored_model_has_the_best_validation_loss(device):
    model, noise = normed(device), (X, np.roll(Y, 1))
    history = fit(model, epochs=50, optimizer=nn.Adam(0.01), validation_data=noise, patience=2)
    assert len(history.loss) == history.best_epoch + 3
    assert model.evaluate(*noise, loss="cross_entropy") == min(history.val_loss)


def test_only_true_from_a_callback_stops(device):
    callbacks = [lambda _, history: history.loss, lambda _, history: len(history.loss) == 3]
    assert len(fit(normed(device), epochs=10**9, callbacks=callbacks).loss) == 3


def test_a_row_of_no_weight_adds_nothing(device):
    loss, weight = nn.CrossEntropy(0.1, [1, 0, 2]), np.random.default_rng(0).integers(0, 3, 300)
    kept = (weight > 0) & (Y != 1)
    whole, part = normed(device), normed(device)
    first = fit(whole, np.where(kept[:, None], X, 1e30), loss=loss, sample_weight=weight * 1e200)
    second = fit(part, X[kept], Y[kept], loss=loss, sample_weight=weight[kept])
    assert first.loss == second.loss
    assert_same_state(whole.state_dict(), part.state_dict())


def test_only_linear_weights_decay(device):
    model = normed(device)
    before = model.state_dict()
    model.backward(0 * model.forward(X))
    model.step(nn.AdamW(0.5, weight_decay=0.5))
    for key in model.gradients():
        assert_close(
            model.state_dict()[key], before[key] * (0.75 if before[key].ndim == 2 else 1), 1e-7
        )


def test_a_far_wrong_logit_keeps_its_gradient(device):
    model, options = constant(device, 30), {"optimizer": nn.SGD(1.0)}
    assert model.train_step([0], [0], loss="binary_cross_entropy", **options) == 30
    assert model.state_dict()["0.bias"] == 29
    model = nn.Sequential(nn.Linear(1, 2), device=device, seed=0)
    model.load_state_dict({"0.weight": [[0], [0]], "0.bias": [0, 300]})
    assert model.train_step([0], [0], loss="cross_entropy", **options) == 300
    assert model.state_dict()["0.bias"].tolist() == [1, 299]


def test_a_vector_of_targets_does_not_broadcast(device):
    model = constant(device, 0)
    model.load_state_dict({"0.weight": [[1]], "0.bias": [0]})
    assert model.evaluate([[0], [1], [2]], [0, 1, 2], loss="mse") == 0


def test_the_epoch_loss_does_not_drift(device):
    y = np.broadcast_to(np.float32(1.1), (20_000_000,))
    model = constant(device, 0)
    history = model.fit(y, y, loss="mae", epochs=1, batch_size=50_000, optimizer=STILL)
    assert history.loss[0] == pytest.approx(1.1, 1e-6)
    assert model.evaluate(y, y, loss="mae") == pytest.approx(1.1, 1e-6)


def test_data_on_the_device_gives_the_same_run(device):
    first, second, weight = normed(device), normed(device), np.arange(300) % 4
    expected = fit(first, sample_weight=weight).loss
    x, y, weight = (on(device, array) for array in (np.asfortranarray(X), Y, weight))
    assert fit(second, x, y, sample_weight=weight).loss == expected
    result = second.predict(x)
    assert type(result) is type(x)
    np.testing.assert_array_equal(host(result), first.predict(X))


@pytest.mark.parametrize("kind", [np.float32, np.float64, np.uint8])
def test_data_is_not_copied(kind):
    x, y = table(400_000)
    x, model = abs(x).astype(kind), normed("cpu")
    fit(model, x[:20_000], y[:20_000], batch_size=256, epochs=1)
    tracemalloc.start()
    fit(model, x, y, batch_size=256, epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * len(x)


def test_progress_shows_only_when_asked_in_a_log(capsys):
    fit(normed("cpu"))
    assert capsys.readouterr() == ("", "")
    fit(normed("cpu"), progress=True, validation_data=(X, Y))
    shown = capsys.readouterr().err
    assert "20/20" in shown
    assert "val_loss" in shown


def test_an_interrupted_fit_keeps_its_best_epoch(device):
    model, noise, seen = normed(device), (X, np.roll(Y, 1)), []

    def interrupt(_, history):
        seen[:] = history.val_loss
        if len(seen) == 6:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(
            model,
            epochs=9,
            optimizer=nn.Adam(0.01),
            validation_data=noise,
            patience=9,
            callbacks=[interrupt],
        )
    assert model.evaluate(*noise, loss="cross_entropy") == min(seen) < seen[-1]


def test_statistics_from_many_small_steps_count_as_fitted_on_many_rows(device):
    model, other = normed(device), normed(device)
    for start in range(0, 296, 8):
        model.train_step(X[start : start + 8], Y[start : start + 8], loss="cross_entropy")
    other.train_step(X[:8], Y[:8], loss="cross_entropy")
    other.load_state_dict(model.state_dict())
    before = model.predict(X)
    for tuned in (model, other):
        fit(tuned, X[:8], Y[:8], optimizer=STILL)
        np.testing.assert_array_equal(tuned.predict(X), before)


def test_no_epochs_do_nothing():
    assert fit(normed("cpu"), epochs=0, optimizer=nn.SGD(nn.schedules.Cosine(0.1, 5))).loss == []


def test_a_long_prediction_is_cut_into_calls(monkeypatch):
    model, (x, y) = normed("cpu"), table(9000)
    expected = model.predict(x), model.evaluate(x, y, loss="cross_entropy")
    monkeypatch.setattr("fastnn.cpu.schedule.program._CALL_WORK", 1)
    np.testing.assert_array_equal(model.predict(x), expected[0])
    assert model.evaluate(x, y, loss="cross_entropy") == expected[1]
