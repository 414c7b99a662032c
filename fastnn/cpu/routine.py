"""Builds the list of steps that the walker runs, and owns the memory that they point to."""

import struct
from typing import Any

import numpy as np

from fastnn.cpu import team
from fastnn.cpu.kernel import Kernel, encoder
from fastnn.cpu.pointers import DoubleMatrix, Matrix, address, aligned_zeros
from fastnn.cpu.walker import BATCH_ROWS, STEP_HEADER
from fastnn.plan.network import padded

DOUBLE = np.dtype(np.float64)
_header = struct.Struct(f"{STEP_HEADER}q").pack


class Workspace:
    """Memory for routines that share their data, and so their dtype and their number of parts."""

    def __init__(self, dtype: np.dtype, parts: int) -> None:
        self.dtype, self.parts = dtype, parts
        self._arrays: list[np.ndarray] = []

    def allocate(self, size: int, dtype: np.dtype) -> int:
        """The address of new zeros."""
        self._arrays.append(aligned_zeros(size, dtype))
        return address(self._arrays[-1])

    def constant(self, values: np.ndarray) -> int:
        """The address of a copy of `values` in the workspace's dtype."""
        location = self.allocate(values.size, self.dtype)
        self._arrays[-1][:] = values
        return location

    def matrix(self, rows: int, width: int) -> Matrix:
        # With a pitch of a multiple of 512 bytes, a column would crowd into a few cache sets.
        pitch = padded(width) if padded(width) * self.dtype.itemsize % 512 else padded(width + 16)
        return Matrix(self.allocate(rows * pitch, self.dtype), pitch)

    def per_part(self, width: int, count: int) -> list[Matrix]:
        """`count` matrices with a row for each part."""
        return self._interleaved(Matrix, self.dtype, width, count)

    def doubles_per_part(self, width: int, count: int) -> list[DoubleMatrix]:
        return self._interleaved(DoubleMatrix, DOUBLE, width, count)

    def _interleaved(self, kind: Any, dtype: np.dtype, width: int, count: int) -> list[Any]:
        width = padded(width)
        start = self.allocate(self.parts * count * width, dtype)
        return [kind(start + i * width * dtype.itemsize, count * width) for i in range(count)]


class Routine:
    """Steps in phases. Steps of one phase must not depend on what another part writes in it."""

    def __init__(self, space: Workspace, mode: int = 0) -> None:
        self.space, self._mode = space, mode
        self._steps = bytearray()
        self._phases = [0]  # in bytes
        self._head: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self._steps)

    def add(self, kernel: Kernel, record: Any, count: int = BATCH_ROWS) -> int:
        """Appends a step whose `count` items the parts share out. Returns its place, for `patch`."""
        place, arguments = len(self._steps), encoder(type(record))(record)
        self._steps += _header(kernel[self.space.dtype], count, STEP_HEADER + len(arguments) // 8)
        self._steps += arguments
        return place

    def barrier(self) -> None:
        """Later steps see all that earlier ones wrote, in any part."""
        if self.space.parts > 1 and len(self._steps) > self._phases[-1]:
            self._phases.append(len(self._steps))

    def finish(self) -> "Routine":
        """Lays out the code. No step may be added after this."""
        if len(self._steps) > self._phases[-1]:
            self._phases.append(len(self._steps))
        entries = len(self._phases)
        table = struct.pack(f"{entries}q", *[entries + start // 8 for start in self._phases])
        self._code = np.frombuffer(bytearray(table) + self._steps, np.int64)
        self._words = memoryview(self._code[entries:])
        self._head = (address(self._code), entries - 1, self.space.parts, self._mode)
        return self

    def patch(self, place: int, kernel: Kernel, a: int, b: int, c: int) -> None:
        """Replaces the kernel and the first three integer arguments of a finished step."""
        words, at = self._words, place // 8
        words[at] = kernel[self.space.dtype]
        words[at + STEP_HEADER], words[at + STEP_HEADER + 1], words[at + STEP_HEADER + 2] = a, b, c

    def run(self, batches: np.ndarray) -> np.ndarray:
        """Runs on each of a table of batches, and returns their results."""
        results = np.zeros((len(batches), self.space.parts))
        job = team.JOB.pack(*self._head, address(results), len(batches), address(batches), 0, 0)
        team.run(job, self.space.parts)
        return np.add.reduce(results, 1)

    def sweep(self, rows: int, chunk: int, results: np.ndarray | None = None) -> None:
        """Runs on `rows` rows, `chunk` at a time. Each part adds to its element of `results`."""
        job = team.JOB.pack(*self._head, address(results), -(-rows // chunk), 0, rows, chunk)
        team.run(job, self.space.parts)

    def once(self, rows: int = 1, results: np.ndarray | None = None) -> None:
        """Finishes the routine, and runs it on one batch."""
        self.finish().sweep(rows, rows, results)
