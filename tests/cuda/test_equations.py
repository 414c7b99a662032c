"""Derivatives, formulas and sums of losses on the GPU, against PyTorch's nested autograd."""

import numpy as np
import pytest

import fastnn as nn
from fastnn.cuda import interop
from fastnn.cuda.kernels import polynomials, row_formulas
from fastnn.cuda.kernels.gemm import Form, accumulate, products
from fastnn.cuda.schedule import matrices
from fastnn.formulas.activations import ACTIVATIONS
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble
from tests.equations import cases
from tests.equations.cases import STACKS, rows, shaken
from tests.helpers import assert_close
from tests.torch_reference import Reference


@pytest.fixture
def card(backend, monkeypatch):
    monkeypatch.setitem(interop._backends, 0, backend)
    return backend


@pytest.mark.parametrize(
    ("stack", "equation"),
    [
        ("deep", cases.burgers),
        ("skips", cases.forces),
        ("weight norm", cases.forces),
        ("whiten", cases.row_of_hessian),
        ("scaled constants", cases.coupled),
    ],
)
def test_a_step(card, stack, equation):
    x, y = rows(5)
    model, weight = shaken(STACKS[stack], "cuda"), np.arange(5.0) + 1
    cases.check_training(model, nn.LeastSquares(equation), x, y, weight=weight)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 3e-5), ("bfloat16", 5e-2)])
def test_norms_beside_products_of_split_and_rounded_values(card, precision, tolerance, monkeypatch):
    planes = Form(np.float32, 1 if precision == "bfloat16" else 3)
    monkeypatch.setattr(matrices, "product_form", lambda *_: planes)
    layers = nn.Linear(3, 6), nn.InstanceNorm(2, 3, 0.1, True), nn.Tanh(), nn.Linear(6, 2)
    model = shaken([*layers, nn.Constants(0.5)], "cuda", precision)

    def equation(x, u, y):
        return u[0].diff(x[0]) * u[2] - x[1] * u[1] - y[0]

    cases.check_training(model, nn.LeastSquares(equation), *rows(5), tolerance)


def test_hessians_and_values(card):
    layers = nn.Linear(3, 5), nn.BatchNorm(5), nn.SiLU(), nn.Linear(5, 2), nn.Constants(2.0)
    model, (x, y) = shaken(layers, "cuda"), rows(4)
    assert_close(model.hessian(x), Reference(model).hessian(x), 1e-9)
    assert_close(model.predict(x)[:, 2], np.full(4, model.state_dict()["4.values"][0]), 0)
    cases.check_inference(model, cases.plate, x, y)


def small(device):
    return shaken([nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)], device)


def slope(x, u, y):
    return u[0].diff(x[0]) - x[1] * y[0]


def assert_same_training(**options):
    (x, y), found = rows(8), []
    for model in small("cuda"), small("cpu"):
        history = model.fit(x, y[:, 0], **options)
        found.append([history.loss, *history.terms, *model.state_dict().values()])
    for ours, theirs in zip(*found):
        assert_close(np.array(ours), theirs, 1e-10)


def test_steps_that_share_a_window_read_their_own_rows(card):
    assert_same_training(loss=nn.LeastSquares(slope), epochs=2, batch_size=2)


@pytest.mark.parametrize("optimizer", [nn.Adam(0.05, clip_norm=0.5), nn.BFGS()])
@pytest.mark.parametrize("on_host", [False, True])
def test_terms(card, optimizer, on_host, monkeypatch):
    if on_host:
        monkeypatch.setattr(card, "stage", lambda array: array)
    terms = [nn.Term(*rows(7), loss=nn.LeastSquares(slope), weight=0.3)]
    assert_same_training(loss="mse", terms=terms, optimizer=optimizer, epochs=2, batch_size=4)


@pytest.mark.parametrize(
    ("target", "form"),
    [(TURING, Form(np.float32, 0)), (AMPERE, Form(np.float64, 0)), (HOPPER, Form(np.float32, 3))],
)
def test_the_kernels_assemble(target, form, request):
    plain, every = Form(form.real, 0), request.config.getoption("--stress") > 1
    kinds = [nn.Tanh] if target != HOPPER else ACTIVATIONS.values() if every else [nn.GELU, nn.Mish]
    busy = [polynomials.derive_kernel(kind, plain, form) for kind in kinds if kind is not nn.Sine]
    busy += polynomials.sums_kernel(form), products.slices_kernel(form.real, accumulate(form.real))
    assert not any(assemble(kernel, target).stack for kernel in busy)
    assert assemble(row_formulas.formula_kernel(form.real), target).cubin
