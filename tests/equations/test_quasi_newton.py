"""BFGS and L-BFGS: their matrices against the textbook's, and what `fit` promises with them."""

import copy
import pickle

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn.training import curvature, landscape
from fastnn.nn.training.curvature import Broyden, Limited, Step
from tests.equations.cases import rows
from tests.helpers import assert_close, assert_same_state, table

X = rows(150)[0][:, :2]
Y = np.sin(X[:, 0]) * X[:, 1]
BOTH = pytest.mark.parametrize("optimizer", [nn.BFGS(), nn.LBFGS(7)], ids=["BFGS", "LBFGS"])


def network(**options):
    return nn.mlp([2, 9, 1], activation="tanh", seed=0, **{"precision": "float64"} | options)


def broyden(h, s, y, _):
    """Equations 9 to 17 of Urbán et al. (2025), on a whole matrix."""
    ys, yhy, n = y @ s, y @ h @ y, len(s)
    b = s @ np.linalg.solve(h, s) / ys
    a = max(b * yhy / ys - 1, 1e-12)
    rho = min(1, yhy / ys * (1 - (a / (1 + a)) ** 0.5))
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma, v = 1 + theta * a, s / ys - h @ y / yhy
    root, cap = sigma ** (1 / (1 - n)), min(1, 1 / b)
    tau = min(cap * root, sigma) if theta <= 0 else cap * min(root, 1 / theta)
    kept = h - np.outer(h @ y, h @ y) / yhy + (1 - theta) / sigma * yhy * np.outer(v, v)
    return kept / tau + np.outer(s, s) / ys


def limited(_, s, y, pairs):
    h = np.eye(len(s)) * (s @ y) / (y @ y)
    for s, y in pairs[-3:]:
        turn = np.eye(len(s)) - np.outer(s, y) / (s @ y)
        h = turn @ h @ turn.T + np.outer(s, s) / (s @ y)
    return h


@pytest.mark.parametrize("count", [7, 8, 9, 24, 61])
@pytest.mark.parametrize(
    ("kind", "pairs", "updated"), [(Broyden, 0, broyden), (Limited, 3, limited)]
)
def test_directions_are_those_of_the_whole_matrix(parts, count, kind, pairs, updated):
    rng, seen = np.random.default_rng(count), []
    root = rng.standard_normal((count, 2 * count))
    bowl, gradient, h = root @ root.T / count, rng.standard_normal(count), 0.3 * np.eye(count)
    arrays = curvature.blank(curvature.shapes(count, pairs))
    method = kind(arrays, count)
    method.restart(0.3)
    for turn in range(6):
        gradient = gradient + (turn == 3)  # as when the rows change
        direction = method.direction(gradient)
        assert_close(direction, -arrays.get("reach", 1) * (h @ gradient), 1e-8)
        s = (length := rng.uniform(0.3, 1.5)) * direction
        method.learn(Step(s, length, gradient, gradient := gradient + bowl @ s))
        seen.append((s, bowl @ s))
        h = updated(h, *seen[-1], seen)


@BOTH
def test_a_linear_fit_ends_at_the_penalized_least_squares(device, optimizer):
    model = nn.Sequential(nn.Linear(2, 1), seed=0, device=device, precision="float64")
    weight, decayed = np.arange(150.0), type(optimizer)(weight_decay=0.3)
    history = model.fit(X, Y, loss="mse", optimizer=decayed, epochs=500, sample_weight=weight)
    design = np.c_[X, np.ones(150)]
    weighted = 2 * design.T * weight / weight.sum()
    expected = np.linalg.solve(weighted @ design + np.diag([0.3, 0.3, 0]), weighted @ Y)
    assert_close(np.concatenate([v.ravel() for v in model.state_dict().values()]), expected, 1e-7)
    assert history.converged and model.steps == len(history.loss) - 1 < 100
    assert history.loss[-1] == pytest.approx(model.evaluate(X, Y, loss="mse", sample_weight=weight))


def test_a_model_that_is_perfect_or_has_one_parameter():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), precision="float64")
    options = {"loss": "mse", "optimizer": nn.BFGS(), "epochs": 99}
    assert model.fit([1.0, 2.0], [3.0, 6.0], **options).converged
    assert model.state_dict()["0.weight"].item() == pytest.approx(3, rel=1e-12)
    model.load_state_dict({"0.weight": [[3.0]]})
    assert model.fit([1.0, 2.0], [3.0, 6.0], **options).loss == [0]


@BOTH
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_the_loss_only_falls_whatever_its_scale(optimizer, dtype, scale):
    model, loss = (
        network(precision=dtype),
        nn.LeastSquares(lambda x, u, y: scale**0.5 * (u[0] - y[0])),
    )
    history = model.fit(X, Y, loss=loss, optimizer=optimizer, epochs=200)
    assert (np.diff(history.loss) < 0).all() and history.loss[-1] < 3e-3 * scale


@BOTH
@pytest.mark.parametrize("loss", ["cross_entropy", "mae"])
def test_losses_with_kinks_or_no_least(device, optimizer, loss):
    x, labels = table(200)
    y = labels if loss == "cross_entropy" else x[:, :3]
    history = nn.mlp([5, 16, 3], seed=0, device=device).fit(
        x, y, loss=loss, optimizer=optimizer, epochs=300
    )
    assert history.loss[-1] < 0.02 * history.loss[0]


def test_an_equation_reaches_high_accuracy_and_finds_its_coefficient(device):
    def decay(x, u, y):
        return u[0].diff(x[0]) + u[1] * u[0]

    layers = *nn.mlp([1, 10, 1], activation="tanh").layers, nn.Constants(0.0)
    model, t = (
        nn.Sequential(*layers, seed=0, device=device, precision="float64"),
        np.linspace(0, 1, 60),
    )
    terms = [nn.Term(t, loss=nn.LeastSquares(decay))]
    model.fit([0, 1], [1, np.exp(-1.7)], loss="mse", terms=terms, optimizer=nn.BFGS(), epochs=600)
    assert_close(model.predict(t), np.c_[np.exp(-1.7 * t), np.full(60, 1.7)], 1e-6)


@BOTH
def test_calls_files_pickles_and_copies_go_on_to_the_same_bits(device, optimizer, dtype, tmp_path):
    whole, model = (network(device=device, precision=dtype) for _ in range(2))
    options = {"loss": "mse", "optimizer": optimizer}
    expected = whole.fit(X, Y, epochs=25, **options).loss
    first = model.fit(
        X, Y, epochs=12, callbacks=[nn.Checkpoint(tmp_path / "m", every=4)], **options
    )
    for twin in (
        nn.load(tmp_path / "m", device),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        model,
    ):
        assert first.loss + twin.fit(X, Y, epochs=13, **options).loss == expected
        assert_same_state(twin.state_dict(), whole.state_dict())
        assert twin.steps == 25


@BOTH
def test_rows_that_change_between_calls_or_within_one(optimizer):
    model, options, y = network(), {"loss": "mse", "optimizer": optimizer, "epochs": 150}, Y.copy()
    model.fit(X, y, **options)
    assert model.fit(X[:90], 1 - y[:90], **options).loss[-1] < 3e-3

    def flip(model, history):
        if len(history.loss) == 5:
            y[:] = -y

    history = model.fit(X, y, callbacks=[flip], **options)
    assert not history.converged and model.evaluate(X, -Y, loss="mse") < 0.01


@BOTH
def test_validation_patience_and_a_callback_that_changes_the_model(optimizer):
    model, start, noisy = network(), network().state_dict(), Y + rows(150)[1][:, 0]

    def reset(model, history):
        if len(history.loss) == 3:
            model.load_state_dict(start)

    options = {"validation_data": (X[20:], Y[20:]), "patience": 10, "callbacks": [reset]}
    history = model.fit(X[:20], noisy[:20], loss="mse", optimizer=optimizer, epochs=999, **options)
    assert history.loss[3] == history.loss[0]
    assert len(history.loss) == len(history.val_loss) == history.best_epoch + 11
    assert model.evaluate(X[20:], Y[20:], loss="mse") == min(history.val_loss)


def test_optimizers_take_turns_and_start_afresh():
    model = network()
    for optimizer in nn.Adam(), nn.BFGS(), nn.LBFGS(2), nn.LBFGS(5), nn.BFGS(), nn.Adam():
        fresh = network()
        fresh.load_state_dict(model.state_dict())
        for each in model, fresh:
            each.fit(X, Y, loss="mse", optimizer=optimizer, epochs=4, shuffle=False)
        assert_same_state(model.state_dict(), fresh.state_dict())
    assert model._state.counters.curvature is None


def test_many_rows_go_in_pieces(device, monkeypatch):
    (x, y), states = rows(1500), []
    for values in 1 << 24, 1:
        monkeypatch.setattr(landscape, "_CALL_VALUES", values)
        model, terms = network(device=device), [nn.Term(X[:3], Y[:3], loss="huber")]
        model.fit(x[:, :2], y[:, 0], loss="mse", terms=terms, optimizer=nn.BFGS(), epochs=5)
        states.append(model.state_dict())
    for key in states[0]:
        assert_close(states[0][key], states[1][key], 1e-10)


def test_ctrl_c_within_a_search_keeps_the_steps_before_it(monkeypatch):
    model, twin, look, calls = network(), network(), landscape.Landscape.__call__, []

    def interrupted(self, x):
        calls.append(look(self, x))
        if len(calls) == 9:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(landscape.Landscape, "__call__", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.fit(X, Y, loss="mse", optimizer=nn.BFGS(), epochs=20)
    assert 0 < model.steps == len(caught.value.history.loss)
    model.fit(X, Y, loss="mse", optimizer=nn.BFGS(), epochs=20 - model.steps)
    twin.fit(X, Y, loss="mse", optimizer=nn.BFGS(), epochs=20)
    assert_same_state(model.state_dict(), twin.state_dict())


def test_what_they_refuse(monkeypatch):
    options = {"loss": "mse", "optimizer": nn.BFGS()}
    with pytest.raises(ValueError, match="Dropout of layer 2"):
        network(dropout=0.1).fit(X, Y, epochs=1, **options)
    with pytest.raises(TypeError, match="needs fit"):
        network().train_step(X, Y, **options)
    with pytest.raises(ValueError, match="has 16,001, so use LBFGS"):
        nn.mlp([2, 4000, 1]).fit(X, Y, epochs=1, **options)
    monkeypatch.setattr(nn.BFGS, "most_parameters", 37)
    assert len(network().fit(X, Y, epochs=1, **options).loss) == 1
    with pytest.raises(ValueError, match="history_size must be at least 1"):
        nn.LBFGS(0)
