"""All that a model holds on its device, and the programs that work on it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fastnn import devices
from fastnn.plan.backend import DTYPES, Array, Backend, Buffers, Precision, Program
from fastnn.plan.lowering import output_is_wide
from fastnn.plan.network import Network
from fastnn.plan.steps import Plan

_KEPT_PROGRAMS = 8  # each has a workspace, so those used longest ago are dropped


@dataclass
class Counters:
    """How far training has come. With the buffers, this is all it takes to resume it."""

    order_key: int  # of the next epoch's shuffle
    noise_key: int  # of the next batch's dropout
    batches_tracked: tuple[int, ...]  # by each norm
    fitted_rows: int = 0  # the most rows that the stored statistics were trained on
    steps: int = 0
    optimizer: str | None = None  # the kind that the moments belong to
    optimizer_steps: int = 0
    schedules: dict[str, int] = field(default_factory=dict)  # the step each was first used at
    # The statistics that training goes on from, while measured ones stand in for them.
    running: np.ndarray | None = None

    def copy(self) -> "Counters":
        return replace(self, schedules=dict(self.schedules))


class Snapshot(NamedTuple):
    """A copy of a state: its counters, and its parameters, statistics and moments in that order."""

    counters: Counters
    arrays: list[Array]

    def on_host(self) -> "Snapshot":
        return Snapshot(self.counters, [devices.to_host(array) for array in self.arrays])


class _Loan:
    """A program, which goes back among the idle ones at the end of a `with` block."""

    def __init__(self, program: Program, idle: list[Program]) -> None:
        self._program, self._idle = program, idle

    def __enter__(self) -> Program:
        return self._program

    def __exit__(self, *_: object) -> None:
        self._idle.append(self._program)


class State:
    def __init__(
        self, network: Network, backend: Backend, precision: Precision, start: Snapshot
    ) -> None:
        self.network, self.backend, self.dtype = network, backend, DTYPES[precision]
        statistics = backend.zeros(network.statistics_size, DTYPES["float64"])
        self.buffers = Buffers(precision, self._flat(), statistics)
        self._idle: Callable[..., list[Program]] = functools.lru_cache(_KEPT_PROGRAMS)(
            lambda *_: []
        )
        self.result_dtype = DTYPES["float64"] if output_is_wide(network) else self.dtype
        # The idle programs of `predict` and `jacobian`, which have no time to look them up.
        self.predictors: list[Program] = []
        self.differentiators: list[Program] = []
        self.restore(start)

    def _flat(self) -> Array:
        return self.backend.zeros(self.network.size, self.dtype)

    def _arrays(self) -> list[Array]:
        return [self.buffers.parameters, self.buffers.statistics, *self.buffers.moments]

    def changed(self) -> None:
        """Call it whenever the parameters or statistics change."""
        self.buffers.version += 1

    def write(self, source: Array, target: Array) -> None:
        """Overwrites one of the buffers, from any device."""
        self.backend.copy(devices.move(source, self.backend), target)
        self.changed()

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

    def restore(self, snapshot: Snapshot) -> None:
        moments = len(snapshot.arrays) - 2
        if moments:
            self.reserve(moments)
        for source, target in zip(snapshot.arrays, self._arrays()):
            self.write(source, target)
        self.clear_moments(moments)
        self.counters = snapshot.counters.copy()

    def program(self, rows: int | None, lower: Callable[..., Plan], *args: object) -> _Loan:
        """Lends out a program of `lower(network, *args)` that no other thread is using."""
        idle = self._idle(rows, lower, *args)
        return _Loan(self.take(idle, rows, lower, *args), idle)

    def take(
        self, idle: list[Program], rows: int | None, lower: Callable[..., Plan], *args: object
    ) -> Program:
        """One of `idle`, or a new program if other threads have them all."""
        try:
            return idle.pop()
        except IndexError:
            return self.backend.build(lower(self.network, *args), self.buffers, rows)
