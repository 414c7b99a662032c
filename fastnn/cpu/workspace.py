"""The memory that routines point to, laid out so that parts keep out of each other's caches."""

from typing import Any

import numpy as np

from fastnn.cpu.pointers import DoubleMatrix, Matrix, address, aligned_zeros
from fastnn.plan.network import padded

DOUBLE = np.dtype(np.float64)

# A core's prefetcher runs on past the end of its rows. This many bytes between two parts' rows keep
# it from taking lines that the other core is about to write.
GAP = 4096


class Workspace:
    """Memory for routines that share their data, and so their dtype and their number of parts."""

    def __init__(self, dtype: np.dtype, parts: int) -> None:
        self.dtype, self.parts = dtype, parts
        self.private: set[int] = set()  # addresses that are one `GAP` further on for each part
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
        """A matrix of which each part touches only its own rows, unless it is then `shared`."""
        # With a pitch of a multiple of 512 bytes, a column would crowd into a few cache sets.
        pitch = padded(width) if padded(width) * self.dtype.itemsize % 512 else padded(width + 16)
        start = self.allocate(rows * pitch + self.parts * GAP // self.dtype.itemsize, self.dtype)
        self.private.add(start)
        return Matrix(start, pitch)

    def shared(self, matrix: Any) -> Any:
        """`matrix`, which parts may now read and write in each other's rows."""
        self.private.discard(matrix.data)
        return matrix

    def slices(self, count: int, rows: int, pitch: int) -> tuple[Matrix, int]:
        """The first of `count` matrices, and the elements from each to the next."""
        spacing = rows * pitch + GAP // self.dtype.itemsize
        return Matrix(self.allocate(count * spacing, self.dtype), pitch), spacing

    def per_part(self, width: int, count: int) -> list[Matrix]:
        """`count` matrices with a row for each part."""
        return self._interleaved(Matrix, self.dtype, width, count)

    def doubles_per_part(self, width: int, count: int) -> list[DoubleMatrix]:
        return self._interleaved(DoubleMatrix, DOUBLE, width, count)

    def _interleaved(self, kind: Any, dtype: np.dtype, width: int, count: int) -> list[Any]:
        width = padded(width)
        pitch = count * width + (GAP // dtype.itemsize if self.parts > 1 else 0)
        start = self.allocate(self.parts * pitch, dtype)
        return [kind(start + i * width * dtype.itemsize, pitch) for i in range(count)]
