"""Building a model, its state, and prediction."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import fastnn as nn
from tests import reference
from tests.helpers import assert_close, assert_same_state, table


@pytest.fixture
def trained(device):
    model = nn.mlp(
        [5, 70, 33, 3], activation="gelu", norm="batch", dropout=0.2, seed=0, device=device
    )
    model.fit(*table(300), loss="cross_entropy", epochs=1)
    return model


def test_mlp_builds_the_usual_stack():
    hidden = nn.Linear(4, 8, bias=False), nn.BatchNorm(8), nn.Tanh(), nn.Dropout(0.1)
    model = nn.mlp(np.array([4, 8, 2]), activation="tanh", norm="batch", dropout=0.1)
    assert model.layers == (*hidden, nn.Linear(8, 2))
    assert nn.mlp([4, 8, 2]).layers == (nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def test_print_shows_shapes_and_counts():
    model = nn.Sequential(nn.Linear(784, 100), nn.Residual(nn.BatchNorm(100), nn.ReLU()))
    lines = [" ".join(line.split()) for line in str(model).splitlines()]
    assert lines[0] == "Sequential on cpu, float32"
    assert lines[2] == "0 Linear(784, 100) (rows, 100) 78,500"
    assert lines[3] == "1 Residual (rows, 100) 0"
    assert lines[-2:] == ["1.1 ReLU() (rows, 100) 0", "total 78,700"]


def test_initial_weights_follow_the_seed_and_pytorch(device):
    first, again, other = (
        nn.mlp([400, 300], seed=seed, device=device).state_dict() for seed in (1, 1, 2)
    )
    assert_same_state(first, again)
    assert not np.array_equal(first["0.weight"], other["0.weight"])
    for values in first.values():
        assert 0.049 < abs(values).max() <= 0.05
        assert values.std() == pytest.approx(0.05 / 3**0.5, 0.1)


@pytest.mark.parametrize("rows", [0, 1, 2, 33, 129, 5000])
def test_a_prediction_does_not_depend_on_the_batch(trained, rows):
    x, before = table(5000)[0], trained.state_dict()
    assert_close(
        trained.predict(x[:rows]), reference.Model(trained).predict(x)[:rows], 3e-6, floor=1
    )
    assert_same_state(trained.state_dict(), before)


def test_results_and_state_dicts_are_copies(trained):
    x = table(10)[0]
    first = trained.predict(x)
    kept = first.copy()
    for value in trained.state_dict().values():
        value[...] = 0
    trained.predict(-x)
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(trained.predict(x), kept)


def test_predict_follows_every_change_of_state(trained):
    x, y = table(40)
    changes = [
        lambda: trained.train_step(x, y, loss="cross_entropy"),
        lambda: trained.backward(trained.forward(x + 1)),
        lambda: trained.step(nn.SGD(0.01)),
        lambda: trained.load_state_dict({k: 2 * v for k, v in trained.state_dict().items()}),
    ]
    for change in changes:
        trained.predict(x)
        change()
        assert_close(trained.predict(x), reference.Model(trained).predict(x), 3e-6)


def test_nan_in_a_row_stays_in_that_row(trained):
    x = table(40)[0]
    x[17, 1] = np.nan
    assert np.array_equal(
        np.isnan(trained.predict(x)), np.broadcast_to(np.arange(40)[:, None] == 17, (40, 3))
    )


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        lambda x: pd.DataFrame(x).convert_dtypes(),
        lambda x: np.repeat(x[::-1], 2, 0)[::-2],
        lambda x: np.broadcast_to(x, x.shape),
        *(
            lambda x, code=code: x.astype(code)
            for code in ["?", "u1", "i2", "i4", "i8", "f2", "f8", ">f4"]
        ),
    ],
)
def test_data_as_users_have_it_gives_the_same_bits(device, form):
    x = (table(70)[0] > 0).astype(np.float32)
    y = x[:, 0].copy()
    clean, real = (nn.mlp([5, 8, 2], seed=0, device=device) for _ in "ab")
    options = {"loss": "cross_entropy", "epochs": 1, "batch_size": 32}
    expected = clean.fit(x, y, sample_weight=x[:, 1].copy(), **options).loss
    assert real.fit(form(x), form(y), sample_weight=form(x[:, 1]), **options).loss == expected
    np.testing.assert_array_equal(real.predict(form(x)), clean.predict(x), strict=True)


def test_rows_past_32_bits(tmp_path):
    x = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(17, 2**27))[:, -5:]
    x[:], y = table(17)
    far, near = (nn.mlp([5, 8, 3], seed=0) for _ in "ab")
    assert far.train_step(x, y, loss="cross_entropy") == near.train_step(
        x.copy(), y, loss="cross_entropy"
    )
    np.testing.assert_array_equal(far.predict(x), near.predict(x.copy()))


def test_eight_threads_predict_at_once(trained):
    inputs = [table(rows, seed=rows)[0] for rows in (1, 3, 40, 100, 700, 1500, 3000, 9000)]
    expected = [trained.predict(x) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        for found, right in zip(pool.map(trained.predict, inputs * 12), expected * 12):
            np.testing.assert_array_equal(found, right)


def test_threads_that_train_at_once_get_the_same_bits(device):
    def train(_):
        model = nn.mlp([5, 64, 64, 3], norm="batch", seed=0, device=device)
        model.fit(*table(2000), loss="cross_entropy", epochs=2)
        return model.state_dict()

    with ThreadPoolExecutor(4) as pool:
        for state in list(pool.map(train, range(4))):
            assert_same_state(state, train(0))


def test_dropout_keeps_the_mean_with_fresh_independent_masks(device):
    model = nn.Sequential(nn.Linear(1, 300), nn.Dropout(0.25), seed=0, device=device)
    model.load_state_dict({"0.weight": np.zeros((300, 1)), "0.bias": np.full(300, 3)})
    first, second = (model.forward(np.zeros(400)) for _ in "ab")
    assert set(np.unique(first)) == {0, 4}
    assert first.mean() == pytest.approx(3, abs=0.02)
    for a, b in [(first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.012
    assert (model.predict(np.zeros(4)) == 3).all()


def test_moving_takes_all_state_along(trained):
    x, y = table(40)
    twin = pickle.loads(pickle.dumps(trained))
    assert twin.device == trained.device
    for model in (trained, twin):
        model.backward(model.forward(x))
    assert twin.to("cpu").to(trained.device) is twin
    for model in (trained, twin):
        model.step()
        model.fit(x, y, loss="cross_entropy", epochs=1)
    assert_same_state(twin.state_dict(), trained.state_dict())


def test_a_gpu_models_pickle_opens_without_that_gpu():
    model = nn.mlp([5, 3])
    restore, (kind, version, state) = model.__reduce__()
    with pytest.warns(UserWarning, match="was on cuda:99, and opens on the CPU"):
        opened = restore(kind, version, state | {"device": "cuda:99"})
    assert_same_state(opened.state_dict(), model.state_dict())
    with pytest.raises(nn.DeviceError):
        model.to("cuda:99")


def test_a_prediction_like_the_last_sees_all_that_has_changed(device):
    model = nn.mlp([5, 8, 3], activation="tanh", norm="batch", seed=0, device=device)
    (x, y), results = table(12), []
    for step in range(3):
        twin = reference.Model(model)
        for rows in [x[:4], x[4:8], x[::3], x[8:].astype(np.float64), x[8:].tolist(), x[:4]]:
            results.append((model.predict(rows), twin.predict(np.asarray(rows))))
        with pytest.raises(ValueError, match="must have shape"):
            model.predict(x[:4, :4])
        model.train_step(x, y, loss="cross_entropy", optimizer=nn.SGD(0.5 + step))
    for found, expected in results:
        assert_close(found, expected, 1e-5)


@pytest.mark.parametrize("rows", [1, 7, 5000])
def test_rows_are_read_where_they_lie(device, rows):
    model, x = (
        nn.mlp([70, 100, 3], activation="tanh", seed=0, device=device),
        table(2 * rows, 90)[0],
    )
    twin, views = reference.Model(model), [x[:rows, :70], x[::-2, 20:], x[::2, 69::-1]]
    for view in [*views, np.broadcast_to(x[0, :70], (rows, 70))]:
        assert_close(model.predict(view), twin.predict(view), 1e-5)


def test_bandwidth_sets_how_wiggly_a_first_sine_starts():
    def start(*options):
        return nn.mlp([2, 64, 64, 1], activation=nn.Sine(*options), seed=0)

    x = np.random.default_rng(0).uniform(-1, 1, (2500, 2))
    y = np.sin(np.pi * x).prod(1)
    assert_close(10 * start(5, 3).state_dict()["0.weight"], start(5).state_dict()["0.weight"], 1e-6)
    model = start(1, 3)
    model.fit(
        x[:2000],
        y[:2000],
        loss="mse",
        epochs=100,
        optimizer=nn.Adam(nn.schedules.Cosine(3e-3, 1600)),
    )
    assert model.evaluate(x[2000:], y[2000:], loss="mse") < 0.02**2 * y.var()
