"""The fused training paths, against the same steps in float64 on the CPU."""

from typing import NamedTuple

import numpy as np
import pytest

import fastnn
from fastnn import SGD, Adam, AdamW, BatchNorm, Dropout, Linear
from fastnn.cuda import fused, interop
from fastnn.cuda.fused.narrow.schedule import NarrowSchedule
from fastnn.cuda.fused.small.schedule import SmallSchedule


class Case(NamedTuple):
    path: str
    layers: tuple
    rows: int
    batch: int
    loss: object = "mse"
    optimizer: object = SGD(lr=0.1)
    precision: str = "float32"
    targets: str = "values"
    weighted: bool = False
    frozen: bool = False


def stack(sizes, activation, norm=None, dropout=0.0):
    return fastnn.mlp(sizes, activation=activation, norm=norm, dropout=dropout).layers


# A large eps keeps Adam from blowing up the rounding in gradients that are nearly 0.
ADAM, ADAMW = Adam(lr=0.01, eps=1e-3), AdamW(lr=0.01, eps=1e-3, weight_decay=0.5)
CLIPPED = SGD(lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, clip_norm=0.05)
SMOOTHED = fastnn.CrossEntropy(label_smoothing=0.1, class_weight=np.linspace(0.5, 2, 19))
ODD_ONE = (
    Linear(5, 20, bias=False),
    fastnn.Softplus(2.0),
    Dropout(0.3),
    Linear(20, 2),
    fastnn.Sigmoid(),
)
MIXED_NORMS = (
    Linear(6, 18, bias=False), BatchNorm(18, eps=0.01, momentum=0.3, affine=False), fastnn.LeakyReLU(0.2),
    Dropout(0.25), Linear(18, 9), fastnn.Tanh(), Linear(9, 2), fastnn.Softplus(),
)  # fmt: skip
BIASED_NORM = Linear(130, 4), BatchNorm(4), fastnn.Tanh(), Linear(4, 19)

# fmt: off
AWKWARD = {
    "resident": Case("resident", stack([2, 17, 5, 1], "tanh"), 57, 23, optimizer=ADAM),
    "resident-options": Case(
        "resident", ODD_ONE, 40, 20, fastnn.Quantile([0.2, 0.7]), ADAMW, "bfloat16", weighted=True
    ),
    "narrow": Case(
        "narrow", stack([3, 18, 19], "gelu", dropout=0.2), 170, 150, SMOOTHED, CLIPPED,
        targets="labels", weighted=True,
    ),
    "narrow-slabs": Case("narrow", stack([3, 7, 2], "silu"), 530, 530, "huber", ADAM, "bfloat16"),
    "narrow-squares": Case("narrow", stack([40, 100, 33, 1], "tanh"), 33, 33, precision="bfloat16"),
    "small": Case(
        "small", stack([5, 17, 9, 3], "sigmoid", "batch"), 37, 21, "cross_entropy", ADAMW,
        targets="labels",
    ),
    "small-options": Case(
        "small", MIXED_NORMS, 70, 70, "huber", CLIPPED, weighted=True
    ),
    "small-frozen": Case(
        "small", BIASED_NORM, 18, 18, SMOOTHED, precision="bfloat16",
        targets="probabilities", frozen=True,
    ),
}
FULL_SIZE = {
    "resident": Case("resident", stack([2, 32, 32, 1], "tanh"), 4500, 64, optimizer=ADAM),
    "resident-wide": Case("resident", stack([9, 64, 50, 3], "sine"), 1000, 100, optimizer=ADAM),
    "narrow": Case("narrow", stack([3, 64, 64, 64, 64, 1], "softplus"), 150_001, 65536),
    "narrow-wide": Case(
        "narrow", stack([20, 80, 100, 19], "gelu", dropout=0.1), 20_000, 9000, SMOOTHED, ADAMW,
        targets="labels", weighted=True,
    ),
    "small": Case(
        "small", stack([784, 100, 100, 100, 10], "sigmoid", "batch"), 500, 60, "cross_entropy",
        targets="labels",
    ),
    "small-wide": Case(
        "small", stack([54, 256, 256, 256, 7], "silu", "batch", 0.1), 1100, 256, "cross_entropy",
        ADAM, targets="labels",
    ),
    "small-tall": Case("small", stack([2000, 130, 40, 5], "mish", "batch"), 1500, 600, "huber"),
    "small-plain": Case(
        "small", stack([300, 500, 100], "tanh"), 700, 200, "cross_entropy", CLIPPED, targets="labels"
    ),
}
# fmt: on


def data_for(case, outputs):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((case.rows, case.layers[0].in_features), np.float32)
    y = np.sin(x @ rng.standard_normal((x.shape[1], outputs), np.float32)) + 0.5
    if case.targets == "labels":
        y = y.argmax(1)
    elif case.targets == "probabilities":
        y = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    return x, y, rng.uniform(0.2, 2, case.rows) if case.weighted else None


def train(case, device, precision):
    """The state before and after an epoch, and its loss."""
    model = fastnn.Sequential(*case.layers, seed=1, device=device, precision=precision)
    outputs = [layer for layer in case.layers if isinstance(layer, Linear)][-1].out_features
    x, y, weight = data_for(case, outputs)
    before = model.state_dict()
    history = model.fit(
        x,
        y,
        loss=case.loss,
        epochs=1,
        optimizer=case.optimizer,
        batch_size=case.batch,
        sample_weight=weight,
        recalibrate=False,
        freeze_statistics=case.frozen,
    )
    return before, model.state_dict(), history.loss[0]


def path_of(schedule):
    if isinstance(schedule, NarrowSchedule):
        return "resident" if schedule.layout.resident else "narrow"
    return "small" if isinstance(schedule, SmallSchedule) else "general"


@pytest.fixture
def use(monkeypatch):
    """Makes a back end the device "cuda"; gives the list of the schedules that it goes on to choose."""
    chosen, choose = [], fused.schedule

    def record(*arguments):
        chosen.append(choose(*arguments))
        return chosen[-1]

    def install(backend):
        monkeypatch.setitem(interop._backends, 0, backend)
        monkeypatch.setattr(fused, "schedule", record)
        return chosen

    return install


def errors_of(case):
    """Each value's error, as a share of how far it moved; and the loss's relative error."""
    start, expected, expected_loss = train(case, "cpu", "float64")
    _, state, loss = train(case, "cuda", case.precision)
    errors = {"loss": abs(loss / expected_loss - 1)}
    for key, value in expected.items():
        # Every step rounds the float32 parameters, however exact their gradients are.
        rounding = 6e-8 * (case.rows / case.batch + 1) ** 0.5 * np.linalg.norm(value)
        error = max(np.linalg.norm(state[key] - value) - rounding, 0)
        errors[key] = error / max(np.linalg.norm(value - start[key]), 1e-30)
    return errors


def check(case, chosen):
    errors = errors_of(case)
    assert [path_of(schedule) for schedule in chosen] == [case.path]
    assert all(e < (3e-2 if case.precision == "bfloat16" else 1e-5) for e in errors.values()), (
        errors
    )


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_shapes_train_as_in_float64(name, backend, use):
    case = AWKWARD[name]
    check(case, use(backend))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_sizes_train_as_in_float64_and_repeat_exactly(name, precision, gpu, use):
    case = FULL_SIZE[name]._replace(precision=precision)
    check(case, use(gpu))
    (_, first, first_loss), (_, second, second_loss) = (
        train(case, "cuda", precision) for _ in "12"
    )
    assert first_loss == second_loss
    np.testing.assert_equal(first, second)
