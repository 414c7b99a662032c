"""Shows how a fitted estimator or encoder reads its table."""

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr

from fastnn.pickles import Picklable
from fastnn.sklearn.reading import Reader

_SHOWN_COLUMNS = 100


class TableEstimator(Picklable, BaseEstimator):
    """The base of the public classes, each of which has a `Reader` once it is fitted."""

    _public_module = "fastnn.sklearn"

    def _fitted_reader(self) -> Reader:
        """Raises `NotFittedError` if there is none."""
        raise NotImplementedError

    def _read_by(self, reader: Reader) -> None:
        """Sets scikit-learn's attributes for the columns. Some tools assign to them in turn."""
        self.n_features_in_ = reader.width
        self.__dict__.pop("feature_names_in_", None)
        if reader.names and all(isinstance(name, str) for name in reader.names):
            self.feature_names_in_ = np.array(reader.names, object)

    def describe_columns(self) -> pd.DataFrame:
        """A row for each column of the fitted table, which says how it is read."""
        return self._fitted_reader().summary()

    def _html_repr(self) -> str:
        """What a notebook shows: scikit-learn's diagram, and then the columns."""
        diagram = estimator_html_repr(self)
        try:
            table = self.describe_columns().to_html(max_rows=_SHOWN_COLUMNS)
        except NotFittedError:
            return diagram
        return f"{diagram}<details open><summary>Columns</summary>{table}</details>"
