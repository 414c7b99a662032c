"""Which labels are the same level. Any warning that a test does not expect fails it."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from fastnn.sklearn import TableEncoder
from fastnn.sklearn.reading import Reader

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BIG = 10**18


def frame(cells):
    return pd.DataFrame({"value": pd.Series(cells, dtype=object) if type(cells) is list else cells})


def levels(columns):
    [(codes, names)] = columns.labels
    assert len(set(names)) == len(names)
    return [None if code < 0 else names[code] for code in codes]


def read(before, after):
    """The level of each cell, which is the same in a batch as alone."""
    reader, table = Reader.fitted(frame(before))[0], frame(after)
    found = levels(reader.read(table))
    assert [levels(reader.read(table[row : row + 1]))[0] for row in range(len(table))] == found
    return found


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["Oslo", "Lima"], ["OSLO", "oslo", "Oslo ", "\xa0Oslo", b"Oslo", np.str_("oslo")]),
        (["Zürich ", "Lima"], ["ZÜRICH", "Zu\u0308rich", "Zürich".encode()]),
        (["1", "2"], [1, 1.0, "1.0", "01", " 1", "+1", "1e0", "1,0", decimal.Decimal("1.00")]),
        (["007", "x"], [7, "7", "7.0"]),
        (["2.50", "x"], [2.5, "2.5", "2,5"]),
        (["TRUE", "FALSE", "maybe"], [True, np.True_, "true"]),
        (["yes", "no", "?"], [True, 1, "Y", "TRUE"]),
        (["2024-01-31", "a", "b"], [datetime.date(2024, 1, 31), pd.Timestamp("2024-01-31")]),
    ],
)
def test_other_spellings_are_the_same_level(before, after):
    assert read(before, after) == [before[0]] * len(after)


@pytest.mark.parametrize(
    "after", [["1.0", "02", " 3"], [1.0, 2.0, 3.0], np.array([1, 2, 3], ">i2")]
)
def test_a_code_may_change_its_type(after):
    assert read(pd.Categorical([1, 2, 3]), after) == ["1", "2", "3"]


def test_a_number_and_its_text_in_one_column_are_one_level():
    found = levels(Reader.fitted(frame([1, "1", 2.0, "2.0", True, "x", b"x"]))[1])
    assert found[:4] + found[5:] == ["1", "1", "2.0", "2.0", "x", "x"]


def test_long_identifiers_keep_every_digit():
    ids = [BIG + 1, BIG + 2, BIG + 3]
    texts = list(map(str, ids))
    assert read(texts, np.array(ids)) == read(pd.Categorical(ids), texts) == texts
    assert read(texts, pd.array([BIG + 2, None], "Int64")) == [texts[1], None]
    reader = Reader.fitted(pd.DataFrame({"id": texts, "x": 0.5}))[0]
    for row in (pd.DataFrame({"id": [BIG + 2], "x": 0.5}), [{"id": BIG + 2, "x": 0.5}]):
        assert levels(reader.read(row)) == [texts[1]]


def test_spellings_that_were_both_seen_keep_their_meanings():
    before = ["mM", "MM", "MM", "01", "1"]
    assert read(before, ["mM", "MM", " mM", "mm", "01", 1]) == ["mM", "MM", "mM", "MM", "01", "1"]


def test_a_letter_is_a_flag_only_among_flags():
    assert read(["M", "F"], [False, "no"]) == ["False", "no"]
    assert read(["T", "F"], [False, "no"]) == ["F", "F"]


@pytest.mark.parametrize(
    "before",
    [
        ["TRUE", "FALSE", "?"],
        [True, False, None],
        pd.Categorical([True, False, None]),
        [1, 0, None],
    ],
)
def test_a_flag_may_change_its_type(before):
    encoder = TableEncoder().fit(frame(before))
    expected = encoder.transform(frame(before))
    assert len(np.unique(expected, axis=0)) == 3
    for after in (["TRUE", "FALSE", "?"], ["yes", "No ", ""], pd.array([1, 0, None], "boolean")):
        assert_array_equal(encoder.transform(frame(after)), expected)


def test_placeholders_are_gaps_unless_they_were_levels():
    assert read(["a", "b", None], ["?", "", "N/A"]) == [None] * 3
    assert read(["NA", "EU", None, " "], ["NA", None, " "]) == ["NA", None, None]
    assert read(["a", "b", "NA"], [None, np.nan, "?"]) == ["NA"] * 3
    assert read(["none", "some"], [None, "None"]) == [None, "none"]


@pytest.mark.parametrize(("rows", "new"), [(100, 51), (1000, 1000)])
def test_a_column_that_is_mostly_new_is_told(rows, new):
    reader = Reader.fitted(frame(["Oslo", "Lima"] * 9))[0]
    after = ["NO-03"] * new + ["Oslo"] * (rows - new)
    with pytest.warns(UserWarning, match="column 'value' has levels.*'NO-03'"):
        assert levels(reader.read(frame(after))) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (["a", "b"] * 9, ["c"] * 99),
        (["a", "b"] * 9, ["c", "a"] * 100),
        (["a", "b"] * 9, ["c"] + [None] * 200),
        ([f"shop {n}" for n in range(65)] * 9, ["c"] * 200),
        ([f"id {n}" for n in range(30)], ["c"] * 200),
    ],
    ids=["few rows", "half", "gaps", "many levels", "identifiers"],
)
def test_new_levels_that_are_to_be_expected_are_not_told(before, after):
    assert levels(Reader.fitted(frame(before))[0].read(frame(after))) == after


def test_identifiers_are_not_kept():
    reader = Reader.fitted(frame([f"id {n}" for n in range(5000)] + ["Oslo"] * 2))[0]
    assert len(str(reader.plain())) < 500 and reader.summary()["levels"].item() == 5001
    assert levels(reader.read(frame(["OSLO", "id 7"]))) == ["Oslo", "id 7"]


def test_more_rows_add_levels_and_leave_the_first_reader_as_it_was():
    first = Reader.fitted(frame(["Oslo", "Lima"]))[0]
    second, columns = first.extended(frame(["OSLO", "Pune"] * 100))
    assert levels(columns)[:2] == levels(second.read(frame(["oslo", "PUNE"]))) == ["Oslo", "Pune"]
    assert levels(first.read(frame(["PUNE"]))) == ["PUNE"]
    third, columns = second.extended(frame(["OSLO", "Oslo"]))
    assert levels(columns) == ["OSLO", "Oslo"] and levels(third.read(frame(["OSLO"]))) == ["OSLO"]


@pytest.mark.parametrize(
    ("later", "kind"), [([1.5], "numbers"), (["a"], "categories"), (["25.03.2024"], "dates")]
)
@pytest.mark.parametrize("empty", [[None], ["?"], np.array([np.nan])])
def test_more_rows_give_an_empty_column_its_reading(empty, later, kind):
    first = Reader.fitted(frame(empty))[0]
    assert np.isnan(first.read(frame(later)).numbers).all()
    reader, (numbers, labels) = first.extended(frame(later))
    assert [first.kinds[0].value, reader.kinds[0].value] == ["empty", kind]
    assert (numbers.shape[1], len(labels)) == (len(reader.number_names), len(reader.label_names))
    assert np.isfinite(numbers).all() and reader.summary()["missing"].item() == 0.5


@pytest.mark.parametrize("count", [20, 3000])
def test_more_rows_settle_what_the_first_could_not(count):
    reader, columns = Reader.fitted(frame(["1", "2"]))[0].extended(frame([*map(str, range(count))]))
    assert reader.number_names == reader.label_names == ["value"]
    assert_array_equal(columns.numbers[:, 0], range(count))
    reader = Reader.fitted(frame([1.0, 2.0]))[0].extended(frame(["1,5"]))[0]
    assert reader.read(frame(["1,234"])).numbers == 1.234
