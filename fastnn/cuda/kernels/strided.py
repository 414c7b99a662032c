"""Kernels for arrays of any dtype and strides: copying, and looking for an invalid value."""

import functools
import types
from typing import Any

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import cuda, instruction, pointer
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.device import Device

_THREADS = 256
_BLOCKS_PER_PROCESSOR = 8
_NOWHERE = 2**63 - 1

_atomic_min = instruction("red.global.min.s64 [$0], $1;", "", "ll")


def copy(device: Device, source: DeviceArray, out: DeviceArray) -> None:
    """`out[...] = source`."""
    if source.dtype == out.dtype and source.contiguous and out.contiguous:
        device.copy(out.address, source.address, out.nbytes)
        return
    shape, strides = _merged_axes(out.shape, source.strides, out.strides)
    chosen = copy_kernel(_scalar_type(source.dtype), _scalar_type(out.dtype), len(shape))
    grid = _grid(device, out.size)
    device.launch(
        chosen, grid, out.size, shape, source.address, strides[0], out.address, strides[1]
    )


def find_invalid(device: Device, x: DeviceArray, low: float, high: float, whole: bool) -> int:
    """The row-major position of the first value outside `[low, high]` or not `whole`, or -1."""
    shape, (strides,) = _merged_axes(x.shape, x.strides)
    first = np.array([_NOWHERE])
    with device:
        found = device.allocate(first.nbytes)
        device.upload(found.address, first)
        chosen, grid = search_kernel(_scalar_type(x.dtype), len(shape)), _grid(device, x.size)
        bounds = (low, high, whole)
        device.launch(chosen, grid, x.size, shape, x.address, strides, *bounds, found.address)
        device.download(first, found.address)
    return -1 if first[0] == _NOWHERE else int(first[0])


@functools.cache
def _scalar_type(dtype: np.dtype) -> type:
    return np.dtype(dtype.name).type  # one type for C's `long` and `long long`


def _grid(device: Device, size: int) -> int:
    return min(-(-size // _THREADS), _BLOCKS_PER_PROCESSOR * device.processors)


def _merged_axes(
    shape: tuple[int, ...], *strides: tuple[int, ...]
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The same walk through some arrays, by as few axes as can be: each axis costs a division."""
    axes: list[tuple[int, ...]] = []
    for extent, *steps in zip(shape, *strides):
        if axes and list(axes[-1][1:]) == [extent * step for step in steps]:
            axes[-1] = (axes[-1][0] * extent, *steps)
        elif extent != 1:
            axes.append((extent, *steps))
    merged, *merged_strides = zip(*(axes or [(1, *[0] * len(strides))]))
    return merged, merged_strides


@device_function
def _offset(position: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    offset = 0
    for axis in range(len(shape) - 1, 0, -1):
        outer = position // shape[axis]
        offset += (position - outer * shape[axis]) * strides[axis]
        position = outer
    return offset + position * strides[0]


@functools.cache
def copy_kernel(given: type, wanted: type, rank: int) -> Kernel:
    Axes: Any = types.GenericAlias(tuple, (int,) * rank)
    stored = np.uint8 if wanted is np.bool_ else wanted  # Numba cannot store a bool by pointer

    @kernel(_THREADS)
    def strided_copy(
        size: int, shape: Axes, source: int, source_strides: Axes, out: int, out_strides: Axes
    ) -> None:
        first = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        for position in range(first, size, cuda.gridDim.x * _THREADS):
            value = pointer(source + _offset(position, shape, source_strides), given)[0]
            pointer(out + _offset(position, shape, out_strides), stored)[0] = stored(wanted(value))

    return strided_copy


@functools.cache
def search_kernel(given: type, rank: int) -> Kernel:
    Axes: Any = types.GenericAlias(tuple, (int,) * rank)

    @kernel(_THREADS)
    def first_invalid(
        size: int, shape: Axes, x: int, strides: Axes, low: float, high: float, whole: int, out: int
    ) -> None:
        first = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        for position in range(first, size, cuda.gridDim.x * _THREADS):
            value = np.float64(pointer(x + _offset(position, shape, strides), given)[0])
            if not low <= value <= high or (whole and value % 1.0 != 0.0):
                _atomic_min(out, position)
                return

    return first_invalid
