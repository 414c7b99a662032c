"""Population statistics for batch norm: Algorithm 2 of Ioffe and Szegedy (2015)."""

import itertools
from typing import Any

import numpy as np

from fastnn.formulas import norms
from fastnn.nn.state import State
from fastnn.nn.trainer import batch_table
from fastnn.plan import lowering
from fastnn.plan.backend import Feed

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
    sample = min(feed.rows, SAMPLE_ROWS)
    batches = -(-sample // _BATCH_ROWS)
    edges = [sample * i // batches for i in range(batches + 1)]
    layers = state.network.norms
    moments: list[Any] = [(0.0, 0.0, 0.0)] * len(layers)
    with state.program(-(-sample // batches), lowering.measurement) as program:
        for start, stop in itertools.pairwise(edges):
            rows = stop - start
            state.changed()
            program.run(feed, batch_table(start, rows, _SAMPLE_KEY))
            measured = state.backend.to_host(state.buffers.statistics)
            for i, layer in enumerate(layers):
                batch: Any = rows, layer.mean.view(measured), layer.var.view(measured) * (rows - 1)
                moments[i] = norms.merge(*moments[i], *batch)
    statistics = np.zeros(state.network.statistics_size)
    for layer, (count, mean, m2) in zip(layers, moments):
        layer.mean.view(statistics)[:] = mean
        layer.var.view(statistics)[:] = m2 / (count - 1)
    state.write(statistics, state.buffers.statistics)
