"""Runs the benchmarks and prints them as Markdown tables.

Each contender has a process of its own, since one library's idle threads slow another's.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

FOLDER = Path(__file__).parent
CONTENDERS = {
    "fastnn": "fastnn",
    "jax": "JAX",
    "torch": "PyTorch",
    "torch_compiled": "torch.compile",
    "numpy": "NumPy",
}
TITLES = {"training": "µs a step", "inference": "µs a call", "kernels": "µs a call"}


def run_pytest(args: argparse.Namespace, files: str, *options: str) -> int:
    where = [f"--device={args.device}", f"--precision={args.precision}"]
    paths = sorted(map(str, FOLDER.glob(files)))
    command = [sys.executable, "-m", "pytest", "-q", *paths, *where, *options]
    environment = os.environ | {"JAX_PLATFORMS": args.device}
    return subprocess.run(command, env=environment, stdout=sys.stderr).returncode


def measure(args: argparse.Namespace, groups: list[str], scratch: Path) -> dict:
    """{group: {case: {contender: microseconds}}}, with the least of the rounds' medians."""
    times: dict = defaultdict(lambda: defaultdict(dict))
    for contender in args.only * args.rounds:
        options = ["--benchmark-quiet", "--benchmark-max-time=0.5", f"--benchmark-json={scratch}"]
        if run_pytest(
            args, "test_peers.py", *options, f"--contender={contender}", "-k", " or ".join(groups)
        ):
            sys.exit(f"{contender} failed")
        for result in json.loads(scratch.read_text() or "{}").get("benchmarks", []):
            row = times[result["name"].split("[")[0].removeprefix("test_")][result["param"]]
            took = 1e6 * result["stats"]["median"] / result["extra_info"].get("count", 1)
            row[contender] = min(took, row.get(contender, math.inf))
    return times


def print_table(title: str, rows: dict[str, dict[str, float]]) -> None:
    columns = [name for name in CONTENDERS if any(name in row for row in rows.values())]
    print(
        f"\n| {title} |", *(f"{CONTENDERS[name]} |" for name in columns), "fastest peer / fastnn |"
    )
    print("|---|" + "--:|" * (len(columns) + 1))
    ratios = []
    for case, row in rows.items():
        peers = [took for name, took in row.items() if name != "fastnn"]
        ratios.append(min(peers, default=math.nan) / row.get("fastnn", math.nan))
        cells = (
            f"{row[name]:,.{int(row[name] < 100)}f} |" if name in row else "|" for name in columns
        )
        print(f"| {case} |", *cells, f"{ratios[-1]:.2f} |")
    mean = math.exp(statistics.fmean(map(math.log, ratios)))
    print("| geometric mean |" + " |" * len(columns), f"**{mean:.2f}** |")


def print_targets(args: argparse.Namespace, scratch: Path) -> int:
    failed = run_pytest(
        args, "test_*targets.py", f"--junitxml={scratch}", "-o", "junit_family=xunit1"
    )
    print("\n| | measured | limit |\n|---|--:|--:|")
    for entry in ElementTree.parse(scratch).iter("property"):
        print(f"| {entry.get('name')} | {entry.get('value')} |")
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--groups", nargs="+", choices=[*TITLES, "targets"], default=[*TITLES, "targets"]
    )
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, groups = Path(folder) / "results", [g for g in TITLES if g in args.groups]
        times = measure(args, groups, scratch) if groups else {}
        for group in (group for group in groups if group in times):
            print_table(f"{group}, {TITLES[group]}", times[group])
        return print_targets(args, scratch) if "targets" in args.groups else 0


if __name__ == "__main__":
    sys.exit(main())
