"""Undoes a call that fails, and nothing before it.

A snapshot before each step would cost as much as the update. So there is one now and then, and a
copy of each batch since. Steps are deterministic, so taking them again gives the same bits.
"""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from fastnn.nn.state import Snapshot, State, despite_interrupt
from fastnn.plan.backend import Array, Feed

T = TypeVar("T")

MOST_STEPS = 128  # between two snapshots, which keeps their cost under 1%
_TABLE_PASSES = 4  # or more, until they have touched a table's size this many times
_MOST_SECONDS = 0.2  # to take them again, unless a snapshot would then cost over 1% of the time
_MOST_SNAPSHOTS = 2  # the batches take at most this many times a snapshot's memory,
_SMALL_BYTES = 1 << 18  # or else this much, which stays in the cache


class Journal:
    def __init__(self, state: State) -> None:
        self._state = state
        self._snapshot: Snapshot | None = None
        self._calls: list[tuple[Callable[..., object], Feed, tuple[Any, ...]]] = []
        self._copies: list[Array] = []  # of their batches
        self._spare: list[Array] = []  # those from before the mark, whose memory is used again
        self._stamp = 0  # of the state that the snapshot and the calls lead to
        self._size, self._room, self._deadline = 0, 0, 0.0
        self._least_rows = 0
        if table := state.network.table:
            touched = state.network.layers[0].outputs << table.axes
            self._least_rows = _TABLE_PASSES * table.weight.size // touched

    def is_due(self, steps: int, rows: int) -> bool:
        """Whether so many steps, of that many rows each, have paid for a snapshot."""
        return steps >= MOST_STEPS and steps * rows >= self._least_rows

    def mark(self) -> None:
        """`undo` goes back no further than to the state as it is now."""
        start, self._stamp = time.perf_counter(), 0
        recycled, self._snapshot = self._snapshot, None  # in case of Ctrl-C while it is overwritten
        self._calls.clear()
        self._spare, self._copies = self._copies[::-1], []
        self._snapshot = self._state.snapshot(recycled)
        self._size = sum(array.nbytes for array in self._snapshot.arrays)
        self._room, end = max(_MOST_SNAPSHOTS * self._size, _SMALL_BYTES), time.perf_counter()
        self._deadline = end + max(_MOST_SECONDS, 100 * (end - start))

    def run(self, action: Callable[..., T], feed: Feed, *args: Any) -> T:
        """`action(feed, *args)` as one change, which is undone if it raises."""
        state = self._state
        if state.stamp != self._stamp or time.perf_counter() > self._deadline:
            self.mark()
        result = state.change(self._attempt, action, feed, args)
        rows, x, y, weight, index, _ = feed
        size = x.nbytes + (0 if y is None else y.nbytes)  # type: ignore[union-attr]
        self._room -= size
        if self._room > 0 and size < self._size and not self.is_due(len(self._calls), rows):
            # The weights and the index are no arrays of the caller's.
            kept = Feed(rows, self._copy(x), None if y is None else self._copy(y), weight, index)
            self._calls.append((action, kept, args))
            self._stamp = state.stamp
        return result

    def _attempt(self, action: Callable[..., T], feed: Feed, args: tuple[Any, ...]) -> T:
        try:
            return action(feed, *args)
        except BaseException:
            self.undo()
            raise

    def undo(self) -> None:
        """Goes back to the mark, and repeats each `run` since. The gradients stay as they are."""
        state, snapshot, buffers = self._state, self._snapshot, self._state.buffers
        gradients = self._copy(buffers.gradients) if self._calls else None

        def repeat() -> None:
            assert snapshot
            state.restore(snapshot)
            for action, feed, args in self._calls:
                state.change(action, feed, *args)
            if gradients is not None:
                state.write(gradients, buffers.gradients)

        state.change(despite_interrupt, repeat)

    def _copy(self, array: Array) -> Array:
        if not isinstance(array, np.ndarray):
            return array.backend.packed(array, copy=True)
        copy = self._spare.pop() if self._spare else None
        if copy is not None and copy.shape == array.shape and copy.dtype is array.dtype:
            copy[...] = array
        else:
            copy = array.copy()
        self._copies.append(copy)
        return copy
