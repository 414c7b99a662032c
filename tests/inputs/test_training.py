"""Values, derivatives and steps of `Embedding`, `HashGrid` and `Scale`."""

import copy

import numpy as np
import pytest

import fastnn as nn
from fastnn.cpu.schedule import chunked
from tests.equations.cases import assert_gradients, shaken
from tests.helpers import assert_close, assert_same_state
from tests.inputs import cases
from tests.inputs.cases import FIRST, Twin, model_of, rows_for
from tests.nn import test_mpi


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("outputs", [1, 7])  # backward and forward
def test_values_and_jacobians(device, first, outputs):
    model = model_of(first, device, outputs=outputs)
    x, _ = rows_for(model, 300)
    assert_close(model.predict(x), Twin(model).predict(x), 1e-12)
    assert_close(model.jacobian(x), Twin(model).jacobian(x), 1e-11)


@pytest.mark.parametrize(
    "layer",
    [
        nn.HashGrid(1, levels=4, features=1, table_size=16, resolution=(3, 81)),
        nn.HashGrid(2, levels=1, table_size=1, resolution=(4, 4)),
        nn.Embedding(1, {0: 5}, width=37),
        nn.Scale(1),
    ],
)
def test_a_layer_alone(device, layer):
    model = shaken([layer], device)
    x, _ = rows_for(model, 20)
    assert_close(model.predict(x), Twin(model).predict(x), 1e-12)


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("rows", [2, 9, 530])
def test_a_step(device, first, rows):
    model = model_of(first, device)
    cases.check_step(model, *rows_for(model, rows))


def test_a_scale_among_narrow_layers(parts):
    model = shaken([nn.Scale(3), nn.Linear(3, 5), nn.Tanh(), nn.Scale(5), nn.Linear(5, 2)])
    cases.check_step(model, *rows_for(model, 1000))


def test_a_table_alone_learns(device):
    model = shaken([nn.Embedding(2, {0: 50}, width=1)], device)
    cases.check_step(model, *rows_for(model, 9))


def test_a_step_in_chunks(parts, monkeypatch):
    monkeypatch.setattr(chunked, "chunk_rows", lambda *_: 11)
    for model in map(model_of, FIRST):
        cases.check_step(model, *rows_for(model, 130))


@pytest.mark.parametrize("first", ["embedding", "grid", "scale"])
@pytest.mark.parametrize("function", [cases.flux, cases.eikonal])
def test_losses_on_first_derivatives(device, first, function):
    model = model_of(first, device)
    cases.check_step(model, *rows_for(model, 9), function)


@pytest.mark.parametrize("first", ["embedding", "scale"])
def test_second_derivatives(device, first):
    model = model_of(first, device)
    x, _ = rows_for(model, 5)
    assert_close(model.hessian(x), Twin(model).hessian(x), 1e-11)


@pytest.mark.parametrize("first", FIRST)
def test_backward_against_finite_differences(device, first):
    model, rng = model_of(first, device), np.random.default_rng(0)
    for seed in range(2):  # the second must keep nothing of the first
        x, dy = rows_for(model, 6, seed)
        model.forward(x)
        dx = model.backward(dy)
    state, moved = model.state_dict(), copy.deepcopy(model)
    change = {key: rng.standard_normal(value.shape) for key, value in state.items()}
    along = rng.standard_normal(x.shape) * (x % 1 != 0)

    def total(h):
        moved.load_state_dict({key: state[key] + h * change[key] for key in state})
        return (moved.predict(x + h * along) * dy).sum()

    slope = (dx * along).sum() + sum((g * change[k]).sum() for k, g in model.gradients().items())
    assert slope == pytest.approx((total(1e-7) - total(-1e-7)) / 2e-7, rel=1e-6)


@pytest.mark.parametrize("first", ["embedding", "grid"])
@pytest.mark.parametrize("take_step", [cases.at_once, cases.by_hand, cases.as_terms])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_adam_skips_unused_values_and_applies_penalties(device, first, take_step, clip_norm):
    cases.check_adam(cases.penalized(device, FIRST[first]), take_step, clip_norm)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_a_penalty_without_a_table(device, clip_norm):
    cases.check_adam(model_of(nn.Scale(3, 0.3), device), cases.at_once, clip_norm, rows=3)


def test_rates_and_muon(device):
    cases.check_rates(cases.penalized(device))


def test_slices_keep_their_tables(device):
    model = cases.penalized(device)
    x, _ = rows_for(model, 5)
    assert_close(model[1:].predict(model[:1].predict(x)), model.predict(x), 1e-13)
    assert_close(nn.Sequential(model[:2], model[2:]).predict(x), model.predict(x), 1e-13)


def test_a_step_leaves_the_gradients_as_they_are(device):
    model = cases.penalized(device)
    x, y = rows_for(model, 5)
    twin = Twin(model)
    cases.by_hand(model, x, y, nn.Adam(clip_norm=0.01))
    assert_gradients(model.gradients(), twin.gradients(twin.mse(x, y)), 1e-9)


@pytest.mark.parametrize("first", ["embedding", "grid"])
def test_full_batch_optimizers_get_the_whole_gradient(device, first):
    model = model_of(first, device)
    (x, y), twin, before = rows_for(model, 9), Twin(model), model.state_dict()
    expected = twin.gradients(twin.mse(x, y))
    model.fit(x, y, loss="mse", optimizer=nn.LBFGS(), epochs=1)
    moves = {key: before[key] - value for key, value in model.state_dict().items()}
    length = moves["3.bias"][0] / expected["3.bias"][0]
    assert_gradients({key: move / length for key, move in moves.items()}, expected, 1e-9)


@pytest.mark.parametrize("optimizer", [nn.BFGS(), nn.LBFGS()])
def test_full_batch_optimizers_apply_the_penalty(device, optimizer):
    """The least of `mean((w - y)**2) + l1 * sum(abs(w))` is `y`, shrunk by `l1` for two columns."""
    model = nn.Sequential(nn.Scale(2, l1=0.5), precision="float64", device=device)
    x, y = [[1, 1]], [[3, -2]]
    assert model.loss_and_gradient(x, y, loss="mse")[1].tolist() == [-2, 3]
    model.fit(x, y, loss="mse", optimizer=optimizer, epochs=30)
    assert_close(model.vector(), [2.5, -1.5], 1e-6)


def test_a_step_that_diverges_is_undone(device):
    model = model_of("embedding", device)
    x, y = rows_for(model, 5)
    for _ in range(3):
        model.train_step(x, y, loss="mse")
    twin = copy.deepcopy(model)
    with pytest.raises(nn.DivergenceError):
        model.train_step(x, y * 1e307, loss="mse")
    for each in model, twin:
        each.train_step(x, y, loss="mse")
    assert_same_state(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("first", ["embedding", "grid"])
def test_bad_rows_never_leave_the_table(guard_pages, first):
    model = model_of(first)
    cases.check_bad_rows(model, model.predict)
    if first == "grid":  # it is flat outside
        assert not model.jacobian(cases.with_bad_rows(model)[2:5])[:, :, 1].any()
    x, y = rows_for(model, 5)
    x[:2] = [[1, 0, 0, 299, 0]] if first == "embedding" else [[0, 0], [1, 1]]
    cases.check_step(model, x, y)


@test_mpi.pytestmark
def test_ranks_update_the_entries_that_any_of_them_used():
    found = test_mpi.job(
        2,
        """
        x, y = np.arange(6) * 7 % 28, np.arange(6.0)
        optimizer = fastnn.Adam(0.1, clip_norm=0.5)
        options = {"loss": "mse", "epochs": 3, "optimizer": optimizer}
        layers = fastnn.Embedding(1, {0: 99}, 3), fastnn.Scale(3, 0.1), fastnn.Linear(3, 1)
        errors = []
        for terms in False, True:
            ours, alone = (fastnn.Sequential(*layers, seed=0, precision="float64") for _ in "ab")
            for model, rows, group in (ours, slice(comm.rank, 6, 2), comm), (alone, ..., None):
                more = [fastnn.Term(x[rows] + 1, y[rows], loss="mse")] * terms
                model.fit(x[rows], y[rows], terms=more, comm=group, **options)
            errors.append(abs(np.subtract(flat(ours), flat(alone))).max())
        report(errors)
        """,
    )
    assert np.max(found) < 1e-12
