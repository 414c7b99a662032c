"""Where a routine's steps find the arrays of a `Feed`, which change from call to call."""

import struct
from typing import Any

import numpy as np

from fastnn.cpu import transfer
from fastnn.cpu.pointers import address
from fastnn.plan.backend import Feed

_HEAD = struct.Struct("4q")  # `transfer.Rows`, then the `Matrix` to store to
_SOURCE = struct.Struct("4q")  # `transfer.Source`


class Ports:
    def __init__(self) -> None:
        self._memory = np.zeros(_HEAD.size + 3 * _SOURCE.size, np.uint8)
        self._bytes = self._memory.data
        self._sources: list[tuple[int, int, np.dtype]] = []
        self.rows = address(self._memory)
        self.out = self.rows + _HEAD.size // 2

    def source(self, name: str, dtype: np.dtype) -> int:
        """The address of the port for one of the feed's arrays, which is to become a `dtype`."""
        offset = _HEAD.size + len(self._sources) * _SOURCE.size
        self._sources.append((Feed._fields.index(name), offset, dtype))
        return self.rows + offset

    def connect(self, feed: Feed) -> None:
        rows, _, _, _, index, out = feed
        pitch = 0 if out is None else out.shape[1]
        _HEAD.pack_into(self._bytes, 0, address(index), rows, address(out), pitch)
        for field, offset, dtype in self._sources:
            array: Any = feed[field]
            kernel = transfer.gather(array.dtype)[dtype]
            _SOURCE.pack_into(self._bytes, offset, kernel, address(array), *array.strides)
