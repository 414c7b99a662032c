"""`fit(steps=)`, Monte Carlo dropout, `vjp`, and the parameters as a vector."""

import copy

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn import inference
from fastnn.nn.data import streams
from tests.helpers import assert_close, assert_same_state, on
from tests.nn.test_peers import ranks  # noqa: F401
from tests.parts.peer import data
from tests.parts.test_slices import trained

X, Y = data(50)
BATCHES = {"loss": "mse", "batch_size": 8}  # seven to an epoch


def network(device="cpu", **options):
    options = {"activation": "tanh", "norm": "batch", "dropout": 0.25} | options
    return nn.mlp([5, 6, 3], seed=0, device=device, precision="float64", **options)


@pytest.fixture
def on_disk(tmp_path, monkeypatch):
    """`X`, of which a window has two batches."""
    monkeypatch.setattr(streams, "WINDOW_BYTES", 1100)
    np.save(tmp_path / "x.npy", X)
    return np.load(tmp_path / "x.npy", mmap_mode="r")


@pytest.mark.parametrize("variant", ["plain", "in order", "watched", "terms", "streamed"])
def test_steps_in_several_calls_are_one_run(device, variant, tmp_path, request):
    x = request.getfixturevalue("on_disk") if variant == "streamed" else X
    options = BATCHES | {
        "in order": {"shuffle": False},
        "watched": {"validation_data": (X, Y)},
        "terms": {"terms": [nn.Term(*data(rows), loss="mse") for rows in (3, 20)]},
    }.get(variant, {})
    whole, pieces = (network(device, norm=None if variant == "terms" else "batch") for _ in "ab")
    options["recalibrate"] = False
    last = whole.fit(x, Y, epochs=4, **options).loss[-1]
    for steps, epochs in (3, 1), (2, 1), (0, 0), (11, 3), (12, 2):
        history = pieces.fit(x, Y, steps=steps, **options)
        assert len(history.loss) == epochs == len(history.val_loss or history.loss)
        pieces.save(tmp_path / "model.safetensors")
        pieces = nn.load(tmp_path / "model.safetensors").to(device)
    assert history.loss[-1] == last and pieces._state.counters == whole._state.counters
    assert_same_state(pieces.state_dict(), whole.state_dict())


def test_part_of_an_epoch_reports_its_own_rows():
    model, still = network(norm=None, dropout=0), {"optimizer": nn.SGD(0), "shuffle": False}

    def check(pieces, **options):
        expected = [model.evaluate(X[rows], Y[rows], loss="mse") for rows in pieces]
        assert model.fit(X, Y, **BATCHES | still | options).loss == pytest.approx(expected)

    check([slice(50), slice(16)], steps=9)
    check([slice(16, 24)], steps=1)
    check([slice(10)], steps=1, batch_size=10)  # other batches start an epoch of their own
    check([slice(50)], epochs=1, batch_size=10)
    check([slice(10)], steps=1, batch_size=10)


def test_steps_with_a_schedule_a_line_search_and_ranks(ranks):  # noqa: F811
    optimizer = nn.Adam(nn.schedules.Cosine(0.01, 10))
    with pytest.raises(ValueError, match="would take it to 11"):
        network().fit(X, Y, steps=11, optimizer=optimizer, **BATCHES)
    assert len(network().fit(X, Y, steps=10, optimizer=optimizer, **BATCHES).loss) == 2
    model = network(norm=None, dropout=0)
    assert len(model.fit(X, Y, steps=3, optimizer=nn.LBFGS(), **BATCHES).loss) == model.steps == 3

    def train(rows, comm=None):
        model = network(dropout=0)
        for steps in 3, 6:
            model.fit(X[rows], Y[rows], steps=steps, shuffle=False, comm=comm, **BATCHES)
        return model.vector()

    for vector in ranks(2, lambda comm: train(slice(comm.rank, None, 2), comm)):
        assert_close(vector, train(slice(None)), 1e-9)


@pytest.mark.parametrize("length", [{}, {"epochs": 1, "steps": 1}, {"steps": 1.5}], ids=str)
def test_fit_needs_one_length(length):
    with pytest.raises(TypeError, match="steps"):
        network().fit(X, Y, loss="mse", **length)


def test_a_draw_has_dropout_and_the_stored_statistics(device, monkeypatch, on_disk):
    model = network(device)
    model.fit(X, Y, loss="mse", epochs=2)
    model, before = model[:-1], model.state_dict()
    counters, plain = copy.deepcopy(model._state.counters), model.predict(X)
    monkeypatch.setattr(inference, "_DRAWN_VALUES", 0)
    monkeypatch.setattr(inference, "_LEAST_DRAWN_ROWS", 20)
    draws = np.array([model.predict(X, dropout=seed) for seed in range(40)])
    kept = draws != 0
    assert_close(draws, kept * plain / 0.75, 1e-14)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert len(np.unique(kept[:, :40].reshape(80, -1), axis=0)) == 80  # by seed, and by batch
    for rows in X[:30].tolist(), on(device, np.asfortranarray(X)), on_disk:
        assert_close(model.predict(rows, dropout=7), draws[7, : len(rows)], 1e-14)
    assert model.predict(X[:0], dropout=2**70).shape == (0, 6)
    assert model._state.counters == counters
    assert_same_state(model.state_dict(), {key: before[key] for key in model.state_dict()})


def test_bad_draws():
    with pytest.raises(TypeError, match="a seed"):
        network().predict(X, dropout=True)
    with pytest.raises(ValueError, match="needs a Dropout"):
        network(dropout=0).predict(X, dropout=0)


def slope_along(model, direction, function):
    start, values = model.vector(), []
    for step in 1e-6, -1e-6:
        model.load_vector(start + step * direction)
        values.append(function())
    model.load_vector(start)
    return (values[0] - values[1]) / 2e-6


def flat(tensors):
    return np.concatenate([value.ravel() for value in tensors.values()])


@pytest.mark.parametrize("make", [trained, network, lambda device: network(device)[:1]])
def test_vjp(device, make):
    model = make(device)
    x, dy = X + 9 * (make is trained), data(50, model.predict(X).shape[1])[0]
    before, direction = (
        model.state_dict(),
        np.random.default_rng(0).normal(size=len(model.vector())),
    )
    model.vjp(x[:7], 5 * dy[:7], accumulate=True)
    assert_close(model.vjp(x, dy), np.einsum("ro,roi->ri", dy, model.jacobian(x)), 1e-12)
    whole = flat(model.gradients())
    for start in 0, 20, 40:
        model.vjp(x[start : start + 20], dy[start : start + 20], accumulate=start > 0)
    assert_close(flat(model.gradients()), whole, 1e-12)
    assert_same_state(model.state_dict(), before)
    expected = slope_along(model, direction, lambda: (model.predict(x) * dy).sum())
    assert whole @ direction == pytest.approx(expected, 1e-6)
    start = model.vector()
    model.step(nn.SGD(0.5))
    assert_close(model.vector(), start - 0.5 * whole, 1e-12)


def test_vjp_checks_before_it_writes():
    model = network()
    model.vjp(X, Y)
    before = model.gradients()
    for dy, message in (Y[:9], "the 50 rows that x has"), (Y * np.inf, "finite"), (X, "shape"):
        with pytest.raises(ValueError, match=message):
            model.vjp(X, dy)
    assert_same_state(model.gradients(), before)


def test_vector(device):
    model = trained(device)
    before, vector = model.state_dict(), model.vector()
    assert_close(
        vector, flat({k: v for k, v in before.items() if "running" not in k and v.ndim}), 0
    )
    for bad, message in (vector[1:], "must have shape"), (vector * np.inf, "finite"):
        with pytest.raises(ValueError, match=message):
            model.load_vector(bad)
    assert_same_state(model.state_dict(), before)
    model.load_vector((2 * vector).tolist())
    for key, value in model.state_dict().items():
        assert_close(value, before[key] * (2 if "running" not in key and value.ndim else 1), 0)
    with pytest.raises(ValueError, match="range of float32"):
        nn.mlp([1, 1]).load_vector([1, 1e39])


def test_loss_and_gradient(device):
    model = network(device)
    model.fit(X, Y, loss="mse", epochs=2)
    terms = [nn.Term(*data(9), loss="mse", weight=0.3)]
    options = {"loss": "mse", "sample_weight": np.arange(50), "terms": terms}
    before, (loss, gradient) = model.state_dict(), model.loss_and_gradient(X, Y, **options)
    assert_same_state(model.state_dict(), before)
    assert loss == pytest.approx(model.evaluate(X, Y, **options), 1e-12)
    for direction in np.random.default_rng(0).normal(size=(3, len(gradient))):
        expected = slope_along(model, direction, lambda: model.evaluate(X, Y, **options))
        assert gradient @ direction == pytest.approx(expected, 1e-6)
