"""The targets for two MPI ranks, and for data larger than is wanted in memory."""

import json
import os
import subprocess
import sys
import threading
import timeit
from pathlib import Path

import numpy as np
import pytest

import fastnn
from bench import cases, with_fastnn
from tests.helpers import ROOT, run_python
from tests.nn.test_mpi import MPIEXEC

MAPPED_ROWS = 1_280_000  # of the `paper` case: 4 GB


@pytest.fixture(autouse=True)
def on_linux_cpus(on_the_cpu):
    if sys.platform != "linux":
        pytest.skip("these targets are for Linux")


def print_rank_times():
    """An epoch of `wide`: on rank 0 alone, and on all ranks, in turns."""
    from mpi4py import MPI

    comm, net = MPI.COMM_WORLD, cases.NETS["wide"]
    fastnn.set_num_threads(1)
    x, y = cases.epoch_of_data(net, "cpu")
    shard = x[comm.rank :: comm.size].copy(), y[comm.rank :: comm.size]
    alone, together, times = with_fastnn.model_of(net), with_fastnn.model_of(net), []
    options = {"loss": "cross_entropy", "epochs": 4, "batch_size": net.batch, "recalibrate": False}
    for _ in range(6):
        one = timeit.timeit(lambda: comm.rank or alone.fit(x, y, **options), number=1)
        comm.Barrier()
        times.append(
            [one, timeit.timeit(lambda: together.fit(*shard, **options, comm=comm), number=1)]
        )
    if comm.rank == 0:
        assert together.evaluate(x, y, loss="cross_entropy") < 0.1
        print(json.dumps(times[1:]))


def test_two_ranks(report):
    code = "from bench.test_scaling_targets import *; print_rank_times()"
    command, environment = (
        [MPIEXEC, "-n", "2", sys.executable, "-c", code],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    one, two = np.array(json.loads(subprocess.check_output(command, env=environment))).T
    report("`wide` on two one-thread ranks, against one", np.median(two / one), 0.588)


def private_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0]) / 1000


def print_epoch_time(path, mode):
    """The least time of a `fit` of one epoch, and the most private memory."""
    x, net, peak, done = np.load(path, mode), cases.NETS["paper"], [0.0], threading.Event()
    y, model = x[:, :10].argmax(1).astype(np.int8), with_fastnn.model_of(net)

    def watch():
        while not done.wait(0.05):
            peak.append(private_megabytes())

    threading.Thread(target=watch).start()
    options = {
        "loss": "cross_entropy",
        "epochs": 1,
        "batch_size": net.batch,
        "optimizer": fastnn.SGD(0.1),
    }
    took = min(timeit.repeat(lambda: model.fit(x, y, **options), number=1, repeat=4))
    done.set()
    assert model.evaluate(x[:5000], y[:5000], loss="cross_entropy") < 1
    print(json.dumps([took, max(peak)]))


def test_a_memory_map(tmp_path, report):
    path = str(tmp_path / "x.npy")
    x = np.lib.format.open_memmap(path, "w+", np.float32, (MAPPED_ROWS, 784))
    for seed, piece in enumerate(np.split(x, 100)):
        np.random.default_rng(seed).random(dtype=np.float32, out=piece)
    x.flush()
    code = "from bench.test_scaling_targets import *; print_epoch_time({!r}, {!r})"
    mapped, loaded = (json.loads(run_python(code.format(path, mode))) for mode in ("r", None))
    os.remove(path)
    report("Private memory for a 4 GB memory map (MB)", mapped[1], 500)
    report("An epoch on it, against one in memory", mapped[0] / loaded[0], 1.25)
