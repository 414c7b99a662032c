"""Muon, step for step against PyTorch's."""

import copy
import pickle

import numpy as np
import pytest

import fastnn as nn
from fastnn.cpu.runtime import team
from tests.helpers import assert_close, assert_same_state
from tests.parts.peer import Peer, check_steps, data


def network(device="cpu", precision="float64", sizes=(5, 20, 7, 7, 3), **options):
    """It has a wide weight, a tall one and a square one."""
    return nn.mlp(sizes, activation="tanh", seed=0, device=device, precision=precision, **options)


@pytest.mark.parametrize("rows", [3, 40, 2000])  # each gets its gradients to the update another way
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_against_pytorch(device, rows, clip_norm):
    check_steps(network(device), nn.Muon(0.02, clip_norm=clip_norm), rows=rows, tolerance=1e-9)


def test_options_rates_and_weight_norm(device):
    optimizer = nn.Muon(0.02, 0.8, 0.3, nesterov=False, ns_steps=2, betas=(0.8, 0.9))
    check_steps(network(device, norm="weight"), optimizer, {"0": 0.5, "2": 0, "6": 2})


@pytest.mark.parametrize("sizes", [(1, 9, 1, 4, 2), (100, 128, 36, 1), (4, 2)], ids=str)
def test_shapes(device, sizes):
    check_steps(network(device, sizes=sizes), nn.Muon(0.01), rows=150, tolerance=1e-9)


@pytest.mark.parametrize("threads", [2, 3])
def test_no_bit_of_a_step_depends_on_the_threads(many_parts, monkeypatch, threads):
    """Ranks with other counts of cores must end with the same model."""
    model, (x, y) = network(sizes=(5, 49, 130, 100, 65, 3)), data(9)
    model.vjp(x, y)
    alone = copy.deepcopy(model)
    alone.vjp(x, y)
    for each, count in (model, threads), (alone, 1):
        monkeypatch.setattr(team, "_threads", count)
        each.step(nn.Muon(1))
    assert_same_state(model.state_dict(), alone.state_dict())


def test_float32_is_nearer_to_exact_than_pytorchs_bfloat16_iteration(device):
    check_steps(network(device, "float32"), nn.Muon(0.01), rows=40, tolerance=2e-5)
    check_steps(network(device, "float32"), nn.Muon(0.01), rows=40, tolerance=5e-3, rounds=True)


def test_a_step_by_hand_leaves_the_gradients(device):
    model, (x, y), optimizer = network(device), data(30), nn.Muon(0.02)
    peer = Peer(model, optimizer)
    model.backward(2 * (model.forward(x) - y) / y.size)
    gradients = model.gradients()
    model.step(optimizer)
    peer.step(x, y)
    peer.check(model, 1e-9)
    assert_same_state(model.gradients(), gradients)


def test_terms(device):
    whole, split, (x, y) = network(device), network(device), data(40)
    options = {"loss": "mse", "epochs": 2, "optimizer": nn.Muon(0.02)}
    whole.fit(x, y, **options)
    split.fit(x[:20], y[:20], terms=[nn.Term(x[20:], y[20:], loss="mse")], **options)
    assert_close(split.vector(), whole.vector(), 1e-5)  # but for Adam's eps, no scale matters


def test_no_gradient_only_decays():
    model = nn.Sequential(nn.Linear(5, 4, bias=False), nn.Linear(4, 3), precision="float64")
    before = model.state_dict()["0.weight"]
    model.train_step(np.zeros((2, 5)), np.ones((2, 3)), loss="mse", optimizer=nn.Muon(0.5))
    assert_close(model.state_dict()["0.weight"], 0.95 * before, 1e-15)


def test_training_resumes_from_a_file_and_a_pickle(device, tmp_path):
    optimizer = nn.Muon(nn.schedules.Cosine(0.02, 100))
    options, (x, y) = {"loss": "mse", "batch_size": 16, "optimizer": optimizer}, data(50)
    whole, half = network(device), network(device)
    losses = whole.fit(x, y, epochs=4, **options).loss
    half.fit(x, y, epochs=2, **options)
    half.save(tmp_path / "half.safetensors")
    assert losses[-1] < losses[0] and pickle.loads(pickle.dumps(optimizer)) == optimizer
    for model in (
        nn.load(tmp_path / "half.safetensors").to(device),
        pickle.loads(pickle.dumps(half)),
    ):
        model.fit(x, y, epochs=2, **options)
        assert_same_state(model.state_dict(), whole.state_dict())


def test_divergence_changes_nothing(device):
    model, (x, y) = network(device), data(9)
    model.train_step(x, y, loss="mse", optimizer=nn.Muon())
    before = model.state_dict()
    with pytest.raises(nn.DivergenceError):
        model.train_step(x, y, loss="mse", optimizer=nn.Muon(1e300, weight_decay=1e300))
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    "option",
    [{"momentum": 1}, {"weight_decay": -1}, {"ns_steps": 0}, {"ns_steps": 100}, {"betas": 1}],
)
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        nn.Muon(**option)
