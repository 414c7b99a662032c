"""How the blocks of an elementwise kernel share out a matrix.

A block keeps to a few channels. Where a channel is one column, it takes a strip of them; where a
channel is a run of columns, as in `(N, C, L)`, it takes one. The blocks of a strip deal out its
rows in turn, so that the grid as a whole moves through memory in order.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel, device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, int32, unroll
from fastnn.cuda.kernels.within_block import log2, power_of_two
from fastnn.cuda.runtime.device import Device

# A summing block has a multiprocessor to itself. Smaller ones, let in early one by one as the
# kernel before them ends, would crowd onto some multiprocessors and leave others idle.
THREADS = 512
MOST_SLOTS = 128  # channels in a strip
_DEPTH = 4  # rows that a thread has on their way from memory at once
_ALONE_ROWS = 512  # up to here, one block sums a strip sooner than several can compare notes
_GRID_LIMIT = 65535
_LINE_BYTES = 128
_WAVES = 8


class Shape(NamedTuple):
    """A matrix of `channels * run` columns, which threads take `vector` at a time."""

    rows: int
    channels: int
    run: int
    vector: int
    itemsize: int
    ghosts: int = 1  # runs of rows that are summed apart, as by `norms.ghost_count`
    room: int = 0  # columns to go over, if more than it has; the others hold and get junk


class Walk(NamedTuple):
    """A kernel's view of a `Shape`. The grid is strips by slabs of rows by parts of a run."""

    rows: int
    channels: int
    run: int
    columns: int  # to go over
    span: int  # the columns in a strip
    last_round: int  # the first row of the last round that is dealt
    lane_bits: np.int32  # 2**lane_bits threads lie side by side in a row
    slots: np.int32  # the channels in a strip, a power of two. The first threads own one each.
    ghosts: int
    # A block's own, from `within_ghost`:
    ghost: int = 0
    origin: int = 0  # the ghost's first row
    skipped: int = 0  # the strips of the ghosts before it


class Launch(NamedTuple):
    walk: Walk
    grid: tuple[int, int, int]


@device_function
def within_ghost(walk: Walk) -> Walk:
    """The walk over just this block's ghost."""
    strips = cuda.gridDim.x // walk.ghosts
    ghost, dealt = cuda.blockIdx.x // strips, (cuda.gridDim.y * THREADS) >> walk.lane_bits
    origin = walk.rows * ghost // walk.ghosts
    rows = walk.rows * (ghost + 1) // walk.ghosts - origin
    sizes = rows, walk.channels, walk.run, walk.columns, walk.span, (rows - 1) // dealt * dealt
    return Walk(*sizes, walk.lane_bits, walk.slots, walk.ghosts, ghost, origin, ghost * strips)


@device_function
def strip_of(walk: Walk) -> int:
    return int32(cuda.blockIdx.x - walk.skipped)


@device_function
def owned_channel(walk: Walk) -> int:
    """The channel whose sums and terms are this thread's business, or -1."""
    channel = strip_of(walk) * walk.slots + cuda.threadIdx.x
    return channel if cuda.threadIdx.x < walk.slots and channel < walk.channels else -1


@device_function
def leads() -> bool:
    """Whether this block writes its strip's results. It is the last of them to start."""
    return cuda.blockIdx.y == cuda.gridDim.y - 1 and cuda.blockIdx.z == cuda.gridDim.z - 1


@device_function
def slot_of(walk: Walk, vector: int, j: int) -> int:
    """Which of the strip's channels the thread's `j`-th column belongs to."""
    return int32((cuda.threadIdx.x * vector + j) & (walk.slots - 1))


def traversal(
    real: type, vector: int, fetch: DeviceFunction, use: DeviceFunction, backwards: bool = False
) -> DeviceFunction:
    """`traverse(walk, job)` calls `use(job, fetch(job, row, column), row, column)` on its share.

    A pass that follows another goes `backwards`, to find the rows read last still in the caches.
    """

    def in_groups(depth: int) -> DeviceFunction:
        fetch_ahead = tabulated(depth, lambda i, a: fetch(a[0], a[1] + i * a[2], a[3]))

        @device_function
        def go(job: Any, row: int, step: int, left: int, column: int) -> tuple[int, int]:
            move = -step if backwards else step
            while left > (depth - 1) * step:
                fetched = fetch_ahead((job, row, move, column))
                for i in unroll(depth):
                    use(job, fetched[i], row + i * move, column)
                row, left = row + depth * move, left - depth * step
            return row, left

        return go

    # Narrow accesses need more rows on their way to keep as many bytes there.
    depth = _DEPTH if real is np.float32 else _DEPTH // 2
    narrow, deepest = vector == 1, in_groups(3 * depth)
    deeply, singly = in_groups(depth), in_groups(1)

    @device_function
    def traverse(walk: Walk, job: Any) -> None:
        thread, lanes = cuda.threadIdx.x, int32(1 << walk.lane_bits)
        first = int32((cuda.blockIdx.y * THREADS + thread) >> walk.lane_bits)
        step = int32((cuda.gridDim.y * THREADS) >> walk.lane_bits)
        last = walk.last_round + first
        last -= 0 if last < walk.rows else step
        start = strip_of(walk) * walk.span
        column = start + int32((cuda.blockIdx.z * lanes + (thread & (lanes - 1))) * vector)
        while column < min(start + walk.span, walk.columns):
            row, left = walk.origin + (last if backwards else first), walk.rows - first
            if narrow:
                row, left = deepest(job, row, step, left, column)
            row, left = deeply(job, row, step, left, column)
            singly(job, row, step, left, column)
            column += int32(cuda.gridDim.z * lanes * vector)

    return traverse


def launch(device: Device, kernel: Kernel, shape: Shape, *arguments: Any) -> None:
    """Queues a kernel that needs no sums. It takes the walk as its first argument."""
    walk, grid = plain_layout(shape, device.processors)
    device.launch(kernel, grid, walk, *arguments)


@functools.lru_cache(256)
def plain_layout(shape: Shape, processors: int) -> Launch:
    return _layout(shape, _lanes(shape), _WAVES * processors, _DEPTH)


@functools.lru_cache(256)
def summing_layout(shape: Shape, processors: int) -> Launch:
    """Where a strip has several blocks, all the grid's fit on the card at once.

    Wide strips suit the memory, but each then has more blocks, and all must read the others' sums.
    """
    lanes = _lanes(shape)
    if shape.run > 1:
        return _layout(shape, lanes, processors, _DEPTH)
    rows = shape.rows // shape.ghosts
    alone = rows <= _ALONE_ROWS
    narrowest = (16 if alone else _LINE_BYTES // shape.itemsize) // shape.vector
    most_slabs = 1 if alone else math.sqrt(rows * shape.itemsize / 128)

    def fills(lanes: int) -> bool:
        strips = _strips(shape, lanes)
        blocks = strips * min(max(processors // strips, 1), most_slabs)
        return blocks >= 0.85 * processors

    while lanes > narrowest and not fills(lanes):
        lanes //= 2
    return _layout(shape, lanes, 1 if alone else processors, 2)


def _lanes(shape: Shape) -> int:
    if shape.run == 1:
        return min(power_of_two(-(-shape.channels // shape.vector)), MOST_SLOTS // shape.vector)
    # The most lanes that leave few idle at the end of a run; with few rows, that fill the block.
    vectors = shape.run // shape.vector
    lanes, least = min(power_of_two(vectors), THREADS), max(THREADS // power_of_two(shape.rows), 8)
    while lanes > least and -vectors % lanes > vectors // 16:
        lanes //= 2
    return lanes


def _strips(shape: Shape, lanes: int) -> int:
    slots = lanes * shape.vector if shape.run == 1 else 1
    return shape.ghosts * -(-shape.channels // slots)


def _layout(shape: Shape, lanes: int, blocks: int, rounds: int) -> Launch:
    """One block for each strip, or up to `blocks` while each thread still has `rounds` rows."""
    rows, channels, run, vector, _, ghosts, room = shape
    strips, slots = _strips(shape, lanes), lanes * vector if run == 1 else 1
    share = min(max(blocks // strips, 1), _GRID_LIMIT)
    slabs = min(-(-max(rows, 1) * lanes // (THREADS * rounds * ghosts)), share)
    parts = min(-(-run // (lanes * vector)), share // slabs)
    dealt = slabs * THREADS // lanes
    sizes = rows, channels, run, max(channels * run, room), slots * run, (rows - 1) // dealt * dealt
    walk = Walk(*sizes, np.int32(log2(lanes)), np.int32(slots), ghosts)
    return Launch(walk, (strips, slabs, parts))
