"""The speed targets of the row norms and of `jacobian`, on the CPU.

A peer runs in a process of its own. Each figure is fastnn's time over that of what it is held to.
"""

import json
import statistics
import timeit

import numpy as np
import pytest

from bench import cases, with_fastnn
from fastnn import ops
from tests import reference
from tests.helpers import assert_close, run_python

SHAPES = {
    "layer_norm": [(64, 64), (256, 256), (16384, 512)],
    "rms_norm": [(64, 64), (256, 256), (16384, 512)],
    "group_norm": [(256, 256), (8, 32, 16, 16), (32, 64, 56, 56)],
    "instance_norm": [(8, 32, 16, 16), (32, 64, 56, 56)],
}
GROUPS, SIZES, ROWS = 8, (6, 64, 64, 3), (1, 10_000)


@pytest.fixture(autouse=True)
def on_the_cpu(where):
    if where != ("cpu", "float32"):
        pytest.skip("these targets are for the CPU")


def seconds(call):
    call()
    count = max(1, int(0.03 / timeit.timeit(call, number=1)))
    return statistics.median(timeit.repeat(call, number=count, repeat=7)) / count


def elsewhere(function):
    code = f"from bench.test_norm_targets import *; print(json.dumps({function.__name__}()))"
    return json.loads(run_python(code))


def arguments():
    for name, shapes in SHAPES.items():
        for shape in shapes:
            x, dy = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
            vectors = np.ones((1 if name == "rms_norm" else 2, shape[1]), np.float32)
            yield name, x, dy, [GROUPS] * (name == "group_norm"), list(vectors)


def torch_norm_times():
    import torch

    times = []
    for name, x, dy, groups, vectors in arguments():
        x, *vectors = leaves = [torch.tensor(a, requires_grad=True) for a in (x, *vectors)]
        rest = [None, None] if name == "instance_norm" else groups or [x.shape[1:]]
        forward, inputs, dy = (
            getattr(torch.nn.functional, name),
            (x, *rest, *vectors),
            torch.tensor(dy),
        )
        times.append(seconds(lambda: torch.autograd.grad(forward(*inputs), leaves, dy)))
    return times


def jax_jacobian_times():
    import jax

    from bench import with_jax

    net = cases.Net(SIZES, "tanh", None, 1)
    weights = with_jax.split(with_fastnn.model_of(net).state_dict())

    def row(x):
        return with_jax.forward(net, *weights, x, False, "float32")[0]

    modes = [jax.jit(jax.vmap(mode(row))) for mode in (jax.jacrev, jax.jacfwd)]
    inputs = [np.ones((rows, SIZES[0]), np.float32) for rows in ROWS]
    return [min(seconds(lambda: np.asarray(f(x))) for f in modes) for x in inputs]


def test_a_step_with_a_row_norm(report):
    net = cases.NETS["tabular"]
    data = cases.epoch_of_data(net, "cpu")
    norms = ["batch", "layer", "rms", "group"]
    calls = [
        with_fastnn.trainer(net._replace(norm=norm), *data, "cpu", "float32") for norm in norms
    ]
    assert all(call()[-1] < 1 for call in calls)
    rounds = np.array([[timeit.timeit(call, number=1) for call in calls] for _ in range(9)])
    for norm, ratio in zip(norms[1:], np.median(rounds[:, 1:] / rounds[:, :1], axis=0)):
        report(f"A `tabular` step with {norm} norm, against batch norm", ratio, 1.15)


def test_the_ops(report):
    ratios = []
    for (name, x, dy, groups, vectors), theirs in zip(arguments(), elsewhere(torch_norm_times)):
        forward, backward = getattr(ops, name), getattr(ops, f"{name}_backward")

        def call():
            return backward(dy, x, vectors[0], forward(x, *groups, *vectors, 1e-5)[1])[0]

        count = x.shape[1] if name == "instance_norm" else max(groups, default=1)
        expected = reference.group_norm(x[:2], count, 1, 0, centered=name != "rms_norm")[3](dy[:2])
        assert_close(call()[:2], expected[0], 1e-5)
        ratios.append(seconds(call) / theirs)
        print(name, x.shape, f"{ratios[-1]:.2f}")
    report(
        "The row norm ops, forward and backward, against PyTorch",
        statistics.geometric_mean(ratios),
        0.67,
    )


def test_jacobian(report):
    model = with_fastnn.model_of(cases.Net(SIZES, "tanh", None, 1))
    for rows, theirs in zip(ROWS, elsewhere(jax_jacobian_times)):
        x = np.random.default_rng(0).standard_normal((rows, SIZES[0]), np.float32)
        assert_close(model.jacobian(x), reference.Model(model).jacobian(x), 1e-5)
        report(
            f"`jacobian` of {rows:,} row{'s' * (rows > 1)}, against JAX",
            seconds(lambda: model.jacobian(x)) / theirs,
            0.5,
        )
