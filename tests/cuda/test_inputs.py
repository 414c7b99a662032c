"""`Embedding`, `HashGrid` and `Scale` on the GPU, against PyTorch."""

import numpy as np
import pytest

import fastnn as nn
from fastnn.cuda import interop
from fastnn.cuda.fused.chain import recognize
from fastnn.cuda.kernels.gemm import Form
from fastnn.cuda.kernels.inputs import adjustment, lookups
from fastnn.cuda.schedule import matrices
from fastnn.plan import lowering
from fastnn.plan.network import Network
from fastnn.plan.operations import Statistics, UpdateKind
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble
from tests.helpers import assert_close, assert_same_state
from tests.inputs import cases
from tests.inputs.cases import FIRST, Twin, model_of, rows_for


@pytest.fixture
def card(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)
    return backend


@pytest.mark.parametrize(("first", "outputs"), [("embedding", 1), ("grid", 1), ("four axes", 5)])
def test_values_and_jacobians(card, first, outputs):
    model = model_of(first, "cuda", outputs=outputs)
    x, _ = rows_for(model, 3)
    assert_close(model.jacobian(x), Twin(model).jacobian(x), 1e-11)
    cases.check_bad_rows(model, model.predict)


@pytest.mark.parametrize(
    ("first", "take_step", "clip_norm"),
    [
        ("grid", cases.at_once, 0.1),
        ("embedding", cases.by_hand, 0.1),
        ("grid", cases.as_terms, None),
    ],
)
def test_adam(card, first, take_step, clip_norm):
    cases.check_adam(cases.penalized("cuda", FIRST[first]), take_step, clip_norm, rows=4, steps=2)


@pytest.mark.parametrize(
    ("precision", "function", "tolerance"),
    [("float32", cases.eikonal, 3e-5), ("bfloat16", cases.flux, 5e-2)],
)
def test_derivatives_beside_split_and_rounded_values(
    card, precision, function, tolerance, monkeypatch
):
    planes = Form(np.float32, 1 if precision == "bfloat16" else 3)
    monkeypatch.setattr(matrices, "product_form", lambda *_: planes)
    model = model_of("grid", "cuda", precision)
    cases.check_step(model, *rows_for(model, 4), function, tolerance)


def test_a_table_takes_its_rate(card):
    model = nn.Sequential(nn.Embedding(1, {0: 2}, 1), nn.Scale(1), device="cuda")
    model.load_state_dict({"0.weight": [[5], [1]], "1.weight": [1]})
    model.train_step([1], [2], loss="mse", optimizer=nn.SGD(0.5), rates={"0": 3, "1": 0})
    assert [each.tolist() for each in model.state_dict().values()] == [[[5], [4]], [1]]


def test_steps_that_share_a_window_read_their_own_rows(card):
    ours, theirs = model_of("embedding", "cuda"), model_of("embedding")
    for model in ours, theirs:
        model.fit(*rows_for(model, 4), loss="mse", epochs=1, batch_size=2)
    assert_close(ours.state_dict()["0.weight"], theirs.state_dict()["0.weight"], 1e-12)


def test_sums_do_not_depend_on_the_order_of_their_terms(card):
    model, rng = nn.Sequential(nn.Embedding(1, {0: 2}, 1), device="cuda"), np.random.default_rng(0)
    dy, found = np.float32(rng.standard_normal(60) * 10.0 ** rng.integers(-4, 4, 60)), []
    for terms in dy, dy[::-1]:
        model.forward(np.ones(60))
        model.backward(terms)
        found.append(model.gradients())
    assert_same_state(*found)
    assert found[0]["0.weight"].tolist() == [[0], [np.float32(dy.sum(dtype=np.float64))]]


def test_a_gradient_that_overflows_is_a_divergence(card):
    model = nn.Sequential(nn.Embedding(1, {0: 2}, 1), nn.Scale(1), nn.Scale(1), device="cuda")
    model.load_state_dict({"0.weight": [[0], [0]], "1.weight": [1e30], "2.weight": [1e30]})
    with pytest.raises(nn.DivergenceError):
        model.train_step([1], [1], loss="mse")
    assert not model.state_dict()["0.weight"].any()


@pytest.mark.parametrize("first", FIRST)
def test_the_fused_paths_decline_them(first):
    network, update = Network(model_of(first).layers), UpdateKind(nn.Adam().rule, False)
    objective = lowering.Objective(nn.MSE(), labels=False, weighted=False)
    assert recognize(lowering.training(network, objective, update, Statistics.TRACK)) is None


@pytest.mark.parametrize(
    ("target", "form", "axes"),
    [
        (TURING, Form(np.float32, 0), 0),
        (AMPERE, Form(np.float64, 0), 4),
        (HOPPER, Form(np.float32, 3), 3),
    ],
)
def test_the_kernels_assemble(target, form, axes):
    real, rule = form.real, None if target == AMPERE else nn.Adam().rule
    kernels = [lookups.gather_kernel(form, axes), lookups.scatter_kernel(form, axes)]
    kernels += [lookups.take_kernel(rule, real, axes)]
    if target == HOPPER:
        kernels += lookups.sweep_kernel(rule, real), adjustment.adjust_kernel(real)
    assert not any(assemble(kernel, target).stack for kernel in kernels)
