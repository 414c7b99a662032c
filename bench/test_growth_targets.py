"""Ten times the rows cost at most ten times the time and the memory."""

import timeit
import tracemalloc

import numpy as np
import pytest

import fastnn
from fastnn import ops
from fastnn.cpu.runtime import recycling
from fastnn.sklearn import MLPClassifier
from tests.helpers import table

# Even the fewer rows outgrow the caches and the recycled results, or those would be what is timed.
ROWS, FEATURES = 320_000, 54
# Work that is linear in the rows grows by 10, give or take the clock's noise.
TIME_LIMIT, MEMORY_LIMIT = 11.5, 10.1


def calls(rows):
    x, y = table(rows, FEATURES, 7)
    some, few = (x[: rows // 8], y[: rows // 8]), (x[: rows // 32], y[: rows // 32])
    loss, weight = {"loss": "cross_entropy"}, np.arange(rows // 8) % 4
    model = fastnn.mlp([FEATURES, 64, 64, 7], norm="batch", dropout=0.1, seed=0)
    estimator = MLPClassifier((32,), max_iter=1, random_state=0)
    return {
        "fit": lambda: model.fit(
            *some, **loss, epochs=1, sample_weight=weight, validation_data=few
        ),
        "predict": lambda: model.predict(x),
        "jacobian": lambda: model.jacobian(x[: rows // 7]),
        "train_step": lambda: model.train_step(x[: rows // 2], y[: rows // 2], **loss),
        "Whiten.from_data": lambda: fastnn.Whiten.from_data(some[0]),
        "batch_norm": lambda: ops.batch_norm_backward(x, x, None, ops.batch_norm(x)[1]),
        "layer_norm": lambda: ops.layer_norm_backward(x, x, None, ops.layer_norm(x)[1]),
        "linear_backward": lambda: ops.linear_backward(x, x, x[:FEATURES]),
        "MLPClassifier": lambda: estimator.fit(*few).predict(few[0]),
    }


def peak_bytes(call):
    recycling._spare.clear()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ten_times_the_rows(on_the_cpu, report):
    for call in calls(ROWS // 10).values():
        call()  # compiles
    few, many, times, memory = calls(ROWS), calls(10 * ROWS), {}, {}
    for name in few:
        memory[name] = peak_bytes(many[name]) / peak_bytes(few[name])
        rounds = [[timeit.timeit(each[name], number=1) for each in (few, many)] for _ in range(3)]
        short, long = np.min(rounds, 0)
        times[name] = long / short
        print(f"{name}: {times[name]:.1f} times the time, {memory[name]:.1f} times the memory")
    report(
        "Ten times the rows: memory, in the worst of nine calls", max(memory.values()), MEMORY_LIMIT
    )
    report("Ten times the rows: time, in the worst of nine calls", max(times.values()), TIME_LIMIT)
