"""Bad input gets a clear error and changes nothing; divergence rolls back."""

import copy
import re

import numpy as np
import pandas as pd
import pytest

import fastnn as nn
from tests.helpers import assert_same_state, table

X, Y = table(1100)


def spoiled(array, value):
    array = array.astype(float)
    array[(1050, 2)[: array.ndim]] = value
    return array


BAD_FITS = [
    ({"shuffle": "False"}, "shuffle must be True or False"),
    ({"X": spoiled(X, np.nan)}, "X must hold finite numbers, got nan at row 1050, column 2"),
    ({"X": spoiled(X, -np.inf).astype("f", "F")}, "got -inf at row 1050, column 2"),
    ({"X": spoiled(X, 1e300)}, "within the range of float32, got 1e+300 at row 1050"),
    ({"X": pd.DataFrame(spoiled(X, np.nan)).astype("Float64")}, "nan at row 1050, column 2"),
    ({"X": np.ma.masked_invalid(spoiled(X, np.inf))}, "nan at row 1050, column 2"),
    ({"X": X[:, :4]}, "X must have shape (rows, 5), got (1100, 4)"),
    ({"X": X[:, None]}, "use .reshape(-1, 5)"),
    ({"X": X[:0], "y": Y[:0]}, "at least 1 row"),
    ({"y": Y[1:]}, "got 1100 and 1099"),
    ({"y": spoiled(Y, 3).astype(int)}, "class numbers from 0 to 2, got 3 at row 1050"),
    ({"y": spoiled(Y, -1).astype(np.int8)}, "class numbers from 0 to 2, got -1 at row 1050"),
    ({"y": spoiled(Y, 1.5)}, "class numbers from 0 to 2, got 1.5 at row 1050"),
    ({"y": spoiled(Y, np.nan)}, "got nan at row 1050"),
    ({"y": Y.astype(str)}, "y must hold real numbers"),
    ({"loss": "mse"}, "y must have shape (rows, 3), got (1100,)"),
    ({"loss": "poisson", "y": -np.eye(3)[Y]}, "numbers in [0, inf]"),
    ({"loss": "binary_cross_entropy", "y": 2 * np.eye(3)[Y]}, "numbers in [0, 1], got 2.0"),
    ({"loss": "hinge"}, "loss must be one of 'mse'"),
    ({"loss": nn.MSE}, "loss must be a name or a loss"),
    ({"loss": nn.CrossEntropy(class_weight=[1, 2])}, "2 values, but there are 3 outputs"),
    (
        {"sample_weight": spoiled(Y, np.inf)},
        "sample_weight must hold finite numbers, got inf at row 1050",
    ),
    ({"sample_weight": spoiled(Y, -1)}, "got -1.0 at row 1050"),
    ({"sample_weight": 0 * Y}, "every row has a weight of 0"),
    ({"sample_weight": [1, 2]}, "each of 1100 rows, got 2"),
    ({"sample_weight": np.arange(1100) == 7}, "at least 2 rows"),
    ({"validation_data": (spoiled(X, np.nan), Y)}, "validation X must hold finite numbers"),
    ({"validation_data": X}, "validation_data must be a tuple"),
    ({"patience": 3}, "patience needs validation_data"),
    ({"batch_size": 1}, "at least 2 rows"),
    ({"batch_size": 0}, "batch_size must be at least 1"),
    ({"epochs": 1.5}, "epochs must be an integer"),
    ({"optimizer": "adam"}, "optimizer must be one such as"),
    ({"optimizer": nn.SGD(nn.schedules.Cosine(0.1, 5))}, "decayed to zero"),
    ({"callbacks": [3]}, "callbacks must be functions"),
]


@pytest.mark.parametrize(("change", "message"), BAD_FITS, ids=range(len(BAD_FITS)))
def test_a_bad_fit_changes_nothing(device, change, message):
    good = {"X": X, "y": Y, "loss": "cross_entropy", "epochs": 1}
    model, twin = (
        nn.mlp([5, 8, 3], norm="batch", dropout=0.1, seed=0, device=device) for _ in "ab"
    )
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        model.fit(**good | change)
    assert model.fit(**good).loss == twin.fit(**good).loss
    assert_same_state(model.state_dict(), twin.state_dict())


def test_a_bad_step_changes_nothing(device):
    model = nn.mlp([5, 8, 3], norm="batch", device=device)
    before = model.state_dict()
    for x, message in [(X[:1], "at least 2 rows"), (spoiled(X, np.nan), "row 1050, column 2")]:
        with pytest.raises(ValueError, match=message):
            model.train_step(x, Y[: len(x)], loss="cross_entropy")
        with pytest.raises(ValueError, match=message):
            model.forward(x)
    assert_same_state(model.state_dict(), before)


def test_backward_needs_its_own_forward(device):
    model = nn.mlp([5, 8, 3], device=device)
    with pytest.raises(RuntimeError, match="no gradients"):
        model.step()
    dy = model.forward(X)
    with pytest.raises(ValueError, match="1100 rows"):
        model.backward(dy[1:])
    with pytest.raises(ValueError, match="dy must hold finite"):
        model.backward(spoiled(dy, np.nan))
    model.backward(dy)
    with pytest.raises(RuntimeError, match="needs a forward"):
        model.backward(dy)
    model.forward(X)
    model.step()
    with pytest.raises(RuntimeError, match="changed since forward"):
        model.backward(dy)


@pytest.mark.parametrize("norm", [None, "batch"])
def test_divergence_rolls_back(device, norm):
    model = nn.mlp([5, 16, 16, 5], norm=norm, seed=0, device=device)
    model.fit(X, X, loss="mse", epochs=1)
    twin = copy.deepcopy(model)
    with pytest.raises(nn.DivergenceError, match=r"in epoch 1:.*after step 9\. Lower the learning"):
        model.fit(X, X, loss="mse", epochs=5, optimizer=nn.SGD(1e9))
    assert model.fit(X, X, loss="mse", epochs=1).loss == twin.fit(X, X, loss="mse", epochs=1).loss
    assert_same_state(model.state_dict(), twin.state_dict())


def test_an_update_that_overflows_is_caught_at_once(device):
    model = nn.mlp([5, 8, 5], seed=0, device=device)
    before = model.state_dict()
    with pytest.raises(nn.DivergenceError):
        model.train_step(X, 1e6 * X, loss="mse", optimizer=nn.SGD(1e38))
    model.backward(1e6 * model.forward(X))
    with pytest.raises(nn.DivergenceError):
        model.step(nn.SGD(1e38))
    assert_same_state(model.state_dict(), before)


def nested(depth):
    layer = nn.Linear(2, 2)
    for _ in range(depth):
        layer = nn.Residual(layer)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(), "at least one layer"),
        (lambda: nn.Sequential(nn.ReLU()), "needs a Linear or a normalization layer"),
        (lambda: nn.Sequential(nn.Linear(2, 3), nn.ReLU), "write ReLU() to make one"),
        (lambda: nn.Sequential([nn.Linear(2, 3)]), "unpack a list"),
        (lambda: nn.Residual(nn.mlp([2, 2])), "write *model.layers"),
        (lambda: nn.Linear(2, 3, True, "cuda"), "weight_norm must be True or False"),
        (lambda: nn.BatchNorm(2, affine="False"), "affine must be True or False"),
        (lambda: nn.CrossEntropy(class_weight={0: 1, 1: 2}), "one for each output; got {0: 1"),
        (
            lambda: nn.Sequential(nn.Linear(2, 3), nn.BatchNorm(4)),
            "takes 4 features, but the layer before it gives 3",
        ),
        (lambda: nn.Sequential(nn.Residual(nn.Linear(2, 3))), "must keep its width of 2"),
        (lambda: nn.Sequential(nested(5000)), "at most 32 deep"),
        (
            lambda: nn.mlp([2, 3], device="gpu"),
            "device must be 'cpu', 'cuda' or 'cuda:N', got 'gpu'",
        ),
        (lambda: nn.mlp([2, 3], precision="float16"), "precision must be one of"),
        (lambda: nn.mlp([2, 3], activation="swish"), "activation must be one of"),
        (lambda: nn.mlp([2, 3], seed=-1), "seed must be at least 0"),
        (lambda: nn.mlp([2]), "at least the inputs and the outputs"),
        (
            lambda: nn.mlp([2, 1]).evaluate([[0, 0]], [0], loss="cross_entropy"),
            "use binary_cross_entropy",
        ),
        (lambda: nn.Linear(0, 3), "in_features must be at least 1, got 0"),
        (lambda: nn.Dropout(1), "p must be a finite number in [0, 1), got 1"),
        (lambda: nn.Adam(lr=float("nan")), "lr must be a finite number"),
        (lambda: nn.Adam(betas=0.9), "betas must be a pair"),
        (lambda: nn.SGD(nesterov=True), "needs a momentum"),
        (lambda: nn.Quantile(1), "q must be a finite number in (0, 1)"),
        (lambda: nn.schedules.Cosine(0.1, 5, 5), "warmup must be less than steps"),
        (lambda: nn.set_num_threads(0), "n must be at least 1"),
    ],
)
def test_bad_descriptions(make, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        make()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"3.bias": None}, "missing ['3.bias']"),
        ({"9.bias": [0]}, "unexpected ['9.bias']"),
        ({"3.weight": np.ones((8, 3))}, "3.weight must have shape (3, 8), got (8, 3)"),
        ({"3.bias": [0, np.nan, 0]}, "3.bias must be finite in float32, got nan at index (1,)"),
        ({"1.running_var": -np.ones(8)}, "not negative"),
    ],
)
def test_loading_is_strict(device, change, message):
    model = nn.mlp([5, 8, 3], norm="batch", seed=0, device=device)
    before, other = model.state_dict(), nn.mlp([5, 8, 3], norm="batch").state_dict() | change
    with pytest.raises(ValueError, match=re.escape(message)):
        model.load_state_dict({key: value for key, value in other.items() if value is not None})
    assert_same_state(model.state_dict(), before)


def test_statistics_that_overflow_are_a_divergence(device):
    model = nn.mlp([5, 8, 8, 5], norm="batch", seed=0, device=device)
    before = model.state_dict()
    with pytest.raises(nn.DivergenceError, match="in epoch 1"):
        model.fit(X, X, loss="mse", epochs=1, batch_size=1100, optimizer=nn.SGD(1e24))
    assert_same_state(model.state_dict(), before)
    model.load_state_dict(before := before | {"0.weight": np.ones((8, 5), np.float32)})
    with pytest.raises(nn.DivergenceError, match="stored statistic"):
        model.forward(np.full((4, 5), 3e38))
    assert_same_state(model.state_dict(), before)


def test_ctrl_c_during_the_first_compilation_counts_no_step(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("fastnn.cpu.runtime.compiling.side_by_side", interrupt)
    model = nn.mlp([5, 5])
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, X, loss="mse", epochs=1)
    assert model.steps == 0
