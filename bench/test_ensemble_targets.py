"""The speed targets of `Ensemble`: 32 networks of 8-64-64-2 with `GaussianNLL`, at batch 128."""

import itertools

import numpy as np
import pytest

import fastnn
from bench.test_embedding_targets import least_seconds
from fastnn.cpu.runtime import team

MEMBERS, SIZES, BATCH, STEPS, EPOCHS = 32, (8, 64, 64, 2), 128, 100, 10
X = np.random.default_rng(0).standard_normal((BATCH * STEPS, SIZES[0]), np.float32)
Y = np.sin(X[:, :3].sum(1)) + 0.1 * np.random.default_rng(1).standard_normal(len(X), np.float32)


def with_fastnn(device="cpu", threads=None):
    """A function that trains on, and gives the members' mean loss in its last epoch."""
    ensemble = fastnn.Ensemble(fastnn.mlp(SIZES, seed=i, device=device) for i in range(MEMBERS))
    options = {"loss": fastnn.GaussianNLL(), "epochs": EPOCHS, "batch_size": BATCH}

    def train():
        with team.at_most(threads or fastnn.get_num_threads()):
            return np.mean([h.loss[-1] for h in ensemble.fit(X, Y, progress=False, **options)])

    return train


def with_jax():
    """Each member has its own shuffle, as in fastnn."""
    jax, optax = pytest.importorskip("jax"), pytest.importorskip("optax")
    jnp, adam, rng = jax.numpy, optax.adam(1e-3), np.random.default_rng(0)

    def uniform(fan_in, *shape):
        return jnp.float32(rng.uniform(-1, 1, (MEMBERS, *shape)) / fan_in**0.5)

    def loss(layers, x, y):
        for weight, bias in layers[:-1]:
            x = jax.nn.relu(jnp.matmul(x, weight, precision="highest") + bias)
        mean, log_var = (jnp.matmul(x, layers[-1][0], precision="highest") + layers[-1][1]).T
        return jnp.mean(log_var + (y - mean) ** 2 * jnp.exp(-log_var)) / 2

    @jax.jit
    def epoch(state, x, y, order):
        def step(state, rows):
            value, gradients = jax.value_and_grad(loss)(state[0], x[rows], y[rows])
            updates, moments = adam.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), moments), value

        return jax.lax.scan(jax.vmap(step), state, order)

    layers = [(uniform(a, a, b), uniform(a, b)) for a, b in itertools.pairwise(SIZES)]
    orders = rng.permuted(np.tile(np.arange(len(X), dtype=np.int32), (MEMBERS, 1)), axis=1)
    data = jax.device_put((X, Y, orders.reshape(MEMBERS, STEPS, BATCH).swapaxes(0, 1)))
    state = [(layers, jax.vmap(adam.init)(layers))]

    def train():
        for _ in range(EPOCHS):
            state[0], values = epoch(state[0], *data)
        return float(values.mean())

    return train


def test_against_jax(device, report):
    calls = with_fastnn(device), with_jax()
    assert calls[0]() == pytest.approx(calls[1](), abs=0.1)
    own, peer = least_seconds(*calls, rounds=3) / (STEPS * EPOCHS)
    print(f"a step of all members: {1e6 * own:.0f} µs; JAX: {1e6 * peer:.0f} µs")
    report("Training 32 networks of 8-64-64-2, against JAX's vmap in a scan", own / peer, 1 / 3)


def test_two_cores_against_one(on_the_cpu, report):
    if fastnn.get_num_threads() < 2:
        pytest.skip("needs two cores")
    calls = with_fastnn(threads=2), with_fastnn(threads=1)
    assert calls[0]() == calls[1]()
    two, one = least_seconds(*calls, rounds=8)
    report("Training 32 networks of 8-64-64-2 on two cores, against one", two / one, 1 / 1.8)
