"""The example and the code in the docs run as they are written."""

import gzip
import re

import numpy as np
import pytest

from tests.helpers import ROOT, run_python


def accuracies(*arguments):
    script = str(ROOT / "examples/batch_norm.py")
    code = f"import runpy, sys; sys.argv[1:] = {arguments}; runpy.run_path({script!r}, None, '__main__')"
    return [float(found) for found in re.findall(r"([\d.]+)%", run_python(code))]


def test_batch_norm_wins_on_the_digits():
    plain, normed = accuracies()
    assert normed > max(plain, 95)


def test_the_example_reads_mnist_files(tmp_path):
    labels = np.arange(240, dtype=np.uint8) % 4
    images = (255 * np.eye(4)[labels]).astype(np.uint8).reshape(-1, 2, 2)
    for part, suffix, pack in [("train", ".gz", gzip.compress), ("t10k", "", bytes)]:
        for name, array in [("images-idx3", images), ("labels-idx1", labels)]:
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))
    assert accuracies("--data", str(tmp_path), "--steps", "200")[1] == 100


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/training.md"])
def test_the_code_in_a_page_runs(page):
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert samples
    exec("\n".join(samples), {})
