"""`partial_fit` and `warm_start` follow the data, and keep what has been learned."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from fastnn.sklearn import MLPClassifier, MLPRegressor
from fastnn.sklearn.features.distribution import Reservoir
from tests.sklearn.tables import QUICK, numbers

ROWS = 6000
STILL = {"learning_rate_init": 1e-30, "linear": False}  # so that only the adjustment shows


def ordered(kind):
    """A table whose first rows say little of the rest, and its target."""
    rng = np.random.default_rng(0)
    step, noise = np.arange(ROWS), rng.standard_normal(ROWS)
    if kind == "trend":
        return pd.DataFrame({"time": 1.7e9 + step, "x": noise}), 1e-3 * step + noise / 2
    if kind == "dates":
        hours = pd.date_range("2020-01-01", periods=ROWS, freq="h")
        return pd.DataFrame({"hour": hours}), np.sin(step / 1500) + (hours.day_of_week > 4)
    if kind == "constant at first":
        x = np.where(step < 500, 0, 1e-5 * noise)
        return pd.DataFrame({"x": x}), 1e-3 * abs(x)
    if kind == "empty at first":
        late = pd.Series(np.where(noise > 0, "up", "down"), dtype=object).where(step >= 500, None)
        amount = pd.Series(1e6 * rng.random(ROWS)).where(step >= 500)
        y = (late == "up") + amount.fillna(0) / 5e5
        return pd.DataFrame({"late": late, "amount": amount}), y.to_numpy()
    levels = step * int(kind.split()[0]) // ROWS
    table = pd.DataFrame({"shop": [f"shop {n:03}" for n in levels], "x": noise})
    return table, rng.standard_normal(300)[levels] + noise / 2


@pytest.mark.filterwarnings("ignore:column 'shop'")
@pytest.mark.parametrize(
    "kind", ["trend", "dates", "constant at first", "empty at first", "20 levels", "300 levels"]
)
def test_it_recovers_from_first_rows_that_are_not_typical(kind):
    (table, y), rng = ordered(kind), np.random.default_rng(1)
    model = MLPRegressor(random_state=0).partial_fit(table[:200], y[:200])
    for _ in range(6):
        for rows in np.split(rng.permutation(ROWS), 6):
            model.partial_fit(table.iloc[rows], y[rows])
    assert model.score(table, y) > 0.98


def test_a_classifier_learns_classes_and_levels_that_come_late():
    table, _ = ordered("20 levels")
    y = np.arange(ROWS) * 20 // ROWS % 3
    model = MLPClassifier((32,), random_state=0).partial_fit(table[:200], y[:200], classes=range(3))
    for _ in range(4):
        model.partial_fit(table, y)
    assert model.score(table, y) > 0.99


def first_and_later():
    """Rows of a mixed table, and then rows with other scales, new levels and the first gaps."""
    x, y = numbers(900)
    table = pd.DataFrame(x).add_prefix("x")
    table["kind"], table["shop"] = np.resize(["a", "b"], 900), [f"s{n % 70}" for n in range(900)]
    later = table[300:].assign(
        x0=100 * x[300:, 0] + 50,
        x1=table["x1"].where(y > 0),
        kind=np.resize(["a", "c", None], 600),
        shop=[f"s{n % 90}" for n in range(600)],
    )
    return table[:300], y[:300], later, 30 * y[300:] + 200


@pytest.mark.filterwarnings("ignore:column")
@pytest.mark.parametrize(
    "options",
    [{}, {"norm": "weight"}, {"norm": "layer"}, {"hidden_layer_sizes": ()}, {"loss": "poisson"}],
    ids=str,
)
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_what_was_learned_stays_when_the_features_grow(device, how, options):
    first, y, later, later_y = first_and_later()
    model = MLPRegressor(**QUICK | {"max_iter": 3} | options, linear=False, device=device)
    getattr(model, how)(first, y + 5)
    before, width = [model.predict(first), model.predict(later)], model.coefs_[0].shape[0]
    steps = model.networks_[0].steps
    model.set_params(**STILL).partial_fit(later, later_y)
    assert_allclose([*model.predict(first), *model.predict(later)], np.hstack(before), rtol=1e-4)
    new = set(model.preprocessor_.get_feature_names_out())
    assert {"x0_scale2", "x1_missing", "kind_c", "kind_missing", "shop_s89"} < new
    assert len(new) == model.coefs_[0].shape[0] > width
    assert model.networks_[0].steps > steps


@pytest.mark.filterwarnings("ignore:column")
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_blend_is_carried_over_and_fades(loss):
    first, y, later, later_y = first_and_later()
    model = MLPRegressor(**QUICK, loss=loss).fit(first[:60], y[:60] + 5)
    blended, plain = model.predict(first[:60]), copy.copy(model).set_params(linear=False)
    plain = plain.predict(first[:60])
    assert abs(blended - plain).max() > 0.01
    model.set_params(learning_rate_init=1e-30).partial_fit(later[:60], later_y[:60])
    assert_allclose(model.predict(first[:60]), (blended + plain) / 2, rtol=2e-3)


def test_a_few_rows_of_a_new_level_do_not_shake_a_good_fit():
    x, y = numbers(3000)
    table, model = (
        pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "kind": "old"}),
        MLPRegressor(random_state=0),
    )
    for _ in range(10):
        model.partial_fit(table, y)
    before = 1 - model.score(table, y)
    model.partial_fit(table[:16].assign(kind="new"), y[:16])
    assert 1 - model.score(table, y) < 2 * before


def test_warm_start_learns_new_levels_and_scales_too():
    table, y = ordered("20 levels")
    model = MLPRegressor(**QUICK | {"max_iter": 5}, warm_start=True).fit(table[:200], y[:200])
    assert model.fit(table, y).score(table, y) > 0.98


def test_more_of_the_same_rows_changes_no_feature():
    x, y = numbers(3000)
    x[:, 2], x[:, 3] = np.exp(2 * x[:, 2]), np.maximum(x[:, 3] - 1, 0)
    model = MLPRegressor((8,), random_state=0).partial_fit(x[:500], y[:500])
    for rows in np.split(np.arange(500, 3000), 25):
        model.partial_fit(sparse.csr_array(x[rows]), y[rows])
    assert model.preprocessor_.n_features_out_ == 4


def test_a_trend_starts_where_all_rows_so_far_end():
    x = np.random.default_rng(0).random((2000, 1))
    model = MLPRegressor(dropout=0, random_state=0).partial_fit(x[:200] / 10, x[:200, 0])
    for _ in range(10):
        model.partial_fit(x, 10 * x[:, 0])
    assert_allclose(model.predict([[0.7], [1.5]]), [7, 15], rtol=0.06)


@pytest.mark.parametrize("batch", [1, 7, 5000])
def test_the_sample_of_a_stream_is_uniform(batch):
    reservoir, steps = Reservoir(), np.arange(5000)
    for rows in np.array_split(np.c_[steps, steps % 2, steps % 7], 5000 // batch):
        reservoir = reservoir.extended(rows)
    assert reservoir.values.shape == (512, 3)
    assert_allclose(reservoir.values.mean(0), [2500, 0.5, 3], rtol=0.1)


def test_memory_is_bounded():
    rng, model, sizes = np.random.default_rng(0), MLPRegressor((4,), random_state=0), []
    for call in range(24):
        table = pd.DataFrame({"x": rng.random(2000), "id": rng.integers(10**12, size=2000)})
        model.partial_fit(table.assign(id="row " + table["id"].astype(str)), table["x"])
        sizes += [len(pickle.dumps(model))] if call in (7, 23) else []
    assert sizes[1] < 1.05 * sizes[0]
    assert model.preprocessor_.n_features_out_ < 5


def test_more_passes_over_the_same_rows_make_no_features_of_identifiers():
    x, y = numbers()
    table = pd.DataFrame({"x": x[:, 0], "id": [f"row {n}" for n in range(400)]})
    model = MLPRegressor((4,), random_state=0)
    for _ in range(5):
        model.partial_fit(table, y)
    assert model.preprocessor_.get_feature_names_out().tolist() == ["x", "id_other", "id_mean1"]


def test_an_absurd_target_is_brought_in_but_a_stream_that_has_moved_is_followed():
    x, y = numbers(1000)
    model = MLPRegressor((32,), random_state=0)
    for _ in range(10):
        model.partial_fit(x, y)
    for _ in range(5):
        with pytest.warns(UserWarning, match=r"y has 1e\+09"):
            model.partial_fit(x[:50], np.r_[1e9, y[1:50]])
    assert model.score(x, y) > 0.9
    with pytest.warns(UserWarning, match="y has") as warned:
        for row in range(100):
            model.partial_fit(x[row : row + 1], y[row : row + 1] + 1000)
    assert len(warned) <= 3


def test_a_call_that_fails_changes_nothing():
    first, y, later, later_y = first_and_later()
    model = MLPRegressor(**QUICK | {"max_iter": 2}).fit(first, y)
    before = model.predict(first)
    with pytest.raises(ValueError, match="infinity"):
        model.partial_fit(later.assign(x3=np.inf), later_y)
    assert_array_equal(model.predict(first), before)
