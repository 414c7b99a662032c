"""The speed targets of `HashGrid` and `Embedding`."""

import itertools
import time

import numpy as np
import pytest

import fastnn
from bench.test_embedding_targets import least_seconds
from fastnn import Linear, ReLU
from fastnn.formulas.inputs import PRIMES
from tests.helpers import assert_close

SIDE, BATCH = 256, 4096
ADAM = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-15}


def photograph():
    from sklearn.datasets import load_sample_image

    image = load_sample_image("china.jpg")[100 : 100 + SIDE, 100 : 100 + SIDE]
    points = (np.indices((SIDE, SIDE)).reshape(2, -1).T + 0.5) / SIDE
    return np.float32(points), np.float32(image.reshape(-1, 3) / 255)


def field(grid, device):
    layers = Linear(grid.out_features, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 3)
    return fastnn.Sequential(grid, *layers, seed=0, device=device)


def train(model, x, y, epochs=1):
    optimizer = fastnn.Adam(**ADAM)
    return model.fit(x, y, loss="mse", epochs=epochs, batch_size=BATCH, optimizer=optimizer)


def test_a_photograph(device, report):
    """The time is from a new model on, and includes scoring all pixels after each epoch."""
    (x, y), grid = photograph(), fastnn.HashGrid(2, resolution=(16, SIDE))

    def run():
        start, model, decibels = time.perf_counter(), field(grid, device), 0.0
        while decibels < 35 and model.steps < 2000:
            train(model, x, y)
            decibels = -10 * np.log10(model.evaluate(x, y, loss="mse"))
        assert decibels >= 35
        return time.perf_counter() - start

    report("A 256x256 photograph to 35 dB with HashGrid (s)", min(run() for _ in range(3)), 1.5)


def in_jax(model):
    """Its function of parameters and rows, with all levels in one gather, and its parameters."""
    import jax.numpy as jnp

    grid, (table, *dense) = model.layers[0], model.state_dict().values()
    cells = np.array(grid.resolutions)[:, None, None]
    hashed = (cells[:, 0] + 1) ** 2 > grid.table_size
    starts = np.cumsum([0, *np.minimum((cells.ravel() + 1) ** 2, grid.table_size)[:-1]])[:, None]
    sides = np.array(list(itertools.product([0, 1], repeat=2)), np.uint32)

    def forward(parameters, x):
        table, *dense = parameters
        position = x[:, None, None] * cells
        cell = jnp.minimum(jnp.floor(position), cells - 1)
        a, b = jnp.moveaxis(cell.astype(jnp.uint32) + sides, -1, 0)
        scattered = (a ^ b * np.uint32(PRIMES[1])) % grid.table_size
        entry = starts + jnp.where(hashed, scattered, a + b * np.uint32(cells[:, 0] + 1))
        weight = jnp.where(sides, position - cell, 1 - position + cell).prod(-1)
        h = (table[entry] * weight[..., None]).sum(2).reshape(len(x), -1)
        for i in range(0, len(dense), 2):
            h = (jnp.maximum(h, 0) if i else h) @ dense[i] + dense[i + 1]
        return h

    return forward, [jnp.array(table), *(jnp.array(each.T) for each in dense)]


@pytest.mark.parametrize("finest", [SIDE, 2048])
def test_a_step_against_jax(on_the_cpu, report, finest):
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    rng, model = np.random.default_rng(0), field(fastnn.HashGrid(2, resolution=(16, finest)), "cpu")
    x, y = rng.random((16 * BATCH, 2), np.float32), rng.random((16 * BATCH, 3), np.float32)
    train(model, x, y)
    (forward, parameters), adam = in_jax(model), optax.adam(ADAM["lr"], *ADAM["betas"], ADAM["eps"])
    assert_close(model.predict(x[:100]), forward(parameters, x[:100]), 1e-3)

    def step(state, batch):
        gradients = jax.grad(lambda p: ((forward(p, batch[0]) - batch[1]) ** 2).mean())(state[0])
        updates, moments = adam.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    epoch = jax.jit(lambda state, batches: jax.lax.scan(step, state, batches)[0], donate_argnums=0)
    batches = [jax.numpy.array(each.reshape(16, BATCH, -1)) for each in (x, y)]
    states, epochs = [(parameters, adam.init(parameters))], 4

    def with_jax():
        for _ in range(epochs):
            states.append(jax.block_until_ready(epoch(states.pop(), batches)))

    own, peer = least_seconds(lambda: train(model, x, y, epochs), with_jax, rounds=4) / 16 / epochs
    print(f"fastnn: {1e3 * own:.2f} ms a step; JAX: {1e3 * peer:.2f} ms")
    report(f"A HashGrid step up to resolution {finest}, against JAX", own / peer, 1 / 3)


@pytest.mark.parametrize("entry", ["fit", "train_step"])
def test_a_million_codes_against_a_thousand(device, report, entry):
    """A column of codes beside 8 numbers, 16-64-64-1, and batches of 128 that never repeat."""
    rng, batch, steps = np.random.default_rng(0), 128, 16384
    x, y = (
        rng.standard_normal((batch * steps, 9), np.float32),
        rng.random(batch * steps, np.float32),
    )

    def training(codes):
        layers = Linear(16, 64), ReLU(), Linear(64, 64), ReLU(), Linear(64, 1)
        model = fastnn.Sequential(fastnn.Embedding(9, {0: codes}), *layers, seed=0, device=device)
        rows = np.c_[np.float32(rng.integers(codes, size=len(x))), x[:, 1:]]
        if entry == "fit":
            return lambda: model.fit(rows, y, loss="mse", epochs=1, batch_size=batch)
        pairs = list(zip(np.split(rows, steps), np.split(y, steps)))
        return lambda: [model.train_step(*pair, loss="mse") for pair in pairs]

    few, many = least_seconds(training(1000), training(10**6), rounds=4) / steps
    print(f"a thousand codes: {1e6 * few:.1f} µs a step; a million: {1e6 * many:.1f} µs")
    report(f"An Embedding step of {entry} with a million codes, against a thousand", many / few, 2)
