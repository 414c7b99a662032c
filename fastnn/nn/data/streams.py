"""Reads data that may not fit in memory, a window at a time, while the window before it is in use.

A shuffled epoch takes the data's blocks in a random order, and then shuffles within each window.
So each read is a long run of rows, and each window still holds rows from all over the data.
"""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from fastnn import devices
from fastnn.formulas.random import IN_ORDER
from fastnn.plan.backend import Backend, Feed

WINDOW_BYTES = 128 << 20  # there are two at a time
_BLOCKS = 256  # in a window
_COMPUTED_BLOCKS = 64  # in a window, where each block costs some Python
_FEWEST_BLOCKS = 16  # in a window, where the file's own chunks are large


class Sliced:
    """An array that is read by slices of rows, such as a memory map or an HDF5 or Zarr array."""

    def __init__(self, name: str, source: Any, shape: tuple[int, ...] | None = None) -> None:
        self._name, self._source, self.shape = name, source, shape or tuple(source.shape)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.dtype = self[0:1].dtype
        chunks = getattr(source, "chunks", None)
        self.chunk_rows = chunks[0] if chunks and isinstance(chunks[0], int) else 1

    def reshape(self, shape: tuple[int, ...]) -> "Sliced":
        return Sliced(self._name, self._source, shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        array = devices.as_array(self._name, self._source[start:stop])
        return array.reshape(stop - start, *self.shape[1:])


class Computed(Sliced):
    """A matrix whose values are made as they are read, and so straight into a window."""

    def __init__(self, shape: tuple[int, int], dtype: np.dtype) -> None:
        self.shape, self.ndim, self.size, self.dtype = shape, 2, math.prod(shape), dtype
        self.chunk_rows = max(1, WINDOW_BYTES // _COMPUTED_BLOCKS // (shape[1] * dtype.itemsize))

    def write(self, rows: slice, out: np.ndarray) -> None:
        raise NotImplementedError

    def __getitem__(self, rows: slice) -> np.ndarray:
        out = np.empty((len(range(len(self))[rows]), self.shape[1]), self.dtype)
        self.write(rows, out)
        return out


def as_array(name: str, data: Any) -> Any:
    """`devices.as_array`, but for a large array that is not in memory, which stays where it is."""
    if isinstance(data, Computed):
        return data
    if type(data) is not np.ndarray and isinstance(getattr(data, "dtype", None), np.dtype):
        in_memory = isinstance(data, np.ndarray) and not isinstance(data, np.memmap)
        others = hasattr(data, "iloc") or hasattr(data, "toarray") or devices.on_gpu(data)
        if (
            not (in_memory or others)
            and len(getattr(data, "shape", ()))
            and hasattr(data, "__getitem__")
        ):
            whole = Sliced(name, data)
            return whole if whole.size * whole.dtype.itemsize > WINDOW_BYTES else whole[:]
    return devices.as_array(name, data)


def is_streamed(feed: Feed) -> bool:
    return isinstance(feed.x, Sliced) or isinstance(feed.y, Sliced)


def pieces(array: Any) -> Iterable[tuple[int, Any]]:
    """The first row of each piece of an array, and that piece. One in memory is one piece."""
    if not isinstance(array, Sliced):
        return ((0, array),)
    rows = max(1, WINDOW_BYTES // 8 // (array.shape[1] * array.dtype.itemsize))
    rows = rows // array.chunk_rows * array.chunk_rows or rows
    return ((start, array[start : start + rows]) for start in range(0, len(array), rows))


class Windows:
    """Runs of the positions of an epoch, each as a `Feed` of its own. `feed` is on the host."""

    def __init__(self, feed: Feed, backend: Backend) -> None:
        self._feed, self._backend, self._arrays = feed, backend, (feed.x, feed.y, feed.weight)
        arrays = [array for array in self._arrays if array is not None]
        self.rows = max(1, WINDOW_BYTES // sum(a.shape[1] * a.dtype.itemsize for a in arrays))
        chunk = getattr(feed.x, "chunk_rows", 1)
        whole_chunks = -(-max(1, self.rows // _BLOCKS) // chunk) * chunk
        block_rows = min(whole_chunks, max(1, self.rows // _FEWEST_BLOCKS))
        edges = np.append(np.arange(0, len(arrays[0]), block_rows), len(arrays[0]))
        self._edges = edges if feed.index is None else np.searchsorted(feed.index, edges)

    def _runs(self, key: int, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where positions `[start, stop)` of the epoch of `key` are among the rows that count."""
        count = len(self._edges) - 1
        shuffles = key != IN_ORDER
        order = np.random.default_rng(key).permutation(count) if shuffles else np.arange(count)
        sizes = np.diff(self._edges)[order]
        ends = np.cumsum(sizes)
        for i in range(np.searchsorted(ends, start, "right"), count):
            if ends[i] - sizes[i] >= stop:
                return
            origin = int(self._edges[order[i] + 1] - ends[i])
            if sizes[i]:
                yield origin + max(start, int(ends[i] - sizes[i])), origin + min(stop, int(ends[i]))

    def _read(self, key: int, start: int, stop: int, buffers: list[Any]) -> list[Any]:
        """The rows, in `buffers`, which grow if they must."""
        index, filled = self._feed.index, 0
        for i, array in enumerate(self._arrays):
            if array is not None and (buffers[i] is None or len(buffers[i]) < stop - start):
                buffers[i] = np.empty((stop - start, array.shape[1]), array.dtype)
        for first, last in self._runs(key, start, stop):
            rows, kept = slice(first, last), slice(None)
            if index is not None:
                rows = slice(index[first], index[last - 1] + 1)
                kept = index[first:last] - index[first]
            for array, buffer in zip(self._arrays, buffers):
                if isinstance(array, Computed) and index is None:
                    array.write(rows, buffer[filled : filled + last - first])
                elif array is not None:
                    buffer[filled : filled + last - first] = array[rows][kept]
            filled += last - first
        return [None if buffer is None else buffer[:filled] for buffer in buffers]

    def stream(self, requests: Iterable[tuple[int, int, int]]) -> Iterator[Feed]:
        """A feed for each `(key, start, stop)`, which holds until the next one is asked for."""
        buffers = [[None] * 3, [None] * 3]
        with ThreadPoolExecutor(1, "fastnn-reader") as reader:
            reads = (reader.submit(self._read, *r, buffers[i % 2]) for i, r in enumerate(requests))
            ahead = next(reads, None)
            while ahead:
                arrays, ahead = ahead.result(), next(reads, None)
                staged = (None if a is None else self._backend.stage(a) for a in arrays)
                yield Feed(len(arrays[0]), *staged)


def in_order(feed: Feed, backend: Backend) -> Iterator[Feed]:
    """All of a feed, as feeds that programs can read."""
    if not is_streamed(feed):
        return iter([feed] if feed.rows else [])
    windows = Windows(feed, backend)
    starts = range(0, feed.rows, windows.rows)
    requests = ((IN_ORDER, start, min(start + windows.rows, feed.rows)) for start in starts)
    return windows.stream(requests)
