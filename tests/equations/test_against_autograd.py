"""Derivatives, and the gradients of losses on them, against PyTorch's nested autograd."""

import numba
import numpy as np
import pytest
import sympy

import fastnn as nn
from fastnn.cpu.schedule import chunked
from fastnn.formulas.activations import ACTIVATIONS as BUILT_IN
from fastnn.plan import lowering
from fastnn.plan import operations as op
from tests.equations import cases
from tests.equations.cases import ACTIVATIONS, EQUATIONS, STACKS, rows, shaken
from tests.helpers import assert_close
from tests.torch_reference import Reference, torch


def test_every_curved_activation_is_a_case():
    assert set(ACTIVATIONS) == {name for name, kind in BUILT_IN.items() if not kind.straight}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    model = shaken(nn.mlp([3, 19, 8, 2], activation=ACTIVATIONS[name]).layers, device)
    x, y = rows(37)
    for equation in cases.coupled, cases.row_of_hessian:
        cases.check_training(model, nn.LeastSquares(equation), 2 * x, y)
    assert_close(model.hessian(2 * x), Reference(model).hessian(2 * x), 1e-9)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_far_out_all_derivatives_are_finite(name):
    model = nn.Sequential(nn.Linear(1, 1), ACTIVATIONS[name], seed=0, precision="float64")
    x = np.outer([1, -1], [1e3, 1e12, 1e150]).ravel()
    assert np.isfinite(model.hessian(x)).all()


@pytest.mark.parametrize("stack", STACKS)
def test_layers(device, stack):
    model, (x, y) = shaken(STACKS[stack], device), rows(29)
    for equation in EQUATIONS:
        cases.check_training(model, nn.LeastSquares(equation), x, y)
        cases.check_inference(model, equation, x, y)
    assert_close(model.hessian(x), Reference(model).hessian(x), 1e-9)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 3e-5), ("bfloat16", 3e-2)])
@pytest.mark.parametrize("stack", ["deep", "layer norm", "whiten", "constants"])
def test_other_precisions(device, stack, precision, tolerance):
    model, (x, y) = shaken(STACKS[stack], device, precision), rows(100)
    for equation in cases.coupled, cases.forces:
        cases.check_training(model, nn.LeastSquares(equation), x, y, tolerance)
        cases.check_inference(model, equation, x, y, tolerance)
    assert model.hessian(x).dtype == model.predict(x).dtype


def test_random_shapes_in_several_chunks(device, seeds, monkeypatch):
    monkeypatch.setattr(chunked, "_CACHED_BYTES", 1)
    for rng in seeds(12):
        sizes = [
            *rng.integers(3, 12, 1),
            *rng.integers(1, 70, rng.integers(1, 4)),
            rng.integers(2, 9),
        ]
        model = shaken(nn.mlp(sizes, activation="tanh").layers, device)
        x, y = rows(int(rng.choice([1, 2, 5, 47, 130, 333])), sizes[0], sizes[0] + 1)
        x, equation = np.asfortranarray(x), rng.choice(EQUATIONS)
        cases.check_training(model, nn.LeastSquares(equation), x, y, weight=rng.random(len(x)))
        cases.check_inference(model, equation, x, y[:, ::-1].copy())
        assert_close(model.hessian(x[:9]), Reference(model).hessian(x[:9]), 1e-9)


def test_an_ordinary_differential_equation(device):
    def oscillator(x, u, y):
        return u[0].diff(x[0], 2) + u[0].diff(x[0]) / 5 + u[0] - sympy.cos(x[0])

    model, x = shaken(nn.mlp([1, 9, 1], activation="tanh").layers, device), rows(40)[0][:, :1]
    cases.check_training(model, nn.LeastSquares(oscillator), x, None)
    assert_close(model.apply(oscillator, x[:, 0]), model.apply(nn.LeastSquares(oscillator), x), 0)


@pytest.mark.parametrize("stack", ["deep", "layer norm", "batch norms", "whitening", "whiten"])
def test_a_hessian_of_one_output_goes_backward(device, stack):
    *body, last = [each for each in STACKS[stack] if not isinstance(each, nn.Unstandardize)]
    layers = *body, nn.Linear(last.in_features, 1), nn.Unstandardize([1.0], [3.0]), nn.Constants(2)
    model, x = shaken(layers, device), rows(11)[0]
    assert any(p.transposed for p in _plan(model, cases.row_of_hessian).every(op.Product))
    assert_close(model.hessian(x), Reference(model).hessian(x), 1e-9)


def _plan(model, function):
    network = model._state.network
    formula = nn.LeastSquares(function).formula(network.inputs, network.outputs, 40)
    return lowering.application(network, formula, model._state.stored_statistics())


def flow(x, u, y):
    return [v.diff(x[0], 2) / 40 + v.diff(x[1], 2) / 40 + v * u[2].diff(x[0]) for v in u[:2]]


@pytest.mark.parametrize(
    ("function", "inputs", "passes"),
    [
        (cases.poisson, 2, 4),  # the value, two first derivatives, and one sum of second ones
        (cases.poisson, 9, 11),
        (cases.plate, 2, 4),
        (cases.burgers, 30, 4),
        (flow, 2, 4),
        (cases.forces, 30, 2),  # forward and back
        (cases.row_of_hessian, 30, 4),
        (cases.values_only, 30, 1),
    ],
)
def test_only_the_derivatives_that_are_used_are_computed(function, inputs, passes):
    model = nn.mlp([inputs, 5, 6, 3], activation="tanh")
    products = _plan(model, function).every(op.Product)
    assert sum(each.affine.key == "2" for each in products) == passes


def test_second_derivatives_in_a_condition_are_not_merged():
    def switched(x, u, y):
        a, b = u[0].diff(x[0], 2), u[0].diff(x[1], 2)
        return sympy.Piecewise((a + b, a > 0), (2 * (a + b), True))

    model, x = shaken(STACKS["deep"]), rows(50)[0]
    a, b, _ = np.diagonal(model.hessian(x)[:, 0], axis1=1, axis2=2).T
    assert 5 < (a > 0).sum() < 45
    assert_close(model.apply(switched, x)[:, 0], np.where(a > 0, 1, 2) * (a + b), 1e-12)


def test_a_row_loss(device):
    def energy(x, u, y):
        squared = sum(u[0].diff(s) ** 2 for s in x)
        return sympy.sqrt(1 + squared) + (sum(u[1].diff(s, 2) for s in x) - y[0]) ** 2 / 3

    cases.check_training(shaken(STACKS["deep"], device), nn.RowLoss(energy), *rows(33))


def test_scales_far_from_1_neither_overflow_nor_underflow(device):
    first = nn.Standardize(np.zeros(3), [1e-25, 1e25, 1.0])
    layers = first, *STACKS["deep"], nn.Unstandardize([0.0, 0.0], [1e-30, 1e30])
    model, x = shaken(layers, device, "float32"), rows(9)[0] * first.std
    units = layers[-1].std[:, None, None] / np.outer(first.std, first.std)
    assert_close(model.hessian(x) / units, Reference(model).hessian(x) / units, 1e-5)


def test_dropout_gives_a_row_and_its_derivatives_one_mask(device):
    layers = nn.Linear(3, 40), nn.Tanh(), nn.Dropout(0.5), nn.Linear(40, 2)
    model, (x, y) = shaken(layers, device), rows(1)
    _, plain = cases.gradients_of_step(model, x, y[:, :2], loss="mse")
    kept = plain["3.weight"][0] != 0
    assert 8 < kept.sum() < 32
    loss, reference = nn.LeastSquares(cases.coupled), Reference(model)
    reference.state["3.weight"] = reference.state["3.weight"] * torch.tensor(2.0 * kept)
    expected = reference.gradients(reference.loss(loss, x, y))
    cases.assert_gradients(cases.gradients_of_step(model, x, y, loss=loss)[1], expected, 1e-9)


def test_an_activation_from_sympy(device):
    layer = nn.Activation(lambda x: x + sympy.sin(2 * x) ** 2 / (1 + sympy.exp(-x)), name="snake")
    model, (x, y) = shaken(nn.mlp([3, 7, 2], activation=layer).layers, device), rows(20)
    for equation in cases.coupled, cases.values_only:
        cases.check_training(model, nn.LeastSquares(equation), x, y)


@pytest.mark.parametrize("stack", ["skips", "group norms", "whitening", "whiten", "constants"])
@pytest.mark.parametrize("outputs", ["forward", "backward"])
def test_as_njit(stack, outputs):
    layers = STACKS[stack]
    if outputs == "backward":
        layers = nn.Linear(6, 3), *(each for each in layers if not isinstance(each, nn.Whiten))
    model = shaken(layers)
    x = rows(5, 3 if outputs == "forward" else 6)[0]
    expected, network = (
        (model.predict(x), model.jacobian(x), model.hessian(x)),
        model.as_njit(hessian=True),
    )
    found = [np.empty_like(each) for each in expected]
    for row, *results in zip(x, *found):
        network(row, *results)
    for each, wanted in zip(found, expected):
        assert_close(each, wanted, 1e-12)


def test_as_njit_checks_the_hessians_shape():
    network = shaken(STACKS["deep"]).as_njit(hessian=True)
    with pytest.raises(ValueError, match=r"hess must have the shape \(2, 3, 3\)"):
        network(np.zeros(3), np.empty(2), np.empty((2, 3)), np.empty((2, 3, 2)))
    with pytest.raises(numba.TypingError, match="hess must be a writable 3-D"):
        network(np.zeros(3), np.empty(2), np.empty((2, 3)), np.empty((3, 3)))
