"""Builds the list of steps that the walker runs."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn import replay
from fastnn.compiler.cpu.kernel import Kernel, encoder, leaves
from fastnn.compiler.cpu.pointers import Matrix, Strided, address
from fastnn.cpu.runtime import team
from fastnn.cpu.runtime.walker import BATCH_ROWS, STEP_HEADER, Ghosts, for_ghosts
from fastnn.cpu.runtime.workspace import Workspace

_header = struct.Struct(f"{STEP_HEADER}q").pack


class Routine:
    """Steps in phases. Steps of one phase must not depend on what another part writes in it."""

    def __init__(self, space: Workspace, mode: int = 0) -> None:
        self.space, self._mode = space, mode
        self._steps = bytearray()
        self._places: list[replay.Place] = []
        self._phases = [0]  # in bytes
        self.pauses: list[tuple[int, Callable[[int], object]]] = []
        self._deferred: list[tuple[Kernel, Any, int]] = []

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(
        self, kernel: Kernel, record: Any, count: int = BATCH_ROWS, dtype: np.dtype | None = None
    ) -> None:
        """Appends a step whose `count` items the parts share, for `dtype` or the workspace's."""
        self._append(kernel[dtype or self.space.dtype], count, record)

    def add_table(
        self,
        kernel: Kernel,
        records: list[Any],
        dtype: np.dtype | None = None,
        rows_per_item: int = 1,
    ) -> None:
        """Appends a step on the batch's rows, whose kernel may read on past its first record."""
        self._append(kernel[dtype or self.space.dtype], BATCH_ROWS * rows_per_item, *records)

    def add_for_ghosts(self, kernel: Kernel, record: Any, ghost_size: int) -> None:
        """Appends a step that takes each ghost batch as a part. A ghost keeps to one true part."""
        ghosts = Ghosts(kernel[self.space.dtype], ghost_size)
        self._append(for_ghosts[self.space.dtype], 0, ghosts, record)

    def _append(self, function: int, count: int, *records: Any) -> None:
        values = leaves(records)
        self._steps += _header(function, count, STEP_HEADER + len(values))
        self._places += replay.places(values, len(self._steps) // 8)
        self._steps += b"".join(encoder(type(record))(record) for record in records)

    def open_rows(self, *matrices: Matrix | Strided) -> None:
        """Until the next barrier, any part may use any row of these matrices."""
        for matrix in matrices:
            self.space.share(matrix)
        self.barrier()

    def barrier(self) -> None:
        """Later steps see all that earlier ones wrote, in any part."""
        if self.space.parts > 1 and len(self._steps) > self._phases[-1]:
            self._phases.append(len(self._steps))

    def pause(self, action: Callable[[int], object]) -> None:
        """`run` leaves the compiled code here, and calls `action` with the batch's rows."""
        if len(self._steps) > self._phases[-1]:
            self._phases.append(len(self._steps))
        self.pauses.append((len(self._phases) - 1, action))

    def defer(self, kernel: Kernel, record: Any, count: int) -> None:
        """Keeps a step that needs a barrier before it, so that many can share one at `resume`."""
        self._deferred.append((kernel, record, count))

    def resume(self) -> None:
        """Appends a barrier, and the deferred steps."""
        self.barrier()
        while self._deferred:
            self.add(*self._deferred.pop(0))

    def finish(self) -> "Routine":
        """Lays out the code, once it is settled which of the workspace's matrices are private."""
        if len(self._steps) > self._phases[-1]:
            self._phases.append(len(self._steps))
        entries, parts = len(self._phases), self.space.parts
        table = struct.pack(f"{entries}q", *[entries + start // 8 for start in self._phases])
        code, spacing = np.frombuffer(bytearray(table) + self._steps, np.int64), 0
        self.places = [place._replace(position=entries + place.position) for place in self._places]
        if parts > 1 and self.space.moves:
            moves = np.zeros_like(code)
            for position, owner, _ in self.places:
                moves[position] = self.space.moves.get(owner, 0)
            code, spacing = code + np.arange(parts)[:, None] * moves, len(code)
        self.code = code
        self._head = address(code), spacing, parts, self._mode
        self._phase_count = entries - 1
        return self

    def run(self, batches: np.ndarray) -> np.ndarray:
        """Runs on each of a table of batches, and returns their results.

        Of several such tables, the walker sees the first, and `chunks.for_chunks` the others.
        """
        if not self.pauses:
            return self._run(batches, 0, self._phase_count)
        results = np.zeros(batches.shape)
        for i in range(batches.shape[-1]):
            start, step = 0, batches[..., i : i + 1].copy()
            for stop, action in self.pauses:
                results[..., i : i + 1] += self._run(step, start, stop)
                action(step["rows"].item(0))
                start = stop
            results[..., i : i + 1] += self._run(step, start, self._phase_count)
        return results

    def _run(self, batches: np.ndarray, start: int, stop: int) -> np.ndarray:
        *terms, count = batches.shape
        parts = self.space.parts
        results, table = np.zeros((*terms, parts, count)), (count, address(batches), 0, 0, 0, False)
        team.run(team.JOB.pack(*self._head, start, stop - start, address(results), *table), parts)
        by_part = results.swapaxes(0, 1) if terms else results
        return by_part[0] if parts == 1 else functools.reduce(np.add, by_part)

    def sweep(self, start: int, stop: int, chunk: int, results: np.ndarray | None = None) -> None:
        """Runs on these rows, `chunk` at a time. Each part adds to its element of `results`."""
        team.run(self.sweeping(start, stop, chunk, results), self.space.parts)

    def sweeping(
        self, start: int, stop: int, chunk: int, results: np.ndarray | None = None
    ) -> bytes:
        """The job of `sweep`, for `team.run`."""
        count = -((start - stop) // chunk)
        # Parts need no barrier if each has the same rows of the workspace for every chunk.
        even = (stop - start) % chunk == chunk % self.space.parts == 0
        apart = count > 1 and even and self._phase_count == 1
        chunks = 1 if apart else count, 0, start, stop, chunk, apart
        return team.JOB.pack(*self._head, 0, self._phase_count, address(results), *chunks)
