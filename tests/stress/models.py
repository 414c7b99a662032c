"""The options that the stress tests combine, and models and targets made of them."""

import itertools

import numpy as np

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from tests.nn.test_against_reference import OPTIMIZERS

__all__ = ["LOSSES", "NORMS", "OPTIMIZERS", "pick", "random_model", "targets", "widths"]

WIDTHS = [1, 2, 3, 7, 8, 15, 16, 17, 33, 48, 64, 65, 100, 129, 260]
LOSSES = [
    nn.MSE(),
    nn.MAE(),
    nn.Huber(0.4),
    nn.Quantile(0.8),
    nn.Poisson(),
    nn.BinaryCrossEntropy(2.0),
    nn.CrossEntropy(),
    nn.CrossEntropy(0.2),
]


def _groups(width):
    return next((count for count in (4, 3, 2) if width % count == 0 and width > 2 * count), 1)


NORMS = {  # each from a width of at least 2
    "batch": nn.BatchNorm,
    "plain batch": lambda width: nn.BatchNorm(width, 1e-2, 0.4, affine=False),
    "ghost": lambda width: nn.BatchNorm(width, 1e-2, ghost_size=5),
    "renorm": lambda width: nn.BatchRenorm(width, 1e-2, 0.3, r_max=1.2, d_max=0.2, warmup=1),
    "whiten": lambda width: nn.BatchWhitening(width, 1e-2, group_size=min(width, 6), iterations=3),
    "layer": nn.LayerNorm,
    "rms": nn.RMSNorm,
    "group": lambda width: nn.GroupNorm(_groups(width), width, 1e-2),
    "instance": lambda width: nn.InstanceNorm(_groups(width), width // _groups(width), 1e-2, True),
}


def pick(rng, options):
    return list(options)[rng.integers(len(options))]


def _linear(rng, inputs, outputs):
    return nn.Linear(inputs, outputs, bool(rng.random() < 0.7), bool(rng.random() < 0.2))


def _same_width(rng, width, depth=0):
    """Some layers that keep the width."""
    layers = []
    if width > 1 and rng.random() < 0.6:
        layers.append(pick(rng, NORMS.values())(width))
    if rng.random() < 0.7:
        layers.append(pick(rng, ACTIVATIONS.values())())
    if rng.random() < 0.3:
        layers.append(nn.Dropout(0.2))
    if depth < 2 and rng.random() < 0.2:
        inner = pick(rng, WIDTHS)
        body = _linear(rng, width, inner), *_same_width(rng, inner, depth + 1)
        layers.insert(rng.integers(len(layers) + 1), nn.Residual(*body, _linear(rng, inner, width)))
    return layers


def random_model(rng, precision=None):
    """Any layers, in any order, of awkward widths. There are at least two outputs."""
    sizes = [pick(rng, WIDTHS) for _ in range(rng.integers(1, 4))] + [pick(rng, WIDTHS[1:])]
    layers = _same_width(rng, sizes[0]) if rng.random() < 0.2 else []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [_linear(rng, inputs, outputs), *_same_width(rng, outputs)]
    if rng.random() < 0.3:
        kind = pick(rng, [nn.Standardize, nn.Whiten])
        layers.insert(0, kind.from_data(rng.normal(0, 3, (500, sizes[0]))))
    precision = precision or pick(rng, ["float32", "float64", "bfloat16"])
    return nn.Sequential(*layers, seed=int(rng.integers(1000)), precision=precision)


def widths(model):
    return model._state.network.inputs, model._state.network.outputs


def targets(rng, loss, rows, outputs):
    """Probabilities, which suit every loss, or for cross-entropy sometimes class numbers."""
    if isinstance(loss, nn.CrossEntropy) and rng.random() < 0.6:
        return rng.integers(outputs, size=rows)
    shares = rng.multinomial(1024, rng.dirichlet(np.ones(outputs), rows)) / 1024  # sum to exactly 1
    return shares.astype(pick(rng, [np.float32, np.float64]))
