"""Sums over the rows of a walk, which every block of a strip gets without the kernel ending.

The kernel can then go over its rows again while they are still in the cache. Each block posts its
own sums to a mailbox of zeros in global memory, and waits for the others' to turn up. A sum is its
own flag, so no fence is needed, which would empty the L1 cache. All add in one order, in float64.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, int32, uint32, unroll
from fastnn.cuda.kernels.walk import (
    MOST_SLOTS,
    THREADS,
    Shape,
    Walk,
    leads,
    slot_of,
    strip_of,
    summing_layout,
    traversal,
)
from fastnn.cuda.kernels.within_block import ALL_LANES, WARP
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.runtime.pool import Memory

_LETTER_BYTES = 16  # two float64 sums
_LETTERS_AT_ONCE = 4
_post, _peek = ptx.storer(np.float64, 2, hint="volatile"), ptx.loader(np.int64, 2, hint="volatile")


class Mail(NamedTuple):
    """Where a launch's blocks meet. It leaves the mailbox of the next launch empty."""

    parts: int = 0  # the blocks on a strip; 0 if the launch does not sum
    box: int = 0  # the address of `(strips, parts, slots)` letters
    next_box: int = 0
    size: int = 0  # of either, in bytes


@device_function
def _fold(walk: Walk, first: float, second: float) -> tuple[float, float]:
    """Gives each owner the sums of its slot, from threads that hold those of `thread % slots`."""
    board = cuda.shared.array((2, THREADS), np.float64)
    thread, distance = cuda.threadIdx.x, int32(WARP // 2)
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


@device_function
def _empty_next_box(mail: Mail) -> None:
    block = cuda.blockIdx.x * mail.parts + cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y
    offset = int32(_LETTER_BYTES * (block * THREADS + cuda.threadIdx.x))
    while offset < mail.size:
        _post(mail.next_box + offset, (0.0, 0.0))
        offset = ptx.opaque(offset + _LETTER_BYTES * THREADS * cuda.gridDim.x * mail.parts)


_peek_several = tabulated(
    _LETTERS_AT_ONCE,
    lambda i, a: _peek(a[0] + _LETTER_BYTES * int32(min(a[1] + i * THREADS, a[2]))),
)


@device_function
def _collect(box: int, count: int) -> tuple[float, float]:
    """The sums of this thread's share of `count` letters, once they have come."""
    first, second, mine = 0.0, 0.0, cuda.threadIdx.x
    while mine < count:
        letters, complete = _peek_several((box, mine, count - 1)), True
        for i in unroll(_LETTERS_AT_ONCE):
            complete &= (letters[i][0] != 0) & (letters[i][1] != 0)
        if complete:
            for i in unroll(_LETTERS_AT_ONCE):
                if mine + i * THREADS < count:
                    first += np.int64(letters[i][0]).view(np.float64)
                    second += np.int64(letters[i][1]).view(np.float64)
            mine = int32(mine + _LETTERS_AT_ONCE * THREADS)
    return first, second


def _or_else(in_pairs: DeviceFunction, plainly: DeviceFunction, vector: int) -> DeviceFunction:
    @device_function
    def traverse(walk: Walk, args: Any) -> None:
        (job, sums), pairs = args, cuda.local.array((2, 2, vector), np.float32)
        for i in unroll(4 * vector):
            pairs[i & 1, i >> 1 & 1, i >> 2] = 0
        in_pairs(walk, (job, pairs))
        fits = True
        for i in unroll(2 * vector):
            pads = strip_of(walk) * walk.slots + slot_of(walk, vector, i >> 1) >= walk.channels
            fits &= pads | (abs(pairs[i & 1, 0, i >> 1]) < np.float32(math.inf))
        if fits:
            for i in unroll(2 * vector):
                high, low = pairs[i & 1, 0, i >> 1], pairs[i & 1, 1, i >> 1]
                sums[i & 1, i >> 1] = np.float64(high) + np.float64(low)
        else:
            plainly(walk, args)

    return traverse


def summation(
    given: type,
    vector: int,
    fetch: DeviceFunction,
    add: DeviceFunction,
    real: type,
    for_all: bool = True,
    add_in_pairs: DeviceFunction | None = None,
) -> DeviceFunction:
    """`total(walk, mail, job)` gives the owner of each channel two sums over all its values.

    `fetch` gives values of type `given`, and `add((job, sums), fetched, row, column)` adds to the
    thread's `(2, vector)` sums of type `real`. Unless the totals are `for_all`, only a block that
    `leads` waits for them. Any `add_in_pairs` is tried first: see `norms/pairs.py`.
    """
    fetch_for_sums = device_function(lambda args, row, column: fetch(args[0], row, column))
    traverse = traversal(given, vector, fetch_for_sums, add)
    if add_in_pairs:
        traverse = _or_else(
            traversal(given, vector, fetch_for_sums, add_in_pairs), traverse, vector
        )
    pitch = THREADS + WARP // vector * 4 // np.dtype(real).itemsize  # spreads reads over the banks

    @device_function
    def thread_sums(walk: Walk, job: Any) -> tuple[float, float]:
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
    def total(walk: Walk, mail: Mail, job: Any) -> tuple[float, float]:
        _empty_next_box(mail)
        first, second = thread_sums(walk, job)
        first, second = _fold(walk, first, second)
        if mail.parts == 1:
            return first, second
        count = int32(mail.parts * walk.slots)
        box = mail.box + _LETTER_BYTES * cuda.blockIdx.x * count
        if cuda.threadIdx.x < walk.slots:
            part = cuda.blockIdx.z * cuda.gridDim.y + cuda.blockIdx.y
            letter = -(0.0 - first), -(0.0 - second)  # which turns 0 into -0, and so sets a bit
            _post(box + _LETTER_BYTES * (part * walk.slots + cuda.threadIdx.x), letter)
        if for_all or leads():
            cuda.syncthreads()  # the owners are done with the first fold
            first, second = _collect(box, count)
            first, second = _fold(walk, first, second)
        return first, second

    return total


class Summer:
    """Launches kernels that sum, one after another, and has them take two mailboxes in turn."""

    def __init__(self, device: Device) -> None:
        self._device, self._boxes = device, list[Memory]()
        self._size = device.processors * MOST_SLOTS * _LETTER_BYTES

    def launch(self, kernel: Kernel, shape: Shape, *arguments: Any, for_all: bool = True) -> None:
        """The kernel takes the walk first and the mail last. `for_all` is as for `summation`."""
        walk, grid = summing_layout(shape, self._device.processors)
        mail = Mail(parts=grid[1] * grid[2])
        if mail.parts > 1:
            if not self._boxes:
                self._boxes = [self._device.allocate(self._size) for _ in range(2)]
                self._device.zero(self._boxes[0].address, self._size)
            mail = Mail(mail.parts, self._boxes[0].address, self._boxes[1].address, self._size)
            self._boxes.reverse()
            kernel = _all_at_once(kernel) if for_all else kernel
        self._device.launch(kernel, grid, walk, *arguments, mail)


@functools.cache
def _all_at_once(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, cooperative=True)
