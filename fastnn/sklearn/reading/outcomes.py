"""Reads `y`."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from fastnn.sklearn.reading import foreign, tables


def as_columns(y: Any) -> np.ndarray:
    """`y` as `(rows, columns)` of any dtype, with nothing missing."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    array = _as_array(y)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"y must have shape (rows,) or (rows, columns), got {array.shape}")
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must be real")
    array = array.reshape(len(array), -1)
    if array.dtype.kind in "SU" and not isinstance(y, np.ndarray):  # NumPy has made "nan" of NaN
        bad = pd.isna(np.array(y, object)).reshape(array.shape)
    elif array.dtype.kind == "T":
        bad = pd.isna(array.astype(object))
    else:
        bad = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    if isinstance(y, np.ma.MaskedArray):
        bad |= np.ma.getmaskarray(y).reshape(bad.shape)
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"Input y contains NaN or infinity at row {row}, column {column}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _as_array(y: Any) -> np.ndarray:
    if tables.is_frame(y) and y.shape[1]:
        columns = {i: tables.column_of(y, i) for i in range(y.shape[1])}
        return pd.DataFrame(columns).to_numpy()
    return y.toarray() if sparse.issparse(y) else np.asarray(foreign.converted(y))
