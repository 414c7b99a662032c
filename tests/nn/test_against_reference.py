"""Whole steps against the float64 reference, over layers, losses, optimizers and shapes."""

import itertools

import numpy as np
import pytest

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from tests import reference
from tests.helpers import assert_close, assert_same_state, table
from tests.twin import Twin

TOLERANCE = {"float32": 2e-5, "float64": 1e-11, "bfloat16": 5e-2}
STACKS = {
    "linear": [nn.Linear(5, 3)],
    "plain": [nn.Linear(5, 33), nn.Tanh(), nn.Linear(33, 17), nn.SiLU(), nn.Linear(17, 3)],
    "normed": [nn.Linear(5, 70, False), nn.BatchNorm(70), nn.Sigmoid(), nn.Linear(70, 3)],
    "two linears": [nn.Linear(5, 1), nn.Linear(1, 20, False), nn.Linear(20, 3), nn.Tanh()],
    "odd order": [
        *(nn.Tanh(), nn.BatchNorm(5, affine=False), nn.BatchNorm(5, 0.1, 0.5), nn.Linear(5, 18)),
        *(nn.GELU(), nn.Sine(2), nn.BatchNorm(18), nn.Linear(18, 3), nn.BatchNorm(3)),
    ],
    "residual": [
        nn.Residual(nn.Linear(5, 5), nn.Tanh()),
        nn.Linear(5, 19),
        nn.Residual(nn.Residual(nn.Tanh()), nn.Linear(19, 40), nn.BatchNorm(40), nn.Linear(40, 19)),
        nn.Residual(nn.Linear(19, 19)),
        nn.Residual(nn.Dropout(0.0)),
        nn.Linear(19, 3),
    ],
    "row norms": [
        *(nn.LayerNorm(5), nn.Linear(5, 36), nn.GroupNorm(4, 36), nn.Tanh(), nn.RMSNorm(36)),
        *(nn.InstanceNorm(2, 18, affine=True), nn.SiLU(), nn.InstanceNorm(6, 6), nn.Linear(36, 3)),
    ],
    "ghosts": [
        *(
            nn.BatchNorm(5, ghost_size=8),
            nn.Tanh(),
            nn.Linear(5, 20, False),
            nn.BatchNorm(20, ghost_size=4),
        ),
        *(nn.Tanh(), nn.Linear(20, 3, False), nn.BatchNorm(3, affine=False, ghost_size=100)),
    ],
    "renorm": [
        *(nn.BatchRenorm(5, affine=False, warmup=0), nn.Linear(5, 20)),
        *(
            nn.BatchRenorm(20, momentum=0.3, r_max=1.2, d_max=0.2, warmup=2),
            nn.Tanh(),
            nn.Linear(20, 3),
        ),
    ],
    "weight norm": [nn.Linear(5, 35, weight_norm=True), nn.Tanh(), nn.Linear(35, 3, False, True)],
    "whitening": [
        *(nn.BatchWhitening(5, affine=False, iterations=1), nn.Linear(5, 22), nn.Tanh()),
        *(nn.BatchWhitening(22, group_size=4), nn.Linear(22, 37)),
        *(nn.BatchWhitening(37, 1e-3, group_size=18, iterations=3), nn.Tanh(), nn.Linear(37, 3)),
    ],
    "nothing learns first": [nn.Residual(nn.Tanh()), nn.Sigmoid(), nn.Linear(5, 3)],
}
OPTIMIZERS = [
    nn.SGD(0.1),
    nn.SGD(0.05, momentum=0.9, weight_decay=0.1),
    nn.SGD(nn.schedules.Step(0.1, 2), momentum=0.5, nesterov=True, clip_norm=0.1),
    nn.Adam(0.01, eps=1e-3),
    nn.Adam(nn.schedules.Cosine(0.01, 50, 2), (0.0, 0.9), 1e-3, weight_decay=0.1, clip_norm=0.2),
    nn.AdamW(nn.schedules.Exponential(0.01, 0.9), eps=1e-3, weight_decay=0.5),
]
LOSSES = [
    nn.MSE(),
    nn.MAE(),
    nn.Huber(0.4),
    nn.Quantile([0.1, 0.5, 0.8]),
    nn.Poisson(),
    nn.BinaryCrossEntropy(),
    nn.BinaryCrossEntropy([0.5, 1, 3]),
    nn.CrossEntropy(),
    nn.CrossEntropy(0.2, [1, 2, 0.5]),
]


def assert_follows(model, twin, tolerance):
    state = model.state_dict()
    for key, expected in twin.state.items():
        assert_close(state[key], expected, tolerance, floor=0.1)


def check_fit(model, x, y, loss, optimizer, batch, weight=None, frozen=False):
    """Two epochs in order, beside the reference."""
    twin, tolerance = reference.Model(model), TOLERANCE[model.precision]
    history = model.fit(
        x, y, loss=loss, optimizer=optimizer, epochs=2, batch_size=batch, shuffle=False,
        sample_weight=weight, recalibrate=False, freeze_statistics=frozen,
    )  # fmt: skip
    w = np.ones(len(x)) if weight is None else weight
    w = w / np.mean(w * reference.row_losses(loss, twin.predict(x), y)[2])
    batches = [slice(i, i + batch) for i in range(0, len(x), batch)]
    expected = [
        sum(
            len(x[b]) * twin.train_step(x[b], y[b], loss, optimizer, w[b], not frozen)
            for b in batches
        )
        for _ in range(2)
    ]
    assert_close(np.array(history.loss), np.array(expected) / len(x), tolerance)
    assert_follows(model, twin, tolerance)
    assert_close(model.predict(x), twin.predict(x), tolerance, floor=1)
    final = np.mean(w * reference.row_losses(loss, twin.predict(x), y)[0])
    assert model.evaluate(x, y, loss=loss, sample_weight=weight) == pytest.approx(final, tolerance)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("frozen", [False, True])
def test_layers(device, dtype, stack, frozen):
    model = nn.Sequential(*STACKS[stack], seed=0, device=device, precision=dtype)
    check_fit(model, *table(50), nn.CrossEntropy(), nn.SGD(0.05), 21, frozen=frozen)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    model = nn.mlp([5, 20, 3], activation=name, seed=0, device=device)
    model.load_state_dict(nn.mlp([5, 20, 3], seed=0).state_dict())  # the same for Sine
    check_fit(model, *table(50), nn.CrossEntropy(), nn.SGD(0.1), 32)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=range(len(OPTIMIZERS)))
@pytest.mark.parametrize("stack", ["plain", "normed", "weight norm"])
def test_optimizers(device, dtype, optimizer, stack):
    model = nn.Sequential(*STACKS[stack], seed=0, device=device, precision=dtype)
    check_fit(model, *table(50), nn.CrossEntropy(), optimizer, 20)


@pytest.mark.parametrize("loss", LOSSES, ids=range(len(LOSSES)))
@pytest.mark.parametrize("weighted", [False, True])
def test_losses(device, dtype, loss, weighted):
    rng, (x, labels) = np.random.default_rng(0), table(50)
    weight = rng.uniform(0.1, 5, 50) if weighted else None
    soft = rng.dirichlet(np.ones(3), 50).astype(dtype)
    for y in [soft, labels] if isinstance(loss, nn.CrossEntropy) else [soft]:
        model = nn.Sequential(*STACKS["plain"], seed=0, device=device, precision=dtype)
        check_fit(model, x, y, loss, nn.SGD(0.1), 21, weight)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(device, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 7, 16, 33, 64, 100, 129, 256, 530], rng.integers(2, 6))
    batch = int(rng.choice([5, 8, 17, 60, 200, 700]))
    x, y = table(2 * batch + int(rng.choice([0, 4])), sizes[0], sizes[-1], seed)
    loss, norm = nn.CrossEntropy() if sizes[-1] > 1 else nn.MSE(), [None, "batch"][seed % 2]
    precision = "float64" if seed % 4 == 3 or (norm and batch < 60) else "float32"
    model = nn.mlp(sizes, activation="tanh", norm=norm, seed=0, device=device, precision=precision)
    check_fit(model, x, y, loss, nn.SGD(0.002, 0.5, clip_norm=None if seed % 3 else 0.5), batch)


@pytest.mark.parametrize("stack", ["plain", "normed", "residual", "row norms", "weight norm"])
def test_bfloat16_stays_close(device, stack):
    model = nn.Sequential(*STACKS[stack], seed=0, device=device, precision="bfloat16")
    check_fit(model, *table(128), nn.CrossEntropy(), nn.SGD(0.05), 64)
    assert model.predict(table(3)[0]).dtype == np.float32


@pytest.mark.parametrize("norm", [None, "batch", "layer"])
@pytest.mark.parametrize("batch", [1, 3, 8, 70, 600])
def test_wide_relu_layers_and_sparse_data(device, norm, batch):
    """In float64, where no input of a ReLU rounds across zero."""
    batch = max(batch, 3) if norm == "batch" else batch
    x, y = table(2 * batch, 90)
    x[x < 1] = 0
    model = nn.mlp([90, 140, 270, 70, 3], norm=norm, seed=0, device=device, precision="float64")
    check_fit(model, x, y, nn.CrossEntropy(), nn.SGD(0.002, 0.5), batch)
    assert_close(model.jacobian(x[:batch]), reference.Model(model).jacobian(x[:batch]), 1e-11)


@pytest.mark.parametrize("norm", [None, "batch"])
def test_relu_with_dropout(device, norm):
    """Its slopes are not kept, but read from its outputs."""
    options = {"norm": norm, "dropout": 0.3, "seed": 0, "device": device, "precision": "float64"}
    model = nn.mlp([5, 140, 270, 3], **options)
    twin, options = Twin(model), {"loss": "cross_entropy", "batch_size": 48, "recalibrate": False}
    for each in (model, twin):
        each.fit(*table(100), optimizer=nn.SGD(0.1), epochs=1, **options)
    for key, expected in twin.state_dict().items():
        assert_close(model.state_dict()[key], expected, 1e-12, floor=0.1)


def test_wide_bfloat16_layers_stay_close(device):
    options = {"activation": "tanh", "seed": 0, "device": device, "precision": "bfloat16"}
    model = nn.mlp([51, 130, 67, 3], **options)
    check_fit(model, *table(150, 51), nn.CrossEntropy(), nn.SGD(0.05), 99)


def test_a_batch_of_many_rows(device):
    model = nn.mlp([5, 8, 3], activation="tanh", norm="batch", seed=0, device=device)
    check_fit(model, *table(70000), nn.CrossEntropy(), nn.SGD(0.1), 70000)


@pytest.mark.parametrize("stack", ["plain", "residual", "row norms", "weight norm", "whitening"])
def test_a_batch_in_many_chunks(device, stack):
    model = nn.Sequential(*STACKS[stack], seed=0, device=device)
    weight, optimizer = np.linspace(0.1, 2, 14000), nn.SGD(0.1, clip_norm=0.3)
    check_fit(model, *table(14000), nn.CrossEntropy(), optimizer, 13001, weight, frozen=True)


def test_chunks_keep_the_dropout_masks_of_their_batch(device):
    x, y = np.random.default_rng(3).standard_normal((2, 9000, 5))
    options = {"dropout": 0.3, "seed": 0, "device": device, "precision": "float64"}
    stepped, manual = (nn.mlp([5, 40, 5], **options) for _ in range(2))
    stepped.train_step(x, y, loss="mse", optimizer=nn.SGD(0.1))
    manual.backward(2 * (manual.forward(x) - y) / y.size)
    manual.step(nn.SGD(0.1))
    for key, value in manual.state_dict().items():
        assert_close(value, stepped.state_dict()[key], 1e-12)


@pytest.mark.parametrize("stack", STACKS)
def test_forward_backward_and_step(device, dtype, stack):
    model = nn.Sequential(*STACKS[stack], seed=0, device=device, precision=dtype)
    # A bias before a batch norm has only rounding for a gradient, which Adam scales by lr / eps.
    twin, x, optimizer = reference.Model(model), table(23)[0], nn.Adam(0.01, eps=0.1)
    for dy in np.random.default_rng(1).standard_normal((2, 23, 3)).astype(dtype):
        (y, backward), gradients = twin.forward(x), {}
        assert_close(model.forward(x), y, TOLERANCE[dtype])
        model.predict(x[:5])
        assert_close(model.backward(dy), backward(dy, gradients), TOLERANCE[dtype])
        found = model.gradients()
        assert set(found) == set(gradients)
        for key, expected in gradients.items():
            assert_close(found[key], expected, TOLERANCE[dtype], floor=1)
        model.step(optimizer)
        twin.step(gradients, optimizer)
    assert_follows(model, twin, TOLERANCE[dtype])


@pytest.mark.parametrize("stack", STACKS)
def test_gradients_match_finite_differences(device, stack):
    """Each copy of the model starts at the same dropout mask."""
    layers = [nn.Dropout(0.2), *STACKS[stack][:-1], nn.Dropout(0.3), STACKS[stack][-1]]
    # Renorm's r and d count as constants, which they truly are only when they are at their limits.
    limited = nn.BatchRenorm(20, r_max=1.001, d_max=0.001, warmup=0)
    layers = [nn.Linear(5, 20), limited, nn.Linear(20, 3)] if stack == "renorm" else layers
    rng = np.random.default_rng(2)
    x, dy = rng.standard_normal((9, 5)), rng.standard_normal((9, 3))

    def fresh():
        return nn.Sequential(*layers, seed=0, device=device, precision="float64")

    def total(key, change):
        model = fresh()
        state = model.state_dict() | {"x": x}
        state[key] = state[key] + change
        moved = state.pop("x")
        model.load_state_dict(state)
        return (model.forward(moved) * dy).sum()

    model = fresh()
    model.forward(x)
    for key, gradient in ({"x": model.backward(dy)} | model.gradients()).items():
        h = 1e-6 * rng.standard_normal(gradient.shape)
        difference = (total(key, h) - total(key, -h)) / 2
        assert (gradient * h).sum() == pytest.approx(difference, rel=1e-5, abs=1e-13), key


@pytest.mark.parametrize("stack", STACKS)
def test_jacobian(device, dtype, stack):
    model = nn.Sequential(nn.Dropout(), *STACKS[stack], seed=0, device=device, precision=dtype)
    x, y = table(300)
    model.fit(x, y, loss="cross_entropy", epochs=1)
    expected = reference.Model(model).jacobian(x)
    for rows in (0, 1, 300):
        assert_close(model.jacobian(x[:rows]), expected[:rows], TOLERANCE[dtype], floor=0.1)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("first", [None, nn.Standardize, nn.Whiten])
def test_jacobian_with_more_outputs_than_inputs(device, stack, first):
    x, y = 3 * table(12)[0] + 1, 5 * table(12, 9, seed=1)[0]
    ends = ([first.from_data(x)], [nn.Unstandardize.from_data(y)]) if first else ([], [])
    layers = *ends[0], nn.Tanh(), *STACKS[stack], nn.ReLU(), nn.Linear(3, 9), *ends[1]
    model = nn.Sequential(*layers, seed=0, device=device, precision="float64")
    model.fit(x, y, loss="mse", epochs=1)
    steps = 1e-6 * np.eye(5)
    differences = [(model.predict(x + h) - model.predict(x - h)) / 2e-6 for h in steps]
    assert_close(model.jacobian(x), np.stack(differences, 2), 1e-6, floor=0.1)
    assert model.jacobian(x).flags.c_contiguous


@pytest.mark.parametrize("norm", ["batch", "renorm", "whiten", "layer", "rms", "group", "weight"])
def test_the_three_ways_to_train_agree(device, norm):
    """With dropout, whose masks must be the same for each."""
    x, y = np.random.default_rng(3).standard_normal((2, 40, 5))
    options = {"norm": norm, "dropout": 0.3, "seed": 0, "device": device, "precision": "float64"}
    fitted, stepped, manual = (nn.mlp([5, 20, 20, 5], **options) for _ in range(3))
    fitted.fit(x, y, loss="mse", epochs=2, batch_size=20, shuffle=False, recalibrate=False)
    for _, rows in itertools.product(range(2), [slice(20), slice(20, 40)]):
        stepped.train_step(x[rows], y[rows], loss="mse")
        manual.backward(2 * (manual.forward(x[rows]) - y[rows]) / y[rows].size)
        manual.step()
    assert_same_state(fitted.state_dict(), stepped.state_dict())
    for key, value in manual.state_dict().items():
        assert_close(value, fitted.state_dict()[key], 1e-10)


@pytest.mark.parametrize("stack", STACKS)
def test_shuffles_and_dropout(device, stack):
    first, *rest = STACKS[stack]
    twice = nn.Dropout(0.3), nn.Dropout(0.1)
    layers = nn.Dropout(0.1), first, nn.Dropout(0.2), *rest[:-1], *twice, *rest[-1:]
    model = nn.Sequential(*layers, seed=4, device=device, precision="float64")
    options = {"loss": "cross_entropy", "epochs": 2, "batch_size": 64, "optimizer": nn.SGD(0.1)}
    twin = Twin(model)
    losses = [each.fit(*table(300), recalibrate=False, **options).loss for each in (model, twin)]
    assert_close(np.array(losses[0]), losses[1], 1e-11)
    for key, expected in twin.state_dict().items():
        assert_close(model.state_dict()[key], expected, 1e-11, floor=0.1)
