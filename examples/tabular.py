"""Fits a model to a table as it is, and compares it with always guessing the average.

With no arguments the table is made up, with text, dates, gaps and outliers in it.
"""

import argparse
import csv
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.model_selection import train_test_split

from fastnn.sklearn import MLPClassifier, MLPRegressor
from fastnn.sklearn.reading import Reader

SKIP = "leave it out with --skip and the numbers of its lines"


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


def opened(path: Path, sep: str | None, encoding: str, skip: list[int]) -> pd.DataFrame:
    """Only plain whole numbers are converted. pandas would take "1.234" for a fraction unasked."""
    try:
        cells = pd.read_csv(
            path,
            sep=sep,
            engine="python",
            encoding=encoding,
            skiprows=[line - 1 for line in skip],
            header=None,
            dtype=str,
            na_values=["?"],
            skipinitialspace=True,
        )
    except UnicodeError as error:
        raise ValueError(f"{error}; give its --encoding, such as cp1252 or utf-16") from None
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(
            f"it is not one table ({error}). If there is a title or a note, {SKIP}; or give --sep"
        ) from None
    cells = cells.dropna(how="all").dropna(how="all", axis=1).map(str.strip, na_action="ignore")
    if min(cells.shape) < 2:
        raise ValueError(f"it needs a header, rows and two columns. If there is a title, {SKIP}")
    header, table = cells.iloc[0], cells.iloc[1:]
    if header[1:].isna().any() or header.duplicated().any():
        raise ValueError(
            f"its first row, {header.dropna().tolist()}, does not give each column a name of its "
            f"own. If it is a title, {SKIP}"
        )
    table = table.set_axis(header.fillna("index").tolist(), axis=1)
    refuse_units(table)
    whole = [name for name in table if table[name].dropna().str.fullmatch(r"-?\d+(\.0)?").all()]
    return table.assign(**{name: pd.to_numeric(table[name]) for name in whole})


def refuse_units(table: pd.DataFrame) -> None:
    """A first row that has text, and no number, above the columns of numbers is not data."""
    numeric = table.apply(lambda column: column.str.match(r"\W*\d", na=False))
    first = table.iloc[0][numeric.sum() > table.count() / 2].dropna()
    if len(first) and not numeric.iloc[0][first.index].any():
        raise ValueError(
            f"column {first.index[-1]!r} holds numbers, but its first row has {first.iloc[-1]!r}. "
            f"If that is a row of units or part of a title, {SKIP}"
        )


def outcomes(column: pd.Series) -> pd.Series:
    """Numbers, read as the features are, or else classes, whatever their case."""
    numbers = Reader.fitted(column.to_frame())[1].numbers
    if numbers.shape[1] > 1:
        raise ValueError(f"the target {column.name!r} holds dates; choose another with --target")
    if not numbers.size:
        return column.str.normalize("NFKC").str.casefold().str.removesuffix(".")
    y = pd.Series(numbers[:, 0], column.index)
    *others, last = y.dropna().tolist() or [0]
    if others and abs(last) > max(map(abs, others)) and np.isclose(last, sum(others), 1e-4):
        raise ValueError(f"the last {column.name!r} is the sum of the others. If a total, {SKIP}")
    return y


def compare(table: pd.DataFrame, target: str | None, device: str) -> None:
    names = {name.casefold(): name for name in table} | {name: name for name in table}
    name = names.get(target, names.get(target.casefold())) if target else table.columns[-1]
    if name is None:
        raise ValueError(
            f"--target must be one of {', '.join(table.columns)}; got {target}. "
            f"If that is a title, {SKIP}"
        )
    y = outcomes(table.pop(name))
    print(f"target: {name}" + (f", missing in {y.isna().sum()} rows" if y.hasnans else ""))
    table = table[y.notna()].sort_index(axis=1, key=lambda names: names.str.casefold())
    y = y.dropna()
    if pd.api.types.is_numeric_dtype(y) and y.nunique() > 2:
        metric, kind, guess = "R2", MLPRegressor, DummyRegressor()
    else:
        metric, kind, guess, y = "accuracy", MLPClassifier, DummyClassifier(), y.astype(str)
        print(f"{y.nunique()} classes, such as {y.value_counts().index[:8].tolist()}")
    x, x_test, y, y_test = train_test_split(table, y, random_state=0)

    start = time.perf_counter()
    model = kind(random_state=0, device=device).fit(x, y)
    took = time.perf_counter() - start
    print(model.describe_columns().to_string(formatters={"missing": "{:.0%}".format}))
    print(f"{len(x):,} rows, {model.n_iter_} epochs, {took:.1f} s")
    print(f"test {metric}: {model.score(x_test, y_test):.3f}")
    print(f"by guessing: {guess.fit(x, y).score(x_test, y_test):.3f}")
    shares = pd.Series(model.feature_importances_, x.columns).nlargest(3)
    print("most used:", ", ".join(f"{name} ({share:.0%})" for name, share in shares.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="a table of your own")
    parser.add_argument("--target", help="the column to predict; default: the last")
    parser.add_argument("--sep", help="the separator; default: that of the first line")
    parser.add_argument("--encoding", default="utf-8-sig")
    parser.add_argument("--skip", type=int, nargs="+", default=[], metavar="LINE", help="from 1")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    try:
        table = opened(args.csv, args.sep, args.encoding, args.skip) if args.csv else deliveries()
        compare(table, args.target, args.device)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.csv or 'error'}: {error}")


if __name__ == "__main__":
    main()
