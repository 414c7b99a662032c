"""Limits on groups of the sweep. Each figure is fastnn's time over the peer's."""

import pytest

from bench import runner, tables

LIMITS = [
    ("The row norm ops, against PyTorch", "row-norms", "", "torch", tables.mean, 0.67),
    ("`jacobian` of 1 row, against JAX", "jacobian", "@1$", "jax", max, 0.5),
    ("`jacobian` of 10,000 rows, against JAX", "jacobian", "@10000", "jax", max, 0.5),
    ("The slowest estimator's fit, against scikit-learn", "estimator-fit", "", "sklearn", max, 0.4),
    (
        "Its prediction of a row, against scikit-learn",
        "estimator-predict",
        "@1$",
        "sklearn",
        max,
        1,
    ),
]


@pytest.mark.parametrize(("label", "group", "pattern", "peer", "combine", "limit"), LIMITS)
def test_against_a_peer(on_the_cpu, report, label, group, pattern, peer, combine, limit):
    times = runner.measure(runner.keys_of([group], pattern), ["fastnn", peer])
    report(label, combine(1 / runner.speedup(row) for row in times.values()), limit)
