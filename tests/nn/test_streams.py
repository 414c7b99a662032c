"""Data that is read by slices, with windows made small enough for small data to need many."""

import threading
import tracemalloc

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn.data import streams
from tests.helpers import assert_close, assert_same_state, table

X, Y = table(6001)
X = np.round(4 * X)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 16_000)
    monkeypatch.setattr(streams, "_BLOCKS", 64)


class Logged:
    """The least that a sliceable array must offer."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, rows):
        self.reads.append((rows.stop - rows.start, threading.current_thread().name))
        return self.array[rows]


def mapped(array, path):
    np.save(path.with_suffix(".npy"), array)
    return np.load(path.with_suffix(".npy"), mmap_mode="r")


def hdf5(array, path):
    file = pytest.importorskip("h5py").File(path, "w")
    return file.create_dataset(
        "data", data=array, chunks=(10, *array.shape[1:]), compression="gzip"
    )


def zarr(array, path):
    stored = pytest.importorskip("zarr").open_array(
        path, mode="w", shape=array.shape, dtype=array.dtype, chunks=(1000, *array.shape[1:])
    )
    stored[:] = array
    return stored


def new(device):
    return nn.mlp([5, 20, 3], norm="batch", seed=0, device=device)


@pytest.mark.parametrize(
    ("store", "kind"),
    [(mapped, "f4"), (mapped, "i1"), (mapped, "f2"), (mapped, ">f8"), (hdf5, "i2"), (zarr, "f8")],
)
def test_in_order_it_trains_as_data_in_memory_does(device, tmp_path, store, kind):
    x, y = store(X.astype(kind), tmp_path / "x"), store(Y, tmp_path / "y")
    scoring = {
        "loss": nn.CrossEntropy(class_weight=[1, 2, 3]),
        "sample_weight": np.arange(6001) % 700 // 100,
    }
    options = scoring | {"epochs": 2, "batch_size": 50, "shuffle": False, "recalibrate": False}
    streamed, plain = new(device), new(device)
    found, expected = streamed.fit(x, y, **options), plain.fit(X, Y, **options)
    assert found.loss == expected.loss
    assert_same_state(streamed.state_dict(), plain.state_dict())
    assert_close(streamed.predict(x), plain.predict(X), 1e-6)
    assert streamed.evaluate(x, y, **scoring) == pytest.approx(
        plain.evaluate(X, Y, **scoring), 1e-6
    )


def test_each_epoch_has_every_row_once_in_long_reads_made_ahead(device):
    y, model = (
        np.arange(6001.0),
        nn.Sequential(nn.Linear(5, 1), device=device, precision="float64", seed=0),
    )
    model.load_state_dict({"0.weight": np.zeros((1, 5)), "0.bias": [0]})
    x = Logged(X)
    history = model.fit(x, y, loss="mse", epochs=3, batch_size=32, optimizer=nn.SGD(0.0))
    np.testing.assert_allclose(history.loss, np.mean(y**2), 1e-13)
    ahead = [rows for rows, thread in x.reads if thread.startswith("fastnn-reader")]
    assert sum(ahead) == 3 * 6001
    assert np.median(ahead) >= 8
    assert not any(thread.name.startswith("fastnn-reader") for thread in threading.enumerate())


def test_data_sorted_by_label_trains_well_and_resumes(device):
    order, options = (
        np.argsort(Y),
        {"loss": "cross_entropy", "batch_size": 50, "optimizer": nn.Adam(0.003)},
    )
    x, y = Logged(X[order]), Y[order]
    whole, halves, plain = new(device), new(device), new(device)
    found = whole.fit(x, y, epochs=4, validation_data=(x, y), **options).val_loss[-1]
    assert found < 1.2 * plain.fit(X, Y, epochs=4, validation_data=(X, Y), **options).val_loss[-1]
    halves.fit(x, y, epochs=2, **options)
    halves.fit(x, y, epochs=2, **options)
    assert_same_state(whole.state_dict(), halves.state_dict())


def test_a_bad_value_far_in_is_found_first():
    x, model = X.copy(), new("cpu")
    x[5999, 3] = np.inf
    with pytest.raises(ValueError, match="inf at row 5999, column 3"):
        model.fit(Logged(x), Y, loss="cross_entropy", epochs=1)
    assert model.steps == 0


def test_a_failed_read_ends_the_fit():
    x = Logged(X)

    def lose_the_disk(*_):
        x.array = None

    with pytest.raises(TypeError, match="not subscriptable"):
        new("cpu").fit(x, Y, loss="cross_entropy", epochs=3, callbacks=[lose_the_disk])


def test_memory_does_not_grow_with_the_data(monkeypatch):
    monkeypatch.setattr(streams, "WINDOW_BYTES", 1 << 20)
    x, y = Logged(np.broadcast_to(np.float16(1), (200_000, 64))), np.zeros(200_000, np.int8)
    model = nn.mlp([64, 2], seed=0)
    model.fit(x[0:300], y[:300], loss="cross_entropy", epochs=1)
    tracemalloc.start()
    model.fit(x, y, loss="cross_entropy", epochs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_an_epoch_does_not_end_on_a_sliver_of_a_window():
    """A window holds 333 rows. The bias ends near the mean of the last few batches."""
    y = np.sort(np.arange(345.0) % 2)
    for seed in range(6):
        model = nn.Sequential(nn.Linear(5, 1), seed=seed)
        x = Logged(np.zeros((345, 10))[:, :5])
        model.fit(x, y, loss="mse", epochs=1, batch_size=4, optimizer=nn.SGD(0.05))
        assert model.state_dict()["0.bias"] == pytest.approx(0.5, abs=0.25)


def test_fixed_layers_are_fitted_a_piece_at_a_time(tmp_path):
    stored = hdf5(X.astype("f2"), tmp_path / "x")
    assert nn.Standardize.from_data(stored) == nn.Standardize.from_data(X)
