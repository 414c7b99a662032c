"""The example and the code in the docs run as they are written."""

import gzip
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, run_python
from tests.nn import test_mpi

PAGES = ["README.md", *sorted(p.relative_to(ROOT).as_posix() for p in ROOT.glob("docs/**/*.md"))]
SURROGATE = ROOT / "examples/surrogate.py"


@pytest.fixture
def example(tmp_path):
    """Gives a function that runs an example, checks its figure, and returns its output."""

    def run(name, *arguments):
        figure = tmp_path / "figure.png"
        command = [sys.executable, ROOT / "examples" / name, f"--figure={figure}", *arguments]
        environment = os.environ | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "agg"}
        output = subprocess.check_output(command, env=environment, text=True)
        assert figure.read_bytes().startswith(b"\x89PNG")
        return output

    return run


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_batch_norm_wins_on_the_digits(example):
    output = example("batch_norm.py", "--steps=1200")
    plain, normed = numbers(r"([\d.]+)%", output)
    assert normed > max(plain, 95)
    plain, normed = numbers(r"(\d+) of 30", output)
    assert normed > 3 * plain
    plain, normed = numbers(r"gets (\S+) times", output)
    assert plain < 1e-10 < 0.1 < normed


def test_wider_layers_approximate_better(example):
    errors = numbers(r"error (\S+)", example("approximation.py"))
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 0.6 > 1e-4 > errors[-1]


def test_burgers_equation_is_solved(example):
    assert numbers(r"error (\S+)", example("burgers.py", "--steps=1200"))[0] < 0.03


def test_the_diffusivity_is_recovered(example):
    found, truth = numbers(r"(0\.\d+)", example("inverse.py"))[:2]
    assert found == pytest.approx(truth, rel=0.05)


def test_forces_teach_more_than_energies_do(example):
    alone, together = numbers(r"off by (\S+)", example("forces.py"))
    assert together < min(alone / 10, 1e-3)


def test_a_hash_grid_holds_a_photograph(example):
    relu, sine, grid = numbers(r"([\d.]+) dB", example("neural_field.py", "--epochs=8"))
    assert relu < sine < 25 < grid


def test_every_normalization_trains(example):
    rows = example("normalizations.py", "--epochs=5", "--seeds=1").splitlines()[1:-1]
    assert len(rows) == 10
    assert (
        max(float(row.split()[1]) for row in rows if row.split()[0] not in ("none", "weight")) < 20
    )


def test_the_example_reads_mnist_files(tmp_path, example):
    labels = np.arange(240, dtype=np.uint8) % 4
    images = (255 * np.eye(4)[labels]).astype(np.uint8).reshape(-1, 2, 2)
    for part, suffix, pack in [("train", ".gz", gzip.compress), ("t10k", "", bytes)]:
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    assert (
        numbers(r"([\d.]+)%", example("batch_norm.py", f"--data={tmp_path}", "--steps=200"))[1]
        == 100
    )


def test_the_surrogate_follows_the_orbit():
    output = run_python(f"import runpy; runpy.run_path({str(SURROGATE)!r}, None, '__main__')")
    acceleration, orbit = numbers(r"([\d.]+)%", output)
    assert acceleration < 0.2
    assert orbit < 3


def samples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_code_in_a_page_runs(page, tmp_path, monkeypatch):
    """A page's samples run as one program, but for those that need ranks."""
    monkeypatch.chdir(tmp_path)
    if page == "docs/gpu.md":
        pytest.skip("tests/cuda/test_as_users_do.py runs it, on the simulator and on a GPU")
    for optional in re.findall(r"import (torch|onnxruntime)", "".join(samples(page))):
        pytest.importorskip(optional)
    exec("\n".join(sample for sample in samples(page) if "mpi4py" not in sample), {})


@test_mpi.pytestmark
def test_the_code_for_ranks_runs():
    found = [sample for page in PAGES for sample in samples(page) if "mpi4py" in sample]
    done = test_mpi.launch(2, "-m", "mpi4py", "-c", "\n".join(found))
    assert found and done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_no_code_hides_from_these_tests(page):
    text = (ROOT / page).read_text("utf-8")
    languages = set(re.findall(r"```(\w*)\n.*?```", text, re.DOTALL))
    assert languages <= {"python", "sh", "dockerfile", "json", "text"}
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    assert not re.findall(r"^ {4}.*(?:import |fastnn\.|model\.|python ).*", prose, re.MULTILINE)
    for script in re.findall(r"\b(?:examples|tests|bench)/[\w/]+\.py", text):
        assert (ROOT / script).exists()
    assert all(json.loads(sample) for sample in samples(page, "json"))
