"""Cuts a run into pieces, and carries those of a feed's arrays that live on the host.

A streamed piece is a small feed of its own, in order: its rows are gathered into one of two pinned
buffers while the device works on the piece before, and its output returns the same way.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.kernels import table
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.cuda.runtime.device import Event
from fastnn.formulas.random import IN_ORDER
from fastnn.plan.backend import Feed

PIECE_BYTES = 16 << 20  # a few milliseconds of the host's time: the device idles for the first
_THREADS = 128
_ROW_NUMBER = np.dtype(np.int64)


class Piece(NamedTuple):
    """Batches that fit the table, from number `first` of their run on, and a feed on the device."""

    first: int
    feed: Feed
    batches: np.ndarray
    packed: tuple[str, ...] = ()  # the sources that hold just these batches' rows, in order


@kernel(threads=_THREADS)
def _number_rows(out: int, start: int, count: int, positions: int, order: int, index: int) -> None:
    i = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
    if i < count:
        pointer(out, np.int64)[i] = table.feed_row(start + i, positions, order, index)


class Streamer:
    """Keeps its buffers from run to run, since pinning memory is slow."""

    def __init__(self, card: Card) -> None:
        self._card, self._device = card, card.device
        self._buffers: dict[tuple[str, int], np.ndarray] = {}

    def pieces(self, feed: Feed, batches: np.ndarray) -> Iterator[Piece]:
        """The caller queues each piece's steps before it asks for the next."""
        out = feed.out
        if isinstance(out, np.ndarray) and out.nbytes <= PIECE_BYTES:  # small: it returns whole
            feed = feed._replace(out=self._card.empty(out.shape, out.dtype))
        if not len(batches):
            return
        if any(isinstance(array, np.ndarray) for array in feed):
            yield from self._streamed(feed, batches)
        else:
            for first in range(0, len(batches), table.CAPACITY):
                yield Piece(first, feed, batches[first : first + table.CAPACITY])
        if out is not None and feed.out is not None and feed.out is not out:
            for _, start, count, _ in _spans(batches):
                self._device.download(out[start : start + count], feed.out[start:].address)

    def _streamed(self, feed: Feed, batches: np.ndarray) -> Iterator[Piece]:
        packed = tuple(n for n in table.SOURCES if isinstance(getattr(feed, n), np.ndarray))
        moved = [a for a in (*(getattr(feed, n) for n in packed), feed.out) if a is not None]
        row_bytes = _ROW_NUMBER.itemsize + sum(a.shape[1] * a.dtype.itemsize for a in moved)
        batch_bytes = row_bytes * batches["rows"].max(initial=1)
        count = int(np.clip(PIECE_BYTES // batch_bytes, 1, table.CAPACITY))
        groups = [batches[first : first + count] for first in range(0, len(batches), count)]
        self._device.synchronize()  # an earlier run may still be reading the buffers
        numbered, returning = self._number(feed, groups[0], 0), None
        for i, group in enumerate(groups):
            side, (rows, ready) = i % 2, numbered
            ready.wait()  # which also means that this side's last piece has left its buffers
            if isinstance(feed.index, np.ndarray):
                rows[:] = feed.index[rows]
            arrays = {name: self._send(name, side, getattr(feed, name), rows) for name in packed}
            out = feed.out
            if out is not None:
                out = self._card.empty((len(rows), out.shape[1]), out.dtype)
            local = feed._replace(rows=len(rows), index=self._upload(rows), out=out, **arrays)
            if i + 1 < len(groups):
                numbered = self._number(feed, groups[i + 1], 1 - side)
            yield Piece(i * count, local, _renumbered(group), packed)
            earlier, returning = returning, self._return(out, feed.out, group, side)
            _deliver(earlier, feed.out)
        _deliver(returning, feed.out)

    def _number(self, feed: Feed, batches: np.ndarray, side: int) -> tuple[np.ndarray, Event]:
        """Asks the device for the row at each of the batches' positions."""
        rows = self._pinned("rows", side, (int(batches["rows"].sum()),), _ROW_NUMBER)
        index = feed.index.address if isinstance(feed.index, DeviceArray) else 0
        for offset, start, count, order in _spans(batches):
            out = rows[offset:].ctypes.data
            grid = -(-count // _THREADS)
            self._device.launch(_number_rows, grid, out, start, count, feed.rows, order, index)
        return rows, self._device.event()

    def _send(self, name: str, side: int, source: np.ndarray, rows: np.ndarray) -> DeviceArray:
        buffer = self._pinned(name, side, (len(rows), source.shape[1]), source.dtype)
        if source.flags.c_contiguous and source.flags.aligned:
            np.take(source, rows, axis=0, out=buffer, mode="clip")  # "raise" would copy twice
        else:
            buffer[...] = source[rows]  # `take` would first copy all of `source`
        return self._upload(buffer)

    def _upload(self, buffer: np.ndarray) -> DeviceArray:
        array = self._card.empty(buffer.shape, buffer.dtype)
        self._device.copy(array.address, buffer.ctypes.data, buffer.nbytes)
        return array

    def _return(self, piece: Any, out: Any, batches: np.ndarray, side: int) -> "_Returning | None":
        """Starts a piece's output on its way to the feed's."""
        if isinstance(out, np.ndarray):
            buffer = self._pinned("out", side, piece.shape, piece.dtype)
            self._device.copy(buffer.ctypes.data, piece.address, buffer.nbytes)
            return _Returning(buffer, batches, self._device.event())
        for offset, start, count, _ in _spans(batches) if out is not None else ():
            source = piece[offset : offset + count]
            self._device.copy(out[start:].address, source.address, source.nbytes)
        return None

    def _pinned(self, name: str, side: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = int(np.prod(shape)) * dtype.itemsize
        if (name, side) not in self._buffers or len(self._buffers[name, side]) < size:
            self._buffers[name, side] = self._device.pinned(size, np.uint8)
        return self._buffers[name, side][:size].view(dtype).reshape(shape)


class _Returning(NamedTuple):
    buffer: np.ndarray
    batches: np.ndarray
    arrived: Event


def _deliver(returning: _Returning | None, out: Any) -> None:
    if returning:
        returning.arrived.wait()
        for offset, start, count, _ in _spans(returning.batches):
            out[start : start + count] = returning.buffer[offset : offset + count]


def _renumbered(batches: np.ndarray) -> np.ndarray:
    """The same batches, as consecutive positions from 0."""
    batches = batches.copy()
    batches["start"] = np.cumsum(batches["rows"]) - batches["rows"]
    batches["order"] = IN_ORDER
    return batches


def _spans(batches: np.ndarray) -> Iterator[tuple[int, int, int, int]]:
    """The offset among all rows, start, length and order of each stretch of one epoch."""
    start, rows, order = batches["start"], batches["rows"], batches["order"]
    breaks = (start[1:] != start[:-1] + rows[:-1]) | (order[1:] != order[:-1])
    offset = 0
    for first, last in itertools.pairwise([0, *np.flatnonzero(breaks) + 1, len(batches)]):
        count = int(rows[first:last].sum())
        yield offset, int(start[first]), count, int(order[first])
        offset += count
