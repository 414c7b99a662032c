"""Rates, Muon and the parts of models on the GPU."""

import numpy as np
import pytest

import fastnn as nn
from fastnn.cuda import interop
from fastnn.cuda.kernels import update
from fastnn.cuda.kernels.gemm import Form, orthogonal, products
from fastnn.cuda.schedule import matrices, order
from fastnn.plan.network import Network
from tests.cuda import test_fused
from tests.cuda.harness import HOPPER, assemble, simulated_backend
from tests.helpers import assert_close
from tests.parts import test_rates
from tests.parts.peer import check_steps, data
from tests.parts.test_muon import network


@pytest.fixture
def card(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)
    return backend


def test_rates_and_frozen_layers(card, monkeypatch):
    monkeypatch.setattr(order, "_LARGE_WEIGHT", 1)
    model, optimizer = test_rates.trained().to("cuda"), nn.AdamW(0.01, weight_decay=0.5)
    model.reset_optimizer()
    check_steps(model, optimizer, {"1": 0, "0": 0.5, "6": 2}, rows=4, steps=1)
    # The first step has left gradients for the layers that are frozen now.
    check_steps(model, test_rates.OPTIMIZERS[1], {"3": 0, "4": 0, "0": 0.5}, rows=4, steps=1)


def test_muon(card, monkeypatch):
    monkeypatch.setattr(order, "_LARGE_WEIGHT", 1)
    model = network("cuda", sizes=(3, 6, 5, 2))
    optimizer = nn.Muon(0.02, ns_steps=2, clip_norm=0.1)
    check_steps(model, optimizer, {"0": 0.5}, rows=5, steps=3, tolerance=1e-9)  # and as a graph


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), ("bfloat16", 1e-2)])
def test_muon_on_split_and_rounded_values(card, precision, tolerance, monkeypatch):
    planes = Form(np.float32, 1 if precision == "bfloat16" else 3)
    monkeypatch.setattr(matrices, "product_form", lambda *_: planes)
    model, optimizer = network("cuda", precision, (3, 6, 5, 2)), nn.Muon(0.01, ns_steps=1)
    reference, (x, y) = network(sizes=(3, 6, 5, 2)), data(6, 3, 2)
    for each in model, reference:  # the second step reads the copy that the first has written
        each.fit(x, y, loss="mse", epochs=2, optimizer=optimizer)
    assert_close(model.vector(), reference.vector(), tolerance)


@pytest.mark.parametrize("name", ["resident", "narrow", "small"])
def test_the_fused_paths_decline_rates_and_muon(name):
    case, backend = test_fused.FULL_SIZE[name], simulated_backend(HOPPER, processors=132)
    first, *rest = (placed := Network(case.layers)).segments
    assert test_fused.schedule_for(case, backend)
    assert not test_fused.schedule_for(case, backend, segments=(first._replace(rate=2), *rest))
    assert not test_fused.schedule_for(case._replace(optimizer=nn.Muon()), backend)
    if len(placed.norms) > 1:
        assert not test_fused.schedule_for(case, backend, frozen=tuple(placed.norms[:1]))


def test_blend_vjp_and_dropout_are_as_on_the_cpu(card):
    (x, y), found = data(5, 3, 2), []
    for device in "cuda", "cpu":
        options = {"sizes": (3, 4, 2), "norm": "batch", "dropout": 0.5}
        model, other = network(device, **options), network(**options)
        other.train_step(x, y, loss="mse", optimizer=nn.SGD(0.5))
        model.blend(other, 0.25)
        model.blend(other.to(device), 0.5)
        model = nn.Sequential(model[:2], model[2:])
        model.vjp(x, y)
        found.append([model.vjp(2 * x, y, accumulate=True), *model.gradients().values()])
        found[-1] += model.predict(x, dropout=1), model.loss_and_gradient(x, y, loss="mse")[1]
        assert model.device.startswith(device)
    for ours, theirs in zip(*found):
        assert_close(ours, theirs, 1e-12)


def test_the_kernels_assemble():
    target, form = HOPPER, Form(np.float32, 3)
    before, _, after = nn.Muon().rule.muon
    kernels = [update.update_kernel(before, Form(form.real, 0)), update.update_kernel(after, form)]
    kernels += update.blend_kernel(form.real), orthogonal.unit_kernel(form)
    kernels.append(products.slices_kernel(form.real, orthogonal.shifting(form)))
    assert not any(assemble(kernel, target).stack for kernel in kernels)
