"""The benchmark command, on one small case. No assertion here depends on a speed."""

import json

import pytest

from bench import cases, runner
from bench.__main__ import main

KEY = "products/matmul 3x5x7"


def test_a_split_run_with_a_baseline_and_a_chart(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would turn the timing off
    saved, chart = str(tmp_path / "results.json"), tmp_path / "speed.png"
    select = ["--groups", "products", "--cases", "3x5x7", "--seconds", "0.01", "--save", saved]
    assert main([*select, "--only", "fastnn", "one_thread"]) == 0
    assert main([*select, "--only", "numpy", "--load", saved, "--chart", str(chart)]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert set(results["times"][KEY]) == {"fastnn", "one_thread", "numpy"}
    assert f"| {runner.speedup(results['times'][KEY]):.2f} |" in capsys.readouterr().out
    assert chart.read_bytes().startswith(b"\x89PNG")

    compare = ["--groups", "--load", saved, "--baseline"]
    assert main([*compare, saved]) == 0
    results["times"][KEY]["fastnn"] /= 2
    (tmp_path / "faster.json").write_text(json.dumps(results))
    assert main([*compare, str(tmp_path / "faster.json")]) == 1
    assert "regressions" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="cpu in float32"):
        main([*compare, saved, "--precision", "bfloat16"])


def test_work_counts_the_products_of_a_step():
    net = cases.Net((3, 5, 2), "relu", None, 10)
    assert cases.work("predict", net)[0] == 10 * (15 + 10)
    assert cases.work("fit", net)[0] == 10 * (2 * 15 + 3 * 10)  # the input needs no gradient
