"""Memory for results. A few large ones that were dropped are kept for the next.

The C library gives large blocks back to the system, and faulting their pages in again takes longer
than most ops do.
"""

import collections
import contextlib
import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.compiler.cpu.host import CACHE_LINE
from fastnn.compiler.cpu.pointers import address

_LEAST_BYTES, _MOST_BYTES = 1 << 19, 1 << 26
_spare = collections.deque[np.ndarray](maxlen=4)  # its methods are atomic, so it needs no lock


@functools.cache
def _lease(size: int) -> Any:
    """A type of buffer, for the base of an array and its views. Each has a `__del__` of its own.

    That is built in, since Ctrl-C would be lost in one that is written in Python.
    """
    return type("Lease", (ctypes.c_char * size,), {"__slots__": ("__del__",)})


def _block(size: int) -> np.ndarray:
    with contextlib.suppress(IndexError):  # other threads took them
        for _ in range(len(_spare)):
            if (block := _spare.popleft()).size == size:
                return block
            _spare.append(block)
    return np.empty(size, np.uint8)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`."""
    size = int(math.prod(shape)) * dtype.itemsize
    if not _LEAST_BYTES <= size <= _MOST_BYTES:
        return np.empty(shape, dtype)
    unit = 1 << size.bit_length() - 4  # so that sizes within an eighth can share a block
    size = -(-size // unit) * unit + CACHE_LINE
    block = _block(size)
    lease = _lease(size).from_address(start := address(block))
    lease.__del__ = functools.partial(_spare.appendleft, block)
    return np.ndarray(shape, dtype, lease, -start % CACHE_LINE)


def empty_for(array: np.ndarray) -> Callable[[tuple[int, ...], np.dtype], np.ndarray]:
    """The quickest function that does what `empty` does, for arrays of this one's size."""
    return empty if array.nbytes >= _LEAST_BYTES else np.empty
