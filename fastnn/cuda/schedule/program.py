"""Runs a plan on a GPU: uploads a table of batches once, and replays graphs of several steps."""

import functools
import itertools
import threading

import numpy as np

from fastnn.cuda import fused
from fastnn.cuda.kernels.gemm.tiling import STRIP
from fastnn.cuda.kernels.table import WINDOW, Schedule, Table
from fastnn.cuda.kernels.within_block import power_of_two
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.runtime.device import SideStream
from fastnn.cuda.schedule.general import GeneralSchedule
from fastnn.cuda.schedule.graphs import Graphs
from fastnn.cuda.schedule.streaming import Piece, Streamer
from fastnn.formulas.random import IN_ORDER
from fastnn.plan import passes
from fastnn.plan.backend import BATCH, Buffers, Feed
from fastnn.plan.operations import Derive, Update, scores
from fastnn.plan.passes import Plan

_SWEEP_VALUES = 1 << 24  # in one layer's activations: enough to fill any card


class Program:
    """A plan's schedule, and a graph for each shape of window that has come up twice."""

    def __init__(self, card: Card, plan: Plan, buffers: Buffers, rows: int | None) -> None:
        self._card, self._device = card, card.device
        self._plan, self._buffers = plan, buffers
        self._has_result = [any(scores(s) or type(s) is Update for s in p) for p in plan.stages]
        self._streamer = Streamer(card)
        self._side: SideStream | None = None
        self._rows, self._widest = 0, plan.network.widest
        if plan.every(Derive):  # it holds several tensors for each layer
            self._widest = max(self._widest, passes.peak_width(passes.release(plan)) // 4)
        if rows is not None:
            self._make_room(max(rows, 1))

    def run(self, feed: Feed, batches: np.ndarray, stage: int = 0) -> np.ndarray:
        if not self._overlaps(feed, stage):
            return self._run(feed, batches, stage)
        try:
            with SideStream(self._device) as self._side:
                return self._run(feed, batches, stage)
        finally:
            self._side = None

    def _overlaps(self, feed: Feed, stage: int) -> bool:
        """Further threads' steps leave the queue, if they end in a wait and stream nothing."""
        return (
            threading.current_thread() is not threading.main_thread()
            and self._has_result[stage]
            and not self._plan.ranks
            and not any(isinstance(array, np.ndarray) for array in feed)
        )

    def _run(self, feed: Feed, batches: np.ndarray, stage: int) -> np.ndarray:
        results = np.zeros(len(batches))
        running = None
        # The next piece is made ready on the host while the device works on this one.
        for piece in self._streamer.pieces(feed, batches):
            self._collect(running, results)
            self._start(piece, stage)
            running = piece if self._has_result[stage] else None
        self._collect(running, results)
        return results

    def again(self, x: object) -> None:
        return None

    def sweep(self, feed: Feed) -> float:
        if not feed.rows:
            return 0.0
        widest = max(self._widest, 0 if feed.out is None else feed.out.shape[1])
        chunk = min(power_of_two(feed.rows), power_of_two(_SWEEP_VALUES // widest))
        program = self._for_few_rows if chunk <= STRIP else self
        if chunk > program._rows:
            program._make_room(chunk)
        batches = np.zeros(-(-feed.rows // chunk), BATCH)
        batches["start"] = np.arange(0, feed.rows, chunk)
        batches["rows"] = np.minimum(feed.rows - batches["start"], chunk)
        batches["order"] = IN_ORDER
        return float(program.run(feed, batches).sum())

    @functools.cached_property
    def _for_few_rows(self) -> "Program":
        """These are stored in another form, and their bits must not depend on earlier calls."""
        return Program(self._card, self._plan, self._buffers, None)

    def _make_room(self, rows: int) -> None:
        schedule: Schedule | None = fused.schedule(self._card, self._plan, self._buffers, rows)
        width = WINDOW
        if schedule is None:
            schedule = general = GeneralSchedule(self._card, self._plan, self._buffers, rows)
            width = general.window
        self._table = Table(self._device, width)
        self._graphs = Graphs(self._device)
        self._version: int | None = None
        self._schedule, self._rows = schedule, rows

    def _start(self, piece: Piece, stage: int) -> None:
        with self._device:
            self._table.load(piece.feed, piece.batches, piece.packed)
            if self._version != self._buffers.version:
                self._schedule.refresh()
                self._version = self._buffers.version
            if not self._plan.ranks:
                self._replay_all(stage, piece.batches["rows"])
                return
        # Steps that wait for other ranks run one by one, and let other threads use the device.
        assert isinstance(self._schedule, GeneralSchedule)
        window = self._table.window(1)
        for rows, all_rows in piece.batches[["rows", "all_rows"]].tolist():
            self._schedule.enqueue(stage, rows, window, all_rows)
            self._table.slide(window)

    def _replay_all(self, stage: int, rows: np.ndarray) -> None:
        """Queues steps of these sizes, in windows whose lengths are powers of two."""
        edges = [0, *(np.flatnonzero(rows[1:] != rows[:-1]) + 1).tolist(), len(rows)]
        for first, last in itertools.pairwise(edges):
            while first < last:
                count = min(power_of_two(last - first + 1) // 2, self._table.width)
                self._replay(stage, int(rows[first]), count)
                first += count

    def _replay(self, stage: int, rows: int, count: int) -> None:
        def enqueue() -> None:
            window = self._table.window(count)
            self._schedule.enqueue(stage, rows, window)
            self._table.slide(window)

        self._graphs.replay((stage, rows, count), enqueue, self._side)

    def _collect(self, piece: Piece | None, results: np.ndarray) -> None:
        if piece:
            (self._side.wait if self._side else self._device.synchronize)()
            count = len(piece.batches)
            results[piece.first : piece.first + count] = self._table.results[:count]
