"""Values beyond the training range, and absurd ones."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

from fastnn.sklearn import MLPClassifier, MLPRegressor
from fastnn.sklearn.targets import absurd
from tests.sklearn.tables import QUICK, numbers

X = np.random.default_rng(0).random((500, 2))


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (30, {}),
        (500, QUICK),
        (500, QUICK | {"early_stopping": False, "activation": "tanh"}),
        (500, QUICK | {"loss": "absolute_error", "norm": "batch"}),
    ],
)
def test_a_straight_line_stays_straight(device, rows, options):
    model = MLPRegressor(**{"random_state": 0} | options, device=device)
    model.fit(X[:rows], 10 * X[:rows, 0])
    assert_allclose(model.predict([[1.5, 0.5], [-0.5, 0.5], [0.5, 1.5]]), [15, -5, 5], atol=1)


def test_each_side_and_each_category_has_its_own_slope():
    table = pd.DataFrame({"x": 2 * X[:, 0] - 1, "kind": np.where(X[:, 1] < 0.5, "up", "down")})
    y = np.where(table["kind"] == "up", abs(table["x"]), -np.maximum(table["x"], 0))
    model = MLPRegressor(**QUICK | {"max_iter": 60}).fit(table, y)
    asked = pd.DataFrame({"x": [2, -2, 2, -2], "kind": ["up", "up", "down", "down"]})
    assert_allclose(model.predict(asked), [2, 2, -2, 0], atol=0.25)


def test_a_trend_in_dates_carries_on():
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=1500)})
    y = np.arange(1500) / 100 + (days["day"].dt.day_of_week > 4)
    model = MLPRegressor(random_state=0).fit(days[:1100], y[:1100])
    assert abs(model.predict(days[1100:]) - y[1100:]).mean() < 0.5


def test_rates_and_odds_carry_on():
    rng, x = np.random.default_rng(1), np.linspace(0, 1, 3000)[:, None]
    counts = MLPRegressor(**QUICK, loss="poisson").fit(x, rng.poisson(50 * np.exp(x[:, 0])))
    assert counts.predict([[1.5]])[0] == pytest.approx(50 * np.exp(1.5), rel=0.1)
    assert counts.predict([[1e30]])[0] < 1e4
    chances = MLPClassifier(**QUICK).fit(x, rng.random(3000) < special.expit(3 * x[:, 0] - 3))
    assert 0.85 < chances.predict_proba([[2]])[0, 1] < chances.predict_proba([[1e30]])[0, 1] < 1


@pytest.mark.filterwarnings("error")
def test_predictions_are_continuous_at_the_edge_and_level_off_far_beyond_it():
    model = MLPRegressor(**QUICK).fit(X, 10 * X[:, 0])
    values = [X[:, 0].max(), X[:, 0].max() + 1e-9, 1e3, 1e30, 1.7e308, -1.7e308]
    edge, beyond, *far, other_way = model.predict([[value, 0.5] for value in values])
    assert beyond == pytest.approx(edge, abs=1e-7)
    assert_allclose(far, 60, atol=3)
    assert other_way == pytest.approx(-50, abs=3)
    assert model.set_params(linear=False).predict([[1e30, 0.5]])[0] < 20


def test_a_slope_that_rests_on_a_few_noisy_rows_does_not_go_far():
    rng = np.random.default_rng(0)
    x, y = np.c_[rng.lognormal(size=25), X[:25, 0]], X[:25, 0] + rng.normal(0, 0.3, 25)
    y[x[:, 0].argmax()] += 1
    assert abs(MLPRegressor(random_state=0).fit(x, y).predict([[1e3, 0.5]])[0]) < 3


@pytest.mark.parametrize("kind", [np.array, sparse.csr_array])
def test_a_row_beyond_the_range_does_not_depend_on_the_others(kind):
    x = np.c_[X + 1, np.maximum(X - 0.95, 0).repeat(20, 1)]
    model = MLPRegressor(**QUICK | {"max_iter": 5}, n_bins=0).fit(kind(x), X.sum(1))
    asked = x[:9].copy()
    asked[[0, 1, 2, 2], [0, 1, 0, 1]] = 3, 0, -1, np.nan
    alone = [model.predict(row[None])[0] for row in asked]
    for rows in (4, 9):
        assert_allclose(model.predict(kind(asked[:rows])), alone[:rows], rtol=1e-9)


@pytest.mark.parametrize("rows", [40, 500])
def test_an_absurd_training_value_neither_stretches_the_range_nor_follows_the_trend(rows):
    x, y = X[:rows].copy(), 10 * X[:rows, 0]
    x[np.argmax(y), 0] = 1e9
    model = MLPRegressor(random_state=0).fit(x, y)
    assert_allclose(model.predict([[0.5, 0.5], [1.5, 0.5], [1e9, 0.5]]), [5, 15, 10], atol=1.5)


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
@pytest.mark.parametrize("values", [[1e9], [-1e300], [999, -999, 99999]])
def test_absurd_targets_do_not_wreck_a_fit(values, loss):
    x, y = numbers()
    y[: len(values)] = values
    with pytest.warns(UserWarning, match="far beyond all other values"):
        model = MLPRegressor(**QUICK, loss=loss).fit(x, y)
    assert model.score(*numbers(seed=1)) > 0.93


def test_long_tails_and_small_groups_are_not_absurd():
    rng, none = np.random.default_rng(0), np.empty(0)
    group, claims = np.r_[rng.random(996), [1e3] * 4], np.r_[np.zeros(997), 1, 2, 50]
    for y in (rng.lognormal(0, 2, 5000), group, claims, np.eye(99)[0], np.array([1, 2, 1e9])):
        assert_array_equal(absurd.tamed(y, none), y)


def test_a_target_becomes_absurd_with_no_jump():
    rest, values = np.linspace(0, 1, 100), np.geomspace(1, 1e4, 400)
    tamed = np.array([absurd.tamed(np.array([value]), rest)[0] for value in values])
    assert abs(np.diff(np.log(tamed))).max() <= np.log(values[1]) * 1.001
    assert tamed.max() < 5 and tamed[-1] < 1.01
