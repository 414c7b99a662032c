"""Population statistics for batch norm: Algorithm 2 of Ioffe and Szegedy (2015)."""

import itertools
from typing import Any

import numpy as np

from fastnn.formulas import norms
from fastnn.nn.state import State
from fastnn.nn.trainer import batch_table
from fastnn.plan import lowering
from fastnn.plan.backend import Feed
from fastnn.plan.network import Norm

SAMPLE_ROWS = 16384  # which gives a mean to under 1% of its feature's spread
_BATCH_ROWS = 2048  # large, so that each layer sees nearly what it will at inference
_SAMPLE_KEY = 0  # a fixed shuffle, which leaves the training's random state alone
_FORGOTTEN = 1e-6


def remembers_start(state: State) -> bool:
    """Whether the initial 0 and 1 may still be a visible part of some stored statistics."""
    pairs = zip(state.network.norms, state.counters.batches_tracked)
    return any((1 - norm.momentum) ** batches > _FORGOTTEN for norm, batches in pairs)


def recalibrate(state: State, feed: Feed) -> None:
    """Replaces the stored statistics with those of a sample of `feed`, with dropout off."""
    layers, sample = lowering.measured(state.network), min(feed.rows, SAMPLE_ROWS)
    if not layers:
        return
    batches = -(-sample // _BATCH_ROWS)
    edges = [sample * i // batches for i in range(batches + 1)]
    moments: dict[Norm, Any] = {n: (0.0, 0.0, 0.0) for n in layers if isinstance(n, Norm)}
    average = np.zeros(state.network.statistics_size)
    with state.program(-(-sample // batches), lowering.measurement) as program:
        for start, stop in itertools.pairwise(edges):
            rows = stop - start
            state.changed()
            program.run(feed, batch_table(start, rows, _SAMPLE_KEY))
            measured = state.backend.to_host(state.buffers.statistics)
            average += (measured - average) * (rows / stop)
            for layer, so_far in moments.items():
                batch: Any = rows, layer.mean.view(measured), layer.var.view(measured) * (rows - 1)
                moments[layer] = norms.merge(*so_far, *batch)
    # The average serves for all but a variance, which also has the spread between the batches.
    for layer, (count, _, m2) in moments.items():
        layer.var.view(average)[:] = m2 / (count - 1)
    state.write(average, state.buffers.statistics)
