"""Networks and equations that between them take every rule, forward and backward."""

import copy

import numpy as np
import sympy

import fastnn as nn
from tests.helpers import assert_close
from tests.torch_reference import Reference


def burgers(x, u, y):
    s, t, v = x[0], x[1], u[0]
    return v.diff(t) + v * v.diff(s) - 0.01 / sympy.pi * v.diff(s, 2) - y[0]


def poisson(x, u, y):
    return sum(u[0].diff(s, 2) for s in x) - y[0]


def forces(x, u, y):
    return [u[0] - y[0], *(-u[0].diff(s) - force for s, force in zip(x, y[1:]))]


def plate(x, u, y):
    v, k = (1 - x[0] ** 2) * (1 - x[1] ** 2) * u[0], sympy.exp(x[0] * x[1] / 4)
    return sum((k * v.diff(s)).diff(s) for s in x) - y[0]


def coupled(x, u, y):
    """Mixed derivatives, sums with other factors for each output, and the last output as it is."""
    a, b = u[0], u[1]
    first = 2 * a.diff(x[0], 2) - 3 * a.diff(x[1], 2) + b.diff(x[0], x[2]) * sympy.sin(u[-1])
    return [first, b.diff(x[1], 2) * a.diff(x[2]) + u[-1] * b.diff(x[0], 2) - y[1]]


def row_of_hessian(x, u, y):
    """It is cheaper backward."""
    return [u[0].diff(x[1], s) * u[0].diff(s) - y[0] for s in x]


def values_only(x, u, y):
    return [u[0] * x[1] - y[2], sympy.tanh(u[-1]) - u[1]]


EQUATIONS = burgers, poisson, forces, plate, coupled, row_of_hessian, values_only
ACTIVATIONS = {
    "sigmoid": nn.Sigmoid(),
    "tanh": nn.Tanh(),
    "gelu": nn.GELU(),
    "silu": nn.SiLU(),
    "elu": nn.ELU(0.7),
    "selu": nn.SELU(),
    "mish": nn.Mish(),
    "softplus": nn.Softplus(1.7),
    "sine": nn.Sine(1.3, bandwidth=2),
}
_RNG = np.random.default_rng(0)
_SPREAD = _RNG.standard_normal((50, 3)) @ _RNG.standard_normal((3, 3)) + 1
_IN, _OUT, _TANH = nn.Linear(3, 12), nn.Linear(12, 2), nn.Tanh()
_UNSTANDARDIZE = nn.Unstandardize([3.0, -1.0], [0.5, 2.0])
STACKS = {
    "deep": [_IN, _TANH, nn.Linear(12, 21, bias=False), _TANH, nn.Linear(21, 2)],
    "hinges": [_IN, nn.ReLU(), nn.Linear(12, 12), _TANH, nn.LeakyReLU(0.2), _OUT],
    "skips": [
        nn.Residual(nn.Linear(3, 3), _TANH),
        _IN,
        nn.Residual(_TANH, nn.Residual(nn.Linear(12, 12), _TANH)),
        _OUT,
    ],
    "ends in activations": [_TANH, _IN, _OUT, _TANH],
    "weight norm": [nn.Linear(3, 12, weight_norm=True), _TANH, nn.Linear(12, 2, weight_norm=True)],
    "layer norm": [_IN, nn.LayerNorm(12), _TANH, nn.LayerNorm(12, elementwise_affine=False), _OUT],
    "rms norm": [nn.RMSNorm(3, eps=0.1), _IN, _TANH, nn.RMSNorm(12, eps=1e-6), _OUT],
    "group norms": [_IN, nn.GroupNorm(2, 12), _TANH, nn.InstanceNorm(3, 4, affine=True), _OUT],
    "batch norms": [_IN, nn.BatchNorm(12), _TANH, nn.BatchRenorm(12), _OUT],
    "whitening": [_IN, _TANH, nn.BatchWhitening(12, group_size=5), _OUT],
    "standardize": [nn.Standardize.from_data(_SPREAD), _IN, _TANH, _OUT],
    "whiten": [nn.Whiten.from_data(_SPREAD), _IN, _TANH, _OUT, _UNSTANDARDIZE],
    "constants": [_IN, _TANH, _OUT, nn.Constants([0.3, -2.0])],
    "scaled constants": [_IN, _TANH, _OUT, _UNSTANDARDIZE, nn.Constants(0.3)],
}


def shaken(layers, device="cpu", precision="float64"):
    """A model none of whose parameters or statistics is at a neutral value."""
    model, rng = nn.Sequential(*layers, seed=1, precision=precision), np.random.default_rng(2)
    state = model.state_dict()
    for value in (value for value in state.values() if value.dtype.kind == "f"):
        value += rng.uniform(-0.3, 0.3, value.shape)
    model.load_state_dict(state)
    return model.to(device)


def rows(count, inputs=3, targets=4):
    rng = np.random.default_rng(count)
    return rng.standard_normal((count, inputs)), rng.standard_normal((count, targets))


def gradients_of_step(model, x, y=None, **options):
    """The loss of all rows and its gradients, by how one step of SGD moves a copy."""
    twin, before = copy.deepcopy(model), model.state_dict()
    options |= {"epochs": 1, "batch_size": len(x), "freeze_statistics": True}
    (loss,) = twin.fit(x, y, optimizer=nn.SGD(1.0), **options).loss
    return loss, {key: before[key] - value for key, value in twin.state_dict().items()}


def assert_gradients(found, expected, tolerance):
    largest = max(abs(each).max() for each in expected.values())
    for key, each in expected.items():
        assert_close(found[key], each, tolerance, floor=max(largest / 100, 0.1))


def check_training(model, loss, x, y, tolerance=1e-9, weight=None):
    reference = Reference(model)
    expected = reference.loss(loss, x, y, weight)
    value, gradients = gradients_of_step(model, x, y, loss=loss, sample_weight=weight)
    assert abs(value - expected.item()) < tolerance * abs(expected.item())
    assert_gradients(gradients, reference.gradients(expected), tolerance)


def check_inference(model, function, x, y, tolerance=1e-9):
    expected = Reference(model).values(function, x, y).detach().numpy()
    assert_close(model.apply(function, x, y), expected, tolerance)
    found = model.evaluate(x, y, loss=nn.LeastSquares(function))
    assert abs(found - np.mean(expected**2)) < tolerance * found
