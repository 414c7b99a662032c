"""Where a routine's steps find the arrays of a `Feed`, which change from call to call."""

import struct
from typing import Any

import numpy as np

from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.pointers import address
from fastnn.cpu.kernels import transfer
from fastnn.plan.backend import Feed

_HEAD = struct.Struct("4q")  # `transfer.Rows`, then the `Matrix` to store to
_SOURCE = struct.Struct("4q")  # `transfer.Source`


class Ports:
    def __init__(self) -> None:
        self._memory = np.zeros(_HEAD.size + 3 * _SOURCE.size, np.uint8)
        self._bytes = self._memory.data
        self._sources: list[tuple[int, int, np.dtype]] = []
        self._form: bytes | None = None  # of the feed that was connected last
        self.places = b""
        self.rows = address(self._memory)
        self.out = self.rows + _HEAD.size // 2

    def source(self, name: str, dtype: np.dtype) -> int:
        """The address of the port for one of the feed's arrays, which is to become a `dtype`."""
        offset = _HEAD.size + len(self._sources) * _SOURCE.size
        self._sources.append((Feed._fields.index(name), offset, dtype))
        return self.rows + offset

    def connect(self, feed: Feed) -> None:
        if (form := native.describe(*feed)) != self._form or form is None:
            self._form = None  # in case of Ctrl-C while a kernel compiles
            self.places, self._form = self._adapt(feed), form
        native.bind(self.places, *feed)

    def _adapt(self, feed: Feed) -> bytes:
        """Writes all but the arrays' addresses, and returns the places of those."""
        pitch = 0 if feed.out is None else feed.out.shape[1]
        _HEAD.pack_into(self._bytes, 0, 0, feed.rows, 0, pitch)
        places = [(self.rows, Feed._fields.index("index")), (self.out, Feed._fields.index("out"))]
        for field, offset, dtype in self._sources:
            array: Any = feed[field]
            kernel = transfer.gather(array.dtype)[dtype]
            _SOURCE.pack_into(self._bytes, offset, kernel, 0, *array.strides)
            places.append((self.rows + offset + 8, field))
        return native.packed((at, field, 0) for at, field in places if feed[field] is not None)
