"""A pickle holds plain state behind one function."""

import io
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import fastnn as nn
from fastnn import pickles
from tests import zoo
from tests.helpers import assert_same_state

GAIN = 2.0


def scaled(x):
    return GAIN * x


def slope(x):
    return GAIN


def squared(prediction, target):
    return (prediction - target) ** 2


def twice(prediction, target):
    return 2 * (prediction - target)


def names_in(value):
    """The names in its pickle, but for NumPy's."""
    names = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if not name.startswith("numpy.")}


@pytest.mark.parametrize("name", zoo.STACKS)
def test_a_model_names_one_function(name):
    model, x = zoo.trained(name)
    assert names_in(model) == {"fastnn._restore"}
    twin = pickle.loads(pickle.dumps(model))
    assert twin.layers == model.layers
    np.testing.assert_array_equal(twin.predict(x), model.predict(x))
    assert zoo.train(twin, name) == zoo.train(model, name)


def test_so_does_all_that_goes_with_a_model(tmp_path):
    others = [nn.Adam(nn.schedules.Cosine(0.1, 5)), nn.Quantile(0.3), nn.History([1.0])]
    assert pickle.loads(pickle.dumps(others)) == others
    others += [nn.Checkpoint(tmp_path / "model"), nn.Recorder(zoo.X, zoo.Y, loss="mse")]
    assert names_in(others) == {"fastnn._restore"}
    own = {f"{__name__}.{name}" for name in ("scaled", "slope", "squared", "twice")}
    assert names_in([nn.Activation(scaled, slope), nn.Loss(squared, twice)]) - own == {
        "fastnn._restore"
    }


class Named(nn.Sequential):
    def __init__(self, name):
        super().__init__(nn.Linear(2, 1))
        self.name = name


@dataclass(frozen=True)
class Harmonic(nn.schedules.Schedule):
    offset: int = 1


def test_users_subclasses_keep_their_class_and_attributes():
    model, schedule = pickle.loads(pickle.dumps([original := Named("first"), Harmonic(0.1, 7)]))
    assert (type(model), model.name, schedule) == (Named, "first", Harmonic(0.1, 7))
    assert_same_state(model.state_dict(), original.state_dict())


def test_an_activation_that_has_changed_since_is_refused(monkeypatch):
    stored = pickle.dumps(nn.mlp([2, 3, 1], activation=nn.Activation(scaled, slope)))
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    with pytest.raises(ValueError, match="'scaled' is not the one that was saved"):
        pickle.loads(stored)


def test_a_newer_pickle_is_refused(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "VERSION", 99)
        stored = pickle.dumps(nn.ReLU())
    with pytest.raises(ValueError, match="needs a newer fastnn"):
        pickle.loads(stored)
