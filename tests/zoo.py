"""Trained models that have, between them, every layer and option, for tests of the ways out."""

import copy
import functools

import numpy as np

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from tests.helpers import table

X = table(67)[0].astype(np.float64)
Y = np.sin(X[:, :3] + X[:, 2:])
TIMES = X * [1, 1e-3, 50, 1, 1] + [0, 3, 1.7e9, 0, 0]  # its third column needs float64
_ACTIVATIONS = [kind() for kind in ACTIVATIONS.values()]
_ACTIVATIONS += [nn.LeakyReLU(0.3), nn.ELU(0.7), nn.Softplus(2.5), nn.Sine(1.5)]


def _between(*layers, width=20):
    return nn.Linear(5, width), *layers, nn.Linear(width, 3)


# fmt: off
STACKS = {
    "activations": _between(
        *(nn.Residual(nn.Linear(20, 20), each, nn.Linear(20, 20)) for each in _ACTIVATIONS),
        nn.Dropout(0.2),
    ),
    "batch norm": (
        nn.BatchNorm(5, affine=False), nn.Linear(5, 70, False), nn.BatchNorm(70, 1e-3, 0.3),
        nn.Tanh(), nn.BatchNorm(70), nn.SiLU(), nn.Linear(70, 3),
    ),
    "row norms": _between(
        nn.LayerNorm(36), nn.Tanh(), nn.GroupNorm(4, 36), nn.RMSNorm(36), nn.SiLU(),
        nn.InstanceNorm(2, 18, affine=True), nn.LayerNorm(36, 1e-2, bias=False),
        nn.InstanceNorm(6, 6), nn.RMSNorm(36, 1e-3, False), nn.GroupNorm(1, 36, affine=False),
        nn.LayerNorm(36, elementwise_affine=False), width=36,
    ),
    "residual": (
        nn.Residual(nn.Linear(5, 5), nn.Tanh()), nn.Linear(5, 19, weight_norm=True),
        nn.Residual(nn.Residual(nn.Tanh()), nn.Linear(19, 40), nn.LayerNorm(40), nn.Linear(40, 19)),
        nn.Residual(nn.Dropout(0.1)), nn.Linear(19, 3, False, True),
    ),
    "other batch norms": _between(
        nn.BatchRenorm(20, r_max=2, d_max=1, warmup=2), nn.Tanh(),
        nn.BatchWhitening(20, group_size=8, iterations=3), nn.Tanh(),
        nn.BatchNorm(20, ghost_size=4),
    ),
    "standardize": (
        nn.Standardize.from_data(TIMES), *_between(nn.Tanh()), nn.Unstandardize.from_data(Y + 1e3),
    ),
    "whiten": (
        nn.Whiten.from_data(TIMES), *_between(nn.Tanh()), nn.Tanh(),
        nn.Unstandardize.from_data(np.float32(Y)),
    ),
    "folded": (
        nn.Standardize.from_data(X), *_between(nn.Tanh()),
        nn.Unstandardize.from_data(np.float32(Y)),
    ),
}
# fmt: on


def data(name):
    return TIMES if name in ("standardize", "whiten") else X, Y + 1e3 * (name == "standardize")


def train(model, name, epochs=2, **options):
    options = {"optimizer": nn.Adam(0.01), "batch_size": 16} | options
    return model.fit(*data(name), loss="mse", epochs=epochs, **options)


@functools.cache
def _trained(name, precision):
    model = nn.Sequential(*STACKS[name], seed=0, precision=precision)
    train(model, name)
    return model


def trained(name, precision="float32"):
    """A model of its own for the caller, and inputs for it."""
    return copy.deepcopy(_trained(name, precision)), data(name)[0]
