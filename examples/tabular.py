"""Fits a model to a table as it is, and compares it with always guessing the average.

With no arguments the table is made up, with text, dates, gaps and outliers in it.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import train_test_split

from fastnn.sklearn import MLPClassifier, MLPRegressor


def deliveries(rows: int = 5000) -> pd.DataFrame:
    """Orders, and whether each came late."""
    rng = np.random.default_rng(0)
    ordered = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 365 * 24, rows), "h")
    courier, distance = rng.integers(0, 150, rows), rng.lognormal(1, 0.8, rows)
    weather = rng.choice(["clear", "rain", "snow"], rows, p=[0.6, 0.3, 0.1])
    delay = np.log(distance) + (weather == "snow") + (ordered.day_of_week >= 5)
    delay += rng.normal(0, 0.5, 150)[courier] + rng.normal(0, 0.3, rows)
    distance[rng.random(rows) < 0.05] = np.nan
    distance[rng.random(rows) < 0.002] = 99999
    return pd.DataFrame(
        {
            "ordered": ordered,
            "courier": [f"C-{number}" for number in courier],
            "distance": distance,
            "weather": weather,
            "outcome": np.where(delay > 1.5, "late", "on time"),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="a table of your own")
    parser.add_argument("--target", help="the column to predict; default: the last")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    table = pd.read_csv(args.csv) if args.csv else deliveries()
    target = args.target or table.columns[-1]
    if target not in table:
        parser.error(f"--target must be one of {', '.join(table.columns)}; got {target}")
    table = table.dropna(subset=target)
    y = table.pop(target)
    x, x_test, y, y_test = train_test_split(table, y, random_state=0)

    if pd.api.types.is_numeric_dtype(y) and y.nunique() > 2:
        metric, kind, guess = "R2", MLPRegressor, DummyRegressor()
    else:
        metric, kind, guess = "accuracy", MLPClassifier, DummyClassifier()
    start = time.perf_counter()
    model = kind(random_state=0, device=args.device).fit(x, y)
    print(f"{len(x):,} rows, {model.n_iter_} epochs, {time.perf_counter() - start:.1f} s")
    print(f"test {metric}: {model.score(x_test, y_test):.3f}")
    print(f"by guessing: {guess.fit(x, y).score(x_test, y_test):.3f}")


if __name__ == "__main__":
    main()
