"""Compiling: the disk cache, the toolchain's errors, and what the assembly tests rely on."""

import concurrent.futures
import os
import re
import subprocess
import sys
import types

import numba
import numpy as np
import pytest

from fastnn import cache
from fastnn.compiler.cpu import simd
from fastnn.compiler.cuda import ptx, toolchain
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import cuda, instruction, pointer, unroll
from fastnn.formulas.activations import Sine
from fastnn.formulas.elementary import formula
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble, has_gpu


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda *_: tmp_path / "kernels")
    return tmp_path / "kernels"


def scaling(real, factor):
    scaled = device_function(lambda x: x * real(factor))

    @kernel(32, overlaps=True)
    def scale(x: int) -> None:
        ptx.await_predecessor()
        pointer(x, real)[cuda.threadIdx.x] = scaled(pointer(x, real)[cuda.threadIdx.x])

    return scale


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(Kernel, "ptx", lambda *_: pytest.fail("compiled again"))


def test_an_equal_kernel_comes_from_the_cache(folder, monkeypatch):
    code = scaling(np.float32, 3).cubin(AMPERE)
    forbid_compiling(monkeypatch)
    assert scaling(np.float32, 3).cubin(AMPERE) == code


def test_kernels_of_one_factory_do_not_share_a_file(folder):
    variants = [(np.float32, 3, AMPERE), (np.float32, 5, AMPERE), (np.float64, 3, AMPERE)]
    variants += [(np.float32, 3, TURING)]
    assert len({scaling(real, factor).cubin(target) for real, factor, target in variants}) == 4
    assert len(list(folder.iterdir())) == 4


def test_the_key_follows_what_a_users_function_reads(folder):
    settings, scope = types.ModuleType("settings"), {}
    source = "def inner(x): return x * GAIN\ndef outer(x): return inner(x) + settings.shift"

    def compile_with(gain, shift):
        exec(source, scope)
        settings.shift = shift
        scope.update(GAIN=gain, settings=settings, inner=device_function(scope["inner"]))
        outer = device_function(scope["outer"])

        @kernel(1)
        def apply(x: int) -> None:
            pointer(x, np.float64)[0] = outer(pointer(x, np.float64)[0])

        return apply.cubin(AMPERE)

    assert len({compile_with(*values) for values in [(3, 1), (5, 1), (3, 2), (3, 1)]}) == 3
    assert len(list(folder.iterdir())) == 3


def test_a_damaged_file_is_replaced(folder, monkeypatch):
    code = scaling(np.float32, 3).cubin(AMPERE)
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:-100])
    assert len(scaling(np.float32, 3).cubin(AMPERE)) == len(code)
    forbid_compiling(monkeypatch)
    assert len(scaling(np.float32, 3).cubin(AMPERE)) == len(code)


def test_an_unwritable_cache_still_gives_code(folder):
    folder.write_text("a file where the folder should be")
    assert scaling(np.float32, 3).cubin(AMPERE).startswith(b"\x7fELF")


def python(code, **environment):
    command, environment = [sys.executable, "-W", "error", "-c", code], os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_racing_processes_agree_on_one_file_and_leave_numpy_alone(tmp_path):
    code = """
import numba
import numpy as np
had = hasattr(np, "row_stack")
from fastnn.cuda.kernels.gemm import Form, conversion
assert conversion.conversion_kernel(Form(np.float32, 3)).cubin((8, 0)).startswith(b"\\x7fELF")
assert hasattr(np, "row_stack") == had
"""
    with concurrent.futures.ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: python(code, FASTNN_CACHE_DIR=str(tmp_path)), range(3)))
    assert len(list(tmp_path.glob("cuda-*/*"))) == 1


def test_row_stack_is_there_only_while_compiling(monkeypatch):
    monkeypatch.delattr(np, "row_stack", raising=False)
    with toolchain._row_stack():
        assert np.row_stack([[1], [2]]).tolist() == [[1], [2]]
    assert not hasattr(np, "row_stack")


_EXPLAIN = """
import sys
{}
import fastnn
try:
    fastnn.mlp([2, 2], device="cuda")
except fastnn.DeviceError as error:
    print(error)
"""


def test_a_missing_package_is_explained():
    assert "pip install" in python(_EXPLAIN.format("sys.modules['cuda.bindings'] = None"))


def test_a_missing_gpu_is_explained():
    message = python(_EXPLAIN.format(""), CUDA_VISIBLE_DEVICES="")
    assert '"cpu"' in message
    assert "visible" in message or not has_gpu()


def test_older_targets_drop_the_overlap_instructions():
    assert "griddepcontrol" in assemble(scaling(np.float32, 3), HOPPER).ptx
    assert "griddepcontrol" not in assemble(scaling(np.float32, 3), AMPERE).ptx


def test_the_report_shows_spills_and_serialised_wgmma():
    wgmma = instruction(
        f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {ptx.registers(0, 4)}, "
        "$4, $4, 1, 1, 1, 0, 0;",
        operands="l",
        accumulators=4,
    )

    @kernel(128)
    def careless(x: int, index: int) -> None:
        sums = cuda.local.array(64, np.float32)
        for i in unroll(64):
            sums[i] = pointer(x, np.float32)[i]
        for i in unroll(4):
            wgmma(sums, 0, x)
            sums[0] += sums[index + i]
        pointer(x, np.float32)[0] = sums[index]

    built = assemble(careless, HOPPER)
    assert built.stack > 0
    assert built.serialised


def test_a_formula_compiles_for_the_cpu_again_after_the_gpu():
    @formula
    def doubled(x):
        return x + x

    @kernel(threads=32)
    def on_gpu(address: int) -> None:
        values = pointer(address, np.float64)
        values[0] = doubled(values[0])

    def on_cpu(values):
        simd.store(values, 0, 1, simd.lanewise(doubled, simd.load(values, 0, 1)))

    values = np.ones(1)
    for _ in range(2):
        compiled = numba.cfunc("void(CPointer(float64))")(on_cpu)
        compiled.ctypes(values.ctypes.data_as(compiled.ctypes.argtypes[0]))
        on_gpu.ptx(AMPERE)
    assert values == 4


def test_a_formulas_sine_is_not_the_hardwares_approximation():
    evaluate = Sine.evaluate

    @kernel(threads=32)
    def waves(address: int) -> None:
        values = pointer(address, np.float32)
        values[0], values[1] = evaluate(values[0], values[1])

    assert not re.search(r"(sin|cos)\.approx", waves.ptx(HOPPER))
