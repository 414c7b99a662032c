"""The fused training paths, against the same steps of the float64 reference."""

from typing import NamedTuple

import numpy as np
import pytest

import fastnn
from fastnn import SGD, Adam, AdamW, BatchNorm, Dropout, Linear
from fastnn.cuda import fused, interop
from fastnn.cuda.fused.narrow.schedule import NarrowSchedule
from fastnn.cuda.fused.small.schedule import SmallSchedule
from fastnn.cuda.kernels.table import Table
from fastnn.plan import lowering
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Network
from fastnn.plan.operations import Statistics, UpdateKind
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble, simulated_backend
from tests.twin import Twin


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
    offset: float = 0.0  # added to inputs and targets, in float64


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
    Linear(6, 18, bias=False), BatchNorm(18, eps=0.01, momentum=0.3, affine=False),
    fastnn.LeakyReLU(0.2), Dropout(0.25), Linear(18, 9), fastnn.Tanh(), Linear(9, 2),
    fastnn.Softplus(),
)  # fmt: skip
BIASED_NORM = Linear(130, 4), BatchNorm(4), fastnn.Tanh(), Linear(4, 19)
FAR = 1e9 + np.random.default_rng(0).standard_normal((9, 5))
STANDARDIZED = (
    fastnn.Standardize.from_data(FAR), *stack([5, 6, 1], "tanh"),
    fastnn.Unstandardize.from_data(FAR[:, :1]),
)  # fmt: skip

# fmt: off
AWKWARD = {
    "resident": Case("resident", stack([2, 17, 5, 1], "tanh"), 57, 23, optimizer=ADAM),
    "resident-options": Case(
        "resident", ODD_ONE, 40, 20, fastnn.Quantile([0.2, 0.7]), ADAMW, "bfloat16", weighted=True
    ),
    "standardized": Case("resident", STANDARDIZED, 25, 10, offset=1e9),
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
    "resident-wide": Case("resident", stack([9, 64, 50, 3], "sine"), 300, 30, optimizer=ADAM),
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
    "small-tall": Case("small", stack([700, 130, 40, 5], "mish", "batch"), 1500, 600, "huber"),
    "small-plain": Case(
        "small", stack([300, 400, 100], "tanh"), 700, 200, "cross_entropy", CLIPPED,
        targets="labels",
    ),
}
# fmt: on


def data_for(case):
    linears = [layer for layer in case.layers if isinstance(layer, Linear)]
    rng = np.random.default_rng(0)
    x = rng.standard_normal((case.rows, linears[0].in_features), np.float32)
    y = np.sin(x @ rng.standard_normal((x.shape[1], linears[-1].out_features), np.float32)) + 0.5
    if case.targets == "labels":
        y = y.argmax(1)
    elif case.targets == "probabilities":
        y = np.exp(y) / np.exp(y).sum(1, keepdims=True)
    if case.offset:
        x, y = x + np.float64(case.offset), y + np.float64(case.offset)
    return x, y, rng.uniform(0.2, 2, case.rows) if case.weighted else None


def train(case, follow=lambda model: model):
    """The state before and after an epoch, and its loss."""
    model = follow(fastnn.Sequential(*case.layers, seed=1, device="cuda", precision=case.precision))
    x, y, weight = data_for(case)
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
    """Makes a back end the device "cuda"; gives the list of its future schedules."""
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
    start, expected, expected_loss = train(case, Twin)
    _, state, loss = train(case)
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
    (_, first, first_loss), (_, second, second_loss) = (train(case) for _ in "12")
    assert first_loss == second_loss
    np.testing.assert_equal(first, second)


def test_without_clusters_one_block_takes_all_rows_of_a_norm(use):
    case = AWKWARD["small"]._replace(rows=21)
    chosen = use(simulated_backend(AMPERE))
    check(case, chosen)
    assert chosen[0].split == (1, 2)


@pytest.mark.parametrize("norm, rows", [(None, 8), (None, 140), ("batch", 8)])
def test_a_weight_that_overflows_in_the_last_step_is_reported(norm, rows, backend, use):
    chosen = use(backend)
    model = fastnn.mlp([2, 3, 1], norm=norm, seed=0, device="cuda", precision="bfloat16")
    x = np.random.default_rng(0).standard_normal((rows, 2), np.float32)
    with pytest.raises(fastnn.DivergenceError):
        model.train_step(x, x[:, :1] + 1e3, loss="mse", optimizer=SGD(lr=1e37))
    assert path_of(chosen[0]) != "general"


@pytest.mark.parametrize("column", [[30000, 30001, 30002], [-3e19, 3e19], [1000.1] * 20])
def test_statistics_survive_large_values(column, backend, use):
    chosen = use(backend)
    model = fastnn.Sequential(Linear(1, 1, bias=False), BatchNorm(1), Linear(1, 1), device="cuda")
    ones = {"0.weight": np.ones((1, 1)), "2.weight": np.ones((1, 1)), "2.bias": np.zeros(1)}
    model.load_state_dict(model.state_dict() | ones)
    x = np.float32(column).reshape(-1, 1).astype(np.float64)
    normalized = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
    assert model.train_step(x, normalized, loss="mae", optimizer=SGD(lr=0)) < 1e-6
    assert path_of(chosen[0]) == "small"


def schedule_for(case, backend, **options):
    network, rule = Network(case.layers), case.optimizer.rule
    flat = [backend.empty((network.size,), np.float32) for _ in range(4)]
    statistics = backend.empty((network.statistics_size,), np.float64)
    buffers = Buffers(case.precision, flat[0], statistics, flat[1], tuple(flat[2:]))
    loss = fastnn.formulas.losses.LOSSES[case.loss]() if isinstance(case.loss, str) else case.loss
    objective = lowering.Objective(loss, case.targets == "labels", case.weighted)
    update = UpdateKind(rule, case.optimizer.clip_norm is not None)
    plan = lowering.training(
        network,
        objective,
        update,
        Statistics.STORED if case.frozen else Statistics.TRACK,
        **options,
    )
    return fused.schedule(backend, plan, buffers, case.batch)


@pytest.mark.parametrize(
    "layers, batch, precision, capability",
    [
        (stack([3, 8, 1], "relu"), 64, "float64", HOPPER),
        (stack([3, 8, 1], "relu"), 64, "float32", TURING),
        ((Linear(3, 8), fastnn.Residual(Linear(8, 8)), Linear(8, 1)), 64, "float32", HOPPER),
        ((BatchNorm(3), Linear(3, 8), Linear(8, 1)), 64, "float32", HOPPER),
        ((Linear(3, 8), Linear(8, 2), BatchNorm(2)), 64, "float32", HOPPER),
        ((Linear(3, 8), BatchNorm(8, ghost_size=4), Linear(8, 1)), 64, "float32", HOPPER),
        ((Linear(3, 8), fastnn.BatchRenorm(8), Linear(8, 1)), 64, "float32", HOPPER),
        ((Linear(3, 8), fastnn.LayerNorm(8), Linear(8, 1)), 64, "float32", HOPPER),
        ((Linear(3, 8), fastnn.BatchWhitening(8), Linear(8, 1)), 64, "float32", HOPPER),
        ((Linear(3, 8, weight_norm=True), Linear(8, 1)), 64, "float32", HOPPER),
        ((fastnn.Whiten.from_data(FAR), Linear(5, 1)), 64, "float32", HOPPER),
        (stack([3, 8, 1000], "relu"), 64, "float32", HOPPER),
        (stack([3, 8, 1], "relu", "batch"), 4096, "float32", HOPPER),
        (stack([3, 8, 1], "relu", "batch"), 256, "float32", AMPERE),
        (stack([3, 512, 512, 1], "relu"), 65536, "bfloat16", HOPPER),
        (stack([1024, 2048, 2048, 10], "relu", "batch"), 512, "float32", HOPPER),
    ],
)
def test_other_plans_are_left_to_the_general_schedule(layers, batch, precision, capability):
    case = Case("general", layers, batch, batch, precision=precision)
    assert schedule_for(case, simulated_backend(capability, processors=132)) is None


@pytest.mark.parametrize("name", ["resident", "narrow", "small"])
@pytest.mark.parametrize("kept", [slice(1, None), slice(-1)])
def test_a_plan_that_leaves_a_parameter_alone_is_declined(name, kept):
    case, backend = FULL_SIZE[name], simulated_backend(HOPPER, processors=132)
    assert schedule_for(case, backend, segments=Network(case.layers).segments[kept]) is None


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FULL_SIZE)
def test_full_sizes_take_their_paths_on_a_large_card(name, precision):
    case = FULL_SIZE[name]._replace(precision=precision)
    assert path_of(schedule_for(case, simulated_backend(HOPPER, processors=132))) == case.path


def kernels_of(case, capability, monkeypatch):
    backend, kernels = simulated_backend(capability, processors=132), {}
    schedule = schedule_for(case, backend)
    assert path_of(schedule) == case.path
    monkeypatch.setattr(backend.device, "launch", lambda kernel, *_: kernels.setdefault(kernel))
    schedule.enqueue(0, case.batch, Table(backend.device, 1).window(1))
    return list(kernels)


@pytest.mark.parametrize(
    "name, precision, capability",
    [
        ("resident", "float32", AMPERE),
        ("narrow", "float32", HOPPER),
        ("narrow-wide", "bfloat16", HOPPER),
        ("small", "bfloat16", AMPERE),
        ("small-wide", "float32", HOPPER),
    ],
)
def test_kernels_assemble_with_their_arrays_in_registers(name, precision, capability, monkeypatch):
    case = FULL_SIZE[name]._replace(precision=precision)
    for kernel in kernels_of(case, capability, monkeypatch):
        assembly = assemble(kernel, capability)
        assert assembly.stack <= 256, kernel.name  # a few spills are cheaper than half the warps
        assert "ld.local" not in assembly.ptx, kernel.name
