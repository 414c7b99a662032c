"""A whole estimator as a safetensors file, and as an ONNX graph."""

import enum
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import fastnn
from fastnn import interop
from fastnn.sklearn import MLPClassifier, MLPRegressor
from tests.released import inputs, write
from tests.sklearn.tables import classes, numbers

pytestmark = pytest.mark.filterwarnings("ignore:column '")

RELEASED = Path(inputs.__file__).parent / "data/0.2.0"
SMALL = {"hidden_layer_sizes": (8,), "max_iter": 6, "n_networks": 2, "random_state": 0}


def table(rows=400):
    """Every kind of column that a graph takes. Later rows lie beyond the first ones' ranges."""
    rng = np.random.default_rng(0)
    moments = pd.to_datetime(np.sort(rng.integers(-25e8, 45e8, rows)), unit="s")
    columns = {
        "output": np.linspace(0, 1, rows) ** 2,
        "gaps": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows)),
        "flag": rng.random(rows) < 0.5,
        "empty": None,
        "city": rng.choice(["Oslo", "Lima", None], rows),
        "codes": pd.Categorical(rng.integers(0, 90, rows)),
        "numeral": rng.integers(0, 300, rows).astype(str),
        "moment": moments.where(rng.random(rows) > 0.1),
        "took": pd.to_timedelta(rng.integers(0, 500, rows), "m"),
    }
    frame = pd.DataFrame(columns)
    frame.loc[rows - 3 :, "city"] = "Bern"
    return frame, (3 * frame["output"] + (frame["city"] == "Oslo") + moments.month / 6).to_numpy()


def feed(model, frame):
    """As docs/interop.md has it."""
    if not hasattr(frame, "columns"):
        return {"input": frame.toarray() if hasattr(frame, "toarray") else frame}
    found = {}
    for name, kind in model.describe_columns()["kind"].items():
        column = frame[name]
        if kind == "dates":
            column = column - pd.Timestamp(0)
        if kind in ("dates", "durations"):
            column = column.dt.total_seconds()
        if kind.startswith(("categories", "text")):
            found[name] = np.array(["" if pd.isna(cell) else str(cell) for cell in column], object)
        else:
            found[name] = column.to_numpy(np.float64, na_value=np.nan)
    return found


def predicted(model, x):
    found = write.numbers_of(model, x)
    return np.hstack(found) if isinstance(found, list) else found.reshape(x.shape[0], -1)


def assert_ships(model, x, folder, **options):
    model.save(folder / "file")
    assert_array_equal(predicted(fastnn.load(folder / "file", **options), x), predicted(model, x))
    if options:
        return
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    interop.to_onnx(model, folder / "graph")
    onnx.checker.check_model(folder / "graph", full_check=True)
    session = runtime.InferenceSession(folder / "graph")
    for rows in (x, x[1:2]):
        assert_allclose(session.run(None, feed(model, rows))[0], predicted(model, rows), 2e-5, 2e-5)


@pytest.mark.parametrize(
    ("model", "target", "rows"),
    [
        (MLPClassifier(**SMALL | {"n_networks": 6}), lambda y: y.astype(int).clip(0, 3), 330),
        (MLPClassifier(**SMALL | {"n_networks": 6}), lambda y: np.where(y > 2, "a", "b"), 330),
        (MLPClassifier(**SMALL, norm="layer"), lambda y: np.c_[y > 1, y > 2], 60),
        (MLPClassifier(**SMALL), lambda y: np.c_[y > 2, y.astype(int).clip(0, 2)], 330),
        (MLPRegressor(**SMALL, norm="batch", linear=False), lambda y: np.c_[y, 1e3 - y], 330),
        (MLPRegressor(**SMALL, loss="tweedie", precision="float64"), np.exp, 60),
        (MLPRegressor(**SMALL, loss="quantile", quantile=[0.51, 0.49, 0.5]), np.asarray, 330),
    ],
)
def test_every_kind_of_estimator(model, target, rows, tmp_path):
    x, y = table()
    assert_ships(model.fit(x[:rows], target(y)[:rows]), x, tmp_path)


@pytest.mark.parametrize("columns", [["city"], ["gaps"]])
def test_a_table_of_one_kind_and_a_stream(columns, tmp_path):
    x, y = table()
    assert_ships(MLPRegressor(**SMALL).fit(x[columns][:90], y[:90]), x[columns], tmp_path)
    model, x = MLPRegressor(**SMALL), x[[*columns, "output", "empty"]]
    model.partial_fit(x[:150], y[:150])
    x = x.assign(empty=np.where(y > 2, "late", "early"), output=50 * x["output"])
    assert_ships(model.partial_fit(x[150:], y[150:]), x, tmp_path)


@pytest.mark.parametrize("name", inputs.TASKS)
def test_an_estimator_from_a_release(name, tmp_path):
    model, x = pickle.loads((RELEASED / f"{name}.pickle").read_bytes()), inputs.TASKS[name][0]()
    assert_ships(model, x, tmp_path, **{"device": "cpu"} if x.shape[1] == 22 else {})


def test_a_file_has_the_parameters_and_trains_on(tmp_path):
    (x, y), labels = classes(), np.array(["2020-01-01", "2021-01-01", "2019-01-01"], "M8[D]")
    own = {"activation": write.custom(), "random_state": np.random.RandomState(0)}
    model = MLPClassifier(**SMALL | own, n_iter_no_change=np.inf).fit(x, labels[y])
    assert_ships(model, x, tmp_path, custom=[write.custom()])
    copy = fastnn.load(tmp_path / "file", custom=[write.custom()])
    assert copy.random_state.random() == model.random_state.random()
    assert copy.get_params() | own == model.get_params()
    assert_array_equal(copy.feature_importances_, model.feature_importances_)
    assert_array_equal(copy.predict(x), model.predict(x), strict=True)
    after = [each.partial_fit(x, labels[y]).predict_proba(x) for each in (copy, model)]
    assert_array_equal(*after)


def test_what_cannot_be_shipped_is_refused(tmp_path):
    x, y = classes()
    with pytest.raises(TypeError, match="a file cannot hold <Color"):
        labels = np.array(list(enum.Enum("Color", "RED GREEN BLUE")))
        MLPClassifier(**SMALL).fit(x, labels[y]).save(tmp_path / "file")
    days = pd.date_range("2020-01-01", periods=400).strftime("%Y-%m-%d").where(y > 0, "soon 1")
    with pytest.raises(ValueError, match="column 'day' is text that spells dates"):
        interop.to_onnx(MLPClassifier(**SMALL).fit({"day": days}, y), tmp_path / "graph")
    for ship in (MLPRegressor().save, lambda path: interop.to_onnx(MLPRegressor(), path)):
        with pytest.raises(ValueError, match="not fitted"):
            ship(tmp_path / "file")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["MSE",', '["Checkpoint",', "unknown type 'Checkpoint'"),
        ('{"network":[1]}', '{"network":[7]}', "malformed"),
        ('{"network":[1]}', '{"pickle":[1]}', "unknown type 'pickle'"),
        ("", "", "do not fit"),
    ],
)
def test_an_edited_file_is_refused(old, new, message, tmp_path):
    MLPRegressor(**SMALL).fit(*numbers()).save(path := tmp_path / "file")
    with safetensors.safe_open(path, "numpy") as file:
        description = json.loads(file.metadata()["fastnn"])
    del description["crc32"]
    tensors = safetensors.numpy.load_file(path)
    if not old:  # the edges of the ramps
        tensors = {
            k: 9 * v if (v.shape, v.dtype) == ((5,), "i8") else v for k, v in tensors.items()
        }
    text = tensors["estimator.state"].tobytes().decode().replace(old, new)
    tensors["estimator.state"] = np.frombuffer(text.encode(), np.uint8)
    safetensors.numpy.save_file(tensors, tmp_path / "other", {"fastnn": json.dumps(description)})
    with pytest.raises(ValueError, match=message):
        fastnn.load(tmp_path / "other")
