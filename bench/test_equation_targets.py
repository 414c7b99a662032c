"""The targets of training on derivatives. Each contender has a process of its own."""

import json

import numpy as np
import pytest

from bench import tables
from bench.equations import PROBLEMS, STEPS
from tests.helpers import run_python


def measured(contender, expression, device="cpu"):
    code = f"""
        import json, numpy as np
        from bench.equations import PROBLEMS, STEPS, with_{contender} as contender
        print(json.dumps({expression}))
    """
    return json.loads(run_python(code, OPENBLAS_NUM_THREADS="1", JAX_PLATFORMS=device))


def test_a_step_against_jax(device, precision, report):
    if precision != "float32":
        pytest.skip("derivatives are timed in float32")
    ratios = {}
    for name in STEPS:
        call = f"contender.step(STEPS[{name!r}], {device!r})"
        (own, loss), (peer, expected) = (measured(each, call, device) for each in ("fastnn", "jax"))
        assert loss == pytest.approx(expected, rel=1e-2)
        ratios[name] = own / peer
        print(f"| {name} | {1e6 * own:,.0f} | {1e6 * peer:,.0f} | {peer / own:.1f} |")
    report(
        "A step on derivatives, against JAX",
        tables.mean(ratios.values()),
        0.25 if device == "cpu" else 0.5,
    )
    report("The same, on the worst equation", max(ratios.values()), 0.5)


def test_the_time_to_an_accurate_solution_against_jax(on_the_cpu, report):
    ratios = {}
    for name in PROBLEMS:
        call = f"contender.solve(PROBLEMS[{name!r}](np.random.default_rng(0)), {{}})"
        own, peer = (
            np.median([measured(each, call.format(seed)) for seed in range(3)])
            for each in ("fastnn", "jax")
        )
        ratios[name] = own / peer
        print(f"| {name} | {own:.2f} | {peer:.2f} | {peer / own:.1f} |")
    report(
        "`BFGS` to a set error, against the same method on JAX", tables.mean(ratios.values()), 0.33
    )
    report("The same, on the worst problem", max(ratios.values()), 0.5)


def test_a_new_equation(on_the_cpu, report):
    code = """
        import time, numpy as np, fastnn
        from bench.equations import {0}
        x, model = np.ones((999, 3)), fastnn.mlp([3, 30, 30, 1], activation="tanh")
        start = time.perf_counter()
        model.fit(x, x, loss=fastnn.LeastSquares({0}), epochs=1)
        print(time.perf_counter() - start)
    """
    run_python(code.format("poisson"))
    report("A first step on a new equation (s)", float(run_python(code.format("beam"))), 4)
