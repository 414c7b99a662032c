"""Tells what each column of a table holds, and reads them all into numbers and labels."""

import contextlib
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.utils import check_array

from fastnn import devices

Matrix = Any  # a NumPy matrix, or a CSR one
Table = Any  # a Matrix of real numbers, or a pandas frame

_MATRICES, _REAL = (np.ndarray, sparse.csr_array, sparse.csr_matrix), "biuf"
_PROBED = 200  # the distinct texts that tell whether a column spells numbers or dates
_FEWEST_NUMERALS = 16  # fewer distinct ones do as well as categories


class Kind(enum.Enum):
    NUMBER = "numbers"
    DATE = "dates"
    DURATION = "durations"
    TIME = "times of day"
    CATEGORY = "categories"
    NUMERAL = "text that spells numbers"  # amounts or codes, so it is read both ways


_KINDS = {
    name: kind
    for kind, names in {
        Kind.NUMBER: ["boolean", "decimal", "floating", "integer", "mixed-integer-float"],
        Kind.DATE: ["date", "datetime", "datetime64", "period"],
        Kind.DURATION: ["timedelta", "timedelta64"],
        Kind.TIME: ["time"],
    }.items()
    for name in names
}


class Labels(NamedTuple):
    """Each row's position among the hashable `levels`, or -1 if its label is missing."""

    codes: np.ndarray
    levels: list[Any]


class Columns(NamedTuple):
    """`numbers` is finite or NaN."""

    numbers: Matrix
    labels: list[Labels]

    def take(self, rows: np.ndarray) -> "Columns":
        labels = [Labels(codes[rows], levels) for codes, levels in self.labels]
        return Columns(self.numbers[rows], labels)


def as_table(X: Any) -> Table:
    """`X` with at least one row and one column, uncopied if possible."""
    if type(X) not in _MATRICES or X.ndim != 2 or 0 in X.shape or X.dtype.kind not in _REAL:
        X = _converted(X)
    if type(X) is not np.ndarray and sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _converted(X: Any) -> Table:
    if not isinstance(X, pd.DataFrame) and nw.dependencies.is_into_dataframe(X):
        X = _as_pandas(nw.from_native(X, eager_only=True))
    if isinstance(X, pd.DataFrame):
        if 0 in X.shape:
            raise ValueError(f"X needs at least one row and one column, got shape {X.shape}")
        return X
    if nw.dependencies.is_polars_lazyframe(X):
        raise TypeError("X must be in memory, got a LazyFrame; call .collect() on it")
    if devices.on_gpu(X) or isinstance(X, np.ma.MaskedArray) or hasattr(X, "requires_grad"):
        X = devices.to_host(devices.as_array("X", X))
    elif isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "SU":
        X = np.array(X, object)  # which leaves the numbers among the texts as numbers
    X = check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, input_name="X")
    return X if X.dtype.kind in _REAL else pd.DataFrame(X)


def _as_pandas(frame: nw.DataFrame[Any]) -> pd.DataFrame:
    schema = frame.schema
    if {*schema.values()} in ({nw.Float64()}, {nw.Float32()}):
        return pd.DataFrame(frame.to_numpy(), columns=frame.columns, copy=False)
    return pd.DataFrame(
        {
            name: frame[name].to_list() if dtype.is_nested() else frame[name].to_numpy()
            for name, dtype in schema.items()
        }
    )


def stacked(tables: list[Table]) -> Table:
    """A copy of the rows of some tables of one type. A categorical column stays one."""
    first = tables[0]
    if not isinstance(first, pd.DataFrame):
        return sparse.vstack(tables, "csr") if sparse.issparse(first) else np.vstack(tables)
    table = pd.concat([each.set_axis(first.columns, axis=1) for each in tables], ignore_index=True)
    return table.astype(dict.fromkeys(first.select_dtypes("category"), "category"))


def _is_real(table: Table) -> bool:
    """Whether it is NumPy's real numbers throughout, and so can be read all at once."""
    if not isinstance(table, pd.DataFrame):
        return True
    return all(isinstance(each, np.dtype) and each.kind in _REAL for each in {*table.dtypes.array})


def kinds_of(table: Table) -> list[Kind]:
    if not isinstance(table, pd.DataFrame):
        return [Kind.NUMBER] * table.shape[1]
    kinds = []
    for name, column in table.items():
        with _blaming(name):
            kinds.append(_kind_of(column))
    return kinds


def _kind_of(column: pd.Series) -> Kind:
    if column.isna().all():
        return Kind.CATEGORY  # whatever it holds later is then an unseen level, and no error
    if column.dtype.kind in _REAL:
        return Kind.NUMBER
    inferred = infer_dtype(column.dropna())
    if inferred in _KINDS:
        return _KINDS[inferred]
    if inferred == "complex":
        raise ValueError("Complex data not supported")
    distinct = pd.Series(_labels(column).levels, dtype=object)
    probe = distinct[:_PROBED].map(str)
    if probe.str.match(r"\d{4}-\d\d-\d\d").all():
        dates = pd.to_datetime(distinct, utc=True, format="ISO8601", errors="coerce")
        return Kind.DATE if dates.notna().all() else Kind.CATEGORY
    numerals = np.isfinite(_spelled(probe))
    spelled = infer_dtype(distinct) != "integer" and numerals.sum() >= _FEWEST_NUMERALS
    return Kind.NUMERAL if spelled and numerals.mean() > 0.8 else Kind.CATEGORY


def read(table: Table, kinds: Sequence[Kind] | None) -> Columns:
    """Each column of `table` as its kind, whatever dtype it has this time. None is all numbers."""
    framed = isinstance(table, pd.DataFrame)
    if kinds is None and _is_real(table):
        matrix = table.to_numpy(np.float64) if framed else table
        _refuse_infinity(matrix, table.columns if framed else None)
        return Columns(matrix, [])
    if not framed:
        table = pd.DataFrame(table.toarray() if sparse.issparse(table) else table)
    numbers, names, labels = [], [], []
    for (name, column), kind in zip(table.items(), kinds or itertools.repeat(Kind.NUMBER)):
        with _blaming(name, f" as {kind.value}"):
            if kind in (Kind.CATEGORY, Kind.NUMERAL):
                labels.append(_labels(column))
            parts = _numbers(column, kind)
        numbers += parts
        names += [name] * len(parts)
    matrix = np.array(numbers, np.float64).reshape(-1, len(table)).T
    _refuse_infinity(matrix, names)
    return Columns(matrix, labels)


def _refuse_infinity(numbers: Matrix, names: Sequence[object] | None) -> None:
    stored = numbers if isinstance(numbers, np.ndarray) else numbers.data
    if np.count_nonzero(np.isinf(stored)):
        rows, columns = (abs(numbers) == np.inf).nonzero()
        name = int(columns[0]) if names is None else names[columns[0]]
        raise ValueError(
            f"X has infinity at row {rows[0]}, column {name!r}; write NaN for a missing value"
        )


def _labels(column: pd.Series) -> Labels:
    try:
        codes, levels = column.array.factorize()
    except TypeError as error:
        raise TypeError(f"the argument must be a string, a number or a date; {error}") from None
    return Labels(codes, levels.tolist())


def _numbers(column: pd.Series, kind: Kind) -> list[np.ndarray]:
    """The vectors of numbers that stand for a column."""
    if kind is Kind.CATEGORY:
        return []
    if kind is Kind.NUMERAL:
        return [_spelled(column)]
    if kind is Kind.NUMBER and column.dtype.kind in _REAL:
        plain = isinstance(column.dtype, np.dtype)  # or else nullable
        return [column.values if plain else column.to_numpy(np.float64, na_value=np.nan)]
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    missing = column.isna().to_numpy()
    found = _KINDS.get(infer_dtype(column), kind)
    if not missing.all() and (found is not kind or column.dtype.kind == "c"):
        raise TypeError(f"it now has dtype {column.dtype}")
    present = column[~missing]
    parts = np.full((4 if kind is Kind.DATE else 1, len(column)), np.nan)
    if kind is Kind.NUMBER:
        parts[:, ~missing] = present.to_numpy(np.float64)
    elif len(present) and kind is Kind.DATE:
        parts[:, ~missing] = _calendar(present)
    elif len(present):
        durations = pd.to_timedelta(present.astype(str) if kind is Kind.TIME else present)
        parts[:, ~missing] = durations.dt.total_seconds()
    return list(parts)


def _spelled(column: pd.Series) -> np.ndarray:
    numbers = pd.to_numeric(column.to_numpy(object), errors="coerce").astype(np.float64)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _calendar(column: pd.Series) -> list[np.ndarray]:
    """Days since 1970, the day of the year, the weekday and the time of day, all in UTC."""
    if infer_dtype(column) == "period":
        column = pd.Series(pd.PeriodIndex(column).to_timestamp())
    dates = pd.to_datetime(column, utc=True, format="ISO8601")
    instants = pd.DatetimeIndex(dates).tz_localize(None).to_numpy("datetime64[us]")
    days, day = instants.astype("datetime64[D]"), np.timedelta64(1, "D")
    return [
        (instants - np.datetime64(0, "D")) / day,
        (days - days.astype("datetime64[Y]")) / day,
        (days.astype(np.int64) + 3) % 7,
        (instants - days) / day,
    ]


@contextlib.contextmanager
def _blaming(name: object, how: str = "") -> Iterator[None]:
    """Puts a column's name in the errors that reading it raises."""
    try:
        yield
    except (TypeError, ValueError, OverflowError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"column {name!r} cannot be used{how}: {error}") from None
