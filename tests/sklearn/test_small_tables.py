"""Few rows, many columns, and classes with hardly a row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import log_loss, root_mean_squared_error

from fastnn.sklearn import MLPClassifier, MLPRegressor
from fastnn.sklearn.linear import ridge
from fastnn.sklearn.training import rows as training
from tests.sklearn.tables import QUICK, numbers


def noisy_classes(rows, seed, signal=1.0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, 7))
    return x, rng.random(rows) < special.expit(signal * (x[:, 0] + x[:, 1] / 2) - 0.7)


def against_the_shares(rows, seed, signal):
    (x, y), (x_new, y_new) = noisy_classes(rows, seed, signal), noisy_classes(2000, 99, signal)
    ours = MLPClassifier(random_state=seed).fit(x, y).predict_proba(x_new)
    return log_loss(y_new, ours) / log_loss(y_new, np.full(2000, y.mean()))


@pytest.mark.parametrize("rows", [20, 40, 79, 80])
def test_a_weak_signal_gives_no_worse_than_the_class_shares(rows):
    assert np.mean([against_the_shares(rows, seed, 1.0) for seed in range(3)]) < 1


@pytest.mark.parametrize("rows", [20, 79, 200])
def test_no_signal_gives_about_the_shares_or_the_mean(rows):
    assert np.median([against_the_shares(rows, seed, 0.0) for seed in range(3)]) < 1.01
    (x, _), y = numbers(rows), np.random.default_rng(1).standard_normal(rows)
    predictions = MLPRegressor(random_state=0).fit(x, y).predict(numbers(seed=2)[0])
    assert np.mean(np.square(predictions - y.mean())) < 0.04


@pytest.mark.parametrize("loss", ["absolute_error", "huber", "quantile", "poisson"])
def test_every_loss_learns_a_signal_from_few_rows_and_ignores_noise(loss):
    rng, (x, _), (x_new, _) = np.random.default_rng(0), numbers(40), numbers(seed=1)
    model = MLPRegressor((32,), loss=loss, quantile=0.7, random_state=0)
    noise, y = rng.poisson(20, 40), 20 * np.exp(x[:, 0] / 4)
    assert model.fit(x, noise).predict(x_new).std() < 0.2 * noise.std()
    if loss != "poisson":
        y[:4] = 1e4
    assert model.fit(x, y).score(x_new, 20 * np.exp(x_new[:, 0] / 4)) > 0.7


def test_a_small_table_with_a_curved_signal_is_still_learned():
    x, y = numbers(60)
    assert MLPRegressor(random_state=0).fit(x, y).score(*numbers(seed=1)) > 0.9


def test_a_wide_table_of_classes_is_near_a_linear_model():
    rng, y = np.random.default_rng(0), np.arange(456) % 8
    x = 0.25 * rng.standard_normal((8, 2000))[y] + rng.standard_normal((456, 2000))
    x += rng.standard_normal((456, 5)) @ rng.standard_normal((5, 2000)) / 3
    ours, theirs = (
        log_loss(y[56:], model.fit(x[:56], y[:56]).predict_proba(x[56:]))
        for model in (MLPClassifier((32,), random_state=0), LogisticRegression())
    )
    assert ours < 1.1 * theirs < np.log(8)


def test_a_wide_table_of_nearly_equal_columns_is_near_a_ridge_regression():
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 150)
    amounts = rng.standard_normal((250, 6))
    peaks = np.exp(-np.square(grid - np.linspace(0, 1, 6)[:, None]) / 0.02)
    x = 30 * rng.standard_normal((250, 1)) + amounts @ peaks + rng.normal(0, 0.1, (250, 150))
    y = amounts[:, 2] - amounts[:, 3] + rng.normal(0, 0.1, 250)
    ours, theirs = (
        root_mean_squared_error(y[50:], model.fit(x[:50], y[:50]).predict(x[50:]))
        for model in (MLPRegressor((32,), random_state=0), RidgeCV(np.logspace(-3, 3, 13)))
    )
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("columns", [3, 40])
def test_the_ridge_path_leaves_each_row_out(columns):
    rng = np.random.default_rng(0)
    x, y, weight = rng.random((12, columns)), rng.random((12, 2)), rng.uniform(0.5, 1.5, 12)
    weight /= weight.mean()
    x, y = x - np.average(x, 0, weight), y - np.average(y, 0, weight)
    path, choice = ridge._Path(x, y, weight), 10
    penalty = ridge._PENALTIES[choice] * np.average(np.square(x), 0, weight).sum()
    others = RidgeCV([penalty]).fit(x[1:], y[1:], weight[1:])
    expected = others.predict(x[:1])[0] - np.average(y[1:], 0, weight[1:])
    assert_allclose(path.left_out[choice, 0], expected)
    assert_allclose(path.weights(np.eye(17)[choice]).T, RidgeCV([penalty]).fit(x, y, weight).coef_)


def test_the_blend_fades_with_the_rows_and_can_be_turned_off():
    x, y = numbers()

    def effect(rows, **options):
        model = MLPRegressor(**QUICK | {"max_iter": 2}, **options).fit(x[:rows], y[:rows])
        outputs = model.networks_[0].predict(model.preprocessor_.transform(x[:rows]))[:, 0]
        return abs(model.predict(x[:rows]) - outputs * y[:rows].std() - y[:rows].mean()).mean()

    assert effect(140) > effect(220) > 10 * effect(279) > 1e-4 > effect(281)
    assert effect(140, linear=False) < 1e-6


@pytest.mark.parametrize(("columns", "rare"), [(2, 1), (30, 1), (4, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_that_lies_apart_is_learned(seed, columns, rare):
    x = np.random.default_rng(seed).standard_normal((200, columns))
    x[:rare] += 8
    y = ["b"] * rare + ["a"] * (200 - rare)
    chances = MLPClassifier(random_state=seed).fit(x, y).predict_proba(x)[:, 1]
    assert chances[:rare].min() > 0.5 > chances[rare:].max()


@pytest.mark.parametrize("fraction", [0.05, 0.2, 0.9])
def test_each_class_is_trained_and_validated_on(fraction):
    strata = np.repeat(np.arange(4), [1, 2, 7, 30])
    masks = training.held_out(strata, fraction, seed=0, count=5)
    for mask in masks:
        rows, _ = training.validation_rows(strata, mask, None)
        assert set(strata[~mask]) == set(strata[rows]) == {0, 1, 2, 3}
    if fraction == 0.2:
        assert masks.sum(0).tolist() == [0] + [1] * 39


@pytest.mark.parametrize("rows", [2, 9, 10, 11])
@pytest.mark.parametrize("fraction", ["auto", 0.1])
def test_a_handful_of_rows_is_learned(rows, fraction):
    x, y = np.arange(rows)[:, None], np.arange(rows) >= rows / 2
    model = MLPClassifier(validation_fraction=fraction, random_state=0).fit(x, y)
    assert model.predict(x[[0, -1]]).tolist() == [False, True]
