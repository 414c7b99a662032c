"""A model inside a user's own Numba code."""

import pickle

import numba
import numpy as np
import pytest
from numba.core.errors import NumbaWarning, TypingError

import fastnn as nn
from tests import zoo
from tests.helpers import assert_close, run_python, table

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def rows_through(f, x, outputs, jacobian=False):
    out, jac = np.empty((len(x), outputs)), np.empty((len(x), outputs, x.shape[1]))
    for i in range(len(x)):
        f(x[i], out[i], *[jac[i]] * jacobian)
    return (out, jac) if jacobian else out


@pytest.mark.parametrize("name", zoo.STACKS)
def test_every_layer_matches_predict(name, dtype):
    model, x = zoo.trained(name, dtype)
    out, jac = rows_through(model.as_njit(jacobian=True), x, 3, True)
    assert_close(out, model.predict(x), TOLERANCE[dtype])
    assert_close(jac, model.jacobian(x), TOLERANCE[dtype])
    np.testing.assert_array_equal(rows_through(model.as_njit(), x, 3), out)


def test_a_jacobian_with_more_outputs_than_inputs(device):
    x = zoo.TIMES
    model = nn.Sequential(
        nn.Whiten.from_data(x),
        *zoo.STACKS["residual"][:-1],
        nn.Activation(lambda x: x + 0.1 * x**3, lambda x: 1 + 0.3 * x * x),
        nn.BatchNorm(19),
        nn.Unstandardize(np.arange(19), 1 + np.arange(19)),
        seed=0,
        device=device,
    )
    out, jac = rows_through(model.as_njit(jacobian=True), x, 19, True)
    assert_close(out, model.predict(x), 1e-5)
    assert_close(jac, model.jacobian(x), 1e-5)


def test_a_norm_that_cannot_fold_keeps_its_accuracy():
    x = np.float32(table(50)[0] + 1e4)
    for norm in (nn.BatchNorm(5), nn.BatchWhitening(5), nn.LayerNorm(5)):
        model = nn.Sequential(norm, nn.Linear(5, 3), seed=0)
        model.fit(x, x[:, :3] - 1e4, loss="mse", epochs=1)
        assert_close(rows_through(model.as_njit(), x, 3), model.predict(x), 1e-5)


@pytest.fixture(scope="module")
def small():
    model = nn.mlp([5, 33, 5], activation="tanh", seed=0)
    return model, model.as_njit(), table(500)[0]


def test_any_dtype_and_strides_and_in_place(small):
    model, f, x = small
    expected, out = model.predict(x[:1])[0], np.zeros(11, np.float32)
    f(np.asfortranarray(x)[0], out[-2::-2])
    assert_close(out[-2::-2], expected, 1e-6)
    assert not out[::2].any()
    f(tuple(x[0].tolist()), out[:5])
    assert_close(out[:5], expected, 1e-6)
    row = x[0].astype(np.float64)
    f(row, row)
    assert_close(row, expected, 1e-6)
    row[2] = np.nan
    f(row, row)
    assert np.isnan(row).all()


def test_it_is_frozen_and_outlives_the_model_in_prange():
    """In a process of its own, since Numba's threads do not survive the forks of other tests."""
    code = """
        import gc, numba, numpy as np, fastnn
        from numba.core.runtime import rtsys
        x = np.random.default_rng(0).standard_normal((20000, 5))
        model, out = fastnn.mlp([5, 300, 3], norm="layer", seed=0), np.empty((len(x), 3))
        f, expected = model.as_njit(), model.predict(x)
        model.load_state_dict({k: 0 * v for k, v in model.state_dict().items()})

        @numba.njit(parallel=True)
        def every(x, out):
            for i in numba.prange(len(x)):
                f(x[i], out[i])

        every(x[:2], out[:2])
        del model, f
        gc.collect()
        litter = [np.full(size, np.nan) for size in (300, 1000, 3000) * 100]
        before = rtsys.get_allocation_stats().alloc
        every(x, out)
        print(abs(out - expected).max() < 1e-5, rtsys.get_allocation_stats().alloc - before < 10)

        with_jacobian = fastnn.mlp([5, 3]).as_njit(jacobian=True)

        @numba.njit(parallel=True)
        def with_short_rows(x, out, jac):
            for i in numba.prange(len(x)):
                with_jacobian(x[i, : 5 - (i % 100 == 1)], out[i], jac[i])

        out, jac = np.full((900, 3), np.inf), np.full((900, 3, 5), np.inf)
        with_short_rows(x[:900], out, jac)
        both, short = np.hstack([out, jac.reshape(900, -1)]), np.arange(900) % 100 == 1
        print(np.isnan(both[short]).all() and np.isfinite(both[~short]).all())
    """
    settings = {"NRT_STATS": "1", "NUM_THREADS": "3", "THREADING_LAYER": "workqueue"}
    output = run_python(code, **{f"NUMBA_{key}": value for key, value in settings.items()})
    assert output.split() == ["True"] * 3


def test_a_pickle_works_in_another_process(small, tmp_path):
    model, f, x = small
    (tmp_path / "f").write_bytes(pickle.dumps((f, x[0], model.predict(x[:1])[0])))
    code = f"""
        import pickle
        f, x, expected = pickle.load(open({str(tmp_path / "f")!r}, "rb"))
        f(x, x)
        print(abs(x - expected).max() < 1e-6)
    """
    assert run_python(code) == "True"


def test_a_caller_is_not_cached_with_old_weights(small):
    _, f, x = small
    namespace = {"f": f, "__name__": __name__}
    exec(compile("def caller(x):\n    f(x, x)", __file__, "exec"), namespace)
    with pytest.warns(NumbaWarning, match="Cannot cache"):
        numba.njit(cache=True)(namespace["caller"])(x[0].copy())


def test_wrong_lengths_raise_and_write_nothing(small):
    model, f, _ = small
    g, out = model.as_njit(jacobian=True), np.zeros(6)
    caller = numba.njit(lambda function, x, out: function(x, out))
    with pytest.raises(ValueError, match="x must have 5 values"):
        caller(f, np.ones(4), out[:5])
    with pytest.raises(ValueError, match="out must have 5 values"):
        caller(f, np.ones(5), out)
    with pytest.raises(ValueError, match=r"jac must have the shape \(5, 5\)"):
        g(np.ones(5), out[:5], np.zeros((5, 4)))
    assert not out.any()


def test_wrong_types_are_refused(small):
    _, f, x = small
    with pytest.raises(TypingError, match="x must be one row"):
        f(x[:5], np.zeros(5))
    with pytest.raises(TypingError, match="x must be one row"):
        f(x[0].tolist(), np.zeros(5))
    with pytest.raises(TypingError, match="out must be a writable 1-D array of floats"):
        f(x[0], np.zeros(5, int))


def test_the_stack_is_bounded():
    deep, x = nn.mlp([2, *[400] * 170, 1], seed=0), np.ones((1, 2))
    assert_close(rows_through(deep.as_njit(), x, 1), deep.predict(x), 1e-5)
    with pytest.raises(ValueError, match="KiB of stack"):
        deep.as_njit(jacobian=True)
    with pytest.raises(ValueError, match="KiB of stack"):
        nn.mlp([1, 40_000, 1]).as_njit()
