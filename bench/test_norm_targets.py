"""The speed target of a training step with a row norm, on the CPU."""

import timeit

import numpy as np

from bench import cases, with_fastnn


def test_a_step_with_a_row_norm(on_the_cpu, report):
    net = cases.NETS["tabular"]
    data = cases.epoch_of_data(net, "cpu")
    norms = ["batch", "layer", "rms", "group"]
    calls = [with_fastnn.trainer(net._replace(norm=norm), *data, "cpu")[0] for norm in norms]
    assert all(call()[-1] < 1 for call in calls)
    rounds = np.array([[timeit.timeit(call, number=1) for call in calls] for _ in range(9)])
    for norm, ratio in zip(norms[1:], np.median(rounds[:, 1:] / rounds[:, :1], axis=0)):
        report(f"A `tabular` step with {norm} norm, against batch norm", ratio, 1.15)
