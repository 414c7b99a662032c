"""The results as Markdown."""

import math
import statistics
from collections.abc import Iterable

from bench.runner import CONTENDERS, Times, speedup


def by_group(times: Times) -> dict[str, Times]:
    groups: dict[str, Times] = {}
    for key, row in times.items():
        groups.setdefault(key.split("/")[0], {})[key] = row
    return groups


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "".join(f"\n| {' | '.join(line)} |" for line in lines)


def _time(microseconds: float) -> str:
    return "" if math.isnan(microseconds) else f"{microseconds:,.{int(microseconds < 100)}f}"


def _ratio(value: float, form: str = ".2f") -> str:
    return "" if math.isnan(value) else format(value, form)


def _known(ratios: Iterable[float]) -> list[float]:
    return [ratio for ratio in ratios if not math.isnan(ratio)] or [math.nan]


def mean(ratios: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, _known(ratios))))


def _over(row: dict[str, float], first: str, second: str) -> float:
    return row.get(first, math.nan) / row.get(second, math.nan)


def _share(floors: dict[str, float], key: str, row: dict[str, float]) -> float:
    return floors.get(key, math.nan) / row.get("fastnn", math.nan)


def group(title: str, times: Times, floors: dict[str, float]) -> str:
    """Each case's microseconds for a call, or in a whole fit for a step."""
    names = [n for n in CONTENDERS if "avx2" not in n and any(n in row for row in times.values())]
    rows = [
        [
            key.split("/")[1],
            *(_time(row.get(name, math.nan)) for name in names),
            _ratio(_share(floors, key, row), ".0%"),
            _ratio(speedup(row)),
        ]
        for key, row in times.items()
    ]
    last = ["geometric mean", *[""] * len(names), "", _ratio(mean(map(speedup, times.values())))]
    header = [
        f"{title}, µs",
        *(CONTENDERS[n].title for n in names),
        "of peak",
        "best peer / fastnn",
    ]
    return table(header, [*rows, last])


def summary(times: Times, floors: dict[str, float]) -> str:
    header = [
        "group",
        "cases",
        "best peer / fastnn",
        "least",
        "most of peak",
        "least one thread / all",
    ]
    rows = [
        [
            title,
            str(len(rows)),
            _ratio(mean(map(speedup, rows.values()))),
            _ratio(min(_known(map(speedup, rows.values())))),
            _ratio(max(_known(_share(floors, *item) for item in rows.items())), ".0%"),
            _ratio(min(_known(_over(row, "one_thread", "fastnn") for row in rows.values()))),
        ]
        for title, rows in by_group(times).items()
    ]
    return table(header, rows)


def pairs(title: str, times: Times, own: str, other: str, below: float = math.inf) -> str:
    """The cases where `other`'s time over `own`'s is below a bound, if there are any."""
    titles = CONTENDERS[own].title, CONTENDERS[other].title
    rows = [
        [key.replace("/", ": "), _time(row[own]), _time(row[other]), _ratio(ratio)]
        for key, row in times.items()
        if (ratio := _over(row, other, own)) < below
    ]
    return table([f"{title}, µs", *titles, "ratio"], rows) if rows else ""


def losses(times: Times) -> str:
    """The cases where a peer wins."""
    rows = []
    for key, row in sorted(times.items(), key=lambda item: _known([speedup(item[1])])):
        if speedup(row) < 1:
            best = min((name for name in row if CONTENDERS[name].peer), key=row.__getitem__)
            cells = _time(row["fastnn"]), _time(row[best]), CONTENDERS[best].title
            rows.append([key.replace("/", ": "), *cells, _ratio(speedup(row))])
    return table(["a peer wins, µs", "fastnn", "peer", "", "ratio"], rows) if rows else ""


def regressions(times: Times, baseline: Times, tolerance: float) -> str:
    """The cases where fastnn takes longer than in `baseline`, by more than `tolerance`."""
    rows = [
        [
            key.replace("/", ": "),
            _time(before),
            _time(row["fastnn"]),
            _ratio(row["fastnn"] / before),
        ]
        for key, row in times.items()
        if row.get("fastnn", 0)
        > (1 + tolerance) * (before := baseline.get(key, {}).get("fastnn", math.inf))
    ]
    return table(["regressions, µs", "baseline", "now", "ratio"], rows) if rows else ""
