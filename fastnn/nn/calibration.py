"""Population statistics for batch norm: Algorithm 2 of Ioffe and Szegedy (2015)."""

from typing import Any

import numpy as np

from fastnn.formulas import norms
from fastnn.formulas.random import IN_ORDER
from fastnn.nn import streams
from fastnn.nn.batches import share
from fastnn.nn.data import Dataset
from fastnn.nn.state import State
from fastnn.nn.trainer import batch_table
from fastnn.plan import lowering
from fastnn.plan.backend import Backend, Feed
from fastnn.plan.network import Norm
from fastnn.plan.steps import Peers

SAMPLE_ROWS = 16384  # which gives a mean to under 1% of its feature's spread
_SAMPLE_VALUES = 1 << 25  # very long rows get a smaller sample
_BATCH_ROWS = 2048  # large, so that each layer sees nearly what it will at inference
_SAMPLE_KEY = 0  # a fixed shuffle, which leaves the training's random state alone
_RUN_ROWS = 16  # a sample of streamed data is evenly spread runs of this many rows
_FORGOTTEN = 1e-6


def remembers_start(state: State) -> bool:
    """Whether the initial 0 and 1 may still be a visible part of some stored statistics."""
    pairs = zip(state.network.norms, state.counters.batches_tracked)
    return any((1 - norm.momentum) ** batches > _FORGOTTEN for norm, batches in pairs)


def sample_of(data: Dataset, backend: Backend) -> tuple[Feed, np.ndarray]:
    """This rank's part of the batches that measure the statistics."""
    feed, key = data.feed, _SAMPLE_KEY
    assert feed.x is not None
    fitting = max(_BATCH_ROWS, _SAMPLE_VALUES // feed.x.shape[1])
    sample = min(data.all_rows, SAMPLE_ROWS, fitting)
    batches = -(-sample // _BATCH_ROWS)
    all_edges = sample * np.arange(batches + 1) // batches
    edges = share(data, all_edges)
    if streams.is_streamed(feed):
        positions = np.arange(edges[-1])
        runs = positions // _RUN_ROWS
        positions += runs * (feed.rows - len(positions)) // runs.max(initial=1)
        feed = feed._replace(index=positions if feed.index is None else feed.index[positions])
        (feed,) = streams.Windows(feed, backend).stream([(IN_ORDER, 0, len(positions))])
    table = batch_table(edges[:-1], np.diff(edges), key)
    table["all_rows"] = np.diff(all_edges)
    return feed, table


@np.errstate(invalid="ignore", over="ignore")  # the caller reports statistics that are not finite
def recalibrate(state: State, feed: Feed, table: np.ndarray, peers: Peers | None) -> None:
    """Replaces the stored statistics with those of a sample, with dropout off."""
    layers, seen = lowering.measured(state.network), 0
    if not layers:
        return
    moments: dict[Norm, Any] = {n: (0.0, 0.0, 0.0) for n in layers if isinstance(n, Norm)}
    average = np.zeros(state.network.statistics_size)
    with state.program(max(1, int(table["rows"].max())), lowering.measurement, peers) as program:
        for i, rows in enumerate(table["all_rows"].tolist()):
            state.changed()
            program.run(feed, table[i : i + 1])
            measured, seen = state.backend.to_host(state.buffers.statistics), seen + rows
            average += (measured - average) * (rows / seen)
            for layer, so_far in moments.items():
                batch: Any = rows, layer.mean.view(measured), layer.var.view(measured) * (rows - 1)
                moments[layer] = norms.merge(*so_far, *batch)
    # The average serves for all but a variance, which also has the spread between the batches.
    for layer, (count, _, m2) in moments.items():
        layer.var.view(average)[:] = m2 / (count - 1)
    state.write(average, state.buffers.statistics)
