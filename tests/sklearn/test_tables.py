"""Tables as users have them."""

import datetime
import decimal
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastnn.nn.data import streams
from fastnn.sklearn import MLPClassifier, MLPRegressor, doubles
from fastnn.sklearn.encoder import TableEncoder
from tests.sklearn.tables import QUICK, numbers

ROWS = 300
STEPS = np.random.default_rng(0).integers(0, 3000, ROWS).tolist()
START = datetime.datetime(2020, 1, 1)


def gapped(values):
    return [None if row % 7 == 0 else value for row, value in enumerate(values)]


NUMBERS = gapped(STEPS)
FLAGS = gapped(step % 2 == 0 for step in STEPS)
TEXTS = gapped("abcd"[step % 4] for step in STEPS)
MOMENTS = gapped(START + datetime.timedelta(hours=7 * step) for step in STEPS)
DAYS = gapped(START.date() + datetime.timedelta(step) for step in STEPS)
SPANS = gapped(datetime.timedelta(seconds=step) for step in STEPS)
TIMES = gapped(datetime.time(0, step // 60, step % 60) for step in STEPS)

# In each group, every column holds the same values.
SPELLINGS = {
    "numbers": [
        pd.Series(NUMBERS, dtype=float),
        *(pd.Series(NUMBERS, dtype=dtype) for dtype in ("Int64", "Float32", "UInt16", object)),
        pd.Series(NUMBERS, dtype=float).astype("Sparse[float]"),
        pd.Series([n if n is None else decimal.Decimal(n) for n in NUMBERS]),
        pl.Series(NUMBERS),
        pl.Series(NUMBERS).cast(pl.Decimal(10, 2)),
    ],
    "flags": [
        pd.Series(FLAGS, dtype=float),
        pd.Series(FLAGS, dtype="boolean"),
        pd.Series(FLAGS, dtype=object),
        pl.Series(FLAGS),
    ],
    "texts": [
        *(pd.Series(TEXTS, dtype=dtype) for dtype in (object, "string", "category")),
        pd.Series(TEXTS, dtype=pd.CategoricalDtype(list("zdcba"), ordered=True)),
        *(pl.Series(TEXTS, dtype=t) for t in (pl.String, pl.Categorical, pl.Enum(list("dcba")))),
    ],
    "moments": [
        *(pd.Series(MOMENTS, dtype=t) for t in ("datetime64[ns]", "datetime64[s]", object)),
        pd.Series(MOMENTS).dt.tz_localize("UTC").dt.tz_convert("Etc/GMT+5"),
        pd.Series([moment and moment.isoformat() for moment in MOMENTS]),
        pl.Series(MOMENTS),
        pl.Series(MOMENTS).dt.replace_time_zone("UTC"),
    ],
    "days": [
        pd.Series(DAYS),
        pd.Series(DAYS, dtype="period[D]"),
        pd.Series(DAYS).astype("category"),
        pl.Series(DAYS),
    ],
    "spans": [pd.Series(SPANS), pd.Series(TIMES), pl.Series(SPANS), pl.Series(TIMES)],
}


def frame(column):
    return (pl if isinstance(column, pl.Series) else pd).DataFrame({"value": column})


@pytest.mark.parametrize("group", SPELLINGS)
def test_the_dtype_of_a_column_does_not_matter(group):
    first, *others = map(frame, SPELLINGS[group])
    encoder = TableEncoder()
    expected = encoder.fit_transform(first)
    assert np.isfinite(expected).all()
    assert len(np.unique(expected, axis=0)) == len(set(first["value"].dropna())) + 1
    for other in others:
        assert_array_equal(TableEncoder().fit_transform(other), expected)
        if group != "spans":
            assert_array_equal(encoder.transform(other), expected)


@pytest.mark.parametrize("group", SPELLINGS)
def test_a_column_that_is_all_missing_in_one_batch_is_read_as_missing(group):
    table = frame(SPELLINGS[group][0])
    encoder = TableEncoder().fit(table)
    for gap in (None, np.nan, pd.NA, pd.NaT):
        assert_array_equal(encoder.transform(frame([gap])), encoder.transform(table[:1]))


def test_numbers_are_encoded_as_documented():
    x = np.random.default_rng(0).lognormal(size=(101, 11))
    edges = np.sort(x, 0)[::25]
    scaled = (x - edges[2]) / (edges[3] - edges[1])
    ramps = ((x[:, :, None] - edges[:-1].T) / np.diff(edges.T)).clip(0, 1).reshape(101, -1) / 4
    expected = np.c_[scaled / np.sqrt(1 + (scaled / 3) ** 2), ramps - ramps.mean(0)]
    assert_allclose(TableEncoder(n_bins=4).fit_transform(x), expected, atol=1e-14)


@pytest.mark.parametrize("levels", [[1, 2, 30], [0.5, 2.0, 3.25], [True, False, True]])
def test_a_level_is_known_whether_or_not_its_file_made_text_of_it(levels):
    plain = pd.DataFrame({"value": pd.Series(levels * 9, dtype="category")})
    text = pd.DataFrame({"value": [*map(str, levels * 9), "?"]})
    for fitted in (plain, text):
        encoder = TableEncoder().fit(fitted)
        assert_array_equal(encoder.transform(plain), encoder.transform(text[:-1]))


def test_each_kind_of_column_carries_its_signal():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "day": START + pd.to_timedelta(rng.integers(0, 2000, 1500), "D"),
            "city": rng.choice(list("abc"), 1500),
            "code": pd.Categorical(rng.integers(0, 4, 1500)),
            "size": np.where(rng.random(1500) < 0.3, np.nan, rng.random(1500)),
            "amount": [f"{value:.3f}" if value > 0.02 else "?" for value in rng.random(1500)],
            "constant": 7,
            "empty": None,
        }
    )
    y = np.sum(
        [
            table["day"].dt.day_of_week >= 5,
            table["city"] == "b",
            table["code"] == 2,
            table["size"].isna(),
            3 * pd.to_numeric(table["amount"], errors="coerce").fillna(0),
        ],
        axis=0,
    )
    model = MLPRegressor(**QUICK).fit(table[:1200], y[:1200])
    assert model.score(table[1200:], y[1200:]) > 0.97


def test_a_list_of_mixed_rows_is_read_as_a_frame_is():
    rows = [["ab"[step % 2], step / 7] for step in STEPS]
    expected = TableEncoder().fit_transform(pd.DataFrame(rows))
    assert_array_equal(TableEncoder().fit_transform(rows), expected)


@pytest.mark.filterwarnings("ignore:column '(kind|empty)'")
def test_what_training_never_saw_gives_a_middling_prediction():
    x, y = numbers()
    table = pd.DataFrame(x).add_prefix("x").assign(kind=["a", "b"] * 200, flat=1.0, empty=np.nan)
    model = MLPRegressor(**QUICK).fit(table, y)
    moved = table.assign(flat=1e6, empty="text")
    assert_array_equal(model.predict(moved), model.predict(table))
    for unseen in ({"kind": "c"}, {"kind": None}, {"x3": np.nan}):
        assert model.score(table.assign(**unseen), y) > 0.9


def test_many_levels_are_learned_in_few_features():
    rng = np.random.default_rng(0)
    levels, effects = rng.integers(0, 600, 9000), rng.standard_normal(600)
    table = pd.DataFrame({"shop": [f"s{n}" for n in levels], "id": [f"r{n}" for n in range(9000)]})
    y = effects[levels] + 0.3 * rng.standard_normal(9000)
    model = MLPRegressor(**QUICK | {"max_iter": 8}).fit(table[:8000], y[:8000])
    assert model.preprocessor_.n_features_out_ < 100
    assert model.score(table[8000:], y[8000:]) > 0.8


def test_mean_targets_do_not_leak_a_row_its_own_label():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"user": [f"u{n}" for n in rng.integers(0, 500, 2000)]})
    model = MLPClassifier(**QUICK).fit(table, rng.integers(0, 3, 2000))
    assert model.best_validation_score_ < 0.45


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e200, 0), (1, 1.7e9)])
def test_the_scale_and_offset_of_features_and_targets_do_not_matter(scale, offset):
    x, y = numbers()
    expected = MLPRegressor(**QUICK).fit(x, y).predict(x)
    model = MLPRegressor(**QUICK).fit(x * scale + offset, y * scale + offset)
    assert_allclose((model.predict(x * scale + offset) - offset) / scale, expected, atol=0.01)


@pytest.mark.filterwarnings("error")
def test_outliers_do_not_flatten_a_column():
    x, y = numbers()
    dirty = x.copy()
    dirty[:3, 0] = 1.7e308, -1.7e308, 999999
    assert MLPRegressor(**QUICK).fit(dirty, y).score(*numbers(seed=1)) > 0.95


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_is_the_same_as_dense(kind):
    x, y = numbers()
    x[x < 0], x[::9, 2] = 0, np.nan
    expected = MLPRegressor(**QUICK).fit(x, y).predict(x)
    assert_array_equal(MLPRegressor(**QUICK).fit(kind(x), y).predict(kind(x)), expected)


@pytest.mark.parametrize("options", [{}, {"norm": "weight"}, {"hidden_layer_sizes": ()}])
def test_a_matrix_of_few_values_is_the_same_as_dense(options, monkeypatch):
    monkeypatch.setattr(doubles, "_CHUNK_VALUES", 500)
    x = sparse.random_array((300, 700), density=0.02, rng=0).toarray()
    x[:, 5], x[7] = numbers(300)[1] + 9, 0
    options, y = QUICK | {"max_iter": 3, "n_networks": 2} | options, x[:, :3] + x[:, 5:6]
    expected = MLPRegressor(**options).fit(x, y).predict(x)
    stored = sparse.csr_array(x)
    halves = stored.data.repeat(2) / 2, stored.indices.repeat(2), 2 * stored.indptr
    for table in (stored, sparse.csr_array(halves, x.shape)):
        model = MLPRegressor(**options).fit(table, y)
        assert_allclose(model.predict(table), expected, rtol=1e-6)
        for rows in (slice(None), slice(7, 8)):
            assert_allclose(model.predict(table[rows]), model.predict(x[rows]), atol=1e-12)
    assert table.nnz == 2 * stored.nnz


@pytest.mark.parametrize("norm", [None, "batch"])
def test_chunks_train_as_well_as_the_whole(monkeypatch, norm):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 60_000)
    x, y = numbers(3001)
    order = np.argsort(y)
    model = MLPRegressor(**QUICK | {"max_iter": 8}, norm=norm)
    model.fit(sparse.csr_array(x[order]), y[order], sample_weight=np.linspace(1, 2, 3001))
    assert model.n_iter_ == len(model.validation_scores_) == 8
    assert model.score(*numbers(seed=1)) > 0.97


def test_a_sparse_matrix_is_never_dense_all_at_once(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 8 << 20)
    rows, width = 40_000, 5_000
    hot = np.random.default_rng(0).integers(0, width, rows)
    x = sparse.csr_array((np.ones(rows, bool), (np.arange(rows), hot)), (rows, width))
    model = MLPClassifier((8,), n_networks=1, max_iter=1, random_state=0)
    tracemalloc.start()
    try:
        score = model.fit(x, hot % 2).score(x[:4000], hot[:4000] % 2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert score > 0.9
    assert peak < 4 * rows * width / 4


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([[1], [2]]),
        pd.Series([{"a": 1}, "b"]),
        pd.Series([1j, 2]),
        pd.Series([1, np.inf]),
        pl.Series([[1], [2]]),
        pl.Series([{"a": 1}, {"a": 2}]),
    ],
)
def test_a_column_that_cannot_be_used_is_named(column):
    with pytest.raises((TypeError, ValueError), match="column 'value'"):
        MLPRegressor().fit(frame(column), [1, 2])


@pytest.mark.parametrize(("before", "after"), [([1, 2], MOMENTS[1:3]), (MOMENTS[1:3], [1, 2])])
def test_a_column_that_changes_its_kind_is_named(before, after):
    with pytest.raises((TypeError, ValueError), match="column 'value' cannot be used as"):
        TableEncoder().fit(frame(before)).transform(frame(after))


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_infinity_is_located(kind):
    x, y = numbers()
    model = MLPRegressor(**QUICK).fit(x, y)
    x[5, 2] = -np.inf
    for call in (model.predict, lambda x: model.fit(x, y)):
        with pytest.raises(ValueError, match="row 5, column 2"):
            call(kind(x))


def test_a_lazy_frame_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="collect"):
        MLPRegressor().fit(pl.LazyFrame({"a": [1, 2]}), [1, 2])


def test_the_global_output_setting_is_no_trouble():
    table = pd.DataFrame({"shop": [f"s{step % 70}" for step in STEPS]})
    expected = MLPRegressor(**QUICK).fit(table, STEPS).predict(table)
    with sklearn.config_context(transform_output="pandas"):
        assert_array_equal(MLPRegressor(**QUICK).fit(table, STEPS).predict(table), expected)
