import re
import runpy
import sys

import pandas as pd

from tests.helpers import ROOT
from tests.sklearn.tables import numbers


def scores(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["tabular.py", *arguments])
    runpy.run_path(str(ROOT / "examples/tabular.py"), run_name="__main__")
    return [float(found) for found in re.findall(r": (-?[\d.]+)", capsys.readouterr().out)]


def test_the_example_beats_guessing(monkeypatch, capsys):
    model, guess = scores(monkeypatch, capsys)
    assert model > 0.85 > 0.6 > guess


def test_the_example_reads_a_csv_file(monkeypatch, capsys, tmp_path):
    x, y = numbers()
    pd.DataFrame(x).assign(y=y).to_csv(tmp_path / "table.csv", index=False)
    assert scores(monkeypatch, capsys, "--csv", str(tmp_path / "table.csv"))[0] > 0.95
