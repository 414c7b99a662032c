"""Dates, numbers and times in text. Any warning that a test does not expect fails it."""

import datetime
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastnn.sklearn import MLPRegressor
from fastnn.sklearn.reading import Reader
from tests.sklearn.tables import QUICK

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROWS = 300
STEPS = np.random.default_rng(0).integers(0, 2000 * 1440, ROWS)
MOMENTS = pd.Timestamp("2019-01-01") + pd.to_timedelta(STEPS, "min")
DAYS, MONTHS = MOMENTS.floor("D"), MOMENTS.to_period("M").to_timestamp()
AMOUNTS = (np.random.default_rng(1).lognormal(7, 3, ROWS) * np.resize([1, 1, -1], ROWS)).round(2)
COUNTS = np.random.default_rng(2).integers(0, 5000, ROWS)
GERMAN = str.maketrans(",.", ".,")


def frame(cells):
    return pd.DataFrame({"value": cells})


def fitted(cells):
    return Reader.fitted(frame(cells))[0]


def numbers(cells, reader=None):
    return (reader.read(frame(cells)) if reader else Reader.fitted(frame(cells))[1]).numbers


def kind(cells):
    return fitted(cells).kinds[0].value


def assert_read_as(texts, values):
    """At `fit`, after a fit on either form, and a row at a time."""
    texts, expected = list(texts), numbers(values)
    reader, columns = Reader.fitted(frame(texts))
    assert columns.labels == []
    assert_array_equal(columns.numbers, expected)
    assert_array_equal(numbers(values, reader), expected)
    assert_array_equal(numbers(texts, fitted(values)), expected)
    assert_array_equal(np.vstack([numbers([text], reader) for text in texts[:40]]), expected[:40])


@pytest.mark.parametrize(
    ("format", "dates"),
    [
        *((each, MONTHS) for each in ("%Y-%m", "%Y/%m", "%m/%Y", "%b %Y", "%B %Y", "%YM%m")),
        *((each, DAYS) for each in ("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日")),
        *((each, DAYS) for each in ("%m/%d/%Y", "%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d. %m. %Y")),
        *((each, DAYS) for each in ("%m/%d/%y", "%d/%m/%y", "%d.%m.%y")),
        *(
            (each, DAYS)
            for each in ("%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%d%b%Y", " %A, %d %B %Y ")
        ),
        *((each, MOMENTS) for each in ("%Y-%m-%dT%H:%M", "%Y-%m-%d %H:%M:%S.%f", "%Y%m%dT%H%M%SZ")),
        *((each, MOMENTS) for each in ("%m/%d/%Y %I:%M %p", "%d.%m.%Y, %H:%M:%S", "%c")),
        *((each, MOMENTS) for each in ("%a, %d %b %Y %H:%M:%S GMT", "%Y-%m-%d %H:%M:%S UTC")),
    ],
)
def test_every_spelling_of_a_date_is_that_date(format, dates):
    texts = dates.strftime(format)
    assert_read_as(texts, dates)
    assert_read_as(texts.str.upper(), dates)


def test_dates_without_zeros_or_in_quarters_zones_and_several_formats():
    assert_read_as([f"{day.month}/{day.day}/{day.year}" for day in DAYS], DAYS)
    quarters = MOMENTS.to_period("Q")
    assert_read_as(quarters.astype(str), quarters.to_timestamp())
    local = MOMENTS.tz_localize("UTC").tz_convert("Europe/Oslo")
    assert_read_as([moment.isoformat() for moment in local], MOMENTS)
    assert_read_as(local.strftime("%d/%m/%Y %H:%M %z"), MOMENTS)
    formats = "%Y-%m-%d", "%d.%m.%Y", "%b %d, %Y"
    assert_read_as([day.strftime(formats[row % 3]) for row, day in enumerate(DAYS)], DAYS)


def test_the_last_day_of_the_calendar_is_a_date():
    texts = [*DAYS.strftime("%Y-%m-%d"), "9999-12-31"]
    expected = (datetime.date.max - datetime.date(1970, 1, 1)).days
    assert numbers(texts)[-1, 0] == numbers(texts[-1:], fitted(texts))[0, 0] == expected


@pytest.mark.parametrize("row", [0, ROWS - 1])
@pytest.mark.parametrize(
    "bad", ["?", "", " ", "n/a", "never", "2023-02-29", "0000-00-00", "31/02/24"]
)
@pytest.mark.parametrize("format", ["%Y-%m-%d", "%d/%m/%y"])
def test_one_bad_date_is_missing(format, bad, row):
    texts, dates = list(DAYS.strftime(format)), list(DAYS)
    texts[row], dates[row] = bad, pd.NaT
    assert_array_equal(numbers(texts), numbers(dates))
    assert_array_equal(numbers(texts, fitted(texts)), numbers(dates))


@pytest.mark.parametrize("share", [0.03, 0.07, 0.4, 0.9])
@pytest.mark.parametrize("word", ["?", "pending"])
def test_dates_survive_any_share_of_a_word(word, share):
    gaps = np.arange(ROWS) < share * ROWS
    texts = np.where(gaps, word, DAYS.strftime("%d.%m.%Y"))
    assert_array_equal(numbers(texts), numbers(DAYS.where(~gaps)))


def test_a_few_dates_survive_a_few_words():
    texts = [*DAYS[:6].strftime("%Y-%m-%d"), "never", "pending"]
    _, (values, [labels]) = Reader.fitted(frame(texts))
    assert_array_equal(values[:6], numbers(DAYS[:6]))
    assert labels.levels == texts


def converted(cells, library):
    """What each line in the error makes of the column."""
    table = library.DataFrame({"value": cells})
    with pytest.raises(ValueError, match="column 'value' is ambiguous") as caught:
        Reader.fitted(table)
    first, *lines = str(caught.value).splitlines()
    assert any(repr(cell) in first for cell in cells)
    scopes = [{"X": library.DataFrame({"value": cells}), "pd": pd, "pl": pl} for _ in lines]
    for line, scope in zip(lines, scopes):
        exec(line.strip(), scope)
    return [scope["X"]["value"].to_list() for scope in scopes]


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("by", "/.-")
def test_a_day_and_month_that_could_be_swapped_are_told_with_the_remedy(by, library):
    cells = [f"01{by}02{by}2024", f"03{by}04{by}2024"]
    assert converted(cells, library) == [
        [datetime.datetime(2024, 2, 1), datetime.datetime(2024, 4, 3)],
        [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 3, 4)],
    ]
    assert kind(pd.Categorical(cells)) == "categories"


@pytest.mark.parametrize("library", [pd, pl])
def test_a_comma_that_could_be_either_mark_is_told_with_the_remedy(library):
    assert converted(["1,234", "-56,789"], library) == [[1234, -56789], [1.234, -56.789]]


def test_the_whole_column_settles_the_order_and_it_is_kept():
    texts = ["01/02/2024"] * 5000 + ["13/02/2024"]
    assert_array_equal(
        numbers(["03/04/2024"], fitted(texts)), numbers([pd.Timestamp("2024-04-03")])
    )
    with pytest.warns(UserWarning, match="column 'value'.*'04/25/2024'"):
        assert np.isnan(numbers(["04/25/2024"], fitted(texts))).all()


@pytest.mark.parametrize("before", [DAYS, DAYS.strftime("%d.%m.%Y"), ["01/01/2024", "02/02/2024"]])
def test_an_order_that_training_did_not_settle_is_not_guessed(before):
    with pytest.raises(ValueError, match="column 'value' is ambiguous: '03/04/2024'"):
        numbers(["03/04/2024"], fitted(before))


def test_a_short_year_that_may_be_first_is_told():
    with pytest.raises(ValueError, match=r"(?s)ambiguous.*'%y-%m-%d'.*the year is first"):
        fitted(DAYS.strftime("%y-%m-%d"))
    earlier = DAYS - pd.Timedelta(days=9500)
    assert_read_as(earlier.strftime("%y/%m/%d"), earlier)


def test_a_column_in_both_orders_is_told():
    with pytest.raises(ValueError, match="column 'value' is ambiguous"):
        fitted([*DAYS[:150].strftime("%d/%m/%Y"), *DAYS[150:].strftime("%m/%d/%Y")])
    with pytest.warns(UserWarning, match="column 'value'.*'12/25/2024'"):
        assert kind([*DAYS.strftime("%d/%m/%Y"), "12/25/2024"]) == "dates"


@pytest.mark.parametrize(
    "spell",
    [
        str,
        "{:,.2f}".format,
        "{:.12e}".format,
        " {:+} ".format,
        "${:,.2f}".format,
        lambda value: str(value).replace(".", ","),
        lambda value: f"{value:,.2f} €".translate(GERMAN),
        lambda value: (
            f"{value:,.2f}".replace(",", "\u202f").replace(".", ",").replace("-", "\u2212")
        ),
        lambda value: f"{value:,.2f}".replace(",", "'"),
        lambda value: f"({-value:,.2f})" if value < 0 else f"{value:,.2f}",
        lambda value: str(value).encode(),
    ],
)
def test_every_spelling_of_a_number_is_that_number(spell):
    assert_read_as(map(spell, AMOUNTS.tolist()), AMOUNTS)


@pytest.mark.parametrize("by", ",. '")
def test_only_values_over_999_have_a_separator(by):
    assert_read_as([f"{count:,}".replace(",", by) for count in COUNTS], COUNTS)


@pytest.mark.parametrize(
    ("texts", "values"),
    [
        (["999", "1,000", "12"], [999, 1000, 12]),
        (["1,234", "1,234,567"], [1234, 1234567]),
        (["1,234", "0,567"], [1.234, 0.567]),
        (["1,234", "12,5", "100"], [1.234, 12.5, 100]),
        (["1.234", "12.345", "7"], [1.234, 12.345, 7]),
        (["1.234", "12,5"], [1234, 12.5]),
        (["$1,234", "$5,678"], [1234, 5678]),
        (["12,34,567.5", "3"], [1234567.5, 3]),
        (["12.5%", "7 %", "0"], [0.125, 0.07, 0]),
        ([1.5, "2,5", "?", None], [1.5, 2.5, np.nan, np.nan]),
    ],
)
def test_other_cells_settle_the_decimal_mark(texts, values):
    assert_array_equal(numbers(texts)[:, 0], values)


@pytest.mark.parametrize(
    "texts", [["1,234", "5678"], ["1.234", "567"], ["1,234", "1.5", "2,5"], ["1,234", "1.234"]]
)
def test_a_mark_that_nothing_settles_is_told(texts):
    with pytest.raises(ValueError, match="column 'value' is ambiguous"):
        fitted(texts)


def test_one_slip_does_not_make_decimals_of_thousands():
    assert_array_equal(numbers([*(f"{count:,}" for count in COUNTS), "1,23"])[:-1, 0], COUNTS)


def test_a_disputed_mark_is_told_only_if_more_than_a_few_cells_depend_on_it():
    texts = ["5.5"] * 90 + ["5,5"] * 30
    assert numbers([*texts, *["1,234"] * 3], fitted([*texts, *["1,234"] * 3]))[-1] == 1234
    with pytest.raises(ValueError, match="column 'value' is ambiguous"):
        fitted([*texts, *["1,234"] * 4])


def test_the_mark_is_kept():
    assert numbers(["1,234"], fitted(["1,5", "2"])) == 1.234
    assert numbers(["1,234"], fitted(["1.5", "2"])) == 1234
    for before, after in [([1.5, 2], ["1,234"]), (["1,5", "2"], ["1.234", "1.5"])]:
        with pytest.raises(ValueError, match="column 'value' is ambiguous"):
            numbers(after, fitted(before))


def test_a_unit_belongs_to_its_column():
    texts = [f"{amount} kg" for amount in AMOUNTS]
    assert_array_equal(numbers(texts)[:, 0], AMOUNTS)
    for before, after in [(texts, "5 lb"), (AMOUNTS, "5 kg"), (AMOUNTS, "5%"), (["5%", "6%"], "5")]:
        with pytest.warns(UserWarning, match=f"column 'value'.*{after!r}"):
            assert np.isnan(numbers([after], fitted(before)))
    with pytest.warns(UserWarning, match="column 'value' had percentages"):
        assert numbers([0.05], fitted(["5%", "6%"])) == 0.05


@pytest.mark.parametrize("gap", ["?", "", "NA", "n/a", "null", "-", ".", "#DIV/0!", "unknown"])
@pytest.mark.parametrize(("before", "cell"), [(AMOUNTS, "12.5"), (DAYS, "2024-03-25")])
def test_a_placeholder_that_first_comes_later_is_missing(before, cell, gap):
    reader = fitted(before)
    assert_array_equal(numbers([cell, gap], reader), numbers([cell, None], reader))
    assert np.isfinite(numbers([cell, gap], reader)[0]).all()
    assert np.isnan(numbers([gap], reader)).all()


@pytest.mark.parametrize("bad", ["12.5.1", "<5", "about 3", "1e999"])
def test_a_cell_with_digits_that_cannot_be_read_is_told_once(bad):
    texts = [*map(str, AMOUNTS), bad]
    told = f"column 'value'.*{re.escape(repr(bad))}"
    with pytest.warns(UserWarning, match=told):
        assert_array_equal(numbers(texts, fitted(AMOUNTS))[:, 0], [*AMOUNTS, np.nan])
    with pytest.warns(UserWarning, match=told):
        reader = fitted(texts)
    assert np.isnan(numbers([bad], reader))


@pytest.mark.parametrize(
    "cells", [["high"], ["high", "low", "1.5"], ["?"] * 5, ["?", "-", "1"] * 40]
)
def test_a_column_that_is_mostly_lost_is_told(cells):
    with pytest.warns(UserWarning, match="column 'value'.*taken as missing"):
        numbers(cells, fitted(AMOUNTS))


def test_gaps_are_not_told_if_they_are_few_usual_or_explicit():
    usual = fitted(np.where(COUNTS < 3500, "?", AMOUNTS.astype(str)))
    for reader, cells in [(usual, ["?"] * 9), (None, ["?"] * 4), (None, [None] * 200)]:
        assert np.isnan(numbers(cells, reader or fitted(AMOUNTS))).all()


@pytest.mark.parametrize("format", ["%H:%M", "%H:%M:%S", "%I:%M %p"])
def test_times_of_day_in_text(format):
    assert_read_as(MOMENTS.strftime(format), MOMENTS.time)


def test_durations_in_text():
    spans = MOMENTS - MOMENTS[0]
    assert_read_as(map(str, spans), spans)
    assert_read_as(map(str, spans.to_pytimedelta()), spans)
    assert_read_as([span.isoformat() for span in spans], spans)
    assert_allclose(numbers(["45:30", "58:01.5", "1:02:03"])[:, 0], [2730, 3481.5, 3723])


DRAWS = np.random.default_rng(3).integers(0, 20, (ROWS, 4)).tolist()
ORDINARY = {
    "versions": [f"{a}.{b}.{c}" for a, b, c, _ in DRAWS],
    "small versions": [f"{a % 3 + 1}.{b % 12 + 1}.{c % 3 + 10}" for a, b, c, _ in DRAWS],
    "ranges": [f"{a}-{a + b}" for a, b, *_ in DRAWS],
    "ranges of amounts": [f"${a},000 - ${a + 5},000" for a, *_ in DRAWS],
    "seasons": [f"{2000 + a % 12}-{a % 12 + 1:02}" for a, *_ in DRAWS],
    "months": DAYS.strftime("%B"),
    "weekdays": DAYS.strftime("%a"),
    "days of no year": DAYS.strftime("%b %d"),
    "scores": [f"{a % 5}:{b % 5}" for a, b, *_ in DRAWS],
    "fractions": [f"{a}/{b}" for a, b, *_ in DRAWS],
    "addresses": [f"192.168.{a}.{10 * b}" for a, b, *_ in DRAWS],
    "sort codes": [f"{20 + 3 * a}-{4 * b:02}-{5 * c:02}" for a, b, c, _ in DRAWS],
    "case numbers": [f"{2000 + a}-{row:05}" for row, (a, *_) in enumerate(DRAWS)],
    "phones": [f"({200 + a}) 555-{row:04}" for row, (a, *_) in enumerate(DRAWS)],
    "seats": [f"{a}{'ABCDEF'[b % 6]}" for a, b, *_ in DRAWS],
    "terms": [f"{12 * (a % 5)} months" for a, *_ in DRAWS],
    "lists": [f"{a},{b},{c}" for a, b, c, _ in DRAWS],
    "prices": ["$" * (a % 4 + 1) for a, *_ in DRAWS],
    "prose": [f"{a} items, paid on 1/{b}/2020 at 10:00" for a, b, *_ in DRAWS],
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_text_is_a_category(name):
    reader, (values, [(codes, levels)]) = Reader.fitted(frame(ORDINARY[name]))
    assert reader.kinds[0].value == "categories" and not values.size
    assert [levels[code] for code in codes] == list(ORDINARY[name])


@pytest.mark.parametrize(
    "texts",
    [
        [f"{count:05}" for count in COUNTS],
        [f"{a % 3}.{b}" for a, b, *_ in DRAWS],
        [f"192.168.100.{100 + a}" for a, *_ in DRAWS],
        ["trace" if a < 3 else f"{a}.{b}5" for a, b, *_ in DRAWS],
    ],
    ids=["postcodes", "versions", "addresses", "many words"],
)
def test_numbers_that_may_be_labels_are_both(texts):
    _, (values, [labels]) = Reader.fitted(frame(texts))
    assert values.shape == (ROWS, 1) and sorted(labels.levels) == sorted(set(texts))


@pytest.mark.parametrize(
    ("count", "expected"), [(15, "categories"), (16, "text that spells numbers")]
)
def test_whole_numbers_in_text_are_always_levels(count, expected):
    reader, (_, [labels]) = Reader.fitted(frame([*map(str, range(count))] * 3))
    assert (reader.kinds[0].value, len(labels.levels)) == (expected, count)


@pytest.mark.parametrize(
    "texts",
    [
        DAYS.strftime("%d. Brumaire %Y"),
        MOMENTS.strftime("%Y-%m-%d %H:%M EST"),
        [f"{abs(amount)} {['g', 'kg', 'lb'][row % 3]}" for row, amount in enumerate(AMOUNTS)],
        [f"{'<' * (row % 4 == 0)}{abs(amount)}" for row, amount in enumerate(AMOUNTS)],
    ],
)
def test_measures_that_cannot_be_read_do_not_become_noise_in_silence(texts):
    with pytest.warns(UserWarning, match="column 'value'.*cells such as"):
        fitted(texts)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_an_estimator_learns_from_text_as_from_values():
    values = pd.DataFrame({"day": DAYS.where(STEPS != STEPS[5]), "count": COUNTS})
    days = values["day"].dt.strftime("%d.%m.%Y").fillna("?")
    texts = pd.DataFrame({"day": days, "count": [f"{count:,}" for count in COUNTS]})
    y = STEPS / STEPS.std() + COUNTS / COUNTS.std()
    model = MLPRegressor(**QUICK).fit(texts, y)
    assert model.score(values, y) > 0.95
    assert_array_equal(model.predict(texts), MLPRegressor(**QUICK).fit(values, y).predict(values))
