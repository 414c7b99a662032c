"""The memory that routines point to, laid out so that parts keep out of each other's caches."""

from typing import Any

import numpy as np

from fastnn.compiler.cpu.pointers import (
    DoubleMatrix,
    Matrix,
    Strided,
    Views,
    address,
    aligned_zeros,
)
from fastnn.plan.parameters import ALIGNMENT, padded
from fastnn.replay import Address

DOUBLE = np.dtype(np.float64)

# A core's prefetchers run on past the end of what it reads, along a row and down a column. A gap of
# this much between two parts' data keeps them from taking lines that the other core will write.
_GAP_BYTES = 4096
_GAP_ROWS = 40
_VIEW_BYTES = 8 * len(Strided._fields)


class Workspace:
    """Memory for routines that share their data, and so their dtype and their number of parts."""

    def __init__(self, dtype: np.dtype, parts: int) -> None:
        self.dtype, self.parts = dtype, parts
        self.moves: dict[int, int] = {}  # how much further on each part has a private matrix
        self.bytes = 0
        self._copies: dict[object, int] = {}
        self._arrays: list[np.ndarray] = []

    def allocate(self, size: int, dtype: np.dtype) -> int:
        """The address of new zeros."""
        self._arrays.append(aligned_zeros(size, dtype))
        self.bytes += size * dtype.itemsize
        return address(self._arrays[-1])

    def view(self, matrix: DoubleMatrix, rows: int, width: int) -> np.ndarray:
        """Part of one of the workspace's allocations, for NumPy."""
        owner = next(a for a in self._arrays if 0 <= matrix.data - address(a) < a.nbytes)
        strides = matrix.pitch * DOUBLE.itemsize, DOUBLE.itemsize
        return np.ndarray((rows, width), DOUBLE, owner, matrix.data - address(owner), strides)

    def constant(self, values: np.ndarray, dtype: np.dtype | None = None) -> int:
        """The address of a copy of `values`, in the workspace's dtype or another."""
        location = self.allocate(values.size, dtype or self.dtype)
        self._arrays[-1][:] = values.ravel()
        return location

    def shared_constant(self, values: np.ndarray, dtype: np.dtype) -> int:
        """As `constant`, with one copy for all who ask with the same view of the same array."""
        if (key := (address(values), values.shape, values.strides, dtype)) not in self._copies:
            self._copies[key] = self.constant(values, dtype)
        return self._copies[key]

    def matrix(self, rows: int, width: int, dtype: np.dtype) -> Matrix:
        """A matrix of which each part touches only its own rows, unless it is then shared."""
        # With a pitch of a multiple of 512 bytes, a column would crowd into a few cache sets.
        pitch = padded(width) if padded(width) * dtype.itemsize % 512 else padded(width + 16)
        return self._private(rows, pitch, self._gap(pitch), dtype)

    def columns(self, rows: int, width: int) -> Matrix:
        """A matrix of which each part touches only its own columns."""
        gap = self._gap(0)
        return self._private(rows, padded(width + self.parts * gap) | ALIGNMENT, gap, self.dtype)

    def run(self, rows: int, dtype: np.dtype) -> Matrix:
        """A matrix of one column, with no padding."""
        return self._private(rows, 1, self._gap(0), dtype)

    def _private(self, rows: int, pitch: int, gap: int, dtype: np.dtype) -> Matrix:
        start = self.allocate(rows * pitch + self.parts * gap, dtype)
        self.moves[start] = gap * dtype.itemsize
        return Matrix(Address(start, owner=start), pitch)

    def _gap(self, pitch: int) -> int:
        """In elements."""
        return max(_GAP_BYTES // self.dtype.itemsize, _GAP_ROWS * pitch) if self.parts > 1 else 0

    def share(self, matrix: Matrix | Strided) -> None:
        """Lets parts read and write each other's rows of `matrix`."""
        self.moves.pop(matrix.data, None)

    def slices(self, count: int, rows: int, pitch: int) -> tuple[Matrix, int]:
        """The first of `count` matrices, and the elements from each to the next."""
        spacing = rows * pitch + self._gap(pitch)
        return Matrix(self.allocate(count * spacing, self.dtype), pitch), spacing

    def views(self) -> Views:
        pitch = _GAP_BYTES // _VIEW_BYTES
        return Views(self.allocate(self.parts * pitch * _VIEW_BYTES, np.dtype(np.uint8)), pitch)

    def per_part(self, width: int, count: int, ghosts: int | None = None) -> list[Matrix]:
        """`count` matrices with a row for each part, or for each of `ghosts` ghost batches."""
        return self._interleaved(Matrix, self.dtype, width, count, ghosts)

    def doubles_per_part(
        self, width: int, count: int, ghosts: int | None = None
    ) -> list[DoubleMatrix]:
        return self._interleaved(DoubleMatrix, DOUBLE, width, count, ghosts)

    def _interleaved(
        self, kind: Any, dtype: np.dtype, width: int, count: int, ghosts: int | None
    ) -> list[Any]:
        width = padded(width)
        gap = _GAP_BYTES // dtype.itemsize if self.parts > 1 and not ghosts else 0
        pitch = count * width + gap
        start = self.allocate((ghosts or self.parts) * pitch, dtype)
        return [kind(start + i * width * dtype.itemsize, pitch) for i in range(count)]
