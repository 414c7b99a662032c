"""Tables of every library, their names, and `y`. Any warning that is not expected fails a test."""

import collections
import datetime
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from fastnn.sklearn import MLPClassifier
from fastnn.sklearn.reading import Reader, as_columns, as_table
from tests.helpers import run_python
from tests.sklearn.tables import QUICK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

START = datetime.datetime(1969, 12, 30, 22, 30, 0, 250)
COLUMNS = {
    "real": [0.5, None, -2.25, 1e9],
    "count": [3, 2**40, None, 0],
    "flag": [True, False, None, True],
    "money": [decimal.Decimal("1.50"), None, decimal.Decimal("2.25"), decimal.Decimal("0.00")],
    "city": ["Oslo", None, "Lima", "Oslo"],
    "raw": [b"u", b"v", None, b"u"],
    "moment": [START, None, START + datetime.timedelta(20_000), START],
    "zoned": [None, *[START.replace(tzinfo=datetime.UTC)] * 3],
    "day": [START.date(), datetime.date(2024, 2, 29), None, START.date()],
    "span": [datetime.timedelta(1, 5), None, datetime.timedelta(-3), datetime.timedelta(0, 0, 7)],
    "time": [datetime.time(1, 2, 3), datetime.time(23, 0), None, datetime.time(0, 0, 0, 5)],
    "local": ["25.03.2024", "?", "01.04.2024", None],
    "amount": ["1.234,5", "7", None, "1.000"],
    "nothing": [None] * 4,
}
Record = collections.namedtuple("Record", COLUMNS)


def records(columns):
    return [dict(zip(columns, row)) for row in zip(*columns.values())]


FORMS = {
    "pandas": pd.DataFrame,
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
    "Arrow from Polars": lambda columns: pa.table(pl.DataFrame(columns)),
    "batch": pa.RecordBatch.from_pydict,
    "dict": dict,
    "dict of Polars": lambda columns: pl.DataFrame(columns).to_dict(),
    "dict of Arrow": lambda columns: {name: pa.array(cells) for name, cells in columns.items()},
    "records": records,
    "named tuples": lambda columns: [Record(**row) for row in records(columns)],
}


def content(columns):
    labels = [
        [None if code < 0 else levels[code] for code in codes] for codes, levels in columns[1]
    ]
    return columns.numbers, labels


def assert_same(found, expected):
    np.testing.assert_equal(content(found), content(expected))


@pytest.mark.parametrize("form", FORMS)
def test_every_library_gives_the_same_in_a_batch_and_row_by_row(form):
    reader, expected = Reader.fitted(pd.DataFrame(COLUMNS))
    table = FORMS[form](COLUMNS)
    own, found = Reader.fitted(as_table(table))
    assert own.kinds == reader.kinds and as_table(table).shape == (4, len(COLUMNS))
    for columns in (found, reader.read(table), reader.extended(table)[1]):
        assert_same(columns, expected)
    for row in range(4):
        one = FORMS[form]({name: cells[row : row + 1] for name, cells in COLUMNS.items()})
        assert_same(reader.read(one), expected.take([row]))


@pytest.mark.parametrize("library", [pd, pl])
def test_one_row_is_read_without_taking_the_frame_apart(library, monkeypatch):
    table = library.DataFrame(COLUMNS)
    reader, expected = Reader.fitted(table)
    monkeypatch.delattr("fastnn.sklearn.reading.tables.column_of")
    for row in range(4):
        assert_same(reader.read(table[row : row + 1]), expected.take([row]))


def test_one_record_and_an_array_with_named_fields():
    reader, expected = Reader.fitted({"a": [1.5, 2], "b": ["u", "v"]})
    assert_same(reader.read({"b": "u", "a": 1.5}), expected.take([0]))
    assert_same(
        reader.read(np.array([("u", 1.5), ("v", 2)], [("b", "U1"), ("a", ">f4")])), expected
    )


def test_columns_of_different_lengths_are_named():
    with pytest.raises(ValueError, match="'a' has 2 rows and 'b' has 1"):
        as_table({"a": [1, 2], "b": [1]})


CODES = [str(code) for code in range(40)]
NULL_LEVEL = pa.array(["u", "v", None]).dictionary_encode("encode")
VIEWS = pa.array(["u", "v", None], pa.string_view())


@pytest.mark.parametrize(
    ("column", "in_pandas"),
    [
        (pa.array(["u", "v", None]).dictionary_encode(), ["u", "v", None]),
        (NULL_LEVEL, ["u", "v", None]),
        (pa.chunked_array([NULL_LEVEL[:1], pa.array(["w"]).dictionary_encode()]), ["u", "w"]),
        (pa.array([7, None, 9]).dictionary_encode(), pd.Categorical([7, None, 9])),
        (VIEWS, ["u", "v", None]),
        (pd.Series(VIEWS, dtype=pd.ArrowDtype(VIEWS.type)), ["u", "v", None]),
        (pd.Series(NULL_LEVEL, dtype=pd.ArrowDtype(NULL_LEVEL.type)), ["u", "v", None]),
        (pa.array([1.5, None], pa.float16()), [1.5, None]),
        (pl.Series(CODES, dtype=pl.Categorical), pd.Categorical(range(40))),
        (pl.Series(CODES, dtype=pl.Enum(CODES[::-1])), pd.Categorical(range(40))),
        (pl.Series([2**100, None, 1], dtype=pl.Int128), [2.0**100, None, 1]),
        (pl.Series([1, 1500], dtype=pl.Duration("ns")), pd.to_timedelta([1, 1500], "ns")),
        (np.array([1, 2], ">i4"), [1, 2]),
        (np.array(["u", "v"], ">U1"), ["u", "v"]),
    ],
)
def test_types_that_differ_by_library_are_read_as_in_pandas(column, in_pandas):
    arrow, polars = isinstance(column, pa.Array | pa.ChunkedArray), isinstance(column, pl.Series)
    table = (pa.table if arrow else pl.DataFrame if polars else pd.DataFrame)({"value": column})
    reader, expected = Reader.fitted(pd.DataFrame({"value": in_pandas}))
    assert_same(Reader.fitted(table)[1], expected)
    last = table.slice(len(table) - 1) if arrow else table[-1:]
    assert_same(reader.read(last), expected.take([-1]))


@pytest.mark.parametrize("form", ["pandas", "Polars", "Arrow", "dict", "records"])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("b", [[3.0, 4.0], ["u", "v"]])
def test_columns_are_found_by_name(b, rows, form):
    reader, expected = Reader.fitted(pd.DataFrame({"a": [1.0, 2.0], "b": b}))
    columns = {"extra": [[1], [2]], "b": b, "a": [1.0, 2.0]}
    table = FORMS[form]({name: cells[:rows] for name, cells in columns.items()})
    assert_same(reader.read(table), expected.take(np.arange(rows)))
    with pytest.raises(ValueError, match="yet now missing:\n- b\n"):
        reader.read(FORMS[form]({"a": [1.0], "c": [2.0]}))


@pytest.mark.parametrize("names", [[0, 1], [("a", 1), ("a", 2)], ["a", 7], [START, START.date()]])
def test_names_need_not_be_text(names):
    table = pd.DataFrame([[1.0, 2.0]], columns=names)
    reader = Reader.from_plain(json.loads(json.dumps(Reader.fitted(table)[0].plain())))
    swapped = table.iloc[:, ::-1]
    for given in (swapped, swapped.set_axis([*map(str, swapped.columns)], axis=1)):
        assert_array_equal(reader.read(given).numbers, [[1, 2]])


def test_columns_go_by_place_only_without_names_and_that_is_told():
    named, bare = pd.DataFrame({"a": [1.0], "b": ["u"]}), np.array([[1.0, "u"]], object)
    for before, after in [(named, bare), (bare, named), (named, pd.DataFrame(bare))]:
        reader, expected = Reader.fitted(before)
        with pytest.warns(UserWarning, match="feature names"):
            assert_same(reader.read(after), expected)
    with pytest.raises(ValueError, match=r"X has 1 features, but .* is expecting 2"):
        Reader.fitted(named)[0].read(bare[:, :1])


def test_a_repeated_name_is_read_only_in_place():
    table = pd.DataFrame([[1.0, 2.0, 3.0]], columns=["a", "a", "b"])
    reader = Reader.fitted(table)[0]
    assert_array_equal(reader.read(table).numbers, table)
    assert reader.number_names == ["a", "a_", "b"]
    with pytest.raises(ValueError, match=r"column 'a'.*several"):
        reader.read(table.iloc[:, ::-1])


@pytest.mark.parametrize("table", [pd.DataFrame({"a": [np.inf]}), {"a": [-np.inf], "b": ["u"]}])
def test_infinity_in_one_row_is_refused(table):
    reader = Reader.fitted(pd.DataFrame(table).assign(a=1.5))[0]
    with pytest.raises(ValueError, match="row 0, column 'a'"):
        reader.read(table)


def test_the_summary_says_how_each_column_is_read():
    table = pd.DataFrame(COLUMNS)[["real", "city", "local", "amount", "nothing"]]
    summary = Reader.fitted(table)[0].summary()
    assert summary.astype(object).where(summary.notna(), None).to_dict("split") == {
        "index": list(table),
        "columns": ["kind", "format", "levels", "missing"],
        "data": [
            ["numbers", "", None, 0.25],
            ["categories", "", 2, 0.25],
            ["dates", "%d.%m.%Y", None, 0.5],
            ["numbers", "decimal comma", None, 0.25],
            ["empty", "", None, 1],
        ],
    }


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_the_gaps_of_a_matrix_are_counted(kind):
    reader = Reader.fitted(kind([[1, np.nan], [0, 2]]))[0].extended(kind([[0, np.nan]] * 2))[0]
    assert reader.summary()["missing"].tolist() == [0, 0.75]


def test_the_state_is_json():
    table = pd.DataFrame(COLUMNS).assign(band=pd.cut([1, 2, 3, 4], 2), code=[1, "x", 2.5, True])
    reader, expected = Reader.fitted(table)
    again = Reader.from_plain(json.loads(json.dumps(reader.plain(), allow_nan=False)))
    assert_same(again.read(table), expected)
    assert again.plain() == reader.plain() and again.summary().equals(reader.summary())
    assert len(set(again.number_names)) == expected.numbers.shape[1]


@pytest.mark.parametrize(
    "y",
    [
        ["no", "yes", np.nan],
        [["no"], ["yes"], [np.nan]],
        ("no", "yes", None),
        [b"no", b"yes", np.nan],
        pd.Series(["no", "yes", None], dtype="category"),
        pd.array([0, 1, None], "Int64"),
        pl.Series(["no", "yes", None], dtype=pl.Categorical),
        pl.Series([0, 1, None], dtype=pl.Int128),
        pa.array(["no", "yes", None]).dictionary_encode(),
        pa.table({"y": NULL_LEVEL}),
        np.array(["no", "yes", None], np.dtypes.StringDType(na_object=None)),
    ],
)
def test_a_null_in_y_is_refused(y):
    with pytest.raises(ValueError, match=r"y contains NaN.* row 2"):
        as_columns(y)


@pytest.mark.parametrize(
    ("y", "classes"),
    [
        (np.array([3, 7] * 10, ">i4"), [3, 7]),
        (pd.Series(np.array([3, 7] * 10, ">f8")), [3, 7]),
        (pl.Series([3, 7] * 10, dtype=pl.Int128), [3, 7]),
        (pa.array(["u", "v"] * 10, pa.string_view()), ["u", "v"]),
        (["nan", "v"] * 10, ["nan", "v"]),
    ],
)
def test_labels_of_any_type(y, classes):
    x = np.array([[0.0], [1.0]] * 10, ">f4")
    model = MLPClassifier(**QUICK | {"max_iter": "auto"}).fit(x, y)
    assert model.classes_.tolist() == model.predict(x[:2]).tolist() == classes


@pytest.mark.parametrize(("absent", "library"), [("pyarrow", "polars"), ("polars", "pandas")])
def test_arrow_and_polars_are_optional(absent, library):
    code = f"""
import datetime, sys
sys.modules[{absent!r}] = None
import {library}
from fastnn.sklearn.reading import Reader
columns = dict(a=[1, None], b=["u", None], c=[datetime.date(2024, 1, 2), None], d=[True, None])
print(Reader.fitted({library}.DataFrame(columns))[1].numbers[0].tolist())
"""
    assert json.loads(run_python(code)) == [1, 19724, 1, 1, 0, 1]
