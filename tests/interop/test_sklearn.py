"""Models from scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from fastnn.interop import from_sklearn
from tests.helpers import assert_close, run_python
from tests.zoo import X, Y

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("activation", ["identity", "logistic", "relu", "tanh"])
def test_a_regressor(activation, dtype):
    x, y = X.astype(dtype), Y.astype(dtype)
    estimator = MLPRegressor(hidden_layer_sizes=(9, 4), activation=activation, max_iter=5).fit(x, y)
    model = from_sklearn(estimator)
    assert model.precision == dtype
    assert_close(model.predict(x), estimator.predict(x), 1e-5 if dtype == "float32" else 1e-13)


def test_a_classifier_gives_logits(device):
    def both(y):
        estimator = MLPClassifier(hidden_layer_sizes=7, max_iter=5).fit(X, y)
        return from_sklearn(estimator, device=device).predict(X), estimator.predict_proba(X)

    logits, expected = both(np.array(list("cab"))[Y.argmax(1)])
    assert_close(softmax(logits, 1), expected, 1e-13)
    logits, expected = both(Y[:, 0] > 0)
    assert_close(expit(logits), expected[:, 1:], 1e-13)
    logits, expected = both(Y > 0)
    assert_close(expit(logits), expected, 1e-13)


@pytest.mark.parametrize("options", [{}, {"with_mean": False}, {"with_std": False}])
def test_a_pipeline_that_scales(options):
    pipeline = make_pipeline(StandardScaler(**options), "passthrough", MLPRegressor(max_iter=5))
    pipeline.fit(3 * X + 20, Y)
    assert_close(from_sklearn(pipeline).predict(X + 20), pipeline.predict(X + 20), 1e-12)


def test_refusals():
    with pytest.raises(ValueError, match="step 'normalizer'"):
        from_sklearn(make_pipeline(Normalizer(), MLPRegressor(max_iter=2)).fit(X, Y))
    with pytest.raises(NotFittedError):
        from_sklearn(MLPRegressor())
    with pytest.raises(TypeError, match="Ridge"):
        from_sklearn(Ridge().fit(X, Y))
    with pytest.raises(ValueError, match="loss='poisson'"):
        from_sklearn(MLPRegressor(loss="poisson", max_iter=2).fit(X, abs(Y)))


def test_importing_needs_no_other_library():
    code = "import sys, fastnn.interop; print({'torch', 'onnx', 'sklearn'} & set(sys.modules))"
    assert run_python(code) == "set()"
