"""A GPU's queue of work: launches, copies and graphs, in order with the callers' own streams.

All work goes to the legacy default stream, which is also where PyTorch, CuPy and Numba put theirs
unless told otherwise. The usual case thus needs no events, and memory can be reused in queue order.
Only graphs leave it, for a `SideStream`: they keep their memory.
"""

import collections
import contextlib
import ctypes
import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel
from fastnn.compiler.cuda.toolchain import TensorMap
from fastnn.cuda.runtime.driver import Driver, Grid, Handle
from fastnn.cuda.runtime.pool import Memory, Pool
from fastnn.errors import DeviceError
from fastnn.replay import Address

_LANES = 3  # branches of a graph that can run side by side
_TAPED_BYTES = 32 << 20  # work on a larger block takes longer than its Python


@dataclass
class _Capture:
    """The work for a graph. It is captured once complete, when no kernel is left to compile."""

    lane: int = -1  # where work goes now; -1 is the trunk
    calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    scratch: dict[int, Memory] = field(default_factory=dict)  # by lane
    forked: set[int] = field(default_factory=set)

    def enqueue(self) -> None:
        for function, arguments in self.calls:
            function(*arguments)


@dataclass
class Tape:
    """What was queued and allocated. It is not `whole` if there was more, or too much to keep."""

    first_owner: int  # the number of the first block of `memory`, in its `Address`
    calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    whole: bool = True


class Follower:
    """While this lives, a caller's stream waits for whatever the device is given."""

    def __init__(self, stream: int) -> None:
        self.stream = stream


class Device:
    """Any thread may call any method. `with device:` keeps other threads out for several calls."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.index, self.capability = driver.index, driver.capability
        self.processors, self.shared_limit = driver.processors, driver.shared_limit
        self.pool = Pool(driver, self._tidy_if_free)
        self._lock = threading.RLock()
        self._depth, self._entered = 0, False
        self._functions: dict[Kernel, Callable[..., None]] = {}
        self._capture: _Capture | None = None
        self._tape: Tape | None = None
        self._followers: collections.deque[weakref.ref[Follower]] = collections.deque()
        self._owners: dict[int, tuple[weakref.ref[Any], Callable[[Any], None], Any]] = {}
        self._retired: collections.deque[weakref.ref[Any]] = collections.deque()
        self.side_streams: list[Handle] = []  # the idle ones
        with self:
            self._streams = [driver.new_stream() for _ in range(_LANES + 1)]  # for capturing

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            try:
                self._entered = self.driver.enter()
            except BaseException:
                self._depth = 0
                self._lock.release()
                raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1:
                self._finish()
        finally:
            self._depth -= 1
            self._lock.release()

    def _tidy_if_free(self) -> None:
        """Frees dropped memory now, unless the device is in use: then leaving it will."""
        if not sys.is_finalizing() and self._lock.acquire(blocking=False):
            try:
                with contextlib.suppress(DeviceError), self:
                    pass
            finally:
                self._lock.release()

    def _finish(self) -> None:
        try:
            for _ in range(len(self._followers)):
                reference = self._followers.popleft()
                if follower := reference():
                    self._followers.append(reference)
                    self.driver.order(self.driver.default_stream, follower.stream)
            while self._retired:
                _, destroy, handle = self._owners.pop(id(self._retired.popleft()))
                destroy(handle)
            self.pool.tidy()
        finally:
            if self._entered:
                self.driver.leave()

    def launch(
        self, kernel: Kernel, grid: Grid, *arguments: Any, shared: int | None = None
    ) -> None:
        """Queues `kernel` on a grid of blocks, which may be empty."""
        if 0 in grid if isinstance(grid, tuple) else grid == 0:
            return
        with self:
            function = self._functions.get(kernel)
            if function is None:
                function = self._functions[kernel] = self.driver.load(kernel)
            if self._tape and TensorMap in kernel.scalars:  # which hides the address in it
                self._spoil_tape()
            shared = kernel.shared if shared is None else shared
            self._submit(function, grid, shared, *kernel.flatten(*arguments))

    def copy(self, target: int, source: int, size: int) -> None:
        """Queues a copy of `size` bytes. Each address is on a device or pinned."""
        if size:
            with self:
                self._submit(self.driver.copy, target, source, size)

    def zero(self, address: int, size: int) -> None:
        if size:
            with self:
                self._submit(self.driver.zero, address, size)

    def _submit(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._capture:
            stream = self._streams[self._capture.lane]
            self._capture.calls.append((function, (stream, *arguments)))
        else:
            function(self.driver.default_stream, *arguments)
            if self._tape:
                self._tape.calls.append((function, arguments))

    def upload(self, address: int, array: np.ndarray) -> None:
        """Copies a host array's elements to the device. It is never part of a graph."""
        if array.size:
            array = np.ascontiguousarray(array)
            with self:
                self._spoil_tape()
                self.driver.upload(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray, address: int) -> None:
        """Waits for the queue, then fills a contiguous host array."""
        if array.size:
            with self:
                self._spoil_tape()
                self.driver.download(array.ctypes.data, address, array.nbytes)

    def allocate(self, size: int) -> Memory:
        """At least `size` bytes, aligned to 256. A graph keeps what is allocated as it is made."""
        with self._lock:
            memory = self.pool.reuse(size)  # which needs no context
            if memory is None:
                with self:
                    memory = self.pool.take(size)
            if self._capture:
                self._capture.memory.append(memory)
            elif self._tape and size <= _TAPED_BYTES:
                owner = self._tape.first_owner + len(self._tape.memory)
                memory.address = Address(memory.address, owner)
                self._tape.memory.append(memory)
            else:
                self._spoil_tape()
            return memory

    def scratch(self, size: int) -> Memory:
        """Memory for the work queued from now until the next call. A graph reuses it."""
        with self:
            if not self._capture:
                return self.allocate(size)
            kept, lane = self._capture.scratch, self._capture.lane
            if lane not in kept or kept[lane].size < size:
                kept[lane] = self.allocate(size)
            return kept[lane]

    def free_memory(self) -> int:
        with self:
            self.pool.collect()
            return self.driver.free_memory() + self.pool.idle_bytes

    def pinned(self, shape: int | tuple[int, ...], dtype: Any) -> np.ndarray:
        """A host array that `copy` and kernels can reach at its own address."""
        count = math.prod(shape) if isinstance(shape, tuple) else shape
        size = max(int(count) * np.dtype(dtype).itemsize, 1)
        with self:
            address = self.driver.allocate_pinned(size)
        buffer = (ctypes.c_char * size).from_address(address)
        self.retire_with(buffer, self._free_pinned, address)
        return np.frombuffer(memoryview(buffer), dtype, count).reshape(shape)

    def _free_pinned(self, address: int) -> None:
        self.driver.await_all_streams()
        self.driver.free_pinned(address)

    def retire_with(self, owner: object, destroy: Callable[[Any], None], handle: Any) -> None:
        """Calls `destroy(handle)` at the first safe moment after `owner` is gone."""
        reference = weakref.ref(
            owner, self._retired.append
        )  # built in, so Ctrl-C is not lost there
        self._owners[id(reference)] = reference, destroy, handle

    def event(self) -> "Event":
        """The moment when the work queued so far is done."""
        with self:
            return Event(self, self.driver.record(self.driver.default_stream))

    def synchronize(self) -> None:
        self.event().wait()

    def follow(self, stream: int) -> Follower:
        """Orders the queue after a caller's stream, and that stream after the queue from now on."""
        follower = Follower(stream)
        with self:
            self.driver.order(stream, self.driver.default_stream)
            self._followers.append(weakref.ref(follower))
        return follower

    def keep_for_queue(self, owner: object, kept: object) -> None:
        """Keeps something alive until the work queued while `owner` lived is done."""
        self.retire_with(owner, lambda _: self.driver.await_all_streams(), kept)

    def lead(self, stream: int) -> None:
        """Makes a caller's stream wait for the work queued so far."""
        with self:
            self.driver.order(self.driver.default_stream, stream)

    @contextlib.contextmanager
    def taping(self, first_owner: int) -> Iterator[Tape]:
        """Notes the work inside, which runs as usual."""
        with self:
            tape = self._tape = Tape(first_owner)
            try:
                yield tape
            finally:
                self._tape = None
                for memory in tape.memory:
                    memory.address = int(memory.address)

    def _spoil_tape(self) -> None:
        if self._tape:
            self._tape.whole, self._tape = False, None

    def capture(self, enqueue: Callable[[], object]) -> "Graph":
        """The launches and copies that `enqueue` makes, as a graph. They do not run yet."""
        with self:
            capture = self._capture = _Capture()
            try:
                enqueue()
                self.join()
            finally:
                self._capture = None
            graph = self.driver.capture(self._streams[-1], capture.enqueue)
            return Graph(self, graph, capture.memory)

    @contextlib.contextmanager
    def branch(self, lane: int = 0) -> Iterator[None]:
        """In a graph, lets the work inside run beside what follows it, up to the next `join`.

        It comes after the earlier work of the trunk and of its own lane, which is 0, 1 or 2.
        Outside a graph, all work is serial.
        """
        with self:
            capture = self._capture
            if not capture:
                yield
                return
            capture.calls.append((self.driver.order, (self._streams[-1], self._streams[lane])))
            capture.forked.add(lane)
            capture.lane = lane
            yield
            capture.lane = -1

    def join(self) -> None:
        """Makes the trunk of a graph wait for all its branches."""
        with self:
            while self._capture and self._capture.forked:
                streams = self._streams[self._capture.forked.pop()], self._streams[-1]
                self._capture.calls.append((self.driver.order, streams))


class Event:
    def __init__(self, device: Device, handle: Handle) -> None:
        self._driver, self._handle = device.driver, handle
        device.retire_with(self, device.driver.destroy_event, handle)

    def wait(self) -> None:
        """Blocks this thread alone: it does not take the device's lock."""
        entered = self._driver.enter()
        try:
            self._driver.await_event(self._handle)
        finally:
            if entered:
                self._driver.leave()


class Graph:
    def __init__(self, device: Device, handle: Handle, memory: list[Memory]) -> None:
        self._device, self._handle, self._memory = device, handle, memory
        device.retire_with(self, device.driver.destroy_graph, handle)

    def launch(self, stream: Handle = None) -> None:
        driver = self._device.driver
        with self._device:
            driver.replay(driver.default_stream if stream is None else stream, self._handle)


class SideStream:
    """Within its `with` block, one thread's graphs run beside those of other threads.

    They come after all that is in the queue. The thread must `wait` or `rejoin` before it queues
    anything else, or drops an array that they use.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._driver, self._ahead = device, device.driver, False

    def __enter__(self) -> "SideStream":
        with self._device:
            idle = self._device.side_streams
            self._stream = idle.pop() if idle else self._driver.new_stream()
        return self

    def __exit__(self, *_: object) -> None:
        self.rejoin()
        self._device.side_streams.append(self._stream)

    def launch(self, graph: Graph) -> None:
        with self._device:
            if not self._ahead:
                self._driver.order(self._driver.default_stream, self._stream)
                self._ahead = True
            graph.launch(self._stream)

    def rejoin(self) -> None:
        """Makes the queue wait for the graphs so far."""
        if self._ahead:
            with self._device:
                self._driver.order(self._stream, self._driver.default_stream)
                self._ahead = False

    def wait(self) -> None:
        """Blocks this thread until its work so far is done."""
        with self._device:
            stream = self._stream if self._ahead else self._driver.default_stream
            event = Event(self._device, self._driver.record(stream))
        event.wait()
        self._ahead = False
