"""What the stored models were trained on. It uses no random generator, whose streams may change."""

import datetime
import decimal

import numpy as np
import pandas as pd
from scipy import sparse

ROWS = 300


def uniform(key, rows=ROWS):
    """Numbers in [0, 1) that look random."""
    return (np.arange(1, rows + 1) ** 2 * (7919 + 104729 * key) % 10007) / 10007


def picks(key, values):
    return pd.Series([values[int(u * len(values))] for u in uniform(key)], dtype=object)


X = np.column_stack([4 * uniform(key) - 2 for key in range(5)])
Y = np.sin(X[:, :3] + X[:, 2:])
SPARSE = sparse.csr_array(np.column_stack([np.maximum(uniform(k) - 0.95, 0) for k in range(40)]))


def leaky(x):
    return max(x, 0.1 * x)


def leaky_slope(x):
    return 1.0 if x > 0 else 0.1


def frame():
    """A column of every kind."""
    moments = pd.Timestamp("2023-01-01") + pd.to_timedelta((uniform(10) * 20000).round(), "h")
    columns = {
        "number": X[:, 0],
        "gaps": np.where(uniform(11) < 0.1, np.nan, np.exp(3 * X[:, 1])),
        "count": (uniform(12) * 9).astype(np.int64),
        "nullable": pd.array(picks(13, [1, 2, 5, None]), "Int64"),
        "flag": uniform(14) < 0.5,
        "decimal": picks(15, [decimal.Decimal("1.5"), decimal.Decimal("2.25"), None]),
        "constant": 3.0,
        "empty": None,
        "city": picks(16, ["Oslo", "Lima", "OSLO", "Pune ", "?", None]),
        "codes": pd.Categorical(picks(17, [10, 20, 30]).astype(int)),
        "mixed": picks(18, [1, "1", "two", 2.5]),
        "flag as text": picks(19, ["True", "False", "?"]),
        "crowded": picks(20, [f"c{i}" for i in range(80)]),
        "numeral": picks(21, [*(f"{i * 1.5}" for i in range(40)), "?", "1,234"]),
        "moment": moments,
        "zoned": moments.tz_localize("UTC").tz_convert(
            datetime.timezone(datetime.timedelta(0, 3600))
        ),
        "date": pd.Series(moments.date, dtype=object),
        "period": moments.to_period("M"),
        "ISO text": pd.Series(moments.strftime("%Y-%m-%d"), dtype=object),
        "local text": picks(22, ["25.03.2024", "26.03.2024", "01.04.2024"]),
        "duration": pd.to_timedelta((uniform(23) * 500).round(), "m"),
        "time": pd.Series(moments.time, dtype=object),
    }
    table = pd.DataFrame(columns)
    return table.set_axis(table.columns.astype(object), axis=1)


def targets():
    table = frame()
    amount = X[:, 0] + (table["city"] == "Oslo") + table["moment"].dt.month / 6 + table["flag"]
    amount = amount.to_numpy(np.float64)
    return {
        "amount": 1000 + 50 * amount,
        "counts": np.exp(amount / 2).round(),
        "several": np.column_stack([amount, Y[:, 0]]),
        "kind": np.array(["low", "middle", "high"])[np.digitize(amount, [1, 2.5])],
        "yes": amount > 1.5,
        "labels": (Y > 0).astype(int),
    }


def far(table):
    """Rows from beyond what was trained on: larger numbers, and levels that were not seen."""
    if not isinstance(table, pd.DataFrame):
        return 30 * table[:8]
    unseen = {name: "Bern" for name in ("city", "crowded") if name in table}
    return table[:8].assign(number=30 * table["number"][:8], **unseen)


# For each estimator, its table and its target.
TASKS = {
    "regressor": (frame, "amount"),
    "classifier": (frame, "kind"),
    "poisson": (frame, "counts"),
    "quantile": (lambda: X, "several"),
    "multilabel": (lambda: X, "labels"),
    "sparse": (lambda: SPARSE, "yes"),
    "streamed": (lambda: X, "amount"),
    "few-streamed": (lambda: frame()[["number", "count", "flag"]], "kind"),
}
