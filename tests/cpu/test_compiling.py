"""The catalogue of kernels, the processes that help to compile, and the cache's key and bounds."""

import gc
import inspect
import os
import sys

import numpy as np
import pytest

from fastnn import cache
from fastnn.compiler.cpu import host
from fastnn.compiler.cpu.kernel import Kernel
from fastnn.cpu import catalogue
from tests.helpers import run_python

# Each process says which kernels it compiles itself.
SPY = """
import numpy as np, fastnn
from fastnn.compiler.cpu.kernel import Kernel
from fastnn.cpu import catalogue
from fastnn.cpu.runtime import compiling
fastnn.set_num_threads(2)
own, compile = [], Kernel.compile
Kernel.compile = lambda self, dtype: own.append(self.name) or compile(self, dtype)
jobs = [job for job in catalogue.jobs() if "transfer.scan" in job[0].name][:4]
"""


def test_the_catalogue_has_every_function_that_makes_kernels():
    cached = (f for m in catalogue.modules() for f in vars(m).values() if hasattr(f, "cache_info"))
    makers = {f for f in cached if inspect.signature(f).return_annotation is Kernel}
    assert makers == set(catalogue.variants())


def test_the_catalogue_has_every_built_in_kernel_that_these_tests_have_used():
    """So after `python -m fastnn compile`, no width, depth or option compiles anything."""
    listed = {(kernel.name, dtype) for kernel, dtype in catalogue.jobs()}
    kernels = [each for each in gc.get_objects() if type(each) is Kernel]
    ours = (
        k for k in kernels if k.function.__module__.startswith("fastnn") and "custom" not in k.name
    )
    assert {(kernel.name, dtype) for kernel in ours for dtype in kernel} <= listed


def test_a_helper_compiles_what_is_expected_even_with_nowhere_to_write(tmp_path):
    code = """
compiling.expect(jobs)
import time
while len(compiling._helpers._taken) < len(jobs):
    time.sleep(0.05)
compiling.compile_all(jobs)
print(own.copy(), fastnn.devices.CPU.find_invalid(np.int8([[1, 7]]), 0, 5, True))
"""
    (tmp_path / "file").touch()
    assert run_python(SPY + code, FASTNN_CACHE_DIR=str(tmp_path / "file" / "cache")) == "[] 1"


@pytest.mark.parametrize("python", ["/nowhere/python", "/bin/true", "/bin/echo"])
@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's programs")
def test_what_helpers_leave_undone_is_compiled_here(python, tmp_path):
    code = f"""
import sys
sys.executable = {python!r}
compiling.compile_all(jobs)
print(len(own), all(dtype in kernel for kernel, dtype in jobs))
"""
    assert run_python(SPY + code, FASTNN_CACHE_DIR=str(tmp_path)) == "4 True"


@pytest.mark.skipif("+avx2" not in host.FEATURES, reason="needs AVX2")
def test_the_command_fills_a_cache_that_serves_another_processor(tmp_path):
    relu = "print(fastnn.ops.relu(np.float32([-1, 2])), own)"
    build = """
import sys, fastnn.__main__
chosen = [job for job in catalogue.jobs() if ".ReLU-value" in job[0].name]
catalogue.jobs = lambda: [*compiling.BASICS, *chosen]
sys.argv[1:] = ["compile", "--cpu", "AVX2"]
fastnn.__main__.main()
"""
    intel = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2"}
    amd = {"NUMBA_CPU_NAME": "znver1", "NUMBA_CPU_FEATURES": "+avx2,+fma,+bmi2,+sse4a"}
    assert "6 kernels for AVX2" in run_python(SPY + build, FASTNN_CACHE_DIR=str(tmp_path), **intel)
    assert run_python(SPY + relu, FASTNN_CACHE_DIR=str(tmp_path), **amd) == "[0. 2.] []"


def test_compiling_is_announced_once_and_only_on_a_terminal(monkeypatch, capsys):
    for terminal in False, True:
        monkeypatch.setattr(sys.stderr, "isatty", lambda answer=terminal: answer)
        cache.announce.cache_clear()
        cache.announce(), cache.announce()
        assert capsys.readouterr().err.count("compiling") == terminal


def test_the_entries_used_longest_ago_go_first(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTNN_CACHE_DIR", str(tmp_path))
    old, new = (tmp_path / f"cpu-{digit * 16}" for digit in "01")
    paths = [old / "a", old / "b", new / "a", new / "b", new / "c", tmp_path / "notes" / "mine"]
    for age, path in enumerate(paths):
        cache.write(path, np.random.default_rng(0).bytes(50_000))
        os.utime(path, (age, age))
    assert cache.read(new / "a")
    for most, kept in (260_000, "111111"), (160_000, "001111"), (60_000, "001001"):
        monkeypatch.setattr(cache, "MOST_BYTES", most)
        cache.trim()
        assert "".join(str(int(path.exists())) for path in paths) == kept
    assert not old.exists()
