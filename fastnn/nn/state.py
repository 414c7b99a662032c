"""All that a model holds on its device, and the programs that work on it."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastnn import devices
from fastnn.nn.locks import Locks
from fastnn.plan import lowering
from fastnn.plan.backend import DTYPES, Array, Backend, Buffers, Precision, Program, SumProgram
from fastnn.plan.network import Network
from fastnn.plan.passes import Plan

T = TypeVar("T")

SAMPLE_ROWS = 16384  # for statistics, which gives a mean to under 1% of the spread
_KEPT_PLANS = 16  # their programs have workspaces, so those used longest ago are dropped
_MOST_SHARED_ROWS = 16384  # a larger batch takes far longer than building its own program does


@dataclass
class Counters:
    """How far training has come. With the buffers, this is all it takes to resume it."""

    order_key: int  # of the next epoch's shuffle
    noise_key: int  # of the next batch's dropout
    batches_tracked: tuple[int, ...]  # by each norm
    steps: int = 0
    epochs: int | None = 0  # None for a model from 0.2.0, which did not count them
    optimizer: str | None = None  # the kind that the moments belong to
    optimizer_steps: int = 0
    waiting: tuple[str, ...] = ()  # the parameters that have been frozen in all those steps
    # Where `fit(steps=)` left an epoch: that epoch's rows and batch size, and its steps so far.
    place: tuple[int, ...] = ()
    schedules: dict[str, int] = field(default_factory=dict)  # the step each was first used at
    fitted_rows: int = 0  # how many rows the stored statistics are worth
    fitted_data: int | None = None  # a checksum of the data that `keeps_statistics` was chosen for
    keeps_statistics: bool = False
    # The statistics that training goes on from, while measured ones stand in for them.
    running: np.ndarray | None = None
    # What BFGS or L-BFGS has learned. Copies share it: it is large, and suits any nearby state.
    curvature: dict[str, np.ndarray] | None = None

    def copy(self) -> "Counters":
        return replace(self, schedules=dict(self.schedules))


def share_of_start(network: Network, batches_tracked: tuple[int, ...]) -> float:
    """How much of their initial 0 and 1 the running statistics may still hold."""
    return max((1 - norm.momentum) ** n for norm, n in zip(network.norms, batches_tracked))


def worth(network: Network, batches_tracked: tuple[int, ...], rows: int = SAMPLE_ROWS) -> int:
    """How many rows would measure as well as running statistics that have followed `rows` do."""
    error = share_of_start(network, batches_tracked) ** 2
    return int(min(rows, 1 / max(error, 1 / SAMPLE_ROWS)))


class Snapshot(NamedTuple):
    """A copy of a state: its counters, and its parameters, statistics and moments in that order."""

    counters: Counters
    arrays: list[Array]

    def on_host(self) -> "Snapshot":
        return Snapshot(self.counters, [devices.to_host(array) for array in self.arrays])


class _Loan(Generic[T]):
    """A program, which goes back among the idle ones at the end of a `with` block."""

    def __init__(self, program: T, idle: list[T]) -> None:
        self._program, self._idle = program, idle

    def __enter__(self) -> T:
        return self._program

    def __exit__(self, *_: object) -> None:
        self._idle.append(self._program)


class State:
    """Whatever writes to it goes through `change`, and other threads read it through `read`.

    `stamp` is 0 during a change, and has a new value after each.
    """

    def __init__(
        self,
        network: Network,
        backend: Backend,
        precision: Precision,
        start: Snapshot,
        locks: Locks | None = None,
    ) -> None:
        self.network, self.backend, self.dtype = network, backend, DTYPES[precision]
        statistics = backend.zeros(network.statistics_size, DTYPES["float64"])
        self.buffers = Buffers(precision, self._flat(), statistics)
        self.locks, self.stamp = locks or Locks(), -1
        self._idle: Callable[..., dict[object, list[Any]]]
        self._idle = functools.lru_cache(_KEPT_PLANS)(lambda *_: collections.defaultdict(list))
        self.result_dtype = DTYPES["float64"] if network.gives_double else self.dtype
        self.restore(start)

    def change(self, action: Callable[..., T], *args: Any) -> T:
        """Calls `action`, whose writes readers see all or none of. Changes may nest."""
        buffers, locks, outermost = self.buffers, self.locks, self.stamp
        if outermost:
            with locks.turn:
                pass
        with locks.changing:
            try:
                self.stamp = 0
                return action(*args)
            finally:
                buffers.version += 1
                self.stamp = outermost and buffers.version

    def read(self, action: Callable[..., T], *args: Any) -> T:
        """What `action` gives for a whole state. It takes a lock only if a change is in its way."""
        if stamp := self.stamp:
            result = action(*args)
            if self.stamp == stamp:
                return result
        return self.hold(action, *args)

    def hold(self, action: Callable[..., T], *args: Any) -> T:
        """Calls `action` between two changes."""
        with self.locks.turn, self.locks.changing:
            return action(*args)

    def _flat(self) -> Array:
        return self.backend.zeros(self.network.size, self.dtype)

    def _arrays(self) -> list[Array]:
        return [self.buffers.parameters, self.buffers.statistics, *self.buffers.moments]

    def write(self, source: Array, target: Array) -> None:
        """Overwrites one of the buffers, from any device."""
        self.change(self.backend.copy, devices.move(source, self.backend), target)

    def reserve(self, moments: int) -> None:
        """Makes room for gradients, and for this many of an optimizer's moments."""
        if self.buffers.gradients is None:
            self.buffers.gradients = self._flat()
        while len(self.buffers.moments) < moments:
            self.buffers.moments += (self._flat(),)

    def clear_moments(self, start: int = 0) -> None:
        for moment in self.buffers.moments[start:]:
            self.backend.copy(self._flat(), moment)

    def view(self) -> Snapshot:
        """A snapshot that shares its memory with the state."""
        return Snapshot(self.counters, self._arrays())

    def snapshot(self, recycled: Snapshot | None = None) -> Snapshot:
        """A copy of the state, in the memory of `recycled` as far as that goes."""
        arrays = list(recycled.arrays) if recycled else []
        sources = self._arrays()
        arrays += [self.backend.empty(s.shape, s.dtype) for s in sources[len(arrays) :]]
        for source, target in zip(sources, arrays):
            self.backend.copy(source, target)
        return Snapshot(self.counters.copy(), arrays)

    def restore(self, snapshot: Snapshot, keep_moments: bool = False) -> None:
        """Moments that `snapshot` lacks become 0, unless they are kept."""
        moments = len(snapshot.arrays) - 2

        def write_all() -> None:
            if moments:
                self.reserve(moments)
            for source, target in zip(snapshot.arrays, self._arrays()):
                self.write(source, target)
            if not keep_moments:
                self.clear_moments(moments)
            self.counters = snapshot.counters.copy()

        self.change(despite_interrupt, write_all)

    def program(
        self, rows: int | None, lower: Callable[..., Plan], *args: object
    ) -> _Loan[Program]:
        """Lends out a program of `lower(network, *args)` that no other thread is using.

        Batches of about one size share a program, so any number of sizes need only a few.
        """
        if rows and rows <= _MOST_SHARED_ROWS:
            idle = self._idle(None, lower, *args)[rows := _rounded(rows)]
        else:
            idle = self._idle(rows, lower, *args)[rows]
        return _Loan(self.take(idle, rows, lower, *args), idle)

    def sum_program(
        self, rows: tuple[int, ...], objectives: tuple[lowering.Objective, ...], *ending: Any
    ) -> _Loan[SumProgram]:
        """As `program`, of `lowering.summing`."""
        idle = self._idle(rows := tuple(map(_rounded, rows)), objectives, *ending)[None]
        if idle:  # the training lock keeps other threads away
            return _Loan(idle.pop(), idle)
        plans = lowering.summing(self.network, objectives, rows, *ending)
        return _Loan(self.backend.build_sum(plans, self.buffers), idle)

    def stored_statistics(self) -> bytes:
        """For a plan that holds them as constants."""
        return (
            self.backend.to_host(self.buffers.statistics).tobytes() if self.network.norms else b""
        )

    def take(
        self, idle: list[Program], rows: int | None, lower: Callable[..., Plan], *args: object
    ) -> Program:
        """One of `idle`, or a new program if other threads have them all."""
        try:
            return idle.pop()
        except IndexError:
            return self.backend.build(lower(self.network, *args), self.buffers, rows)


def _rounded(rows: int) -> int:
    """Up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24..."""
    return rows + -rows % (1 << (rows >> 2).bit_length())


def despite_interrupt(action: Callable[[], object]) -> None:
    """Calls an action that is safe to repeat. Ctrl-C takes effect only once it is complete."""
    try:
        action()
    except KeyboardInterrupt:
        action()
        raise
