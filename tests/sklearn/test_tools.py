"""Other tools, and settings that users bring from scikit-learn."""

import copy

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets, neural_network
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import fastnn
from fastnn.sklearn import MLPClassifier, MLPRegressor, TableEncoder
from tests.sklearn.tables import QUICK, numbers


def mixed(rows=200):
    x, y = numbers(rows)
    table = pd.DataFrame({"a": x[:, 0], "b": np.where(x[:, 2] > 1, np.nan, x[:, 1])})
    return table.assign(kind=np.resize(["u", "u", "v"], rows)), y


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MLPClassifier", {"learning_rate": "invscaling", "learning_rate_init": 0.2}),
        ("MLPRegressor", {"batch_size": 600, "learning_rate_init": 0.01}),
        ("MLPRegressor", {"learning_rate_init": 0.2, "hidden_layer_sizes": 30}),
    ],
)
def test_settings_of_sgd_work_as_well_as_in_scikit_learn(kind, options):
    x, y = datasets.load_digits(return_X_y=True) if kind == "MLPClassifier" else numbers(1000)
    x, options = x / x.std(), options | {"solver": "sgd", "random_state": 0}
    x, y = (each[np.random.default_rng(0).permutation(len(y))] for each in (x, y))
    ours, theirs = (
        model.fit(x[:600], y[:600]).score(x[600:], y[600:])
        for model in (
            getattr(fastnn.sklearn, kind)(**options, n_networks=1),
            getattr(neural_network, kind)(**options),
        )
    )
    assert ours > max(theirs - 0.03, 0.85)


def test_a_step_of_sgd_on_several_targets_is_that_of_scikit_learn():
    x, y = numbers()
    y = np.c_[y, x[:, 2:]]
    y = (y - y.mean(0)) / y.std(0)
    shared = {"hidden_layer_sizes": 8, "activation": "tanh", "solver": "sgd", "momentum": 0}
    shared |= {"alpha": 0.5, "batch_size": 400, "learning_rate_init": 0.1, "random_state": 0}
    ours = MLPRegressor(**shared, dropout=0, precision="float64").partial_fit(x, y)
    features = ours.preprocessor_.transform(x)
    theirs = neural_network.MLPRegressor(**shared).partial_fit(features, y)
    theirs.coefs_, theirs.intercepts_ = ours.coefs_, ours.intercepts_
    expected = theirs.partial_fit(features, y).predict(features)
    assert_allclose(ours.partial_fit(x, y).predict(x), expected, atol=1e-9)


@pytest.mark.parametrize("how", ["fit", "partial_fit"])
def test_divergence_names_parameters_of_the_estimator(how):
    model = MLPRegressor(**QUICK, solver="sgd", learning_rate_init=1e9)
    with pytest.raises(fastnn.DivergenceError, match=r"learning_rate_init below 1e\+09") as caught:
        getattr(model, how)(*numbers())
    assert "clip_norm" not in str(caught.value)


def test_features_have_names_and_come_as_frames():
    table, y = mixed()
    encoder = TableEncoder(n_bins=2).set_output(transform="pandas")
    features = encoder.fit_transform(table.set_axis(range(7, 207)))
    ramps = [f"{name}_ramp{n}" for name in "ab" for n in (1, 2)]
    assert list(features) == ["a", "b", *ramps, "b_missing", "kind_u", "kind_v"]
    assert features.index[0] == 7
    assert_array_equal(features[["b_missing", "kind_v"]], np.c_[table.b.isna(), table.kind == "v"])
    pipeline = make_pipeline(TableEncoder(), MLPRegressor(**QUICK)).set_output(transform="polars")
    assert pipeline.fit(table, y).score(table, y) > 0.8
    with sklearn.config_context(transform_output="pandas"):
        preprocessor = MLPRegressor(**QUICK).fit(table, y).preprocessor_
        assert list(preprocessor.transform(table)) == list(preprocessor.get_feature_names_out())


def test_names_of_features_are_distinct_and_follow_those_given():
    shops = [f"s{n % 70}" for n in range(280)]
    table = pd.DataFrame({"shop_s1": np.arange(280.0), "shop": shops})
    names = TableEncoder(0).fit(table, np.eye(280)[:, :2]).get_feature_names_out().tolist()
    assert len(set(names)) == len(names) == 1 + 65 + 2
    assert names[-2:] == ["shop_mean1", "shop_mean2"]
    assert TableEncoder(0).fit(np.eye(2)).get_feature_names_out(["p", "q"]).tolist() == ["p", "q"]


@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_set_output_transform,
    ],
)
def test_the_encoder_passes_the_checks_of_names(check):
    check("TableEncoder", TableEncoder())


@pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_copy_whose_names_are_cleared_takes_arrays_in_silence():
    table, y = mixed()
    model = MLPClassifier(**QUICK).fit(table, y > 1)
    cleared = copy.deepcopy(model)
    cleared.feature_names_in_ = None  # as SHAP does
    assert_array_equal(cleared.predict_proba(table.to_numpy()), model.predict_proba(table))
    assert model.feature_names_in_.tolist() == list(table)


def test_shap_explains_a_mixed_frame():
    shap, (table, y) = pytest.importorskip("shap"), mixed()
    model = MLPClassifier(**QUICK).fit(table, y > 1)
    explainer = shap.KernelExplainer(model.predict_proba, table[:20])
    values = explainer.shap_values(table[20:23], silent=True)
    assert_allclose(values.sum(1) + explainer.expected_value, model.predict_proba(table[20:23]))


def test_a_fitted_estimator_shows_its_columns():
    table, y = mixed()
    model = MLPRegressor(**QUICK | {"max_iter": 1})
    assert "<summary>Columns" not in model._repr_html_()
    described = model.fit(table, y).describe_columns()
    assert described.index.tolist() == ["a", "b", "kind"]
    assert described.to_html() in model._repr_mimebundle_()["text/html"]
    pd.testing.assert_frame_equal(model.preprocessor_.describe_columns(), described)
