"""Batch norm's stored statistics: measuring them on data, and whether to keep them instead."""

import math
import zlib
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from fastnn import devices
from fastnn.formulas import norms
from fastnn.formulas.random import IN_ORDER
from fastnn.nn.data import streams
from fastnn.nn.data.batches import batch_table, share
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.state import SAMPLE_ROWS, State, share_of_start, worth
from fastnn.plan import lowering
from fastnn.plan.backend import Backend, Feed
from fastnn.plan.network import BatchNorm, Whitening

_SAMPLE_VALUES = 1 << 25  # very long rows get a smaller sample
_BATCH_ROWS = 2048  # large, so that each layer sees nearly what it will at inference
_SAMPLE_KEY = 0  # a fixed shuffle, which leaves the training's random state alone
_RUN_ROWS = 16  # a sample of streamed data is evenly spread runs of this many rows
_FORGOTTEN = 1e-6
_ENOUGH_ROWS = 1024  # statistics of so many are as good as any, for choosing between two sets
_MOST_WITNESSES = 256  # rows; with more, a gap too small to matter would count as evidence
_DECISIVE = 7  # log odds of about 1,000 to 1
_GROUPS = 32  # of rows, whose losses show how much the loss varies
_CHECKED_ROWS = 8  # in the checksum of some data


def remembers_start(state: State) -> bool:
    return share_of_start(state.network, state.counters.batches_tracked) > _FORGOTTEN


def count_rows(state: State, rows: int) -> None:
    """Notes that the running statistics have now followed this many rows in training."""
    counters = state.counters
    if counters.fitted_rows < min(rows, SAMPLE_ROWS):
        found = worth(state.network, counters.batches_tracked, rows)
        counters.fitted_rows = max(counters.fitted_rows, found)


class Sample(NamedTuple):
    """This rank's part of the batches that stand for some data."""

    data: Dataset
    feed: Feed
    table: np.ndarray


def sample_of(data: Dataset, backend: Backend) -> Sample:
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
    return Sample(data, feed, table)


def _stored(state: State) -> np.ndarray:
    return state.backend.to_host(state.buffers.statistics).copy()


def measure(state: State, sample: Sample, layers: tuple[BatchNorm | Whitening, ...]) -> np.ndarray:
    """The statistics buffer, with those of `layers` measured with dropout off. It is not stored.

    This is Algorithm 2 of Ioffe and Szegedy (2015).
    """

    def measure_and_put_back() -> np.ndarray:
        try:
            return _average_over_batches(state, sample, layers)
        finally:
            state.write(stored, state.buffers.statistics)

    stored = _stored(state)
    return state.change(measure_and_put_back) if layers else stored


@np.errstate(invalid="ignore", over="ignore")  # callers look for statistics that are not finite
def _average_over_batches(
    state: State, sample: Sample, layers: tuple[BatchNorm | Whitening, ...]
) -> np.ndarray:
    (data, feed, table), seen = sample, 0
    moments: dict[BatchNorm, Any] = {n: (0.0, 0.0, 0.0) for n in layers if isinstance(n, BatchNorm)}
    average, most_rows = np.zeros(state.network.statistics_size), max(1, int(table["rows"].max()))
    with state.program(most_rows, lowering.measurement, layers, data.group.ranks) as program:
        for i, rows in enumerate(table["all_rows"].tolist()):
            state.change(program.run, feed, table[i : i + 1])
            measured, seen = _stored(state), seen + rows
            average += (measured - average) * (rows / seen)
            for layer, so_far in moments.items():
                batch: Any = rows, layer.mean.view(measured), layer.var.view(measured) * (rows - 1)
                moments[layer] = norms.merge(*so_far, *batch)
    # The average serves for all but a variance, which also has the spread between the batches.
    for layer, (count, _, m2) in moments.items():
        layer.var.view(average)[:] = m2 / (count - 1)
    return average


def checksum(data: Dataset) -> int:
    """Of the number of rows and a few of them, on all ranks. It tells data that was seen before."""
    rows, x, _, _, index, _ = data.feed
    assert x is not None
    with data.group.together():
        step = max(1, rows // _CHECKED_ROWS)
        if index is None and not isinstance(x, streams.Sliced):
            seen = devices.to_host(x[::step])
        else:
            places = range(0, rows, step) if index is None else devices.to_host(index[::step])
            seen = np.array([devices.to_host(x[i : i + 1]) for i in places])
        with np.errstate(over="ignore"):
            seen = seen.astype(np.float32)
    return zlib.crc32(repr(data.group.gather((rows, zlib.crc32(seen.tobytes())))).encode())


class Choice(Enum):
    """What training on new data does with the stored statistics."""

    KEEP = auto()
    FOLLOW = auto()  # they go on from where they are
    REPLACE = auto()  # they no longer hold, and go on from those measured


def choose(state: State, sample: Sample, measured: np.ndarray) -> Choice:
    """Weighs two log odds that the stored statistics serve better than the `measured` ones.

    One is the evidence of the sample's loss under each, as in a t-test. The other favours those
    that rest on more rows, and in a tie the new ones. Where the two balance, either choice starts
    from about the same loss, so the result does not jump.
    """
    if not np.isfinite(measured).all():
        return Choice.KEEP
    stored = _stored(state)

    def losses_under_measured() -> tuple[float, float]:
        try:
            state.write(measured, state.buffers.statistics)
            return _losses(state, sample)
        finally:
            state.write(stored, state.buffers.statistics)

    old, old_variance = _losses(state, sample)
    new, new_variance = state.change(losses_under_measured)
    if not math.isfinite(old + new):
        return Choice.KEEP if math.isfinite(old) else Choice.REPLACE
    old_rows, new_rows = state.counters.fitted_rows, sample.data.all_rows
    effect = (new - old) * (new - old) / max(min(old_variance, new_variance), math.ulp(0))
    degrees = min(old_rows, new_rows, _MOST_WITNESSES) - 1
    evidence = math.copysign(degrees / 2 * math.log1p(min(effect, 1e300)), new - old)
    if evidence + 2 * math.log(min(old_rows, _ENOUGH_ROWS) / new_rows) > 1:
        return Choice.KEEP
    return Choice.REPLACE if evidence < -_DECISIVE else Choice.FOLLOW


@np.errstate(invalid="ignore", over="ignore")
def _losses(state: State, sample: Sample) -> tuple[float, float]:
    """The mean and the variance of a row's loss, in the sample's first batch."""
    data, feed, table = sample
    edges = int(table["rows"][0]) * np.arange(_GROUPS + 1) // _GROUPS
    groups, totals = batch_table(edges[:-1], np.diff(edges), _SAMPLE_KEY), np.zeros((2, _GROUPS))
    totals[0], filled = groups["rows"], groups["rows"] > 0
    if filled.any():
        with state.program(int(totals[0].max()), lowering.evaluation, data.objective) as program:
            totals[1, filled] = program.run(feed, groups[filled])
    rows, sums = data.group.total(totals)[:, totals[0] > 0]
    mean = sums.sum() / rows.sum()
    return float(mean), float(np.sum((sums - rows * mean) ** 2 / rows) / max(len(rows) - 1, 1))
