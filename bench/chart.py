"""Draws every case's speed against its fastest peer."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from bench import tables
from bench.runner import Times, speedup

COLUMNS = 3
AHEAD, BEHIND = "#2a78b5", "#d1495b"
TICKS = 0.25, 0.5, 1, 2, 4, 8, 16


def draw(times: Times, title: str, path: Path) -> None:
    compared = {key: row for key, row in times.items() if not math.isnan(speedup(row))}
    groups = tables.by_group(compared)
    height = math.ceil((len(compared) + len(groups)) / COLUMNS)
    columns: list[list[tuple[str, float | None]]] = [[]]
    for name, rows in groups.items():
        if len(columns) < COLUMNS and len(columns[-1]) + len(rows) / 2 > height:
            columns.append([])
        columns[-1].append((f"{name}: {tables.mean(map(speedup, rows.values())):.2f}x", None))
        columns[-1] += [(key.split("/")[1], speedup(row)) for key, row in rows.items()]
    height = max(map(len, columns))
    figure = Figure((5.2 * len(columns), 1.2 + 0.16 * height), layout="constrained")
    figure.suptitle(f"The fastest peer's time over fastnn's. In red, a peer wins.\n{title}")
    for axes, lines in zip(figure.subplots(1, len(columns), squeeze=False)[0], columns):
        axes.set_xscale("log")
        axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS], fontsize=8)
        axes.set_yticks(range(len(lines)), [label for label, _ in lines], fontsize=8)
        axes.set(xlim=(TICKS[0], 2 * TICKS[-1]), ylim=(height, -1), axisbelow=True, frame_on=False)
        axes.tick_params(which="both", length=0)
        axes.grid(axis="x", color="0.88")
        for y, ((_, ratio), label) in enumerate(zip(lines, axes.get_yticklabels())):
            if ratio is None:
                label.set_fontweight("bold")
                continue
            shown = min(ratio, TICKS[-1])
            axes.barh(y, shown - 1, left=1, height=0.7, color=AHEAD if ratio >= 1 else BEHIND)
            axes.text(1.05 * max(shown, 1), y, f"{ratio:.2f}", va="center", fontsize=7)
    figure.savefig(path, dpi=110)
