"""What users stored with each release opens, predicts as it did, and trains on."""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
import safetensors.numpy

import fastnn as nn
from tests.helpers import assert_close, run_python
from tests.released import inputs, write

MODELS = ["activations", "norms", "whiten", "custom"]


@pytest.fixture(params=sorted((Path(__file__).parent / "data").iterdir()), ids=lambda p: p.name)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    return safetensors.numpy.load_file(folder / "expected.safetensors")


def opened(path):
    if path.suffix == ".safetensors":
        return nn.load(path, custom=[write.custom()])
    return joblib.load(path) if path.suffix == ".joblib" else pickle.loads(path.read_bytes())


@pytest.mark.parametrize(
    "file", [*(f"{m}.{kind}" for m in MODELS for kind in ("safetensors", "pickle")), "norms.joblib"]
)
def test_models(file, folder, expected):
    model, name = opened(folder / file), file.partition(".")[0]
    assert model.steps == 20
    assert_close(model.predict(inputs.X[:32]), expected[name], 1e-5)
    write.train(model, 1)
    assert_close(model.predict(inputs.X[:32]), expected[f"{name}, trained on"], 1e-3)


def test_what_is_pickled_beside_a_model(folder):
    history, adam, sgd, *losses = opened(folder / "companions.pickle")
    assert type(history) is nn.History and len(history.loss) == 2
    assert (adam, sgd) == (write.optimizer(), nn.SGD(nn.schedules.Step(0.1, 5), 0.9))
    assert losses[:3] == [nn.Huber(2.0), nn.Quantile([0.1, 0.9]), nn.CrossEntropy(0.1, [1, 2])]


@pytest.mark.filterwarnings("ignore:column '(city|crowded)'")
@pytest.mark.parametrize("again", [False, True], ids=["as stored", "pickled again"])
@pytest.mark.parametrize("name", inputs.TASKS)
def test_estimators_predict_as_they_did(name, again, folder, expected):
    estimator, table = opened(folder / f"{name}.pickle"), inputs.TASKS[name][0]()
    estimator = pickle.loads(pickle.dumps(estimator)) if again else estimator
    assert_close(write.numbers_of(estimator, table[:64]), expected[name], 1e-10)
    assert_close(write.numbers_of(estimator, table[:1]), expected[name][:1], 1e-10)
    assert_close(write.numbers_of(estimator, inputs.far(table)), expected[f"{name}, far"], 1e-10)


@pytest.mark.parametrize("how", ["warm_start", "partial_fit"])
@pytest.mark.parametrize("name", inputs.TASKS)
def test_estimators_train_on(name, how, folder):
    estimator, (make, target) = opened(folder / f"{name}.pickle"), inputs.TASKS[name]
    table, y = make(), inputs.targets()[target]
    epochs, steps = len(estimator.loss_curve_), estimator.networks_[0].steps
    if how == "warm_start":
        estimator.set_params(warm_start=True, max_iter=30).fit(table, y)
    else:
        estimator.set_params(**({"class_weight": None} if name == "classifier" else {}))
        for _ in range(30):
            estimator.partial_fit(table, y)
    assert len(estimator.loss_curve_) > epochs and estimator.networks_[0].steps > steps
    assert estimator.loss_ < estimator.loss_curve_[0]


@pytest.mark.filterwarnings("ignore:column '(city|crowded)'")
def test_an_estimator_takes_new_scales_and_levels_and_keeps_its_predictions(folder, expected):
    estimator, table = opened(folder / "regressor.pickle"), inputs.frame()
    later = table.assign(number=100 * table["number"], city="Bern")
    estimator.set_params(learning_rate_init=1e-30).partial_fit(
        later, 9 * inputs.targets()["amount"]
    )
    assert {"number_scale2", "city_Bern"} < set(estimator.preprocessor_.get_feature_names_out())
    assert_close(estimator.predict(table[:64]), expected["regressor"], 1e-5)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator Pipeline")
def test_a_pipeline_a_preprocessor_and_an_unfitted_estimator(folder, expected):
    table = inputs.frame()
    assert_close(
        opened(folder / "pipeline.joblib").predict(table[:64]), expected["regressor"], 1e-10
    )
    features = opened(folder / "preprocessor.pickle").transform(table[:8])
    assert_close(features, expected["preprocessor"], 1e-10)
    unfitted = opened(folder / "unfitted.pickle")
    assert (unfitted.hidden_layer_sizes, unfitted.dropout) == ((7, 3), 0.2)
    assert np.isfinite(unfitted.fit(inputs.X, inputs.Y).predict(inputs.X)).all()


@pytest.mark.parametrize("name", ["norms", "regressor"])
def test_a_pickle_opens_before_fastnn_is_imported(name, folder):
    code = (
        f"import pickle; print(type(pickle.load(open({str(folder / name)!r} + '.pickle', 'rb'))))"
    )
    assert "fastnn" in run_python(code)
