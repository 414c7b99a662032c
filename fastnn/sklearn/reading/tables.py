"""Takes the tables of every library apart into the same names, columns and rows."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from scipy import sparse
from sklearn.utils import check_array

from fastnn import devices
from fastnn.sklearn.reading import foreign
from fastnn.sklearn.reading.columns import REAL, Matrix, Table

_MATRICES = np.ndarray, sparse.csr_array, sparse.csr_matrix


def as_table(X: Any) -> Table:
    """`X` with at least one row and one column, uncopied if possible."""
    if type(X) is pd.DataFrame and 0 not in X.shape:
        return X
    if type(X) not in _MATRICES or X.ndim != 2 or 0 in X.shape or X.dtype.kind not in REAL:
        X = _converted(X)
    if type(X) is np.ndarray:
        return X if X.dtype.isnative else X.astype(X.dtype.newbyteorder("="))
    if sparse.issparse(X) and not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def _converted(X: Any) -> Table:
    frame = X if is_frame(X) else _as_frame(X)
    if frame is not None:
        if 0 in frame.shape:
            raise ValueError(f"X needs at least one row and one column, got shape {frame.shape}")
        return frame
    if isinstance(X, np.ma.MaskedArray) and X.dtype.kind not in REAL:
        X = np.where(np.ma.getmaskarray(X), np.array(None), X.data)
    elif devices.on_gpu(X) or isinstance(X, np.ma.MaskedArray) or hasattr(X, "requires_grad"):
        X = devices.to_host(devices.as_array("X", X))
    elif isinstance(X, list | tuple):
        X = _as_rows(X)
    return check_array(X, accept_sparse="csr", dtype=None, ensure_all_finite=False, input_name="X")


def is_frame(X: Any) -> bool:
    if isinstance(X, pd.DataFrame) or foreign.is_polars(X, "DataFrame"):
        return True
    return foreign.is_arrow(X, "Table", "RecordBatch")


def _as_frame(X: Any) -> pd.DataFrame | None:
    """Whatever else names its columns. Python's values stay objects, so that none is rounded."""
    if foreign.is_polars(X, "LazyFrame"):
        raise TypeError("X must be in memory, got a LazyFrame; call .collect() on it")
    if isinstance(X, Mapping) and not sparse.issparse(X):
        return _from_columns(X) if any(map(is_list_like, X.values())) else _as_frame([X])
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        return pd.DataFrame(list(X), dtype=object)
    if isinstance(X, list | tuple) and X and hasattr(X[0], "_fields"):
        return pd.DataFrame(list(X), columns=X[0]._fields, dtype=object)
    if isinstance(X, np.ndarray) and X.dtype.names:
        return _from_columns({name: X[name] for name in X.dtype.names})
    if nw.dependencies.is_into_dataframe(X):
        return nw.from_native(X, eager_only=True).to_pandas()
    return None


def _from_columns(columns: Mapping[Any, Any]) -> pd.DataFrame:
    vectors = {name: _vector(column) for name, column in columns.items()}
    sizes = {name: len(vector) for name, vector in vectors.items() if is_list_like(vector)}
    short, long = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
    if sizes[short] != sizes[long]:
        raise ValueError(
            f"the columns of X must be equally long, but {long!r} has {sizes[long]} rows "
            f"and {short!r} has {sizes[short]}"
        )
    return pd.DataFrame(vectors, copy=False)


def _vector(column: Any) -> Any:
    return foreign.objects(column) if isinstance(column, list | tuple) else _native(column)


def _as_rows(rows: Sequence[Any]) -> np.ndarray:
    """As objects, if NumPy would make text of its numbers or round its whole ones."""
    array = np.asarray(rows)
    rounded = array.dtype.kind == "f" and np.any(abs(array) >= np.float64(2**53))
    return np.array(rows, object) if rounded or array.dtype.kind in "SU" else array


def _native(column: Any) -> Any:
    column = foreign.converted(column)
    if isinstance(getattr(column, "dtype", None), np.dtype) and not column.dtype.isnative:
        return column.astype(column.dtype.newbyteorder("="))
    return column


def names_of(table: Table) -> list[Any] | None:
    if isinstance(table, _MATRICES):
        return None
    if isinstance(table, pd.DataFrame):
        return table.columns.tolist()
    return table.columns if foreign.is_polars(table, "DataFrame") else table.schema.names


def column_of(table: Table, position: int) -> Any:
    """A vector of NumPy, or one of a dtype that only pandas has."""
    if isinstance(table, np.ndarray):
        return table[:, position]
    if sparse.issparse(table):
        return table[:, [position]].toarray()[:, 0]
    if isinstance(table, pd.DataFrame):
        column = _native(table.iloc[:, position])
    elif foreign.is_polars(table, "DataFrame"):
        column = _native(table.to_series(position))
    else:
        column = _native(table.column(position))
    column = getattr(column, "array", column)
    return np.asarray(column) if type(column) is pd.arrays.NumpyExtensionArray else column


def first_row(table: Table) -> Sequence[Any] | None:
    """Its cells, if they can be had quickly and whole."""
    try:
        if isinstance(table, pd.DataFrame):
            return _first_of_blocks(table)
        if foreign.is_polars(table, "DataFrame"):
            row = table.row(0)
            cut = datetime.timedelta in map(type, row) and any(
                getattr(dtype, "time_unit", None) == "ns" for dtype in table.dtypes
            )
            return None if cut else row
        if isinstance(table, _MATRICES):
            return table[0].tolist() if table.dtype.kind in "OSU" else None
        return [column[0].as_py() for column in table.columns]
    except (AttributeError, NotImplementedError, OverflowError, TypeError, ValueError):
        return None


def _first_of_blocks(table: pd.DataFrame) -> list[Any]:
    """`iloc[0]` takes as long as the networks do, and makes floats of whole numbers.

    Blocks are private to pandas. If they go, the row is read as a longer table is.
    """
    row: list[Any] = [None] * table.shape[1]
    for block in table._mgr.blocks:
        values, places = block.values, block.mgr_locs.as_array.tolist()
        if isinstance(values, pd.arrays.ArrowStringArray):
            row[places[0]] = values.__arrow_array__()[0].as_py()
        elif values.ndim == 1:
            row[places[0]] = values[0]
        elif isinstance(values, np.ndarray):
            for place, cell in zip(places, values[:, 0].tolist()):
                row[place] = cell
        else:
            for i, place in enumerate(places):
                row[place] = values[i, 0]
    return row


def real_matrix(table: Table) -> Matrix | None:
    """All of the table, if it is real numbers throughout and so can be read at once."""
    if isinstance(table, _MATRICES):
        return table if table.dtype.kind in REAL else None
    if isinstance(table, pd.DataFrame):
        dtypes = {*table.dtypes.array}
        real = all(isinstance(dtype, np.dtype) and dtype.kind in REAL for dtype in dtypes)
        return table.to_numpy(np.float64) if real else None
    if foreign.is_polars(table, "DataFrame") and all(dtype.is_float() for dtype in table.dtypes):
        return table.to_numpy().astype(np.float64, copy=False)
    return None
