"""Reads `y`."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse


def as_columns(y: Any) -> np.ndarray:
    """`y` as `(rows, columns)` of any dtype, with nothing missing."""
    if y is None:
        raise ValueError("this estimator requires y to be passed, but the target y is None")
    array = y.toarray() if sparse.issparse(y) else np.asarray(y)
    if array.ndim not in (1, 2) or not array.size:
        raise ValueError(f"y must have shape (rows,) or (rows, columns), got {array.shape}")
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must be real")
    array = array.reshape(len(array), -1)
    bad = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    if isinstance(y, np.ma.MaskedArray):
        bad |= np.ma.getmaskarray(y).reshape(bad.shape)
    if bad.any():
        row, column = np.argwhere(bad)[0]
        raise ValueError(f"Input y contains NaN or infinity at row {row}, column {column}")
    return array
