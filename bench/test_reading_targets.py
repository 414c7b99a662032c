"""One row of a frame is predicted quickly, and reading a table is linear in its rows."""

import time
import timeit
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fastnn.sklearn import MLPRegressor
from fastnn.sklearn.reading import Reader

ONE_ROW_LIMIT = 300  # µs
# Linear work grows by 10. Hash tables double in size, and the larger ones outgrow the caches.
TIME_LIMIT, MEMORY_LIMIT = 13, 10.5


def mixed(rows):
    """Twenty columns: numbers, flags, labels and dates, with dates and amounts in text too."""
    rng = np.random.default_rng(0)
    moments = pd.Timestamp("2015-01-01") + pd.to_timedelta(rng.integers(0, 3e8, rows), "s")
    days = pd.date_range("2015-01-01", periods=3000).strftime("%d.%m.%Y")
    columns = {f"real {i}": rng.standard_normal(rows) for i in range(7)}
    columns |= {f"count {i}": rng.poisson(5, rows) for i in range(3)}
    columns |= {
        "gaps": np.where(rng.random(rows) < 0.1, np.nan, rng.random(rows)),
        "flag": rng.random(rows) < 0.5,
        "city": rng.choice(["Oslo", "Lima", "Pune", None], rows),
        "size": pd.Categorical(rng.choice(["S", "M", "L"], rows)),
        "shop": [f"shop {number}" for number in rng.integers(0, 500, rows)],
        "order": [f"A-{number}" for number in range(rows)],
        "moment": moments,
        "ISO text": moments.to_numpy("datetime64[s]").astype(str),
        "local text": days[rng.integers(0, len(days), rows)],
        "amount": [f"{value:,.2f}" for value in rng.uniform(0, 1e7, rows)],
    }
    return pd.DataFrame(columns)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("library", ["pandas", "Polars"])
@pytest.mark.parametrize("kind", ["real", "mixed"])
def test_one_row(library, kind, on_the_cpu, report):
    table = mixed(3000)
    if kind == "real":
        table = pd.DataFrame(np.random.default_rng(0).standard_normal((3000, 20))).add_prefix("x")
    model = MLPRegressor(max_iter=1, random_state=0).fit(table[:2000], table.iloc[:2000, 0])
    row = (table if library == "pandas" else pl.from_pandas(table))[2500:2501]
    np.testing.assert_allclose(model.predict(row), model.predict(table)[2500:2501], atol=1e-12)
    took = min(timeit.repeat(lambda: model.predict(row), number=50, repeat=40)) / 50
    report(f"One row of 20 {kind} columns from {library}, in µs", 1e6 * took, ONE_ROW_LIMIT)


def cost(table):
    """The seconds and the peak bytes of deciding how to read it, and reading it."""
    times = timeit.repeat(lambda: Reader.fitted(table), timer=time.process_time, number=1, repeat=2)
    tracemalloc.start()
    try:
        Reader.fitted(table)
        return min(times), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_ten_times_the_rows(on_the_cpu, report):
    few, many = cost(mixed(100_000)), cost(mixed(1_000_000))
    print(f"A million rows: {many[0]:.1f} s, {many[1] / 1e6:.0f} MB")
    took, memory = np.divide(many, few)
    report("Reading a million rows of 20 mixed columns: memory, to 100,000", memory, MEMORY_LIMIT)
    report("Reading a million rows of 20 mixed columns: time, to 100,000", took, TIME_LIMIT)
