"""Reads a table, however it was saved, into numbers and labels.

`tables` and `foreign` take tables apart into columns, and `names` says which is which. `numbers`,
`dates` and `durations` are the formats that text may have, and `levels` says which labels are the
same. `deciding` chooses among them for a column, and a `Reading` keeps the choice.
"""

from fastnn.sklearn.reading.columns import Columns, Labels, Matrix, Table
from fastnn.sklearn.reading.outcomes import as_columns
from fastnn.sklearn.reading.reader import Reader
from fastnn.sklearn.reading.tables import as_table

__all__ = ["Columns", "Labels", "Matrix", "Reader", "Table", "as_columns", "as_table"]
