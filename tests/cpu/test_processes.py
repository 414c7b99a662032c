"""Threads, forks, signals and the compile cache, each in a fresh process."""

import os
import shutil
import sys

import pytest

from tests.helpers import ROOT, output_of, run_python, start_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork, signals or affinity")

TRAIN = """
import numpy as np, fastnn

x = np.random.default_rng(0).standard_normal((1024, 64), np.float32)

def train(_=None):
    fastnn.set_num_threads(2)
    model = fastnn.mlp([64, 128, 64], norm="batch", seed=0)
    return model.fit(x, x, loss="mse", epochs=2).loss
"""
RELU = "import fastnn; print(fastnn.ops.leaky_relu([-100.0, 2.0]).tolist())"


@linux_only
def test_children_train_after_their_parent_has(tmp_path):
    (tmp_path / "job.py").write_text(TRAIN)
    code = f"""
        import multiprocessing, sys, joblib
        sys.path.insert(0, {str(tmp_path)!r})
        from job import train
        expected = train()
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                print(pool.map(train, range(2)) == [expected] * 2)
        print(joblib.Parallel(2)(joblib.delayed(train)() for _ in range(2)) == [expected] * 2)
    """
    assert run_python(code).split() == ["True"] * 3


@linux_only
def test_more_threads_than_cores_give_the_same_bits():
    crowded = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    processes = [start_python(start + TRAIN + "print(train())") for start in ["", *[crowded] * 3]]
    assert len({output_of(process) for process in processes}) == 1


@linux_only
def test_idle_helpers_go_to_sleep():
    code = """
import pathlib, threading, time
train()
(helper,) = [thread for thread in threading.enumerate() if thread.name.startswith("fastnn")]
status = pathlib.Path(f"/proc/self/task/{helper.native_id}/status")
while True:
    time.sleep(0.1)
    before = status.read_text()  # it counts the thread's context switches
    time.sleep(0.1)
    switches = [text.split("voluntary")[1:] for text in (before, status.read_text())]
    if "sleeping" in before and switches[0] == switches[1]:
        print("asleep")
        break
"""
    assert run_python(TRAIN + code) == "asleep"


@linux_only
def test_thread_limits_are_respected():
    show = "import fastnn; print(fastnn.get_num_threads())"
    assert run_python(show, NUMBA_NUM_THREADS="1") == "1"
    assert (
        run_python(f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {show}")
        == "1"
    )
    quota = "import joblib.externals.loky.backend.context as c; c._cpu_count_cgroup = lambda *_: 1"
    assert run_python(f"{quota}; {show}") == "1"


def test_the_rest_of_the_process_is_left_alone():
    code = f"""
import multiprocessing, sys, numpy, threadpoolctl
before = threadpoolctl.threadpool_info()
{TRAIN}
train()
assert [pool for pool in threadpoolctl.threadpool_info() if pool in before] == before
assert multiprocessing.get_start_method(allow_none=True) is None
assert np.float32(1e-40) * np.float32(2) > 0, "subnormals are still flushed"
print([name for name in ("torch", "fastnn.cuda", "sklearn") if name in sys.modules])
"""
    assert run_python(code) == "[]"


@linux_only
def test_ctrl_c_ends_a_long_epoch_and_leaves_a_usable_model():
    """The epoch would take hours."""
    code = """
        import os, signal, threading, numpy as np, fastnn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = fastnn.mlp([1, 1024, 1024, 1], norm="batch", seed=0)
        x = np.broadcast_to(np.int8(1), (10**9, 1))
        model.fit(x[:300], x[:300], loss="mse", epochs=1)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model.fit(x, x, loss="mse", epochs=1)
        except KeyboardInterrupt:
            print(np.isfinite(model.fit(x[:300], x[:300], loss="mse", epochs=1).loss[0]))
    """
    assert run_python(code) == "True"


def test_four_cold_starts_at_once_fill_one_cache(tmp_path):
    processes = [start_python(RELU, FASTNN_CACHE_DIR=str(tmp_path)) for _ in range(4)]
    assert [output_of(process) for process in processes] == ["[-1.0, 2.0]"] * 4
    warm = f"import fastnn.compiler.cpu.kernel as k; del k.Kernel.compile; {RELU}"
    assert run_python(warm, FASTNN_CACHE_DIR=str(tmp_path)) == "[-1.0, 2.0]"
    for file in tmp_path.glob("*/*"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run_python(RELU, FASTNN_CACHE_DIR=str(tmp_path)) == "[-1.0, 2.0]"


def test_an_edit_to_a_formula_in_another_file_is_seen(tmp_path):
    shutil.copytree(ROOT / "fastnn", tmp_path / "fastnn")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); {RELU}"
    assert run_python(code, FASTNN_CACHE_DIR=str(tmp_path)) == "[-1.0, 2.0]"
    source = tmp_path / "fastnn/formulas/activations.py"
    source.write_text(source.read_text().replace("return slope * x,", "return slope * x * x,"))
    assert run_python(code, FASTNN_CACHE_DIR=str(tmp_path)) == "[100.0, 4.0]"


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert run_python(RELU, FASTNN_CACHE_DIR=str(tmp_path / "file" / "cache")) == "[-1.0, 2.0]"


def test_the_command_prints_the_setup():
    shown = run_python("import runpy; runpy.run_module('fastnn', run_name='__main__')")
    labels = [line.split(":")[0] for line in shown.splitlines()]
    assert labels == [
        "fastnn",
        "Python",
        "Numba",
        "NumPy",
        "vector unit",
        "threads",
        "GPU",
        "cache",
    ]


def test_kernels_compile_while_the_users_own_code_runs_as_python(tmp_path):
    code = """
        import numba, numpy as np, fastnn
        square = fastnn.Activation(lambda x: x * x, lambda x: 2 * x)
        model, out = fastnn.Sequential(fastnn.Linear(1, 1), square), np.empty(1)
        model.load_state_dict({"0.weight": [[2]], "0.bias": [1]})
        model.as_njit()(np.ones(1), out)
        print(out[0], type(numba.njit(lambda: 0)).__name__)
    """
    assert run_python(code, NUMBA_DISABLE_JIT="1", FASTNN_CACHE_DIR=str(tmp_path)) == "9.0 function"
