"""A user's own activations and losses."""

import copy
import math
import pickle
import sys
import types

import numba
import numpy as np
import pytest

import fastnn as nn
from tests.helpers import assert_close, assert_same_state, run_python, table

TOLERANCE = {"float32": 2e-5, "float64": 1e-12}
GAIN = 2.0


@numba.njit
def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def swish(x):
    return x * sigmoid(x)


def swish_slope(x):
    return sigmoid(x) * (1 + x * (1 - sigmoid(x)))


def huber(prediction, target):
    error = abs(prediction - target)
    return 0.5 * error**2 if error < 1 else error - 0.5


def huber_slope(prediction, target):
    return min(max(prediction - target, -1), 1)


def applied(layer, x, device="cpu", precision="float32"):
    """The layer's values for a column, as a kernel computes them."""
    model = nn.Sequential(nn.Linear(1, 1), layer, device=device, precision=precision)
    model.load_state_dict({"0.weight": [[1.0]], "0.bias": [0.0]})
    return model.predict(x)


def test_they_train_as_the_built_in_ones_do(device, dtype):
    x, _ = table(70)
    own, built_in = (
        nn.mlp([5, 19, 3], activation=each, norm="batch", seed=0, device=device, precision=dtype)
        for each in (nn.Activation(swish, swish_slope), "silu")
    )
    options = {"epochs": 2, "batch_size": 16, "optimizer": nn.SGD(0.1)}
    first = own.fit(x, 2 * x[:, :3], loss=nn.Loss(huber, huber_slope), **options)
    second = built_in.fit(x, 2 * x[:, :3], loss="huber", **options)
    assert_close(np.array(first.loss), second.loss, TOLERANCE[dtype])
    assert_close(own.predict(x), built_in.predict(x), TOLERANCE[dtype])
    assert_close(own.jacobian(x), built_in.jacobian(x), TOLERANCE[dtype])


def test_a_loss_need_not_be_finite_on_the_zeros_that_pad_rows(device):
    relative = nn.Loss(lambda p, t: (p / t - 1) ** 2, lambda p, t: 2 * (p / t - 1) / t)
    model, (x, _) = nn.mlp([5, 7, 3], seed=0, device=device), table(21)
    y = 1 + abs(x[:, :3])
    expected = np.mean((model.predict(x) / y - 1) ** 2)
    assert model.train_step(x, y, loss=relative) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(x, y, loss=relative) < expected


def test_an_activation_must_be_finite_at_zero():
    with pytest.raises(ValueError, match="must be finite at 0, got nan and 0"):
        nn.Activation(lambda x: math.sin(x) / x, abs, check=False)


def test_literals_do_not_promote_float32():
    powers = (0.25, 0.5)

    def function(x):
        return 2 * x**3 / 7 + math.pi * x + powers[1] * x * GAIN if x > 0 else 0

    layer = nn.Activation(function, function, check=False)
    assert layer.vectorizes
    assert "double" not in numba.cfunc("f4(f4, f4)")(layer._compiled[0].single).inspect_llvm()
    assert layer(0.1) == pytest.approx(function(0.1), rel=1e-15)


def test_a_pair_of_numbers_is_indexed_beside_exp():
    code = """
        import math, fastnn
        pair = 2.0, 3.0
        print(fastnn.Activation(*[lambda x: pair[0] * math.exp(x)] * 2)(0.0))
    """
    assert run_python(code) == "2.0"


def with_numpy(x):
    kinked = np.where(x > 1, np.sign(x) * np.square(x), np.clip(x, -2, 0.5)) + np.maximum(x, 0)
    whole = np.floor(x) - np.ceil(2 * x) + np.minimum(np.power(np.abs(x), 1.5), 3)
    return kinked + whole + np.logaddexp(x, 0) * np.tanh(x) + np.sqrt(np.exp(x - 1)) + np.exp(1)


def test_numpys_functions_work_on_scalars(device, dtype):
    layer, x = nn.Activation(with_numpy, abs, check=False), np.linspace(-9, 9, 73)[:, None]
    assert_close(applied(layer, x, device, dtype), with_numpy(x), TOLERANCE[dtype] / 10)


def at_the_ends(x):
    return np.floor(x) + np.logaddexp(x, x) + np.clip(x, None, 1) + np.clip(x, 0, None)


def test_numpys_functions_hold_at_infinity_and_with_one_limit():
    layer, x = nn.Activation(at_the_ends, abs, check=False), np.array([-np.inf, -1.5, 2.5, np.inf])
    np.testing.assert_allclose(layer(x), at_the_ends(x))
    assert layer([]).shape == (0,)


def test_exp_vectorizes_and_holds_over_its_whole_range(dtype):
    layer, limit = nn.Activation(math.exp, math.exp), np.log(np.finfo(dtype).max)
    x = np.linspace(-0.98, 0.9999, 4001, dtype=dtype)[:, None] * limit
    assert layer.vectorizes
    found = applied(layer, x, precision=dtype)
    np.testing.assert_allclose(found, np.exp(np.float64(x)), rtol=4 * np.finfo(dtype).eps)
    np.testing.assert_equal(layer([-np.inf, 710, np.inf, np.nan]), [0, np.inf, np.inf, np.nan])


def test_a_tuple_may_mix_integers_and_floats():
    terms = (0.5, 3)
    layer = nn.Activation(lambda x: terms[0] * x ** terms[1], lambda x: 1.5 * x * x)
    assert applied(layer, [[-2.0]]) == -4


def test_a_constant_beyond_float32_is_kept():
    layer = nn.Activation(lambda x: x * 1e-60 * 1e60 + 100_000, lambda x: 1)
    assert applied(layer, [[3.0]]) == 100_003


def test_what_a_function_reads_is_captured_when_it_is_made(monkeypatch):
    settings, lookup = types.ModuleType("settings"), np.array([1.0])
    settings.gain = 1.0

    @numba.vectorize
    def helper(x):
        return GAIN * x

    def make(factor=1.0, default=1.0):
        return nn.Activation(
            lambda x, k=default: k * factor * settings.gain * lookup[0] * helper(x),
            abs,
            check=False,
        )

    layers = [make(), make(factor=2.0), make(default=3.0)]
    settings.gain = 5.0
    layers.append(make())
    lookup[0] = 7.0
    layers.append(make())
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 20.0)
    layers.append(make())
    assert [layer(1.0) for layer in layers] == [2, 4, 6, 10, 70, 700]
    assert make() == layers[-1] != layers[0]
    assert applied(layers[0], [[1.0]]) == 2


def test_an_edit_is_never_served_from_the_disk_cache(tmp_path):
    """Nor may LLVM complain of a function that it cannot vectorize."""
    code = """
        import os, sys, fastnn as nn, helper
        os.dup2(1, 2)
        layer = nn.Activation(lambda x: helper.f(x), abs, check=False)
        model = nn.Sequential(nn.Linear(1, 1), layer)
        model.load_state_dict({"0.weight": [[1.0]], "0.bias": [0.0]})
        print(round(model.predict([[9.0]])[0, 0]))
    """
    edits = [("K * x", 2, "18"), ("K * x", 3, "27"), ("math.gamma(K) + x", 3, "11")]
    for body, constant, expected in edits:
        source = f"import math\nK = {constant}\ndef f(x):\n    return {body}\n"
        (tmp_path / "helper.py").write_text(source)
        script = f"\n        import sys; sys.path.insert(0, {str(tmp_path)!r})" + code
        assert run_python(script, PYTHONDONTWRITEBYTECODE="1") == expected


def test_a_loop_runs_lane_by_lane(capfd):
    def root(x):
        y = 1.0
        while abs(y * y - (1 + x * x)) > 1e-6 * y * y:
            y = (y + (1 + x * x) / y) / 2
        return y

    layer = nn.Activation(root, lambda x: x / root(x), check=False)
    model, (x, _) = nn.Sequential(nn.Linear(5, 5), layer, seed=0), table(9)
    z = x @ model.state_dict()["0.weight"].T + model.state_dict()["0.bias"]
    assert_close(model.predict(x), np.hypot(1, z), 2e-6)
    assert not layer.vectorizes
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("function", "derivative"),
    [
        (math.sin, np.cos),
        (lambda x: max(x, 0), lambda x: x > 0),
        (math.log1p, lambda x: 1 / (1 + x)),
        (lambda x: math.sin(300 * x) + 1e6, lambda x: 300 * math.cos(300 * x)),
    ],
)
def test_a_right_derivative_passes(function, derivative):
    assert nn.Activation(function, derivative)(0.25) == pytest.approx(function(0.25))


def test_a_wrong_derivative_is_refused():
    with pytest.raises(ValueError, match=r"does not match.* at x=.*check=False"):
        nn.Activation(swish, sigmoid)
    with pytest.raises(ValueError, match="does not match"):
        nn.Activation(lambda x: 1e-9 * x, lambda x: 1.01e-9 if x < -5 else 1e-9)
    with pytest.raises(ValueError, match="does not match"):
        nn.Loss(huber, lambda prediction, target: target - prediction)
    with pytest.raises(ValueError, match="not finite anywhere"):
        nn.Activation(lambda x: math.nan, abs)


def recursive(x):
    return x if x < 1 else recursive(x / 2)


def raising(x):
    assert x > 0
    return x


OPTIONS = {"gain": 1.0}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (3, "function must be a function, got 3"),
        (lambda x: OPTIONS["gain"] * x, "reads `OPTIONS`, and so uses a dict"),
        (lambda x: x.size, r"Unknown attribute 'size'.*test_custom.py, line \d+"),
        (lambda x: math.nothing(x), "no attribute 'nothing'"),
        (lambda x, y: x, r"missing a required argument.*must take \(x\)"),
        (lambda x: None, "return one number"),
        (recursive, "is recursive"),
        (raising, "has a raise or an assert"),
    ],
)
def test_what_cannot_compile_gets_a_short_message(function, message):
    with pytest.raises(TypeError, match=message) as caught:
        nn.Activation(function, abs)
    assert len(str(caught.value)) < 400
    assert "\n" not in str(caught.value)


def test_copies_keep_training():
    x, _ = table(40)
    loss = nn.Loss(huber, huber_slope)
    model = nn.mlp([5, 8, 3], activation=nn.Activation(swish, swish_slope, name="own"), seed=0)
    assert "Activation('own')" in repr(model)
    models = [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in models:
        each.fit(x, x[:, :3], loss=pickle.loads(pickle.dumps(loss)), epochs=1)
        assert each.layers == model.layers
        assert_same_state(each.state_dict(), model.state_dict())
    unnamed = nn.mlp([5, 8, 3], activation=nn.Activation(lambda x: x, lambda x: 1))
    np.testing.assert_array_equal(copy.deepcopy(unnamed).predict(x), unnamed.predict(x))
