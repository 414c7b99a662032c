"""Ten times the rows cost at most ten times the time and the memory."""

import timeit
import tracemalloc

import numpy as np
import pytest

import fastnn
from fastnn import ops
from fastnn.sklearn import MLPClassifier
from tests.helpers import table

ROWS, FEATURES = 100_000, 54
# Work that is linear in the rows grows by 10, give or take the caches and the clock's noise.
TIME_LIMIT, MEMORY_LIMIT = 11.5, 10.1


def calls(rows):
    x, y = table(rows, FEATURES, 7)
    weight, loss = np.arange(rows) % 4, "cross_entropy"
    model = fastnn.mlp([FEATURES, 64, 64, 7], norm="batch", dropout=0.1, seed=0)
    estimator = MLPClassifier((32,), max_iter=1, random_state=0)
    return {
        "fit": lambda: model.fit(
            x, y, loss=loss, epochs=1, sample_weight=weight, validation_data=(x, y)
        ),
        "predict": lambda: model.predict(x),
        "jacobian": lambda: model.jacobian(x[: rows // 5]),
        "train_step": lambda: model.train_step(x, y, loss=loss),
        "Whiten.from_data": lambda: fastnn.Whiten.from_data(x),
        "batch_norm": lambda: ops.batch_norm_backward(x, x, None, ops.batch_norm(x)[1]),
        "layer_norm": lambda: ops.layer_norm_backward(x, x, None, ops.layer_norm(x)[1]),
        "linear_backward": lambda: ops.linear_backward(x, x, x[:FEATURES]),
        "MLPClassifier": lambda: estimator.fit(x, y).predict(x),
    }


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_ten_times_the_rows(where, report):
    if where != ("cpu", "float32"):
        pytest.skip("it counts the host's memory")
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
