"""Times fastnn beside its peers, and prints Markdown tables.

A run can be split: `--save` one part, and `--load` it when running the next.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import fastnn
from bench import cases, chart, peaks, runner, tables
from fastnn import devices
from fastnn.compiler.cpu import host

THREAD_TOLERANCE = 0.05


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add, groups = parser.add_argument, [*cases.GROUPS, "targets"]
    add("--groups", nargs="*", choices=groups, default=groups[:-1], help="default: all but targets")
    add("--cases", default="", metavar="REGEX", help="only the cases whose names match")
    add("--only", nargs="+", choices=runner.CONTENDERS, help="only these contenders")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precision", choices=["float32", "bfloat16"], default="float32", help="for float32 cases")
    add("--rounds", type=int, default=1, help="a figure is the best round's median")
    add("--seconds", type=float, default=0.15, help="of calls, for one case in one round")
    add("--load", type=Path, metavar="JSON", help="start from these results, and replace some")
    add("--save", type=Path, metavar="JSON", help="write the results")
    add("--baseline", type=Path, metavar="JSON", help="fail where fastnn is slower than in these")
    add("--tolerance", type=float, default=0.25, help="by more than this share")
    add("--chart", type=Path, metavar="PNG", help="draw the results")
    args = parser.parse_args(arguments)
    possible = [
        name for name in runner.CONTENDERS if "avx2" not in name or "+avx2" in host.FEATURES
    ]
    args.only = args.only or (possible if args.device == "cpu" else list(runner.ON_A_GPU))
    return args


def read(path: Path, args: argparse.Namespace) -> dict:
    results = json.loads(path.read_text())
    if results["where"] != [args.device, args.precision]:
        sys.exit(f"{path} has results for {' in '.join(results['where'])}")
    return results


def collect(args: argparse.Namespace) -> dict:
    """The loaded results, with those that the arguments select measured anew."""
    keys = runner.keys_of(args.groups, args.cases, args.device)
    results = read(args.load, args) if args.load else {"times": {}}
    if not args.load:
        machine = devices.backend_named(args.device).description
        results["where"] = [args.device, args.precision]
        results["machine"] = f"{machine}, {fastnn.get_num_threads()} threads"
        results["peaks"] = peaks.measure() if args.device == "cpu" else None
    old = results["times"]
    new = runner.measure(keys, args.only, args.rounds, args.seconds, args.device, args.precision)
    known = runner.keys_of(cases.GROUPS, device=args.device)
    merged = {key: old.get(key, {}) | new.get(key, {}) for key in known}
    return results | {"times": {key: row for key, row in merged.items() if row}}


def report(results: dict) -> list[str]:
    times, peak, floors, heading = results["times"], results["peaks"], {}, results["machine"]
    if peak:
        floors = {key: peaks.floor(peak, *cases.find(key, *results["where"])) for key in times}
        near, far = max(peak["bytes"]) / 1e3, peak["bytes"][-1] / 1e3
        heading += (
            f". Peaks: {peak['multiply_adds'] / 500:.0f} GFLOP/s in float32, and copies at"
            f" {near:.0f} GB/s in cache and {far:.0f} beyond."
        )
    return [
        heading,
        *(tables.group(title, rows, floors) for title, rows in tables.by_group(times).items()),
        tables.summary(times, floors),
        tables.losses(times),
        tables.pairs("threads lose", times, "fastnn", "one_thread", 1 / (1 + THREAD_TOLERANCE)),
        tables.pairs("forced to AVX2", times, "fastnn_avx2", "numpy_avx2"),
    ]


def print_targets(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        path, files = Path(folder) / "targets.xml", sorted(runner.FOLDER.glob("test_*targets.py"))
        options = *map(str, files), f"--junitxml={path}", "-o", "junit_family=xunit1"
        failed = runner.run_pytest(*options, device=args.device, precision=args.precision)
        figures = ElementTree.parse(path).iter("property")
    print(
        tables.table(["", "measured", "limit"], ([f.get("name"), f.get("value")] for f in figures))
    )
    return failed


def main(arguments: list[str] | None = None) -> int:
    args = parse(arguments)
    baseline = read(args.baseline, args)["times"] if args.baseline else {}
    results = collect(args)
    if args.save:
        args.save.write_text(json.dumps(results, indent=1))
    slower = tables.regressions(results["times"], baseline, args.tolerance)
    if results["times"]:
        print(*filter(None, [*report(results), slower]), sep="\n")
    if args.chart:
        chart.draw(results["times"], results["machine"], args.chart)
    missed = print_targets(args) if "targets" in args.groups else 0
    return int(bool(slower or missed))


if __name__ == "__main__":
    sys.exit(main())
