"""`.ci/gpu`, with stand-ins for the programs that need a card."""

import os
import re
import subprocess
import sys

import pytest

from bench import __main__ as bench
from bench import cases, runner
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")

STAND_IN = r"""#!/bin/bash
(IFS=$'\t'; echo "${0##*/}$IFS$*") >> "$OUT/calls"
[[ "$*" == "-m fastnn" ]] && echo "GPU: ${CARD:-a card}"
[[ "$*" == *"${HANGS:-nothing}"* ]] && sleep 30
[[ "$*" != *"${FAILS:-nothing}"* ]]
"""


@pytest.fixture
def script(tmp_path):
    """Runs it, and gives its status, its output, and the commands that it ran."""
    for name in "python", "nvidia-smi", "compute-sanitizer":
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **environment):
        (tmp_path / "calls").write_text("")
        environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "OUT": str(tmp_path)}
        command = [ROOT / ".ci/gpu", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        calls = [line.split("\t") for line in (tmp_path / "calls").read_text().splitlines()]
        return done.returncode, done.stdout + done.stderr, calls

    return run


def test_all_parts_run_in_order_and_time_every_case_in_both_precisions(script):
    status, output, calls = script()
    assert status == 0 and re.findall(r"(\S+): passed", output) == script("--list")[1].split()
    timed = {"float32": [], "bfloat16": []}
    for options in (bench.parse(call[3:]) for call in calls if call[1:3] == ["-m", "bench"]):
        timed[options.precision] += runner.keys_of(options.groups, options.cases, options.device)
    everything = sorted(runner.keys_of(cases.GROUPS, device="cuda"))
    assert sorted(timed["float32"]) == sorted(timed["bfloat16"]) == everything
    assert [call[2] for call in calls if call[0] == "compute-sanitizer"] == [
        "racecheck",
        "memcheck",
    ]


def test_the_tests_that_it_names_exist(script):
    for call in script()[2]:
        paths = [ROOT / word for word in call if word.startswith("tests")]
        assert all(path.exists() for path in paths)
        if paths:
            files = [file for path in paths for file in [path, *path.rglob("*.py")]]
            text = "".join(file.read_text("utf-8") for file in files if file.is_file())
            words = set(re.findall(r"\w+", call[call.index("-k") + 1])) - {"with_card"}
            assert not [word for word in words if word not in text]


def test_it_goes_on_after_a_part_that_fails_or_takes_too_long(script):
    options = {"FAILS": "racecheck", "HANGS": "fit-options", "PART_SECONDS": "1"}
    status, output, _ = script("racecheck", "options-float32", "mpi", **options)
    verdicts = re.findall(r": (.*) after", output)
    assert (status, verdicts) == (1, ["failed", "ran out of time or memory", "passed"])


def test_it_refuses_an_unknown_part_and_a_machine_without_a_card(script):
    status, output, calls = script("core", "cor")
    assert (status, calls) == (2, []) and "no part 'cor'" in output
    status, output, calls = script(CARD="none (no driver)")
    assert (status, len(calls)) == (2, 1) and "needs a GPU" in output
