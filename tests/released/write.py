"""Writes `data/VERSION` with the fastnn that is installed. A release's folder never changes.

Run it as `python -m tests.released.write`.
"""

import pickle
from pathlib import Path

import joblib
import numpy as np
import safetensors.numpy
from sklearn.pipeline import make_pipeline

import fastnn as nn
from fastnn.formulas.activations import ACTIVATIONS
from fastnn.sklearn import MLPClassifier, MLPRegressor
from tests.released import inputs
from tests.released.inputs import X, Y

FOLDER = Path(__file__).parent / "data" / nn.__version__


def optimizer():
    return nn.AdamW(nn.schedules.Cosine(0.01, 200, 3), clip_norm=5.0)


def train(model, epochs):
    return model.fit(X, Y, loss="mse", epochs=epochs, batch_size=32, optimizer=optimizer())


def custom():
    return nn.Activation(inputs.leaky, inputs.leaky_slope)


# fmt: off
def _models():
    def model(*layers, **options):
        return nn.Sequential(*layers, seed=0, **options)

    activations = [kind() for kind in ACTIVATIONS.values()]
    activations += [nn.LeakyReLU(0.3), nn.ELU(0.7), nn.Softplus(2.5), nn.Sine(1.5)]
    return {
        "activations": model(
            nn.Linear(5, 4), *(nn.Residual(nn.Linear(4, 4), each) for each in activations),
            nn.Dropout(0.2), nn.Linear(4, 3),
        ),
        "norms": model(
            nn.Standardize.from_data(X), nn.Linear(5, 8, False), nn.BatchNorm(8, 1e-3, 0.3),
            nn.Tanh(), nn.BatchRenorm(8, r_max=2, warmup=2), nn.BatchWhitening(8, group_size=4),
            nn.BatchNorm(8, ghost_size=4), nn.LayerNorm(8), nn.GroupNorm(2, 8), nn.RMSNorm(8),
            nn.InstanceNorm(2, 4, affine=True), nn.Linear(8, 3, weight_norm=True),
            nn.Unstandardize.from_data(Y), precision="float64",
        ),
        "whiten": model(
            nn.Whiten.from_data(X), nn.Linear(5, 8), nn.BatchNorm(8), nn.ReLU(), nn.Linear(8, 3),
            nn.Unstandardize.from_data(np.float32(Y)),
        ),
        "custom": model(nn.Linear(5, 8), custom(), nn.Linear(8, 3)),
    }
# fmt: on


def _estimators():
    small = {"hidden_layer_sizes": (6,), "max_iter": 8, "random_state": 0}
    return {
        "regressor": MLPRegressor(n_networks=2, **small),
        "classifier": MLPClassifier(n_networks=2, norm="batch", class_weight="balanced", **small),
        "poisson": MLPRegressor(loss="poisson", early_stopping=False, norm="rms", **small),
        "quantile": MLPRegressor(loss="quantile", quantile=0.8, activation=nn.ELU(0.5), **small),
        "multilabel": MLPClassifier(n_networks=1, norm="weight", solver="sgd", **small),
        "sparse": MLPClassifier(n_networks=1, n_bins=0, precision="float64", **small),
        "streamed": MLPRegressor(**small),
        "few-streamed": MLPClassifier(**small),
    }


def numbers_of(estimator, table):
    return getattr(estimator, "predict_proba", estimator.predict)(table)


def _store(name, value):
    (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(value))


def main():
    FOLDER.mkdir(parents=True)
    expected, targets = {}, inputs.targets()
    for name, model in _models().items():
        history = train(model, 2)
        model.save(FOLDER / f"{name}.safetensors")
        _store(name, model)
        if name == "norms":
            joblib.dump(model, FOLDER / "norms.joblib")
        expected[name] = model.predict(X[:32])
        train(model, 1)
        expected[f"{name}, trained on"] = model.predict(X[:32])
    losses = [nn.Huber(2.0), nn.Quantile([0.1, 0.9]), nn.CrossEntropy(0.1, [1, 2]), nn.MSE()]
    _store("companions", [history, optimizer(), nn.SGD(nn.schedules.Step(0.1, 5), 0.9), *losses])

    for name, estimator in _estimators().items():
        make, target = inputs.TASKS[name]
        table, y = make(), targets[target]
        if name == "streamed":
            estimator.partial_fit(table[:200], y[:200]).partial_fit(table[200:], y[200:])
        elif name == "few-streamed":
            estimator.partial_fit(table[:20], y[:20], classes=np.unique(y))
        else:
            estimator.fit(table, y)
        _store(name, estimator)
        expected[name] = numbers_of(estimator, table[:64])
        expected[f"{name}, far"] = numbers_of(estimator, inputs.far(table))
        if name == "regressor":
            joblib.dump(make_pipeline(estimator), FOLDER / "pipeline.joblib", compress=3)
            _store("preprocessor", estimator.preprocessor_)
            expected["preprocessor"] = estimator.preprocessor_.transform(table[:8])
    _store("unfitted", MLPRegressor((7, 3), dropout=0.2))
    arrays = {key: np.ascontiguousarray(value) for key, value in expected.items()}
    safetensors.numpy.save_file(arrays, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
