"""The kernels on other vector units than the host's, and the floating-point mode."""

import json
import subprocess
import sys

import numpy as np
import pytest

import fastnn
from fastnn.compiler.cpu import host
from tests.helpers import ROOT, run_python, table

SELECTION = [
    "tests/ops/test_matmul.py::test_any_shape_and_layout[cpu-threads-float32]",
    "tests/ops/test_activations.py::test_within_a_few_ulp[cpu-float32-gelu]",
    "tests/ops/test_activations.py::test_within_a_few_ulp[cpu-float64-sine]",
    "tests/ops/test_batch_norm.py::test_hard_columns",
    "tests/nn/test_against_reference.py::test_layers[cpu-threads-float32-False-odd order]",
    "tests/nn/test_against_reference.py::test_losses[cpu-threads-float32-True-8]",
]
AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"


@pytest.mark.skipif(not host.X86, reason="needs x86")
@pytest.mark.parametrize(
    ("unit", "name", "features"), [("AVX2", "haswell", AVX2), ("baseline", "generic", "")]
)
def test_narrower_vectors(unit, name, features):
    if unit == "AVX2" and "+avx2" not in host.FEATURES:
        pytest.skip("needs AVX2")
    code = f"""
        import sys, pytest, fastnn.compiler.cpu.host
        assert fastnn.compiler.cpu.host.UNIT.name == {unit!r}
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "not cuda", *{SELECTION!r}]))
    """
    assert "passed" in run_python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)


def test_arm_gets_neon():
    assert host.vector_unit("arm64-apple-darwin", "")[:4] == ("NEON", 16, 32, False)


def test_every_kernel_cross_compiles_for_apples_arm64():
    command = [sys.executable, "-m", "tests.cpu.every_kernel"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert not done.stderr  # where LLVM would say that it could not vectorize a formula
    kernels = json.loads(done.stdout)
    assert not [name for name, kernel in kernels.items() if kernel["x86"]]
    assert kernels["walker._walk"]["system"] == ["FPCR", "isb"]
    for part in (
        "dense.multiply",
        "GELU",
        "Tanh",
        "cross_entropy",
        "_adam",
        "norm.backward",
        "project",
    ):
        assert max(kernel["vector fma"] for name, kernel in kernels.items() if part in name) > 0


def test_moments_never_become_subnormal():
    """Dead ReLUs get no gradient, so Adam's moments decay. Subnormal ones would slow each step."""
    model, (x, y) = fastnn.mlp([5, 16, 3], seed=0), table(64)
    model.train_step(x, y, loss="cross_entropy")
    model.load_state_dict(model.state_dict() | {"0.bias": np.full(16, -100)})
    model.fit(x, y, loss="cross_entropy", epochs=5000)
    moment = abs(model._state.buffers.moments[0])
    assert not ((moment > 0) & (moment < np.finfo(np.float32).tiny)).any()
