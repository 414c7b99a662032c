"""Runs kernels as plain Python, with host memory in place of a GPU's.

Each GPU thread is a greenlet that runs until it must wait for others. Successive blocks run their
threads in opposite orders, so that a missing barrier shows as a wrong result. Every access by
address is checked for bounds and alignment, and new memory holds NaN.
"""

import collections
import contextlib
import contextvars
import ctypes
import itertools
import mmap
import sys
from types import SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet

from fastnn.compiler.cuda import toolchain
from fastnn.cuda.runtime.driver import OutOfMemoryError
from fastnn.cuda.runtime.pool import Pool

WARP = 32
PEER_SHIFT = 24  # an address in a cluster's shared memory has its block's rank + 1 above this bit
_RED_ZONE = 256
_PATIENCE = 2_000_000  # turns of spinning before a wait counts as a hang
_SHARED_LIMITS = {
    7: 65536,
    8: 101376,
    9: 232448,
    10: 232448,
    12: 101376,
}  # the least of each generation

current = getcurrent  # the running `Thread`


class KernelError(AssertionError):
    """Something that would fault, hang or be undefined on a GPU."""


class Space:
    """Addressable bytes, of which only the `valid` ones may be touched."""

    def __init__(self, buffer, base, valid):
        self.bytes, self.base, self.valid = np.frombuffer(buffer, np.uint8), base, valid
        self._views = {}

    def locate(self, address, size, alignment):
        """The offset of `size` bytes at `address`."""
        offset, valid = int(address) - self.base, self.valid
        if not (0 <= offset <= len(valid) - size and valid[offset] and valid[offset + size - 1]):
            raise KernelError(f"{size} bytes at {int(address):#x} are out of bounds")
        if offset % alignment:
            raise KernelError(f"{int(address):#x} is not aligned to {alignment} bytes")
        return offset

    def view(self, address, dtype, count):
        """The elements of one vector access."""
        whole = self._views.get(dtype)
        if whole is None:
            whole = self._views[dtype] = self.bytes.view(dtype)
        size = whole.itemsize * count
        first = self.locate(address, size, min(size, 16)) // whole.itemsize
        return whole[first : first + count]

    def span(self, address, size, alignment=1):
        """The bytes of a bulk access."""
        offset = self.locate(address, size, alignment)
        if self.valid.find(b"\0", offset, offset + size) >= 0:
            raise KernelError(f"{size} bytes at {address:#x} run through another allocation")
        return self.bytes[offset : offset + size]


def _reserve(size):
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


_arena = _reserve(1 << 32)  # pages cost nothing until they are touched
memory = Space(_arena, ctypes.addressof(ctypes.c_char.from_buffer(_arena)), _reserve(1 << 32))
_heap = SimpleNamespace(top=_RED_ZONE)


class Group:
    """Threads that can meet. One that has returned is no longer waited for."""

    def __init__(self, size):
        self.size, self.values, self.waiting, self.combine = size, {}, [], None

    def meet(self, key=None, value=None, combine=None):
        """Waits for the others; gives all their values by key, or `combine` of that, made once."""
        thread = current()
        self.values[thread if key is None else key], self.combine = value, combine
        self.waiting.append(thread)
        self._release_if_complete()
        thread.parent.switch()
        return thread.received

    def leave(self):
        self.size -= 1
        self._release_if_complete()

    def _release_if_complete(self):
        if self.waiting and len(self.waiting) >= self.size:
            result = self.combine(self.values) if self.combine else self.values
            for thread in self.waiting:
                thread.received = result
            wake(self.waiting)
            self.values, self.waiting = {}, []


class Block:
    def __init__(self, index, rank, launch, cluster):
        self.x, self.y, self.z = index
        self.rank, self.launch, self.cluster = rank, launch, cluster
        threads, size = launch.kernel.threads, launch.shared
        self.shared = Space(bytearray(b"\xff" * -(-size // 8) * 8), 0, b"\1" * size)
        self.everyone = Group(threads)
        self.warps = [Group(min(WARP, threads - i)) for i in range(0, threads, WARP)]
        self.state = {}  # static arrays, named barriers, and whatever else stand-ins keep

    def group(self, name, size):
        """The group of `size` threads that meet under this name."""
        if name not in self.state:
            self.state[name] = Group(size)
        return self.state[name]

    def resolve(self, address):
        """The block and the local address that a cluster-wide shared address names."""
        rank = (address >> PEER_SHIFT) - 1
        block = self if rank < 0 else self.cluster.blocks[rank]
        if not block.everyone.size:
            raise KernelError("the shared memory of a block that has ended was accessed")
        return block, address & ((1 << PEER_SHIFT) - 1)


class Thread(greenlet):
    def __init__(self, block, x):
        self.block, self.x, self.lane = block, x, x % WARP
        self.warp, self.state = block.warps[x // WARP], {}
        self.gr_context = contextvars.copy_context()  # for NumPy's error state

    def run(self):
        block = self.block
        try:
            block.launch.kernel.function(*block.launch.arguments)
        except Exception as error:
            name = block.launch.kernel.name
            error.add_note(f"in {name}, block {block.x, block.y, block.z}, thread {self.x}")
            raise
        for group in (self.warp, block.everyone, block.cluster.everyone):
            group.leave()


def wake(threads):
    if threads:
        threads[0].block.launch.ready.extend(threads)


def sleep():
    """Stops this thread until something `wake`s it."""
    current().parent.switch()


def pause():
    """Lets the other threads run; for one turn of a loop that spins on memory."""
    thread = current()
    launch = thread.block.launch
    launch.spins += 1
    if launch.spins > _PATIENCE:
        raise KernelError("a thread spins on something that never happens")
    wake([thread])
    sleep()


def _run(kernel, grid, shared, arguments, turn):
    launch = SimpleNamespace(kernel=kernel, grid=grid, shared=shared, arguments=arguments, spins=0)
    launch.ready = ready = collections.deque()
    indices = [index[::-1] for index in np.ndindex(grid[::-1])]
    together = len(indices) if kernel.cooperative else kernel.cluster
    for first in range(0, len(indices), together):
        threads = []
        for start in range(first, first + together, kernel.cluster):
            cluster = SimpleNamespace(everyone=Group(kernel.cluster * kernel.threads))
            members = enumerate(indices[start : start + kernel.cluster])
            cluster.blocks = [Block(index, rank, launch, cluster) for rank, index in members]
            threads += [Thread(b, x) for b in cluster.blocks for x in range(kernel.threads)]
        ready.extend(threads[:: -1 if next(turn) % 2 else 1])
        while ready:
            ready.popleft().switch()
        if stuck := [thread.x for thread in threads if not thread.dead]:
            raise KernelError(f"{kernel.name} hangs: {len(stuck)} threads wait, from {stuck[0]} on")


def _received(annotation, scalars):
    """An argument as the kernel sees it, from the next of the scalars."""
    if (inner := toolchain.members(annotation)) is not None:
        parts = [_received(member, scalars) for member in inner]
        return annotation(*parts) if hasattr(annotation, "_fields") else tuple(parts)
    value = next(scalars)
    if annotation is toolchain.TensorMap:
        return value
    if np.dtype(annotation).kind in "iu":
        return int(np.dtype(annotation).type(value.__index__()))
    return np.dtype(annotation).type(value)


class ExactPool(Pool):
    """Neither rounds sizes up nor reuses blocks, to catch overruns and stale addresses."""

    def _rounded(self, size):
        return size

    def collect(self, waiting=True):
        while self._returned:
            self._driver.free(self._returned.popleft()[0])


class SimulatedDriver:
    """The methods of `fastnn.cuda.runtime.driver.Driver`. Work runs as soon as it is queued."""

    index, name, default_stream = 0, "Simulator", 1

    def __init__(self, capability, processors, total_memory, builtins):
        self.capability, self.processors, self.total_memory = capability, processors, total_memory
        self.shared_limit = _SHARED_LIMITS[capability[0]]
        self.cluster_limit = 8 if capability >= (9, 0) else 1
        self.launched = collections.Counter()  # of kernels
        self.orders = []  # (first, then) for each time that one stream was made to wait for another
        self._builtins, self._turn = builtins, itertools.count()
        self._sizes, self._pinned, self._captured = {}, {}, None

    def enter(self):
        return False

    def free_memory(self):
        return self.total_memory - sum(self._sizes.values())

    def allocate(self, size):
        if size > self.free_memory():
            raise OutOfMemoryError("the GPU is out of memory")
        return _claim(size, self._sizes)

    def free(self, address):
        _disown(address, self._sizes)

    def allocate_pinned(self, size):
        return _claim(size, self._pinned)

    def free_pinned(self, address):
        _disown(address, self._pinned)

    def upload(self, target, source, size):
        ctypes.memmove(memory.span(target, size).ctypes.data, source, size)

    def download(self, target, source, size):
        ctypes.memmove(target, memory.span(source, size).ctypes.data, size)

    def copy(self, stream, target, source, size):
        self._queue(lambda: np.copyto(memory.span(target, size), memory.span(source, size)))

    def zero(self, stream, address, size):
        self._queue(lambda: memory.span(address, size).fill(0))

    def load(self, kernel):
        def launch(stream, grid, shared, *scalars):
            grid = (*grid, 1, 1)[:3] if isinstance(grid, tuple) else (grid, 1, 1)
            if shared > self.shared_limit or max(grid[1:]) > 65535 or grid[0] % kernel.cluster:
                raise KernelError(f"{kernel.name} cannot launch on {grid} with {shared} bytes")
            if kernel.cluster > self.cluster_limit:
                raise KernelError(f"{kernel.name} needs clusters of {kernel.cluster}")
            given = iter(scalars)
            typed = [_received(annotation, given) for annotation in kernel.parameters]
            self._queue(lambda: self._execute(kernel, grid, shared, typed))

        return launch

    def largest_cluster(self, kernel):
        return self.cluster_limit

    def _execute(self, kernel, grid, shared, arguments):
        self.launched[kernel] += 1
        with self._builtins(), np.errstate(all="ignore"):
            _run(kernel, grid, shared, arguments, self._turn)

    def _queue(self, work):
        if self._captured is None:
            work()
        else:
            self._captured.append(work)

    def capture(self, stream, enqueue):
        graph = self._captured = []
        try:
            enqueue()
        finally:
            self._captured = None
        return graph

    def replay(self, stream, graph):
        for work in graph:
            work()

    def order(self, first, then):
        self.orders.append((first, then))

    def tensor_map(self, address, shape, strides, box):
        if address % 16 or any(stride % 16 for stride in strides) or max(box) > 256 or 0 in shape:
            raise KernelError(f"TMA cannot describe {shape} by {strides} at {address:#x}")
        return SimpleNamespace(address=address, shape=shape, strides=(2, *strides), box=box)

    def new_stream(self):
        return object()

    def _nothing(self, *_):
        """There are no events to manage, and nothing to wait for."""

    record = await_event = destroy_event = await_all_streams = destroy_graph = _nothing


def _claim(size, sizes):
    offset = _heap.top
    _heap.top += (size // _RED_ZONE + 2) * _RED_ZONE
    memory.bytes[offset : offset + size] = 0xFF
    memory.valid[offset : offset + size] = b"\1" * size
    sizes[memory.base + offset] = size
    return memory.base + offset


def _disown(address, sizes):
    offset, size = address - memory.base, sizes.pop(address)
    memory.valid[offset : offset + size] = bytes(size)


def call_site():
    """What identifies a declaration in the kernel that called the caller."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


@contextlib.contextmanager
def replaced(*changes):
    """Sets each `(owner, name, value)` for a while."""
    missing = object()
    before = [vars(owner).get(name, missing) for owner, name, _ in changes]
    for change in changes:
        setattr(*change)
    try:
        yield
    finally:
        for (owner, name, _), old in zip(changes, before):
            delattr(owner, name) if old is missing else setattr(owner, name, old)
