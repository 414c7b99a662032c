"""How the blocks of an elementwise kernel share out a matrix, and sum over its rows.

A block keeps to a few channels. Where a channel is one column, it takes a strip of them; where a
channel is a run of columns, as in `(N, C, L)`, it takes one. The blocks of a strip deal out its
rows in turn, so that the grid as a whole moves through memory in order.

Sums are added in a fixed order, in float64. If a strip has several blocks, a first launch leaves
each one's sums in memory, and every block of a second launch adds those up for itself.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import ptx
from fastnn.cuda.device import Device
from fastnn.cuda.kernel import Kernel
from fastnn.cuda.reductions import ALL_LANES, WARP, log2, power_of_two
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    int32,
    tabulated,
    uint32,
    unroll,
)

THREADS = 512
MOST_SLOTS = 128  # channels in a strip
RESIDENT = 1  # blocks on a multiprocessor
_DEPTH = 4  # rows that a thread has on their way from memory at once
_SECTOR_BYTES = 32
_ALONE_ROWS = 1024  # up to here, one block and one launch sum a strip faster than two launches
_GRID_LIMIT = 65535
_load_pair, _store_pair = ptx.loader(np.float64, 2), ptx.storer(np.float64, 2)


class Shape(NamedTuple):
    """A matrix of `channels * run` columns, which threads take `vector` at a time."""

    rows: int
    channels: int
    run: int
    vector: int
    itemsize: int


class Walk(NamedTuple):
    """One launch's part in the work. The grid is strips by slabs of rows by parts of a run."""

    rows: int
    channels: int
    run: int
    span: int  # the columns in a strip
    lane_bits: np.int32  # 2**lane_bits threads lie side by side in a row
    slots: np.int32  # the channels in a strip, a power of two. The first threads own one each.
    sums: int = 0  # whether to sum over the block's rows
    parts: int = 0  # or else, how many blocks of each strip left sums to add up
    finishes: int = 1  # whether to go on from there, or to leave the sums
    partial: int = 0  # the address of those sums: float64 `(strips, parts, slots, 2)`


@device_function
def owned_channel(walk: Walk) -> int:
    """The channel whose sums and terms are this thread's business, or -1."""
    channel = cuda.blockIdx.x * walk.slots + cuda.threadIdx.x
    return channel if cuda.threadIdx.x < walk.slots and channel < walk.channels else -1


@device_function
def leads() -> bool:
    """Whether this block is the one that writes its channels' results."""
    return cuda.blockIdx.y == 0 and cuda.blockIdx.z == 0


@device_function
def slot_of(walk: Walk, vector: int, j: int) -> int:
    """Which of the strip's channels the thread's `j`-th column belongs to."""
    return int32((cuda.threadIdx.x * vector + j) & (walk.slots - 1))


def traversal(
    vector: int, fetch: DeviceFunction, use: DeviceFunction, backwards: bool = False
) -> DeviceFunction:
    """`traverse(walk, job)` calls `use(job, fetch(job, row, column), row, column)` on its share.

    A pass that follows another goes `backwards`, to find the rows read last still in the cache.
    """
    fetch_ahead = tabulated(_DEPTH, lambda i, a: fetch(a[0], a[1] + i * a[2], a[3]))

    @device_function
    def traverse(walk: Walk, job: Any) -> None:
        thread, lanes = cuda.threadIdx.x, int32(1 << walk.lane_bits)
        first = int32((cuda.blockIdx.y * THREADS + thread) >> walk.lane_bits)
        step = int32((cuda.gridDim.y * THREADS) >> walk.lane_bits)
        start = cuda.blockIdx.x * walk.span
        column = start + int32((cuda.blockIdx.z * lanes + (thread & (lanes - 1))) * vector)
        while column < min(start + walk.span, walk.channels * walk.run):
            row, move = (walk.rows - 1 - first, -step) if backwards else (first + 0, step + 0)
            left = walk.rows - first
            while left > (_DEPTH - 1) * step:
                fetched = fetch_ahead((job, row, move, column))
                for i in unroll(_DEPTH):
                    use(job, fetched[i], row + i * move, column)
                row, left = row + _DEPTH * move, left - _DEPTH * step
            while left > 0:
                use(job, fetch(job, row, column), row, column)
                row, left = row + move, left - step
            column += int32(cuda.gridDim.z * lanes * vector)

    return traverse


@device_function
def _fold(walk: Walk, first: float, second: float) -> tuple[float, float]:
    """Gives each owner the sums of its slot, from threads that hold those of `thread % slots`."""
    board, thread = cuda.shared.array((2, THREADS), np.float64), cuda.threadIdx.x
    distance = int32(WARP // 2)
    while distance >= walk.slots:
        first += cuda.shfl_xor_sync(ALL_LANES, first, distance)
        second += cuda.shfl_xor_sync(ALL_LANES, second, distance)
        distance = int32(distance >> 1)
    board[0, thread], board[1, thread] = first, second
    cuda.syncthreads()
    if thread < walk.slots:
        for i in unroll(THREADS // WARP - 1):
            other = uint32(thread + (i + 1) * max(walk.slots, WARP))
            first += board[0, other] if other < THREADS else 0.0
            second += board[1, other] if other < THREADS else 0.0
    return first, second


def summation(
    vector: int, fetch: DeviceFunction, add: DeviceFunction, real: type = np.float64
) -> DeviceFunction:
    """`total(walk, job)` gives the owner of each channel two sums over all its values.

    `add((job, sums), fetched, row, column)` adds to the thread's `(2, vector)` `real` sums.
    Unless the walk `finishes`, the sums are only the block's, and go to memory.
    """
    fetch_for_sums = device_function(lambda args, row, column: fetch(args[0], row, column))
    traverse = traversal(vector, fetch_for_sums, add)
    pitch = THREADS + WARP // vector * 4 // np.dtype(real).itemsize  # spreads reads over the banks

    @device_function
    def block_sums(walk: Walk, job: Any) -> tuple[float, float]:
        """Threads swap their sums, so that each has those of one slot and not of `vector`."""
        board, thread = cuda.shared.array((2, vector, pitch), real), uint32(cuda.threadIdx.x)
        sums = cuda.local.array((2, vector), real)
        for j in unroll(vector):
            sums[0, j], sums[1, j] = real(0), real(0)
        traverse(walk, (job, sums))
        for j in unroll(vector):
            board[0, j, thread], board[1, j, thread] = sums[0, j], sums[1, j]
        cuda.syncthreads()
        first, second = real(0), real(0)
        for i in unroll(vector):
            source = uint32(thread // vector + i * (THREADS // vector))
            first += board[0, uint32(thread % vector), source]
            second += board[1, uint32(thread % vector), source]
        return np.float64(first), np.float64(second)

    @device_function
    def total(walk: Walk, job: Any) -> tuple[float, float]:
        first, second, entry = 0.0, 0.0, cuda.threadIdx.x
        if walk.sums:
            first, second = block_sums(walk, job)
        entries = int32(walk.parts * walk.slots)
        while entry < entries:
            pair = _load_pair(walk.partial + 16 * (cuda.blockIdx.x * entries + entry))
            first, second, entry = first + pair[0], second + pair[1], int32(entry + THREADS)
        first, second = _fold(walk, first, second)
        if cuda.threadIdx.x < walk.slots and not walk.finishes:
            part = (cuda.blockIdx.x * cuda.gridDim.z + cuda.blockIdx.z) * cuda.gridDim.y
            entry_bytes = 16 * ((part + cuda.blockIdx.y) * walk.slots + cuda.threadIdx.x)
            _store_pair(walk.partial + entry_bytes, (first, second))
        return first, second

    return total


def launch(device: Device, kernel: Kernel, shape: Shape, *arguments: Any) -> None:
    """Queues a kernel that needs no sums."""
    lanes = _lanes(shape, MOST_SLOTS // shape.vector)
    grid = _grid(shape, lanes, 16 * device.processors)
    device.launch(kernel, grid, _walk(shape, lanes), *arguments)


def launch_summing(
    device: Device, kernel: Kernel, shape: Shape, *arguments: Any, revisits: bool = True
) -> None:
    """Queues a kernel that sums over the rows, and then if it `revisits` goes over them again."""
    lanes, grid = _summing_layout(shape, RESIDENT * device.processors)
    walk, parts = _walk(shape, lanes), grid[1] * grid[2]
    if parts == 1:
        device.launch(kernel, grid, walk._replace(sums=1), *arguments)
        return
    partial = device.allocate(grid[0] * parts * int(walk.slots) * 16)
    walk = walk._replace(partial=partial.address)
    device.launch(kernel, grid, walk._replace(sums=1, finishes=0), *arguments)
    device.launch(kernel, grid if revisits else grid[0], walk._replace(parts=parts), *arguments)


def _summing_layout(shape: Shape, blocks: int) -> tuple[int, tuple[int, int, int]]:
    """Wide strips suit the memory, but need more blocks each, whose sums every one must read."""
    narrowest = _lanes(shape, max(_SECTOR_BYTES // (shape.vector * shape.itemsize), 1))
    lanes = _lanes(shape, MOST_SLOTS // shape.vector)
    if shape.run > 1:
        return lanes, _grid(shape, lanes, 8 * blocks)
    alone = shape.rows <= _ALONE_ROWS
    most_slabs = 1 if alone else math.sqrt(shape.rows * shape.itemsize / 128)
    while lanes > narrowest and _strips(shape, lanes) * most_slabs < 0.9 * blocks:
        lanes //= 2
    return lanes, _grid(shape, lanes, 1 if alone else blocks)


def _lanes(shape: Shape, most: int) -> int:
    if shape.run == 1:
        return min(power_of_two(-(-shape.channels // shape.vector)), most)
    # The most lanes that leave few idle at the end of a run; with few rows, that fill the block.
    vectors = shape.run // shape.vector
    lanes, least = min(power_of_two(vectors), THREADS), max(THREADS // power_of_two(shape.rows), 8)
    while lanes > least and -vectors % lanes > vectors // 16:
        lanes //= 2
    return lanes


def _strips(shape: Shape, lanes: int) -> int:
    return shape.channels if shape.run > 1 else -(-shape.channels // (lanes * shape.vector))


def _grid(shape: Shape, lanes: int, blocks: int) -> tuple[int, int, int]:
    """About `blocks` blocks and no more, but for one on each strip."""
    strips = _strips(shape, lanes)
    share = min(max(blocks // strips, 1), _GRID_LIMIT)
    slabs = min(-(-shape.rows * lanes // (THREADS * _DEPTH)), share)
    return strips, slabs, min(-(-shape.run // (lanes * shape.vector)), share // slabs)


def _walk(shape: Shape, lanes: int) -> Walk:
    rows, channels, run, vector, _ = shape
    slots = lanes * vector if run == 1 else 1
    return Walk(rows, channels, run, slots * run, np.int32(log2(lanes)), np.int32(slots))
