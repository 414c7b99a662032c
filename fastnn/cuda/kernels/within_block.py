"""Sums and maxima over the threads of a block, always in the same order."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, pointer, unroll

WARP = 32
ALL_LANES = 0xFFFFFFFF


@device_function
def plus(a: Any, b: Any) -> Any:
    return a + b


@device_function
def larger(a: Any, b: Any) -> Any:
    return a if a > b else b


@functools.cache
def among_lanes(combine: DeviceFunction) -> DeviceFunction:
    """`across` for `lanes` up to a warp, which needs only that warp. Any more count as a warp."""

    @device_function
    def combined(value: Any, lanes: int) -> Any:
        for bit in unroll(5):
            if 1 << bit < lanes:
                value = combine(value, cuda.shfl_xor_sync(ALL_LANES, value, 1 << bit))
        return value

    return combined


@functools.cache
def across(combine: DeviceFunction, real: type, threads: int) -> DeviceFunction:
    """`across(value, lanes)` combines the values of `lanes` adjacent threads, and tells them all.

    `lanes` is a power of two up to a warp, or the block's `threads`. The whole block must call it.
    """
    warps, within_warp = threads // WARP, among_lanes(combine)

    @device_function
    def combined(value: Any, lanes: int) -> Any:
        by_warp = cuda.shared.array(warps, real)
        value = within_warp(value, lanes)
        if lanes > WARP:
            cuda.syncthreads()  # the readers of an earlier call are done
            if cuda.threadIdx.x % WARP == 0:
                by_warp[cuda.threadIdx.x // WARP] = value
            cuda.syncthreads()
            value = by_warp[0]
            for warp in range(1, warps):
                value = combine(value, by_warp[warp])
        return value

    return combined


@functools.cache
def total_of(threads: int) -> DeviceFunction:
    """`total(address, count)` adds up float64 numbers in global memory, for the whole block."""
    block_sum = across(plus, np.float64, threads)

    @device_function
    def total(address: int, count: int) -> float:
        share = 0.0
        for i in range(cuda.threadIdx.x, count, threads):
            share += pointer(address, np.float64)[i]
        return block_sum(share, threads)

    return total


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def log2(power: int) -> int:
    """The exponent of a power of two, by which kernels shift where they would divide."""
    return power.bit_length() - 1
