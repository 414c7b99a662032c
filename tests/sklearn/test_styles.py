"""The default mix of styles, the solvers, and what comes beside a prediction."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import mean_tweedie_deviance

import fastnn
from fastnn import plot
from fastnn.cpu.runtime import team
from fastnn.sklearn import MLPClassifier, MLPRegressor, parameters, styles
from fastnn.sklearn.targets import Numbers
from fastnn.sklearn.training import running, weighing
from tests.sklearn.tables import QUICK, classes, numbers


@pytest.fixture
def runs(monkeypatch):
    """Collects each network's training."""
    seen, train = [], running.train
    monkeypatch.setattr(running, "train", lambda own, *a: (seen.extend(own), train(own, *a))[1])
    return seen


def test_the_mix_finds_a_few_columns_among_many():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 40))
    y = x[:, 0] * x[:, 1] + abs(x[:, 2]) + 0.2 * rng.standard_normal(2000)
    mixed, plain = (
        MLPRegressor(n_networks=n, random_state=0).fit(x[:1000], y[:1000]) for n in (6, 2)
    )
    assert 1 - mixed.score(x[1000:], y[1000:]) < 0.5 * (1 - plain.score(x[1000:], y[1000:]))
    assert mixed.network_weights_.sum() == pytest.approx(1)
    assert set(mixed.feature_importances_.argsort()[-3:]) == {0, 1, 2}


def test_the_weights_are_those_of_the_best_mix():
    rng, target = np.random.default_rng(0), Numbers(1, "squared_error", 0.5)
    y = rng.standard_normal((20_000, 1))
    outputs = y + rng.standard_normal((3, 20_000, 1)) * np.array([1, 2, 50])[:, None, None]
    shares = weighing.shares(target, weighing.HeldOut(outputs, y, np.ones(20_000)))
    assert_allclose(shares, [0.8, 0.2, 0], atol=0.01)


@pytest.mark.parametrize(
    ("options", "rows", "features", "expected"),
    [
        ({}, 3999, 4096, (3, 15)),
        ({}, 4000, 9, (3, 12)),
        ({}, 7999, 9, (3, 12)),
        ({}, 8000, 9, (3, 9)),
        ({}, 29_999, 9, (3, 9)),
        ({}, 30_000, 9, (3, 6)),
        ({}, 1000, 4097, (1, 5)),
        ({"n_networks": 5}, 1000, 9, (1, 5)),
        ({"n_networks": 7}, 1000, 9, (3, 7)),
        ({"solver": "sgd"}, 1000, 9, (1, 5)),
    ],
)
def test_which_tables_get_the_mix(options, rows, features, expected):
    mix, count = parameters.lineup(MLPRegressor(**options), rows, features, True)
    assert (len(mix), count) == expected


def test_a_parameter_that_is_set_holds_for_every_network(runs):
    options = {"dropout": 0.3, "batch_size": 33, "learning_rate_init": 0.003, "alpha": 0.33}
    model = MLPRegressor((9,), n_networks=7, max_iter=2, **options).fit(*numbers())
    for run, network in zip(runs, model.networks_, strict=True):
        epochs, batch_size, optimizer, *_ = run.recipe
        assert (epochs, batch_size, type(optimizer)) == (2, 33, fastnn.Adam)
        assert (optimizer.lr.lr, optimizer.weight_decay) == (0.003, pytest.approx(0.01))
        assert network.layers[2:] == (fastnn.Dropout(0.3), fastnn.Linear(9, 1))
    assert runs[0].fold is runs[2].fold is not runs[3].fold


def test_a_style_that_diverges_is_left_out(monkeypatch):
    first, *others = styles.mixed(400)
    monkeypatch.setattr(styles, "mixed", lambda _: [first._replace(rate=1e30), *others])
    model = MLPRegressor(n_networks=6, max_iter=9, random_state=0).fit(*numbers())
    assert len(model.networks_) == 4 and model.score(*numbers(seed=1)) > 0.9
    assert model.set_params(warm_start=True).fit(*numbers()).score(*numbers(seed=1)) > 0.9


def test_n_jobs_limits_the_threads_and_there_is_one_bar(monkeypatch, capsys):
    seen, own = [], team.own_threads
    monkeypatch.setattr(team, "own_threads", lambda count: (seen.append(count), own(count))[1])
    options = {"n_networks": 6, "max_iter": 2, "random_state": 0}
    one = MLPClassifier(**options, n_jobs=1, verbose=True).fit(*classes())
    shown = capsys.readouterr()
    assert shown.err.count("\n") == 1 and "100%" in shown.err and not shown.out
    many = MLPClassifier(**options, n_jobs=12, verbose=2).fit(*classes())
    assert capsys.readouterr().out.count("Iteration") == 2
    assert seen == [1] * 6 + [2] * 6
    assert_allclose(one.predict_proba(classes()[0]), many.predict_proba(classes()[0]), atol=1e-3)


def test_lbfgs_has_scikit_learns_minimum():
    x, y = classes()
    shared = {"hidden_layer_sizes": (), "solver": "lbfgs", "alpha": 30, "max_iter": 500}
    ours = MLPClassifier(**shared, precision="float64").fit(x, y)
    features = ours.preprocessor_.transform(x)
    theirs = neural_network.MLPClassifier(**shared, tol=1e-9, random_state=0).fit(features, y)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(features), atol=1e-3)
    assert len(ours.networks_) == 1 and not hasattr(ours, "partial_fit")


def test_an_adaptive_rate_stops_when_scikit_learns_does():
    shared = {"solver": "sgd", "learning_rate": "adaptive", "learning_rate_init": 0.01, "tol": 10}
    shared |= {"hidden_layer_sizes": 4, "early_stopping": False, "n_iter_no_change": 2}
    ours, theirs = (
        k(**shared).fit(*numbers()) for k in (MLPRegressor, neural_network.MLPRegressor)
    )
    assert ours.n_iter_ == theirs.n_iter_ < 200


@pytest.mark.parametrize(("max_iter", "warns"), [(3, True), (150, False), ("auto", False)])
def test_a_limit_that_cuts_training_short_is_told(max_iter, warns):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        MLPRegressor(**QUICK | {"max_iter": max_iter}).fit(*numbers())
    assert [each.category for each in caught] == [ConvergenceWarning] * warns


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, sparse.csr_array])
def test_float32_comes_out_for_float32_unless_it_would_blur_the_targets(form):
    x, y = numbers()
    single, double, options = form(x.astype(np.float32)), form(x), QUICK | {"max_iter": 1}
    model = MLPRegressor(**options).fit(single, y)
    assert (model.predict(single).dtype, model.predict(double).dtype) == (np.float32, np.float64)
    assert model.fit(single, y + 1.7e9).predict(single).dtype == np.float64
    assert MLPClassifier(**options).fit(single, y > 1).predict_proba(single).dtype == np.float32


def test_intervals_cover_their_share_and_follow_the_noise():
    x, _ = numbers(9000)
    y = np.exp(x[:, 0] / 2) * (1 + 0.2 * np.random.default_rng(1).standard_normal(9000))
    model = MLPRegressor(**QUICK | {"n_networks": 5, "max_iter": 9}).fit(x[:4000], y[:4000])
    x, y = x[4000:], y[4000:]
    for coverage in (0.5, 0.9):
        low, high = model.predict_interval(x, coverage).T
        for rows in (x[:, 0] < -0.5, x[:, 0] > 0.5):
            assert np.mean(((low < y) & (y < high))[rows]) == pytest.approx(coverage, abs=0.06)
    with pytest.warns(UserWarning, match="may cover less"):
        model.predict_interval(x, 0.9999)
    with pytest.raises(ValueError, match="coverage"):
        model.predict_interval(x, 90)
    with pytest.raises(ValueError, match="held-out rows"):
        model.partial_fit(x[:9], y[:9]).predict_interval(x)
    several = MLPRegressor(**QUICK | {"max_iter": 1}).fit(
        x, np.c_[y, -y], X_val=x, y_val=np.c_[y, -y]
    )
    assert several.predict_interval(x[:7]).shape == (7, 2, 2)


def test_several_quantiles_cover_their_shares_and_never_cross():
    x, y = numbers(4000)
    y += np.random.default_rng(1).standard_normal(4000)
    model = MLPRegressor(**QUICK, loss="quantile", quantile=[0.9, 0.1, 0.5]).fit(x[:2000], y[:2000])
    assert_allclose((y[2000:, None] < model.predict(x[2000:])).mean(0), [0.9, 0.1, 0.5], atol=0.04)
    assert (np.diff(model.predict(30 * x)[:, [1, 2, 0]]) >= 0).all()
    assert 0.25 < model.score(x[2000:], y[2000:]) < 0.45
    with pytest.raises(ValueError, match="y of 1 column"):
        model.fit(x, np.c_[y, y])


@pytest.mark.parametrize(("loss", "power"), [(fastnn.Gamma(), 2), (fastnn.Tweedie(1.3), 1.3)])
def test_a_loss_is_half_its_deviance_but_for_a_constant(loss, power, device):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((50, 1)), rng.exponential(size=50)
    model = fastnn.mlp([1, 1], seed=0, precision="float64", device=device)

    def expected(weight, bias):
        return mean_tweedie_deviance(y, np.exp(weight * x[:, 0] + bias), power=power) / 2

    start, steps = model.vector(), 1e-6 * np.eye(2)
    value, gradient = model.loss_and_gradient(x, y, loss=loss)
    slopes = [(expected(*start + step) - expected(*start - step)) / 2e-6 for step in steps]
    assert_allclose(gradient, slopes, 1e-6)
    model.load_vector(start + 1)
    change = model.evaluate(x, y, loss=loss) - value
    assert change == pytest.approx(expected(*start + 1) - expected(*start))


@pytest.mark.parametrize("loss", ["tweedie", "gamma"])
def test_amounts_are_predicted_by_their_mean(loss):
    rng, (x, _) = np.random.default_rng(1), numbers(3000)
    means = 1000 * np.exp(x[:, 0] / 2)
    shapes = 4 * rng.poisson(means / 300) if loss == "tweedie" else np.full(3000, 9)
    y = rng.gamma(shapes, 75 if loss == "tweedie" else means / 9)
    model = MLPRegressor(**QUICK, loss=loss).fit(x, y)
    assert np.median(abs(model.predict(x) / means - 1)) < 0.08
    assert model.predict_interval(x, 0.99).min() >= 0
    with pytest.raises(ValueError, match=f"loss='{loss}' needs y"):
        model.fit(x, y - y.min() - (loss == "tweedie"))


@pytest.mark.parametrize("rows", [60, 900])
def test_importances_go_by_the_tables_own_columns(rows):
    x, _ = numbers(rows)
    table = pd.DataFrame({"noise": x[:, 0], "city": np.where(x[:, 1] > 0, "a", "b")})
    table = table.assign(day=pd.to_datetime(19000 + 300 * x[:, 2], unit="D"), same=1, size=x[:, 3])
    model = MLPRegressor(**QUICK).fit(table, 6 * (x[:, 1] > 0) + 2 * x[:, 2] + x[:, 3])
    shares = model.feature_importances_
    assert_array_equal(shares.argsort(), [3, 0, 4, 2, 1])
    assert shares.sum() == pytest.approx(1) and shares[3] == 0
    (axes,) = plot.importances(model, top=2).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["city", "day"]
    assert not hasattr(MLPRegressor().partial_fit(table, x[:, 0]), "feature_importances_")
