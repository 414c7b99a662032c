"""A pickle holds plain state."""

import io
import pickle

import pytest
from numpy.testing import assert_array_equal

from fastnn.sklearn import MLPClassifier, MLPRegressor, TableEncoder
from tests.released import inputs, write

SMALL = {"hidden_layer_sizes": (4,), "max_iter": 2, "random_state": 0}


class Noting(pickle.Unpickler):
    """Keeps the names that a pickle asks for."""

    def __init__(self, value):
        super().__init__(io.BytesIO(pickle.dumps(value)))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return super().find_class(module, name)


def copied(value):
    unpickler = Noting(value)
    copy = unpickler.load()
    foreign = {n for n in unpickler.names if not n.startswith(("numpy.", "builtins.", "datetime."))}
    assert foreign == {"fastnn._restore"}
    return copy


@pytest.mark.parametrize("rows", [20, 300])
@pytest.mark.parametrize("how", ["fit", "partial_fit"])
@pytest.mark.parametrize(("kind", "target"), [(MLPRegressor, "amount"), (MLPClassifier, "kind")])
def test_an_estimator_names_only_the_restoring_function(kind, target, how, rows):
    table, y = inputs.frame()[:rows], inputs.targets()[target][:rows]
    classes = {"classes": set(y)} if (kind, how) == (MLPClassifier, "partial_fit") else {}
    model = getattr(kind(**SMALL), how)(table, y, **classes)
    model.note = "the user's own"
    expected, copy = write.numbers_of(model, table), copied(model)
    assert_array_equal(write.numbers_of(copy, table), expected)
    assert (copy.note, copy.get_params()) == (model.note, model.get_params())


def test_an_encoder_and_unfitted_objects_do_too():
    table = inputs.frame()
    encoder = TableEncoder().fit(table, inputs.Y[:, 0])
    assert_array_equal(copied(encoder).transform(table), encoder.transform(table))
    assert copied(TableEncoder(3)).n_bins == 3
    assert copied(MLPRegressor(**SMALL)).max_iter == 2
