"""Targets, training options, and life inside scikit-learn."""

import copy
import enum
import pickle

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special
from sklearn import neural_network
from sklearn.decomposition import PCA
from sklearn.metrics import recall_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import fastnn
from fastnn.sklearn import MLPClassifier, MLPRegressor
from fastnn.sklearn.training import rows as training
from tests.helpers import run_python
from tests.sklearn.tables import QUICK, classes, numbers

Color = enum.Enum("Color", "RED GREEN BLUE")


@pytest.mark.parametrize("precision", ["float32", "float64", "bfloat16"])
def test_it_learns_and_a_row_does_not_depend_on_its_batch(device, precision):
    x, y = classes()
    model = MLPClassifier(**QUICK | {"n_networks": 2}, device=device, precision=precision).fit(x, y)
    assert model.score(*classes(seed=1)) > 0.9
    assert {(n.device[:3], n.precision) for n in model.networks_} == {(device[:3], precision)}
    assert_allclose(model.predict_proba(x[:1]), model.predict_proba(x)[:1], rtol=1e-11)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["cat", "dog", "eel"]),
        np.array([-7, 10**12, 3]),
        np.array([True, False, False]),
        np.array(["2020-01-01", "2021-01-01", "2019-01-01"], "datetime64[D]"),
        np.array(["one", 2, 3.0], object),
        np.array(list(Color)),
    ],
)
def test_labels_of_any_type_work_with_early_stopping(labels):
    x, y = classes()
    model = MLPClassifier(**QUICK, early_stopping=True).fit(x, labels[y])
    assert model.predict(x).dtype == labels.dtype
    assert np.mean(model.predict(x) == labels[y]) > 0.9
    assert_array_equal(model.classes_[model.predict_proba(x).argmax(1)], model.predict(x))


@pytest.mark.parametrize("kind", [list, pd.Series, pd.Categorical, pd.DataFrame, pl.Series])
def test_labels_come_in_any_container(kind):
    x, y = classes()
    y = np.array(["c", "b", "a"])[y]
    expected = MLPClassifier(**QUICK).fit(x, y).predict(x)
    assert_array_equal(MLPClassifier(**QUICK).fit(x, kind(y.tolist())).predict(x), expected)


def test_a_class_of_one_row_is_always_trained_on():
    strata = np.r_[np.zeros(150, int), np.ones(50, int), 2]
    masks = np.array(training.held_out(strata, 0.1, seed=0, count=5))
    assert masks.sum(0).max() == 1
    for mask in masks:
        assert_allclose(np.bincount(strata, mask), [15, 5, 0], atol=1)
    assert not masks[:, -1].any()


@pytest.mark.parametrize("kind", [np.array, pd.DataFrame, sparse.csr_array])
def test_multi_label(kind):
    x, _ = numbers()
    y = np.c_[x[:, :2] > 0, np.zeros(400)].astype(int)
    model = MLPClassifier(**QUICK).fit(x, kind(y))
    assert model.score(x, y) > 0.9
    assert model.predict_proba(x).shape == y.shape
    assert model.classes_.tolist() == [0, 1, 2]


def test_several_columns_of_classes():
    x, y = classes()
    y = np.c_[np.array(["a", "b", "c"])[y], np.where(x[:, 3] > 0, "up", "down")]
    model = MLPClassifier(**QUICK).fit(x, y)
    assert np.mean(model.predict(x) == y) > 0.9
    assert [labels.tolist() for labels in model.classes_] == [["a", "b", "c"], ["down", "up"]]
    assert_allclose([part.sum(1) for part in model.predict_proba(x)], 1)


def test_each_target_column_has_its_own_scale():
    x, y = numbers()
    y = np.c_[1e9 + y, 1e-6 * x[:, 2], np.full(400, 5.5)]
    model = MLPRegressor(**QUICK).fit(x, y)
    assert model.score(x, y) > 0.95
    assert_array_equal(model.predict(x)[:, 2], 5.5)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_wild_targets(loss):
    x, y = numbers()
    y[::40] = 1e4
    assert MLPRegressor(**QUICK, loss=loss).fit(x, y).score(*numbers(seed=1)) > 0.9


def test_a_quantile_covers_its_share():
    x, y = numbers(3000)
    y += np.random.default_rng(1).standard_normal(3000)
    model = MLPRegressor(**QUICK, loss="quantile", quantile=0.9).fit(x[:2000], y[:2000])
    assert np.mean(y[2000:] < model.predict(x[2000:])) == pytest.approx(0.9, abs=0.04)


def test_poisson_predicts_rates():
    x, _ = numbers(1000)
    rates = 1000 * np.exp(x[:, 0] / 2)
    model = MLPRegressor(**QUICK, loss="poisson").fit(x, np.random.default_rng(1).poisson(rates))
    assert np.median(abs(model.predict(x) / rates - 1)) < 0.05


def test_weights_shift_the_prediction_by_their_ratio():
    x, y = np.zeros((400, 1)), np.arange(400) % 2
    by_class = MLPClassifier(**QUICK, class_weight={1: 3}).fit(x, y)
    by_row = MLPRegressor(**QUICK).fit(x, y, sample_weight=1 + 2 * y)
    assert by_class.predict_proba(x)[0, 1] == pytest.approx(0.75, abs=0.03)
    assert by_row.predict(x)[0] == pytest.approx(0.75, abs=0.03)


def test_balanced_weights_find_the_rare_class():
    x, y = numbers(1000)
    y = y + np.random.default_rng(1).standard_normal(1000) > 3
    plain, balanced = (MLPClassifier(**QUICK, class_weight=w).fit(x, y) for w in (None, "balanced"))
    assert recall_score(y, balanced.predict(x)) > recall_score(y, plain.predict(x)) + 0.3


def test_a_row_of_weight_zero_is_as_if_it_were_not_there():
    x, y = numbers()
    table = pd.DataFrame(x).add_prefix("x").assign(kind=["a"] * 150 + ["b"] * 150 + ["c"] * 100)
    expected = MLPRegressor(**QUICK).fit(table[:300], y[:300], np.ones(300)).predict(table)
    y[300:] = 1e9
    model = MLPRegressor(**QUICK).fit(table, y, np.arange(400) < 300)
    assert_array_equal(model.predict(table), expected)


def test_the_users_validation_set_chooses_the_epoch():
    (x, y), (x_val, y_val) = numbers(), numbers(seed=1)
    model = MLPRegressor(**QUICK, n_iter_no_change=2).fit(x, y, X_val=x_val, y_val=-y_val)
    assert model.n_iter_ == np.argmax(model.validation_scores_) + 4 < 30
    assert model.t_ == 400 * model.n_iter_
    assert model.score(x_val, -y_val) == pytest.approx(model.best_validation_score_, abs=1e-5)


def test_tol_stops_it_as_in_scikit_learn():
    x, y = numbers()
    options = QUICK | {"early_stopping": False}
    assert MLPRegressor(**options).fit(x, y).n_iter_ == 30
    for stopping in ({"tol": 10.0}, {"tol": 10.0, "n_iter_no_change": 3}):
        theirs = neural_network.MLPRegressor(**stopping).fit(x, y)
        assert MLPRegressor(**options, **stopping).fit(x, y).n_iter_ == theirs.n_iter_ < 30


@pytest.mark.parametrize("norm", [None, "batch", "layer", "weight"])
def test_warm_start_trains_on(norm):
    x, y = numbers()
    model = MLPRegressor(**QUICK | {"max_iter": 4}, warm_start=True, norm=norm)
    first = model.fit(x, y).score(x, y)
    assert model.fit(x, y).score(x, y) > first
    assert (model.n_iter_, len(model.loss_curve_)) == (4, 8)
    for name in ("n_networks", "hidden_layer_sizes"):
        with pytest.raises(ValueError, match=f"{name} changed"):
            model.set_params(**{name: 5}).fit(x, y)


@pytest.mark.parametrize("norm", [None, "batch"])
def test_partial_fit_trains_on_after_fit(norm):
    x, y = numbers()
    model = MLPRegressor(**QUICK | {"max_iter": 2}, norm=norm).fit(x, y)
    first = model.score(x, y)
    for _ in range(10):
        model.partial_fit(x, y)
    assert 1 - model.partial_fit(x[:1], y[:1]).score(x, y) < 0.8 * (1 - first)
    assert len(model.loss_curve_) == 13


@pytest.mark.parametrize("form", ["frame", "array", "sparse"])
def test_partial_fit_learns_scales_and_levels_that_its_first_row_cannot_show(form):
    x, y = numbers(900)
    kind = (x[:, 2] > 0).astype(int)
    x, y = np.c_[1e-4 * x[:, 0], 1.7e9 + x[:, 1], kind], 1e6 * (y + 2 * kind)
    table = pd.DataFrame(x, columns=list("abc")).assign(c=pd.Categorical(kind))
    table = {"frame": table, "array": x, "sparse": sparse.csr_array(x)}[form]
    model = MLPRegressor(random_state=0)
    for row in range(600):
        model.partial_fit(table[row : row + 1], y[row : row + 1])
    assert model.score(table[600:], y[600:]) > 0.9
    assert len(model.loss_curve_) == model.t_ == 600


def test_partial_fit_learns_one_row_at_a_time():
    x, y = classes(600)
    model = MLPClassifier(random_state=0)
    for row in range(600):
        model.partial_fit(x[row : row + 1], y[row : row + 1], classes=[0, 1, 2])
    assert model.score(*classes(seed=1)) > 0.8
    for bad in ({"y": [5]}, {"y": [0], "classes": {0, 1}}, {"y": [0], "classes": []}):
        with pytest.raises(ValueError, match="classes"):
            model.partial_fit(x[:1], **bad)
    with pytest.raises(ValueError, match="classes must be passed"):
        MLPClassifier().partial_fit(x, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"solver": "adam", "activation": "logistic", "beta_1": 0.8},
        {"solver": "sgd", "activation": "identity", "nesterovs_momentum": False, "momentum": 0},
        {"solver": "sgd", "activation": "tanh", "learning_rate": "invscaling", "momentum": 0},
        {"solver": "sgd", "activation": "relu"},
    ],
)
def test_shared_parameters_mean_what_they_do_in_scikit_learn(options):
    x, y = classes()
    shared = {"hidden_layer_sizes": 8, "alpha": 0.5, "batch_size": 50, "learning_rate_init": 0.01}
    shared |= {"shuffle": False, "early_stopping": False, "beta_2": 0.99, "epsilon": 1e-20}
    shared |= {"learning_rate": "constant", "warm_start": True, "max_iter": 1} | options
    ours = MLPClassifier(**shared, dropout=0, precision="float64").fit(x, y)
    features = ours.preprocessor_.transform(x)
    theirs = neural_network.MLPClassifier(**shared).fit(features, y)
    theirs.coefs_, theirs.intercepts_, theirs.t_ = ours.coefs_, ours.intercepts_, 0
    ours.t_ = 0
    ours.set_params(max_iter=3).fit(x, y)
    theirs.set_params(max_iter=3).fit(features, y)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(features), atol=1e-9)
    for name in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_"):
        assert getattr(ours, name) == getattr(theirs, name)


def test_every_parameter_of_scikit_learn_is_taken():
    assert neural_network.MLPClassifier().get_params().keys() < MLPClassifier().get_params().keys()
    assert neural_network.MLPRegressor().get_params().keys() < MLPRegressor().get_params().keys()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "newton"}, "The 'solver' parameter of MLPClassifier must be a str among"),
        ({"alpha": -1}, r"'alpha' parameter of MLPClassifier must be a float in the range"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes"),
        ({"activation": "swish"}, "activation"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"learning_rate_init": 0}, "learning_rate_init"),
        ({"n_iter_no_change": 0}, "n_iter_no_change"),
        ({"early_stopping": "no"}, "early_stopping"),
        ({"device": "gpu"}, "device"),
        ({"class_weight": {"x": 2}}, "class_weight"),
        ({"class_weight": "even"}, "class_weight"),
    ],
)
def test_a_bad_parameter_is_named_and_the_fitted_model_is_kept(options, message):
    x, y = classes()
    model = MLPClassifier(**QUICK | {"max_iter": 2}).fit(x, y)
    before = model.predict_proba(x)
    with pytest.raises((TypeError, ValueError), match=message):
        model.set_params(**options).fit(x[:, :2], y)
    assert_array_equal(model.predict_proba(x), before)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (MLPClassifier(), {"y": ["a", None, "b"]}, "row 1"),
        (MLPRegressor(), {"y": [1, 2]}, "3 and 2"),
        (MLPRegressor(loss="poisson"), {"y": [1, -2, 3]}, "at least 0"),
        (MLPRegressor(), {"y": [1, 2, 3], "sample_weight": [1, -1, 1]}, "sample_weight"),
        (MLPRegressor(), {"y": [1, 2, 3], "X_val": np.eye(3)}, "y_val"),
        (MLPClassifier(), {"y": [1, 2, 2], "X_val": np.eye(3), "y_val": [1, 2, 3]}, r"\[3\]"),
    ],
)
def test_bad_data_is_refused(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        model.fit(np.eye(3), **arguments)


@pytest.mark.parametrize(("rows", "count"), [(299, 5), (300, 15)])
def test_the_networks_and_the_preprocessor_give_the_prediction(rows, count):
    x, y = classes(rows)
    model = MLPClassifier(max_iter=3, random_state=0).fit(x, y)
    assert [type(network) for network in model.networks_] == [fastnn.Sequential] * count
    logits = np.array([n.predict(model.preprocessor_.transform(x)) for n in model.networks_])
    mixed = special.softmax(np.tensordot(model.network_weights_, logits, 1), 1)
    expected = mixed if count > 5 else special.softmax(logits, 2).mean(0)
    assert_allclose(model.predict_proba(x), expected, atol=1e-5)


def test_an_rms_norm_predicts_with_the_epsilon_that_it_trained_with():
    x, y = classes()
    model = MLPClassifier(norm="rms", n_networks=1, max_iter=1, random_state=0).fit(x, y)
    (network,) = model.networks_
    state = network.state_dict()  # so small that the epsilon counts
    network.load_state_dict({key: 1e-4 * v if key[0] == "0" else v for key, v in state.items()})
    odds = np.exp(network.predict(model.preprocessor_.transform(x)))
    assert_allclose(model.predict_proba(x), odds / odds.sum(1)[:, None], atol=1e-5)


def test_predictions_follow_a_network_that_the_user_changes():
    x, y = numbers()
    model = MLPRegressor(**QUICK).fit(x, y)
    before, (network,) = model.predict(x), model.networks_
    state = network.state_dict()
    network.load_state_dict(state | {"3.bias": state["3.bias"] + 1})
    assert_allclose(model.predict(x), before + y.std(), atol=1e-5)


@pytest.mark.parametrize("norm", [None, "batch", "weight"])
def test_a_few_rows_give_what_they_do_among_many(device, norm):
    x, y = classes()
    x[::7, 1] = np.nan
    table = pd.DataFrame(x).add_prefix("x").assign(kind=[f"k{n % 80}" for n in range(400)])
    model = MLPClassifier(max_iter=2, norm=norm, device=device, random_state=0).fit(table, y)
    table.loc[1, "kind"] = "new"
    for rows in (1, 3):
        assert_allclose(model.predict_proba(table[:rows]), model.predict_proba(table)[:rows], 1e-11)


def test_copies_predict_the_same_and_train_on_the_same(tmp_path):
    x, y = classes()
    table = pd.DataFrame(x).add_prefix("x").assign(kind=[f"k{n % 80}" for n in range(400)])
    model = MLPClassifier(**QUICK).fit(table, y)
    before = model.predict_proba(table)
    joblib.dump(model, tmp_path / "model")
    loaded = joblib.load(tmp_path / "model", mmap_mode="r")
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(model), loaded]
    after = model.partial_fit(table, y).predict_proba(table)
    assert (after != before).any()
    for other in copies:
        assert_array_equal(other.predict_proba(table), before)
        assert_array_equal(other.partial_fit(table, y).predict_proba(table), after)


def test_a_search_over_a_pipeline_in_other_processes():
    pipeline = make_pipeline(PCA(), MLPRegressor(**QUICK))
    grid = {"mlpregressor__alpha": [1e3, 1e-3]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(*numbers())
    assert search.best_index_ == 1
    assert search.best_score_ > 0.9


def test_importing_fastnn_does_not_import_scikit_learn():
    run_python("import sys, fastnn; assert not {'sklearn', 'pandas'} & set(sys.modules)")
