"""Columns of Polars and Arrow as those of NumPy or pandas, with no null or digit lost.

Neither library is imported unless it made the table, and Polars does not need Arrow.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd


def is_polars(value: Any, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("polars"), kind, ()))


def is_arrow(value: Any, *kinds: str) -> bool:
    arrow = sys.modules.get("pyarrow")
    return arrow is not None and isinstance(value, tuple(getattr(arrow, kind) for kind in kinds))


def converted(column: Any) -> Any:
    """A column of any other library comes back as it is."""
    if is_polars(column, "Series"):
        return _from_polars(column)
    if is_arrow(column, "Array", "ChunkedArray"):
        return _from_arrow(column)
    if isinstance(getattr(column, "dtype", None), pd.ArrowDtype):
        return _from_arrow(getattr(column, "array", column).__arrow_array__())
    return column


def objects(values: Any) -> np.ndarray:
    """A vector of them, even if they are sequences themselves."""
    return np.fromiter(values, object, len(values))


def _from_polars(column: Any) -> Any:
    import polars as pl

    dtype = column.dtype
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return pd.Categorical(column.cast(pl.String).to_numpy())
    if dtype.is_nested() or dtype == pl.Null or (dtype.is_integer() and "128" in str(dtype)):
        return objects(column.to_list())
    if dtype.is_integer() and column.null_count():
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()


def _from_arrow(column: Any) -> Any:
    import pyarrow as pa  # type: ignore[import-untyped]

    if pa.types.is_dictionary(column.type):
        chunks = getattr(column, "chunks", [column])
        cells = [_decoded(chunk.dictionary, chunk.indices) for chunk in chunks]
        return pd.Categorical(np.concatenate(cells or [objects([])]))
    if pa.types.is_nested(column.type) or isinstance(column.type, pa.BaseExtensionType):
        return objects(column.to_pylist())
    if str(column.type) in ("string_view", "binary_view"):
        column = column.cast(f"large_{str(column.type).removesuffix('_view')}")
    return column.to_pandas(integer_object_nulls=True, date_as_object=False).array


def _decoded(dictionary: Any, indices: Any) -> np.ndarray:
    """A null may be among the indices, or in the dictionary."""
    levels = objects([*dictionary.to_pylist(), None])
    return levels[indices.cast("int64").fill_null(-1).to_numpy()]
