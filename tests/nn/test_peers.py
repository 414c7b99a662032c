"""Data-parallel training, with threads standing in for the ranks. `test_mpi.py` has real ones."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import fastnn as nn
from fastnn.nn.data.batches import share
from tests.helpers import assert_close, assert_same_state, table
from tests.nn.test_against_reference import STACKS

X, Y = table(103)


class ThreadComm:
    """What fastnn uses of an mpi4py communicator."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier
        self.Get_rank, self.Get_size = lambda: rank, lambda: len(slots)

    def allgather(self, value):
        self.slots[self.rank] = value
        self.barrier.wait()
        values = copy.deepcopy(self.slots)
        self.barrier.wait()
        return values

    def Allgather(self, own, out):
        out[:] = self.allgather(own)

    def Allreduce(self, in_place, values):
        values[...] = sum(self.allgather(values))

    def Bcast(self, array):
        array[...] = self.allgather(array)[0]


@pytest.fixture
def ranks(monkeypatch):
    """Gives a function that runs `job(comm)` on each rank, and returns their results or errors."""
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(MPI=SimpleNamespace(IN_PLACE=None)))

    def run(size, job):
        slots, barrier = [None] * size, threading.Barrier(size, timeout=200)
        with ThreadPoolExecutor(size) as pool:
            futures = [pool.submit(job, ThreadComm(rank, slots, barrier)) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]

    return run


def compare(ranks, device, layers, shards, dtype="float64", weight=None, **options):
    """Ranks with these shards, each from its own seed, against one process with all the rows."""

    def train(seed, rows, comm=None):
        model = nn.Sequential(*layers, seed=seed, device=device, precision=dtype)
        data = {
            "X": X[rows],
            "y": Y[rows],
            "sample_weight": None if weight is None else weight[rows],
        }
        usual = {"loss": "cross_entropy", "epochs": 2, "optimizer": nn.SGD(0.05, 0.5, clip_norm=1)}
        history = model.fit(
            **data, **usual | options, shuffle=False, validation_data=(X[rows], Y[rows]), comm=comm
        )
        return model.state_dict(), history

    results = ranks(len(shards), lambda comm: train(comm.rank, shards[comm.rank], comm))
    for result in results:
        if isinstance(result, BaseException):
            raise result
        assert_same_state(result[0], results[0][0])
        assert result[1] == results[0][1]
    (state, history), tolerance = train(0, slice(None)), 1e-10 if dtype == "float64" else 3e-5
    for key, expected in state.items():
        assert_close(results[0][0][key], expected, tolerance, floor=0.1)
    assert_close(
        np.array(results[0][1].loss + results[0][1].val_loss),
        history.loss + history.val_loss,
        tolerance,
    )


def dealt(size):
    return [slice(rank, None, size) for rank in range(size)]


@pytest.mark.parametrize("stack", sorted(set(STACKS) - {"ghosts"}))
def test_the_same_batches_give_the_same_weights(ranks, device, stack):
    """The last batch has 3 rows: one on each of three ranks, and none on the fourth."""
    compare(ranks, device, STACKS[stack], [*dealt(3), slice(0)], batch_size=25)


@pytest.mark.parametrize("options", [{}, {"recalibrate": False}, {"freeze_statistics": True}])
def test_float32_and_a_lone_last_row(ranks, device, options):
    compare(ranks, device, STACKS["normed"], dealt(2), "float32", batch_size=34, **options)


def test_weights_are_divided_by_their_mean_over_all_ranks(ranks, device):
    weight = np.arange(103) % 5 * np.where(np.arange(103) < 20, 1e3, 1)
    loss = nn.CrossEntropy(0.1, [1, 2, 3])
    shards = [slice(0), slice(20), slice(20, None)]
    compare(ranks, device, STACKS["normed"], shards, weight=weight, loss=loss, batch_size=200)


def test_ghost_batches_stay_on_their_ranks(ranks, device):
    """One process cuts the batch of 103 where the shards are cut."""
    layers = nn.Linear(5, 20, False), nn.BatchNorm(20, ghost_size=30), nn.Tanh(), nn.Linear(20, 3)
    compare(
        ranks,
        device,
        layers,
        [slice(34), slice(0), slice(34, None)],
        batch_size=200,
        recalibrate=False,
    )


def test_the_moments_are_merged_and_not_averaged(ranks, device):
    def job(comm):
        model, x = nn.Sequential(nn.BatchNorm(1), device=device), [[0], [4, 4, 4], []][comm.rank]
        model.fit(x, x, loss="mse", epochs=1, optimizer=nn.SGD(0.0), comm=comm)
        return [model.state_dict()[f"0.running_{name}"].item() for name in ("mean", "var")]

    assert ranks(3, job) == [[3, 4]] * 3


def test_each_rank_has_its_own_dropout_masks(ranks):
    """All rows are alike, so with shared masks the ranks would have gradients alike too."""

    def job(comm):
        model = nn.Sequential(nn.Linear(1, 400), nn.Dropout(), seed=0)
        before = model.state_dict()["0.bias"]
        model.fit([1], np.full((1, 400), 9), loss="mse", epochs=1, optimizer=nn.SGD(1.0), comm=comm)
        return np.mean(model.state_dict()["0.bias"] == before)

    assert ranks(2, job)[0] == pytest.approx(0.25, abs=0.08)


def raise_unpicklable(model, history):
    raise OSError(lambda: "the disk is full")


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"X": np.where(np.arange(103)[:, None] == 7, np.nan, X)}, ValueError, "nan at row 7"),
        ({"epochs": "3"}, TypeError, "epochs must be an integer"),
        ({"batch_size": 7}, ValueError, "same batch_size, but rank 0 has 128 and rank 1 has 7"),
        ({"validation_data": (X, X)}, ValueError, "same use_of_validation_data"),
        ({"sample_weight": Y + 1}, ValueError, "every rank must have a sample_weight"),
        ({"y": 1e30 * X}, nn.DivergenceError, "diverged in epoch 1"),
        ({"callbacks": [lambda *_: 1 / 0]}, ZeroDivisionError, "division by zero"),
        ({"callbacks": [raise_unpicklable]}, (OSError, RuntimeError), "lambda"),
    ],
)
def test_trouble_on_one_rank_ends_them_all(ranks, device, change, kind, message):
    def job(comm):
        good = {"X": X, "y": X, "loss": "mse", "epochs": 3, "comm": comm}
        nn.mlp([5, 8, 5], norm="batch", device=device).fit(
            **good | (change if comm.rank == 1 else {})
        )

    for error in ranks(3, job):
        assert isinstance(error, kind)
        assert message in str(error)


def test_fixed_layers_fitted_to_each_shard_are_refused(ranks):
    def job(comm):
        model = nn.Sequential(nn.Standardize.from_data(X[comm.rank :: 2]), nn.Linear(5, 5))
        model.fit(X, X, loss="mse", epochs=1, comm=comm)

    assert all("same data in from_data" in str(error) for error in ranks(2, job))


def test_one_rank_stops_all_and_only_rank_0_writes(ranks, tmp_path, capsys):
    def job(comm):
        callbacks = [
            nn.Checkpoint(tmp_path / f"{comm.rank}"),
            lambda _, h: h.rank == 1 and len(h.loss) == 2,
        ]
        options = {"loss": "mse", "epochs": 9, "callbacks": callbacks, "progress": comm.rank == 1}
        return len(nn.mlp([5, 5]).fit(X, X, **options, comm=comm).loss)

    assert ranks(2, job) == [2, 2]
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("counts", [[5, 5], [7, 0, 1, 300], [34, 34, 33], [10**9, 10**9 - 1, 3]])
def test_batches_are_shared_out_whole_and_in_proportion(counts):
    edges = np.unique(np.linspace(0, sum(counts), 400).astype(np.int64))
    data = (
        SimpleNamespace(counts=counts, group=SimpleNamespace(rank=r)) for r in range(len(counts))
    )
    shares = np.array([share(each, edges) for each in data])
    np.testing.assert_array_equal(shares.sum(0), edges)
    assert (np.diff(shares) >= 0).all()
    assert abs(shares - np.outer(counts, edges / sum(counts))).max() <= len(counts)
