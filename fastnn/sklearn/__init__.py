"""Estimators for scikit-learn that take a table as it is. They need the `sklearn` extra."""

from fastnn.errors import needing_extra

with needing_extra("sklearn", "scikit-learn, pandas and Narwhals"):
    from fastnn.sklearn.estimators import MLPClassifier, MLPRegressor

__all__ = ["MLPClassifier", "MLPRegressor"]
