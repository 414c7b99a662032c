"""Estimators for scikit-learn that take a table as it is. They need the `sklearn` extra."""

from fastnn.errors import needing_extra
from fastnn.migration import paths as _paths

with needing_extra("sklearn", "scikit-learn, pandas and Narwhals"):
    from fastnn.sklearn.encoder import TableEncoder
    from fastnn.sklearn.estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor", "TableEncoder"]

_paths.install(estimators=True)
