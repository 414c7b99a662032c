"""Reads a table, however it was saved, into numbers and labels."""

from fastnn.sklearn.reading.columns import Columns, Labels, Matrix, Table, as_table, stacked
from fastnn.sklearn.reading.outcomes import as_columns
from fastnn.sklearn.reading.reader import Reader

__all__ = ["Columns", "Labels", "Matrix", "Reader", "Table", "as_columns", "as_table", "stacked"]
