"""Device memory, reused: the driver takes longer to allocate than most kernels take to run."""

import collections
import functools
from collections.abc import Callable
from typing import Any

from fastnn.cuda.runtime.driver import Driver, OutOfMemoryError

_SMALLEST = 512
_KEPT_SHARE = 8  # at most one part in this many of the card's memory lies idle in the pool
_SMALL_SHARE = 1024  # a block of less than this part of that can wait for the next call to be freed

Note = list[Any]  # a dropped block's address and size, and whether it escaped


class Memory:
    """A block that returns to its pool when dropped, even if kernels that use it have yet to run.

    That is safe because the next user's work comes later on the same stream. Where another stream
    may be using the block, call `escape`. Each block has a `__del__` of its own, which is built
    in if possible: Ctrl-C would be lost in one that is written in Python.
    """

    __slots__ = ("__del__", "_note", "address", "size")

    def __init__(self, address: int, size: int, give_back: Callable[[Note], None]) -> None:
        self.address, self.size, self._note = address, size, [address, size, False]
        self.__del__ = functools.partial(give_back, self._note)

    def escape(self) -> None:
        self._note[2] = True

    @property
    def escaped(self) -> bool:
        return bool(self._note[2])


class Pool:
    """Idle blocks by size. But for a block that is dropped, the caller holds the device's lock."""

    def __init__(self, driver: Driver, on_overflow: Callable[[], None]) -> None:
        self._driver, self._on_overflow = driver, on_overflow
        self._limit = driver.total_memory // _KEPT_SHARE
        self._returned: collections.deque[Note] = collections.deque()
        self._idle: dict[int, list[int]] = collections.defaultdict(list)
        self._held_bytes, self.idle_bytes = 0, 0

    def reuse(self, size: int) -> Memory | None:
        """An idle block, if there is one. This makes no call to the driver."""
        size = self._rounded(size)
        if self._returned:
            self.collect(waiting=False)
        if idle := self._idle[size]:
            self.idle_bytes -= size
            return self._lend(idle.pop(), size)
        return None

    def take(self, size: int) -> Memory:
        self.collect()
        if memory := self.reuse(size):
            return memory
        size = self._rounded(size)
        try:
            address = self._driver.allocate(size)
        except OutOfMemoryError:
            self.shrink(0)
            address = self._allocate_or_explain(size)
        self._held_bytes += size
        return self._lend(address, size)

    def _lend(self, address: int, size: int) -> Memory:
        """Blocks are dropped in any thread and between any two statements, so they leave a note."""
        may_overflow = self._held_bytes > self._limit and size * _SMALL_SHARE >= self._limit
        return Memory(address, size, self._give_back if may_overflow else self._returned.append)

    def _give_back(self, note: Note) -> None:
        self._returned.append(note)
        if self.idle_bytes + sum(size for _, size, _ in list(self._returned)) > self._limit:
            self._on_overflow()

    def collect(self, waiting: bool = True) -> None:
        """Takes back the blocks that were dropped; unless `waiting`, up to one that escaped."""
        while self._returned and (waiting or not self._returned[0][2]):
            address, size, escaped = self._returned.popleft()
            if escaped:
                self._driver.await_all_streams()
            self._idle[size].append(address)
            self.idle_bytes += size

    def tidy(self) -> None:
        """Leaves most of the card to other libraries."""
        if self._returned:
            self.collect()
        if self.idle_bytes > self._limit:
            self.shrink(self._limit)

    def shrink(self, limit: int) -> None:
        """Gives idle blocks back to the driver, largest first, until `limit` bytes are left."""
        self._driver.await_all_streams()
        for size, addresses in sorted(self._idle.items(), reverse=True):
            while addresses and self.idle_bytes > limit:
                self.idle_bytes -= size
                self._held_bytes -= size
                self._driver.free(addresses.pop())

    def _allocate_or_explain(self, size: int) -> int:
        try:
            return self._driver.allocate(size)
        except OutOfMemoryError as error:
            wanted, free = size / 2**20, self._driver.free_memory() / 2**20
            raise OutOfMemoryError(f"{wanted:,.0f} MiB needed, {free:,.0f} free: {error}") from None

    @staticmethod
    @functools.lru_cache(1024)
    def _rounded(size: int) -> int:
        """One of eight sizes in each doubling, so that similar requests share blocks."""
        step = max(_SMALLEST, 1 << max(int(size).bit_length() - 4, 0))
        return max(_SMALLEST, -(-int(size) // step) * step)
