"""Factors on the learning rate, and frozen layers."""

import copy

import numpy as np
import pytest

import fastnn as nn
from fastnn.plan import lowering
from fastnn.plan import operations as op
from tests.helpers import assert_close, assert_same_state
from tests.nn.test_peers import compare, dealt, ranks  # noqa: F401
from tests.parts.peer import Peer, check_steps, data

LAYERS = (
    *(nn.Linear(5, 9, bias=False), nn.BatchNorm(9), nn.Tanh()),
    *(nn.Linear(9, 7, bias=False), nn.BatchNorm(7), nn.Tanh()),
    nn.Linear(7, 3),
)
ENCODER = {"0": 0, "1": 0}
RATES = [ENCODER | {"3": 0.1, "6": 2}, {"4": 0, "1": 0.5}, {"1": 0, "4": 0, "6": 0}]
OPTIMIZERS = [nn.AdamW(0.01, weight_decay=0.5), nn.SGD(0.1, 0.9, weight_decay=0.1, clip_norm=0.1)]
X, Y = data(60)


def trained(device="cpu", **options):
    """It has moments, statistics, and gradients left in its buffer."""
    model = nn.Sequential(*LAYERS, seed=0, device=device, precision="float64")
    model.fit(X + 1, Y, loss="mse", epochs=2, **{"optimizer": nn.Adam(clip_norm=1)} | options)
    return model


def of(model, *layers):
    return {k: v for k, v in model.state_dict().items() if k.partition(".")[0] in layers}


@pytest.mark.parametrize("rows", [4, 70])
@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=["adamw", "clipped"])
@pytest.mark.parametrize("rates", RATES, ids=str)
def test_against_parameter_groups(device, rates, optimizer, rows):
    check_steps(trained(device), optimizer, rates, rows)


def test_a_large_batch_in_chunks(device):
    check_steps(trained(device), OPTIMIZERS[1], {"1": 0, "4": 0, "0": 0.5}, 7000, steps=1)


def test_a_frozen_layer_costs_no_gradient():
    model, mse = trained(), lowering.Objective(nn.MSE(), False, False)
    rates, update = model._trainer.checked_rates(ENCODER), op.UpdateKind(nn.SGD().rule, False)
    plan = lowering.training(
        model._state.network, mse, update, op.Statistics.TRACK, None, *rates[:2]
    )
    assert [each.affine.key for each in plan.every(op.WeightGradient)] == ["6", "3"]
    assert [each.affine.key for each in plan.every(op.Product) if each.transposed] == ["6"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"validation_data": (X, Y), "patience": 1},
        {"validation_data": (X, Y), "recalibrate": False},
        {"terms": [nn.Term(X[:9], Y[:9], loss="mse")], "freeze_statistics": True},
        {"optimizer": nn.BFGS(weight_decay=0.1), "freeze_statistics": True},
        {"optimizer": nn.LBFGS(3), "freeze_statistics": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_fit_leaves_a_frozen_layer_alone(device, options):
    # Here measured statistics stand in for the running ones, which the next training takes up.
    model = trained(device, recalibrate=False, validation_data=(X, Y), patience=5)
    frozen, rest, moments = of(model, "0", "1"), of(model, "3"), model._state.snapshot().on_host()
    model.fit(3 * X, Y, loss="mse", epochs=3, batch_size=16, rates=ENCODER, **options)
    assert_same_state(of(model, "0", "1"), frozen)
    assert (of(model, "3")["3.weight"] != rest["3.weight"]).all()
    slot = model._state.network.parameters["0.weight"]
    for old, new in zip(moments.arrays[2:], model._state.view().on_host().arrays[2:]):
        assert "optimizer" in options or (
            slot.view(old).all() and (slot.view(new - old) == 0).all()
        )


def test_the_other_norms_are_measured_again():
    model = trained()
    model.fit(3 * X, Y, loss="mse", epochs=1, rates=ENCODER, freeze_statistics=False)
    assert_close(model.state_dict()["4.running_mean"], model[:4].predict(3 * X).mean(0), 1e-12)


def test_frozen_norms_need_no_second_row_and_mix_none():
    model, norms = trained(), {"1": 0, "4": 0}
    before = of(model, "1", "4")
    model.train_step(X[:1], Y[:1], loss="mse", rates=norms)
    model.fit(X, Y, loss="mse", epochs=1, optimizer=nn.LBFGS(), rates=norms)
    assert_same_state(of(model, "1", "4"), before)
    with pytest.raises(ValueError, match="at least 2 rows"):
        model.train_step(X[:1], Y[:1], loss="mse", rates=ENCODER)


def test_ranks(ranks, device):  # noqa: F811
    compare(ranks, device, LAYERS, dealt(2), rates={"3": 0, "4": 0, "0": 0.5}, batch_size=20)


def test_by_hand(device):
    model, optimizer, rates = trained(device), OPTIMIZERS[1], RATES[0]
    peer, late = Peer(model, optimizer, rates), copy.deepcopy(model)
    model.backward(2 * (model.forward(X, rates=rates) - Y) / Y.size)
    assert "0.weight" not in model.gradients() and "3.weight" in model.gradients()
    with pytest.raises(ValueError, match=r"forward froze 0\.weight"):
        model.step(optimizer, rates={"1": 0})
    model.step(optimizer)
    peer.step(X, Y)
    peer.check(model)
    before = of(late, "0", "1")
    late.backward(late.forward(X))
    late.step(optimizer, rates=rates)
    with pytest.raises(nn.DivergenceError):  # which takes the earlier calls again
        late.step(nn.SGD(1e300, weight_decay=1e300), rates=rates)
    assert_same_state(of(late, "0", "1"), before)
    assert late.state_dict()["4.num_batches_tracked"] == before["1.num_batches_tracked"] + 1


def test_a_layer_that_joins_late_takes_adams_first_steps(tmp_path):
    model, optimizer = trained(optimizer=nn.SGD()), nn.Adam(0.01)
    model.fit(X, Y, loss="mse", epochs=20, optimizer=optimizer, rates=ENCODER)
    model.save(tmp_path / "model.safetensors")
    check_steps(nn.load(tmp_path / "model.safetensors"), optimizer)
    head, moments = model._state.network.parameters["6.weight"], model._state.buffers.moments
    for rates in [ENCODER, {"6": 0}] * 3:
        before = head.view(moments[1]).copy()
        model.train_step(X, Y, loss="mse", optimizer=optimizer, rates=rates)
        assert (head.view(moments[1]) == before).all() == ("6" in rates)
    assert model._state.counters.optimizer_steps == 5  # it starts afresh only once


@pytest.mark.parametrize("optimizer", [nn.BFGS(), nn.LBFGS()], ids=str)
def test_a_full_batch_method_trains_the_head_as_if_alone(optimizer, tmp_path):
    model = nn.mlp([5, 6, 4, 3], activation="tanh", seed=0, precision="float64")
    options = {"loss": "mse", "optimizer": optimizer}
    model.fit(X, Y, epochs=2, **options)  # what this has learned of the curvature does not fit
    head = model[2:]
    head.fit(model[:2].predict(X), Y, epochs=6, **options)
    model.fit(X, Y, epochs=3, rates={"0": 0}, **options)
    model.save(tmp_path / "model.safetensors")
    model = nn.load(tmp_path / "model.safetensors")
    model.fit(X, Y, epochs=3, rates={"0": 0}, **options)
    assert_close(model[2:].vector(), head.vector(), 1e-9)
    with pytest.raises(ValueError, match="no learning rate"):
        model.fit(X, Y, epochs=1, rates={"0": 0.5}, **options)


def test_keys():
    block = nn.Residual(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model = nn.Sequential(nn.Tanh(), block, nn.Linear(5, 3), precision="float64")
    before = model.state_dict()
    model.train_step(X, Y, loss="mse", rates={0: 0, np.int64(1): 0, "1.2": 1, -1: 0})
    moved = [key for key, value in model.state_dict().items() if (value != before[key]).any()]
    assert moved == ["1.2.weight", "1.2.bias"]


@pytest.mark.parametrize(
    ("rates", "error", "message"),
    [
        ([0, 1], TypeError, "must be a dict"),
        ({"0.weight": 0}, ValueError, "must be one of '0', '1'"),
        ({7: 0}, ValueError, "got '7'"),
        ({-8: 0}, ValueError, "got '-8'"),
        ({0.5: 0}, TypeError, "key of rates"),
        ({0: 0, "0": 1}, ValueError, "twice"),
        ({"2": 0}, ValueError, "nothing to train"),
        (dict.fromkeys(range(7), 0), ValueError, "freezes every parameter"),
        ({"0": -1}, ValueError, "each of rates"),
        ({"0": np.nan}, ValueError, "each of rates"),
        ({"0": False}, TypeError, "each of rates"),
    ],
)
def test_bad_rates_change_nothing(rates, error, message):
    model = trained()
    before = model.state_dict()
    with pytest.raises(error, match=message):
        model.fit(X, Y, loss="mse", epochs=1, rates=rates)
    with pytest.raises(error, match=message):
        model.train_step(X, Y, loss="mse", rates=rates)
    assert_same_state(model.state_dict(), before)
