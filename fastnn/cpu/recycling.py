"""Memory for results. A few large ones that were dropped are kept for the next.

The C library gives large blocks back to the system, and faulting their pages in again takes longer
than most ops do.
"""

import collections
import math
from collections.abc import Callable

import numpy as np

from fastnn.cpu.host import CACHE_LINE
from fastnn.cpu.pointers import address

_LEAST_BYTES, _MOST_BYTES = 1 << 19, 1 << 26
_spare = collections.deque[np.ndarray](maxlen=4)  # its methods are atomic, so it needs no lock


class _Lease:
    """The base of one array and of its views. When they are all gone, its block is spare."""

    def __init__(self, block: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._block, self._give_back = block, _spare.appendleft  # globals may go first at exit
        start = -(-address(block) // CACHE_LINE) * CACHE_LINE
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": (start, False),
        }

    def __del__(self) -> None:
        self._give_back(self._block)


def _leased(size: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    unit = 1 << size.bit_length() - 4  # so that sizes within an eighth can share a block
    size = -(-size // unit) * unit + CACHE_LINE
    try:
        for _ in range(len(_spare)):
            if (block := _spare.popleft()).size == size:
                return np.asarray(_Lease(block, shape, dtype))
            _spare.append(block)
    except IndexError:  # other threads took them
        pass
    return np.asarray(_Lease(np.empty(size, np.uint8), shape, dtype))


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """As `np.empty`."""
    size = int(math.prod(shape)) * dtype.itemsize
    return (
        _leased(size, shape, dtype)
        if _LEAST_BYTES <= size <= _MOST_BYTES
        else np.empty(shape, dtype)
    )


def empty_for(array: np.ndarray) -> Callable[[tuple[int, ...], np.dtype], np.ndarray]:
    """The quickest function that does what `empty` does, for arrays of this one's size."""
    return empty if array.nbytes >= _LEAST_BYTES else np.empty
