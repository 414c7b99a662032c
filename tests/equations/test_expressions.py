"""What an expression may hold, and the errors for what it may not."""

import copy
import math
import pickle

import numpy as np
import pytest
import sympy
from scipy import special

import fastnn as nn
from tests.equations import cases
from tests.equations.cases import STACKS, rows, shaken
from tests.helpers import assert_close, assert_same_state, run_python

S = sympy
FUNCTIONS = {
    **{getattr(S, name): getattr(np, name) for name in "exp log sqrt sin cos tan".split()},
    **{getattr(S, name): getattr(np, name) for name in "sinh cosh tanh".split()},
    **{getattr(S, f"a{n}"): getattr(np, f"arc{n}") for n in "sin cos tan sinh tanh".split()},
    S.erf: special.erf,
    S.erfc: special.erfc,
    S.loggamma: special.gammaln,
    S.sec: lambda a: 1 / np.cos(a),
    S.coth: lambda a: 1 / np.tanh(a),
    S.sech: lambda a: 1 / np.cosh(a),
    S.sinc: lambda a: np.sin(a) / a,
    lambda a: S.acosh(a + 1): lambda a: np.arccosh(a + 1),
    lambda a: S.atan2(a - 0.5, -a): lambda a: np.arctan2(a - 0.5, -a),
    lambda a: a**-3 + a**2.5 + a**70 + 2**a + a**a: lambda a: a**-3 + a**2.5 + a**70 + 2**a + a**a,
    lambda a: abs(a - 0.5) ** 3 + S.sign(a - 0.4): lambda a: abs(a - 0.5) ** 3 + np.sign(a - 0.4),
    lambda a: abs(S.log(2 * a)): lambda a: abs(np.log(2 * a)),
    lambda a: S.floor(5 * a) * a + S.ceiling(-3 * a): lambda a: (
        np.floor(5 * a) * a + np.ceil(-3 * a)
    ),
    lambda a: S.Max(a, 0.4, 1 - a) - S.Min(a, 0.3): (
        lambda a: np.maximum(a, 1 - a) - np.minimum(a, 0.3)
    ),
    lambda a: a * S.Heaviside(a - 0.5) * S.E / S.pi: lambda a: a * (a > 0.5) * np.e / np.pi,
    lambda a: S.Piecewise(
        (S.sqrt(a - 0.5), (a > 0.5) & (a <= 0.8)), (-a, (a < 0.2) | (a >= 0.9)), (1, True)
    ): (
        lambda a: np.select(
            [(a > 0.5) & (a <= 0.8), (a < 0.2) | (a >= 0.9)], [abs(a - 0.5) ** 0.5, -a], 1
        )
    ),
}


def test_every_function_and_its_slope(device):
    model = nn.Sequential(nn.Linear(1, 1), device=device, precision="float64")
    model.load_state_dict({"0.weight": [[1.0]], "0.bias": [0.0]})
    x, step = np.linspace(0.0731, 0.9417, 70), 1e-7
    for function, expected in FUNCTIONS.items():
        slopes = (expected(x + step) - expected(x - step)) / (2 * step)
        found = model.apply(lambda x, u, y, f=function: [f(u[0]), f(u[0]).diff(x[0])], x)
        assert_close(found[:, 0], expected(x), 1e-13)
        assert_close(found[:, 1], slopes, 1e-7)
        loss = nn.RowLoss(lambda x, u, y, f=function: f(u[0]))
        bias = cases.gradients_of_step(model, x, loss=loss)[1]["0.bias"]
        assert_close(bias, [slopes.mean()], 1e-7, floor=1)


def test_other_ways_to_write_an_equation_give_the_same():
    model, (x, y) = shaken(STACKS["deep"]), rows(9)
    expected = model.apply(lambda x, u, y: [v.diff(x[0], x[1]) - y[0] for v in u], x, y)
    for function in [
        lambda x, u, y: (S.diff(v, x[1], x[0]) - y[0] for v in u),
        lambda x, u, y: tuple(S.Derivative(v, x[0], x[1]) - y[0] for v in u),
        lambda x, u, y: S.Matrix(u).jacobian(x)[:, 0].diff(x[1]) - S.ones(2, 1) * y[0],
        lambda x, u, y: np.array([S.simplify(S.hessian(v, x)[0, 1]) for v in u]) - y[0],
        lambda x, u, y: [[(np.float32(2) * v).diff(x[0], x[1]) / 2 - y[0]] for v in u],
    ]:
        assert_close(model.apply(function, x.tolist(), y[:, 0]), expected, 1e-15)
    assert_close(model.apply(lambda x, u, y: [3, y[1]], x, y), np.c_[np.full(9, 3), y[:, 1]], 0)
    assert model.apply(cases.poisson, x[:0], y[:0]).shape == (0, 1)
    assert model.hessian(x[:0]).shape == (0, 2, 3, 3)


def test_the_slope_of_a_derivatives_size_is_finite_at_zero():
    model = nn.Sequential(nn.Linear(1, 1), nn.Sine(), precision="float64")
    model.load_state_dict({"0.weight": [[0.0]], "0.bias": [0.0]})
    assert model.apply(lambda x, u, y: abs(u[0].diff(x[0])).diff(x[0]), [1.0]) == 0


def doubled(times):
    def function(x, u, y):
        value = u[0]
        for _ in range(times):
            value = S.sin(value) + S.cos(value)
        return value

    return function


def nested(x, u, y):
    value = u[0]
    for _ in range(70):
        value = S.sin(value)
    return value


EVIL = "__import__('os').abort()"
ERRORS = {
    "NumPy or math on a symbol; use SymPy's": lambda x, u, y: u[0] - np.sin(x[0]),
    "such as sympy.sin": lambda x, u, y: math.exp(u[0]),
    "Piecewise": lambda x, u, y: u[0] if x[0] > 0 else 0,
    "sympy.Max": lambda x, u, y: max(u[0], 0),
    "third derivative": lambda x, u, y: u[0].diff(x[0], 2).diff(x[1]),
    "x has 3, u has 2 and y has 4": lambda x, u, y: u[2],
    "too many values": lambda x, u, y: [s * t * u[0] for s, t in [x]],
    "20,000 operations": doubled(13),
    "nest at most 64": nested,
    "has no value": lambda x, u, y: u[0] + S.Symbol(EVIL),
    "cannot hold __import__": lambda x, u, y: u[0] + S.Function(EVIL)(x[0]),
    "cannot hold besselj": lambda x, u, y: S.besselj(0, u[0]),
    "got a str": lambda x, u, y: EVIL,
    "got a NoneType": lambda x, u, y: None,
    "lhs - rhs": lambda x, u, y: S.Eq(u[0], y[0]),
    "no expression": lambda x, u, y: [],
    "must be real": lambda x, u, y: u[0] * S.I,
    "row's own x": lambda x, u, y: u[0] - u[0].subs(x[0], 0),
    "with no substitution": lambda x, u, y: u[0].subs(x[0], 2 * x[0]).diff(x[0]),
    "not one of its inputs": lambda x, u, y: u[0].diff(S.Symbol("x0")) + u[1],
    "does not depend on the network": lambda x, u, y: x[0] - y[0],
}


def assert_refused(model, match, **options):
    before = copy.deepcopy(model)
    with pytest.raises((TypeError, ValueError, IndexError), match=match):
        model.fit(*options.pop("data", rows(9)), epochs=1, **options)
    assert_same_state(model.state_dict(), before.state_dict())
    assert model._state.counters == before._state.counters


@pytest.mark.parametrize("match", ERRORS)
def test_a_bad_function(match):
    assert_refused(shaken(STACKS["deep"]), match, loss=nn.LeastSquares(ERRORS[match]))


def test_an_expression_within_the_limit_is_taken():
    assert np.isfinite(shaken(STACKS["deep"]).apply(doubled(11), rows(3)[0])).all()


def test_bad_uses_of_a_loss():
    model, (x, y) = shaken(STACKS["deep"]), rows(9)
    assert_refused(model, "must give one expression, got 4", loss=nn.RowLoss(cases.forces))
    assert_refused(model, r"write fastnn.LeastSquares\(function\)", loss=cases.poisson)
    assert_refused(model, "needs targets", loss="mse", data=(x,))
    assert_refused(model, "y has 0", loss=nn.LeastSquares(cases.poisson), data=(x,))
    assert_refused(model, "finite", loss=nn.LeastSquares(cases.poisson), data=(x, y * np.nan))
    assert_refused(model, "same number", loss=nn.LeastSquares(cases.poisson), data=(x, y[1:]))
    with pytest.raises(TypeError, match="must be a function"):
        nn.RowLoss("u[0]**2")
    with pytest.raises(ValueError, match="the most is 10,000"):
        nn.mlp([3000, 2, 2], activation="tanh").hessian(np.zeros((1, 3000)))


def test_networks_that_lack_a_derivative():
    second, first = nn.LeastSquares(cases.poisson), nn.LeastSquares(cases.forces)
    hinged = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LeakyReLU(), nn.Linear(4, 2), seed=0)
    assert_refused(hinged, "through ReLU alone is 0.*tanh", loss=second)
    with pytest.raises(ValueError, match="ReLU alone"):
        hinged.hessian(rows(2)[0])
    cases.check_training(shaken(hinged.layers), first, *rows(9))
    assert not nn.Sequential(nn.Linear(3, 2)).hessian(rows(2)[0]).any()
    own = shaken(nn.mlp([3, 4, 1], activation=nn.Activation(math.sin, math.cos)).layers)
    assert_refused(own, "more than the first derivative of layer 1.*SymPy", loss=first)
    slopes = own.apply(lambda x, u, y: [u[0].diff(s) for s in x], rows(9)[0])
    assert_close(slopes, own.jacobian(rows(9)[0])[:, 0], 1e-14)


def test_batch_statistics_would_mix_the_rows():
    model, loss, (x, y) = shaken(STACKS["batch norms"]), nn.LeastSquares(cases.poisson), rows(9)
    remedy = "layer 1 would mix the rows.*freeze_statistics=True"
    assert_refused(model, remedy, loss=loss)
    assert_refused(model, remedy, loss="mse", optimizer=nn.BFGS(), data=(x, y[:, :2]))
    assert_refused(model, remedy, loss="mse", terms=[nn.Term(x, y, loss=loss)], data=(x, y[:, :2]))
    with pytest.raises(ValueError, match=remedy):
        model.train_step(x, y, loss=loss)
    twin, squared = (
        copy.deepcopy(model),
        nn.LeastSquares(lambda x, u, y: [u[0] - y[0], u[1] - y[1]]),
    )
    assert model.train_step(x, y, loss=squared) == pytest.approx(
        twin.train_step(x, y[:, :2], loss="mse")
    )
    cases.check_inference(model, cases.poisson, x, y)  # with the statistics that have just moved


def test_the_function_is_called_once_and_a_new_loss_sees_an_edit():
    calls, scale = [], 1.0

    def scaled(x, u, y):
        calls.append(x)
        return scale * u[0].diff(x[0])

    model, x, loss = shaken(STACKS["deep"]), rows(9)[0], nn.LeastSquares(scaled)
    model.fit(x, loss=loss, epochs=2, validation_data=(x, None))
    once = model.evaluate(x, loss=loss)
    assert len(calls) == 1 and all(symbol.is_real for symbol in calls[0])
    scale = 3.0
    assert np.mean(model.apply(loss, x) ** 2) == pytest.approx(once)
    assert model.evaluate(x, loss=nn.LeastSquares(scaled)) == pytest.approx(9 * once)


def test_losses_and_terms_pickle():
    model, (x, y) = shaken(STACKS["constants"]), rows(9)
    options = {
        "loss": nn.RowLoss(cases.poisson),
        "terms": [nn.Term(x, y, loss=nn.LeastSquares(cases.forces))],
    }
    expected = model.evaluate(x, y, **options)
    assert model.evaluate(x, y, **pickle.loads(pickle.dumps(options))) == expected


def swish(x):
    return x / (1 + S.exp(-x))


def log_cosh(prediction, target):
    return S.log(S.cosh(prediction - target))


def test_functions_with_no_derivative(device, dtype, tmp_path):
    (x, y), tolerance = rows(40), 1e-12 if dtype == "float64" else 2e-6
    own, built_in = (
        shaken(nn.mlp([3, 9, 4], activation=each).layers, device, dtype)
        for each in (nn.Activation(swish), "silu")
    )
    for scale in 1, 300, 1e5:  # far out, the derivatives' terms overflow
        assert_close(own.jacobian(scale * x), built_in.jacobian(scale * x), 30 * tolerance)
        assert_close(own.hessian(scale * x), built_in.hessian(scale * x), 30 * tolerance, floor=1)
    by_hand = nn.Loss(lambda p, t: math.log(math.cosh(p - t)), lambda p, t: math.tanh(p - t))
    losses = nn.Loss(log_cosh), by_hand
    found, expected = (cases.gradients_of_step(own, x, y, loss=loss)[1] for loss in losses)
    cases.assert_gradients(found, expected, 10 * tolerance)
    own.save(tmp_path / "model")
    for twin in (
        pickle.loads(pickle.dumps(own)),
        nn.load(tmp_path / "model", device, custom=own.layers[1]),
    ):
        assert_close(twin.hessian(x), own.hessian(x), 0)


def test_bad_functions_with_no_derivative():
    with pytest.raises(TypeError, match="use SymPy's"):
        nn.Activation(lambda x: math.tanh(x))
    with pytest.raises(TypeError, match="Piecewise"):
        nn.Loss(lambda p, t: p if p > t else t)
    with pytest.raises(ValueError, match="has no value"):
        nn.Activation(lambda x: x * S.Symbol(EVIL))
    first, second = (nn.Activation(lambda x, k=k: k * x**2) for k in (2.0, 2.0000001))
    assert first(3.0) == 18 and second(3.0) > 18


def test_sympy_is_imported_only_for_a_users_function():
    code = """
        import sys, fastnn
        model = fastnn.mlp([1, 4, 2], activation="tanh")
        model.fit([0.0, 1.0], [1.0, 2.0], loss=fastnn.GaussianNLL(), epochs=1)
        loss = fastnn.LeastSquares(lambda x, u, y: u[0])
        print("sympy" in sys.modules)
        model.evaluate([1.0], loss=loss)
        print("sympy" in sys.modules)
    """
    assert run_python(code).split() == ["False", "True"]


def test_gaussian_nll(device):
    def by_hand(x, u, y):
        return sum((u[2 + i] + (y[i] - u[i]) ** 2 / S.exp(u[2 + i])) / 2 for i in range(2)) / 2

    layers = nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 4), nn.Constants(1.0)
    model, (x, y), weight = shaken(layers, device), rows(70, targets=2), np.arange(70.0)
    cases.check_training(model, nn.RowLoss(by_hand), x, y, weight=weight)
    (value, found), (expected, gradients) = (
        cases.gradients_of_step(model, x, y, loss=loss, sample_weight=weight)
        for loss in (nn.GaussianNLL(), nn.RowLoss(by_hand))
    )
    assert value == pytest.approx(expected, rel=1e-13)
    cases.assert_gradients(found, gradients, 1e-12)
    assert_refused(model, "and so 2 outputs", loss=nn.GaussianNLL(), data=(x, y[:, 0]))
    scaled = nn.Sequential(*layers[:3], nn.Unstandardize(np.zeros(4), np.ones(4)))
    assert_refused(scaled, "scale y", loss=nn.GaussianNLL(), data=(x, y))
