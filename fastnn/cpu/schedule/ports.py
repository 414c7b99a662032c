"""Where a routine's steps find the arrays of a `Feed`, which change from call to call."""

import struct

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import address
from fastnn.cpu.kernels import transfer
from fastnn.plan.backend import Feed

_HEAD = struct.Struct("4q")  # `transfer.Rows`, then the `Matrix` to store to
_SOURCE = struct.Struct("5q")  # `transfer.Source`


class Ports:
    def __init__(self) -> None:
        self._memory = np.zeros(_HEAD.size + 3 * _SOURCE.size, np.uint8)
        self._bytes = self._memory.data
        self._sources: list[tuple[str, int, np.dtype]] = []
        self._form: bytes | None = None  # of the feed that was connected last
        self._places: dict[str, int] = {}  # where each of its arrays' addresses goes
        self._packed = b""
        self.rows = address(self._memory)
        self.out = self.rows + _HEAD.size // 2

    def source(self, name: str, dtype: np.dtype) -> int:
        """The address of the port for one of the feed's arrays, which is to become a `dtype`."""
        offset = _HEAD.size + len(self._sources) * _SOURCE.size
        self._sources.append((name, offset, dtype))
        return self.rows + offset

    def connect(self, feed: Feed) -> None:
        if (form := native.describe(*feed)) != self._form or form is None:
            self._form = None  # in case of Ctrl-C while a kernel compiles
            self._adapt(feed)
            self._packed, self._form = self.places(*Feed._fields), form
        native.bind(self._packed, *feed)

    def places(self, *names: str) -> bytes:
        """For `native.bind`, with these of the feed's arrays as its values."""
        return native.packed((at, names.index(name), 0) for name, at in self._places.items())

    def _adapt(self, feed: Feed) -> None:
        """Writes all but the arrays' addresses."""
        pitch = 0 if feed.out is None else feed.out.shape[1]
        _HEAD.pack_into(self._bytes, 0, 0, feed.rows, 0, pitch)
        places = {"index": self.rows, "out": self.out}
        for name, offset, dtype in self._sources:
            array = getattr(feed, name)
            kernel = transfer.gather(array.dtype)[dtype]
            _SOURCE.pack_into(self._bytes, offset, kernel, 0, *array.strides, array.dtype == dtype)
            places[name] = self.rows + offset + 8
        self._places = {name: at for name, at in places.items() if getattr(feed, name) is not None}
