"""Real `mpiexec` jobs on this host."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT

MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec")

START = """
import json, os, signal, numpy as np, fastnn
from mpi4py import MPI
from tests.helpers import table

comm = MPI.COMM_WORLD
X, Y = table(1003)
x, y = X[comm.rank :: comm.size], Y[comm.rank :: comm.size]
options = {"loss": "cross_entropy", "batch_size": 100}

def new(seed=0):
    return fastnn.mlp([5, 40, 40, 3], activation="tanh", norm="batch", seed=seed)

def flat(model):
    return np.concatenate([value.ravel() for value in model.state_dict().values()]).tolist()

def report(value):
    values = comm.gather(value)
    if values:
        print(json.dumps(values))
"""


def launch(ranks, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def job(ranks, code):
    """What each rank reported."""
    done = launch(ranks, "-c", START + textwrap.dedent(code))
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_end_with_the_weights_of_one_process(ranks):
    code = """
        together, alone, threads = new(comm.rank), new(), []
        options |= {"epochs": 3, "shuffle": False, "optimizer": fastnn.Adam(eps=1e-4)}
        watch = [lambda *_: threads.append(fastnn.get_num_threads())]
        together.fit(x, y, **options, callbacks=watch, comm=comm)
        alone.fit(X, Y, **options)
        report([flat(together), flat(alone), threads[0], fastnn.get_num_threads()])
    """
    results = job(ranks, code)
    together, alone, threads, all_threads = results[0]
    assert all(result[0] == together for result in results)
    np.testing.assert_allclose(together, alone, rtol=0, atol=1e-5)
    assert threads == 1 or threads * ranks <= os.cpu_count()
    assert threads <= all_threads


def test_bad_input_and_ctrl_c_on_one_rank_reach_all():
    code = """
        errors = []
        def interrupt(model, history):
            if comm.rank == 2:
                os.kill(os.getpid(), signal.SIGINT)
        for extra in [{"y": y + 3 * (comm.rank == 1)}, {"y": y, "callbacks": [interrupt]}]:
            try:
                new().fit(x, **extra, **options, epochs=10**9, comm=comm)
            except (ValueError, KeyboardInterrupt) as error:
                errors.append([repr(error), *error.__notes__])
        report(errors)
    """
    first, *others = job(3, code)
    assert others == [first] * 2
    assert "class numbers from 0 to 2" in first[0][0]
    assert first[1] == ["KeyboardInterrupt()", "This error is from rank 2."]


def test_a_killed_job_resumes_from_its_checkpoint(tmp_path):
    path = str(tmp_path / "model.safetensors")
    killed = f"""
def kill(model, history):
    if comm.rank == 0 and len(history.loss) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
new().fit(x, y, **options, epochs=4, callbacks=[fastnn.Checkpoint({path!r}), kill], comm=comm)
"""
    assert launch(2, "-c", START + killed).returncode
    code = f"""
        resumed, whole = fastnn.load({path!r}), new()
        resumed.fit(x, y, **options, epochs=4 - resumed.steps // 11, comm=comm)
        whole.fit(x, y, **options, epochs=4, comm=comm)
        report(flat(resumed) == flat(whole))
    """
    assert job(2, code) == [True, True]


def test_the_example(tmp_path):
    done = launch(
        2, str(ROOT / "examples/distributed.py"), "--rows=4000", f"--checkpoint={tmp_path / 'a'}"
    )
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split("validation loss")[-1]) < 0.05
