import re
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT
from tests.sklearn.tables import numbers

X, Y = numbers(160)
TABLE = pd.DataFrame(
    {
        "day": pd.date_range("2024-01-01", periods=160),
        "city": np.where(X[:, 2] > 0, "Zürich", "Oslo"),
        "visits": (1500 + 500 * X[:, 0]).round().astype(int),
        "size": X[:, 1].round(2),
        "price": (1000 * Y).round(1),
    }
)
PLAIN = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, BODY = PLAIN.split("\n", 1)
GERMAN = TABLE.assign(visits=[f"{n:,}".replace(",", ".") for n in TABLE["visits"]]).to_csv(
    index=False, sep=";", decimal=",", date_format="%d.%m.%Y", lineterminator="\r\n"
)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Gives what the example prints, for the bytes of a file and more arguments."""

    def printed(file=None, *arguments):
        if file is not None:
            (tmp_path / "table.csv").write_bytes(file)
            arguments = "--csv", str(tmp_path / "table.csv"), *arguments
        monkeypatch.setattr(sys, "argv", ["tabular.py", *arguments])
        runpy.run_path(str(ROOT / "examples/tabular.py"), run_name="__main__")
        return capsys.readouterr().out

    return printed


def scores(printed):
    return [float(found) for found in re.findall(r": (-?[\d.]+)", printed)]


def test_the_example_beats_guessing(run):
    model, guess = scores(run())
    assert model > 0.85 > 0.6 > guess


def test_the_example_reads_a_file_however_it_was_saved(run):
    expected = scores(run(PLAIN.encode()))
    assert expected[0] > 0.9
    printed = run(GERMAN.encode("utf-8-sig"))
    assert scores(printed) == expected
    assert re.search(r"day +dates +%d.%m.%Y", printed) and "decimal comma" in printed
    titled = "Sales\n\n" + PLAIN.replace(",", "\t")
    assert (
        scores(run(titled.encode("cp1252"), "--skip", "1", "2", "--encoding", "cp1252")) == expected
    )


def test_the_example_takes_spellings_of_a_class_for_one(run):
    classes = np.where(Y > 1, "high", np.resize(["low", "Low ", "low."], len(Y)))
    assert "2 classes" in run(TABLE.assign(price=classes).to_csv(index=False).encode())


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (f"Sales in 2024\n{PLAIN}".encode(), "title"),
        (f"Sales in 2024,,,,\n{PLAIN}".encode(), "title"),
        (f"{HEADER}\n,,count,m2,EUR\n{BODY}".encode(), "'price'.*'EUR'.*units"),
        (f"{PLAIN}Total,,,,{TABLE['price'].sum()}\n".encode(), "sum of the others"),
        (PLAIN.encode("cp1252"), "--encoding"),
        (f"{HEADER}\n".encode(), "rows"),
    ],
    ids=["title", "padded title", "units", "total", "encoding", "no rows"],
)
def test_the_example_stops_with_the_cause(file, cause, run):
    with pytest.raises(SystemExit, match=cause):
        run(file)
