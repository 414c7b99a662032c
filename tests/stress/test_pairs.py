"""Every pair of options meets in some run, and each run is followed by the float64 reference."""

import copy
import pickle

import covertable
import numpy as np
import pytest

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from tests import reference
from tests.helpers import assert_close, assert_same_state
from tests.stress import models

TOLERANCE = {"float32": 2e-4, "float64": 1e-9, "bfloat16": 1e-1}
ROWS, INPUTS, OUTPUTS = 49, 5, 3
LOSSES = [
    *models.LOSSES,
    nn.CrossEntropy(0.1, [1, 2, 0.5]),
    nn.BinaryCrossEntropy([0.5, 1, 3]),
]


def _through_a_file(model, folder):
    model.save(folder / "model.safetensors")
    return nn.load(folder / "model.safetensors")


COPIES = {
    "file": _through_a_file,
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, _: copy.deepcopy(model),
}
OPTIONS = {
    "norm": [None, "weight", *models.NORMS],
    "activation": list(ACTIVATIONS),
    "loss": range(len(LOSSES)),
    "optimizer": range(len(models.OPTIMIZERS)),
    "precision": list(TOLERANCE),
    "batch": [12, 16, 20, ROWS, 1000],  # the first two leave a lone row
    "width": [12, 33, 64, 150],
    "weights": [None, "positive", "some zero"],
    "fixed": [None, "Standardize", "Whiten"],
    "residual": [False, True],
    "frozen": [False, True],
    "copy": list(COPIES),
}


def build(case, x, dropout=0.0):
    width, norm = case["width"], case["norm"]

    def block(inputs):
        linear = nn.Linear(inputs, width, weight_norm=norm == "weight")
        norms = [models.NORMS[norm](width)] if norm in models.NORMS else []
        return linear, *norms, ACTIVATIONS[case["activation"]](), nn.Dropout(dropout)

    fixed = [getattr(nn, case["fixed"]).from_data(x)] if case["fixed"] else []
    second = [nn.Residual(*block(width))] if case["residual"] else block(width)
    layers = *fixed, *block(INPUTS), *second, nn.Linear(width, OUTPUTS)
    model = nn.Sequential(*layers, seed=0, precision=case["precision"])
    if case["activation"] == "sine":  # its first weights are large, which magnifies rounding
        model.load_state_dict({key: value / 8 for key, value in model.state_dict().items()})
    return model


def batches(case, rows):
    """A lone last row joins the batch before it, where there are batch statistics."""
    needs_two = case["norm"] in ("batch", "plain batch", "ghost", "renorm", "whiten")
    starts = range(0, len(rows) - (needs_two and not case["frozen"]), case["batch"])
    return np.split(rows, starts[1:])


def check(case, rng, folder):
    loss, optimizer = LOSSES[case["loss"]], models.OPTIMIZERS[case["optimizer"]]
    x = rng.standard_normal((ROWS, INPUTS), np.float32)
    y = models.targets(rng, loss, ROWS, OUTPUTS)
    weight = rng.uniform(0.5, 3, ROWS) if case["weights"] else np.ones(ROWS)
    if case["weights"] == "some zero":
        weight[::4] = 0
    options = {"loss": loss, "optimizer": optimizer, "batch_size": case["batch"]}
    options |= {"sample_weight": weight if case["weights"] else None}
    options |= {"freeze_statistics": case["frozen"]}

    model = build(case, x)
    twin, tolerance = reference.Model(model), TOLERANCE[case["precision"]]
    rows = np.flatnonzero(weight)
    weight = weight / np.mean((weight * reference.row_losses(loss, twin.predict(x), y)[2])[rows])
    for _ in range(2):
        (found,) = model.fit(x, y, **options, epochs=1, shuffle=False, recalibrate=False).loss
        steps = [
            len(b) * twin.train_step(x[b], y[b], loss, optimizer, weight[b], not case["frozen"])
            for b in batches(case, rows)
        ]
        assert found == pytest.approx(sum(steps) / len(rows), tolerance, tolerance)
        model = COPIES[case["copy"]](model, folder)
    state = model.state_dict()
    for key, expected in twin.state.items():
        assert_close(state[key], expected, tolerance, floor=1)
    assert_close(model.predict(x), reference.Model(model).predict(x), tolerance, floor=1)

    # With shuffles, dropout and measured statistics, a resumed run has an unbroken one's bits.
    whole, halved = (build(case, x, dropout=0.2) for _ in range(2))
    whole.fit(x, y, **options, epochs=2)
    halved.fit(x, y, **options, epochs=1)
    halved = COPIES[case["copy"]](halved, folder)
    halved.fit(x, y, **options, epochs=1)
    assert_same_state(halved.state_dict(), whole.state_dict())


def test_options_in_pairs(parts, seeds, tmp_path):
    for rng in seeds(1):
        options = {name: list(values) for name, values in OPTIONS.items()}
        for case in covertable.make(options, salt=str(rng.integers(1 << 30))):
            print(case)
            check(case, rng, tmp_path)
