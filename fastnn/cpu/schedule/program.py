"""Runs a plan on the CPU: picks the thread count, and points the steps at the caller's arrays."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.cpu.kernels import transfer
from fastnn.cpu.kernels.gemm import dense, sparse, thin
from fastnn.cpu.runtime import compiling, sharing, team
from fastnn.cpu.runtime.recording import recording
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE
from fastnn.cpu.schedule import narrow
from fastnn.cpu.schedule.chunked import (
    ChunkedSchedule,
    ChunkedSweep,
    as_sum,
    chunk_rows,
    takes_derivatives,
)
from fastnn.cpu.schedule.general import FUSIONS, Schedule
from fastnn.plan import operations, passes
from fastnn.plan.backend import Buffers, Feed, Feeds
from fastnn.plan.passes import Plan, Sum

T = TypeVar("T")

_CHUNK_BYTES = 192 << 10  # one layer's activations in one part, so that a few fit the L2 cache
_MOST_CHUNK_ROWS = 1536
_SUM_MEETINGS = 2  # to add up the gradients, and to update
_CALL_WORK = 2 * 10**9  # some tens of milliseconds: Python sees Ctrl-C only between compiled calls


class _Sweep(NamedTuple):
    """The compiled calls that take a number of rows through a plan."""

    key: tuple[int, int]  # the rows, and the most threads
    schedule: Schedule | ChunkedSweep
    parts: int
    jobs: list[bytes]
    results: np.ndarray | None


def _released(plan: Plan) -> Plan:
    return passes.release(passes.fuse(plan, FUSIONS))


@functools.cache
def expect_wide_layers(*dtypes: np.dtype) -> None:
    """Lets idle cores start on the kernels that take longest, for a job that will need them."""
    needed = dense.multiply, sparse.by_rows, thin.multiply, transfer.select
    compiling.expect(itertools.product(needed, dtypes))


def _built(kind: Callable[..., T], feeds: tuple[Feed, ...], plan: Any, *others: Any) -> T:
    """A schedule, whose kernels are compiled side by side with those that read and write data."""
    network, dtype = getattr(plan, "ending", plan).network, others[0].parameters.dtype
    gathers = [
        (transfer.gather(array.dtype), DOUBLE if fixed else dtype)
        for feed in feeds
        for array, fixed in [(feed.x, network.first), (feed.y, network.last)]
        if array is not None
    ]
    return compiling.side_by_side(
        functools.partial(kind, plan, *others), [*gathers, (transfer.scatter, dtype)]
    )


class Program:
    def __init__(self, plan: Plan, buffers: Buffers, rows: int | None) -> None:
        self.plan = _released(plan)
        self._buffers, self._rows = buffers, rows or 0
        self._schedules: dict[int, Schedule] = {}
        self._narrow: dict[tuple[int, int], ChunkedSweep | None] = {}
        self._prepared: tuple[object, int] | None = None
        self._parts, self._threads = 1, 0
        self._last_sweep: _Sweep | None = None
        self._form = b""  # of all that `again` depends on
        self._fixed_work, self._row_work = sharing.plan_work(plan, buffers.parameters.itemsize)
        self._meetings = sharing.plan_meetings(plan, self._rows)
        self._scores = any(map(operations.scores, plan.operations))
        keeps = bool(plan.every(operations.Slope | operations.NormGradient))
        row_bytes = plan.network.widest * buffers.parameters.itemsize * (3 if keeps else 1)
        cached = min(_CHUNK_BYTES // row_bytes, _MOST_CHUNK_ROWS)
        # Large weights come from far away for each chunk, so they need enough rows to pay for that.
        least = min(plan.network.size * buffers.parameters.itemsize // _CHUNK_BYTES + 1, 8)
        self._part_rows = dense.MC * max(cached // dense.MC, least)
        if takes_derivatives(plan):
            self._part_rows = chunk_rows(self.plan, buffers.parameters.itemsize)
        self._chunked: ChunkedSchedule | None = None

    def run(self, feed: Feed, batches: np.ndarray, stage: int = 0) -> np.ndarray:
        if stage == 0 and self._threads != (threads := team.get_num_threads()):
            work = self._fixed_work + self._rows * self._row_work  # later passes keep the parts
            parts, buffers = sharing.parts_for(work, self._meetings), self._buffers
            plans = as_sum(self.plan, buffers.parameters.itemsize, self._rows, parts)
            self._chunked = (
                _built(ChunkedSchedule, (feed,), plans, buffers, parts) if plans else None
            )
            self._parts, self._threads = parts, threads
        if self._chunked:
            return self._chunked.run(Feeds((feed,), (1.0,)), batches[None])[0]
        return self._routine(self._schedule(feed, self._rows, self._parts), feed, stage).run(
            batches
        )

    def sweep(self, feed: Feed) -> float:
        self._form, version = b"", self._buffers.version
        last, wanted = self._last_sweep, (feed.rows, team.get_num_threads())
        if last is None or last.key != wanted:
            last = self._last_sweep = self._new_sweep(feed, *wanted)
        _, schedule, parts, jobs, results = last
        self._routine(schedule, feed, 0)
        if feed.out is not None and feed.y is feed.index is results is None:
            places = schedule.stages[0][1].places("x", "out")
            each = [(job, parts) for job in jobs]
            self._recording = recording(places, each, feed.out)
            self._form = native.describe(feed.x, version, last.key[1]) or b""
        if results is not None:
            results.fill(0)
        for job in jobs:
            team.run(job, parts)
        return 0.0 if results is None else sum(results.tolist())

    def again(self, x: Any) -> np.ndarray | None:
        form = native.describe(x, self._buffers.version, team.get_num_threads())
        return self._recording(x, None) if form == self._form else None

    def _new_sweep(self, feed: Feed, rows: int, threads: int) -> _Sweep:
        parts = sharing.parts_for(self._fixed_work + rows * self._row_work)
        results = np.zeros(parts) if self._scores else None
        share = 1 << min(-(-rows // parts) - 1, _MOST_CHUNK_ROWS).bit_length()
        if lanes := self._with_lanes(feed, share, parts):
            edges = [*range(0, rows, 1 + parts * _CALL_WORK // self._row_work), rows]
            routine = lanes.stages[0][0]
            jobs = [routine.sweeping(a, b, b - a, results) for a, b in itertools.pairwise(edges)]
            return _Sweep((rows, threads), lanes, parts, jobs, results)
        capacity = parts * self._part_rows if parts <= rows // min(dense.MC, self._part_rows) else 0
        chunks = -(-rows // capacity) if capacity else 1
        # A few rows get a schedule of their own, whose kernels and cuts suit them.
        schedule = self._schedule(feed, capacity or 1 << (rows - 1).bit_length(), parts)
        chunk = -(-rows // (chunks * parts)) * parts if chunks > 1 else rows
        stride = chunk * (1 + parts * _CALL_WORK // (self._fixed_work + chunk * self._row_work))
        whole = rows // chunk * chunk  # a shorter last chunk is a call of its own
        calls = itertools.pairwise(sorted({*range(0, whole, stride), whole, rows}))
        jobs = [schedule.stages[0].routine.sweeping(*call, chunk, results) for call in calls]
        return _Sweep((rows, threads), schedule, parts, jobs, results)

    def _with_lanes(self, feed: Feed, share: int, parts: int) -> ChunkedSweep | None:
        """If the layers are narrow, for parts that each have about `share` rows."""
        if (share, parts) not in self._narrow:
            suits = narrow.suits(self.plan, self._buffers.parameters.itemsize, share)
            arguments = (feed,), self.plan, self._buffers, share * parts, parts
            self._narrow[share, parts] = _built(ChunkedSweep, *arguments) if suits else None
        return self._narrow[share, parts]

    def _schedule(self, feed: Feed, rows: int, parts: int) -> Schedule:
        schedule = self._schedules.get(key := rows << 16 | parts)
        if schedule is None:
            arguments = (feed,), self.plan, self._buffers, rows, parts
            schedule = self._schedules[key] = _built(Schedule, *arguments)
        return schedule

    def _routine(self, schedule: Schedule | ChunkedSweep, feed: Feed, stage: int) -> Routine:
        """One of the schedule's stages, ready to run on `feed`."""
        if schedule.prologue and self._prepared != (state := (schedule, self._buffers.version)):
            schedule.prologue.sweep(0, 1, 1)
            self._prepared = state
        routine, ports = schedule.stages[stage]
        ports.connect(feed)
        return routine


class SumProgram:
    def __init__(self, plans: Sum, buffers: Buffers) -> None:
        self._plans = plans._replace(terms=tuple(map(_released, plans.terms)))
        works = [sharing.plan_work(plan, buffers.parameters.itemsize) for plan in plans.terms]
        self._work = sum(fixed + rows * each for (fixed, each), rows in zip(works, plans.rows))
        self._buffers, self._threads = buffers, 0

    def run(self, feeds: Feeds, batches: np.ndarray) -> np.ndarray:
        if self._threads != (threads := team.get_num_threads()):
            parts = sharing.parts_for(self._work, _SUM_MEETINGS)
            self._schedule = _built(ChunkedSchedule, feeds.feeds, self._plans, self._buffers, parts)
            self._threads = threads
        return self._schedule.run(feeds, batches)
