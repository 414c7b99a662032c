"""Copies gradients for the optimizer: clipped, and with the slope of an L1 penalty."""

import functools
from typing import Any, NamedTuple

from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.kernels import table, within_block
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.inputs import penalized
from fastnn.formulas.optimizers import clip_factor

THREADS = 256
_BLOCKS_PER_PROCESSOR = 8

_total = within_block.total_of(THREADS)


def blocks_for(device: Device, items: int) -> int:
    """For a kernel whose threads take items in turn."""
    return max(1, min(-(-items // THREADS), _BLOCKS_PER_PROCESSOR * device.processors))


class Clipping(NamedTuple):
    """The address of so many `sums` of squared gradients. With none, nothing is clipped."""

    squares: int
    sums: int


@device_function
def factor_of(clipping: Clipping, batch: int) -> float:
    """The whole block must call it."""
    if not clipping.sums:
        return 1.0
    squares = _total(clipping.squares, clipping.sums)  # rounding may leave a table's below 0
    return clip_factor(abs(squares), table.clip_norm_of(batch))


@functools.cache
def adjust_kernel(real: Any) -> Kernel:
    @kernel(threads=THREADS)
    def adjust_gradients(
        ends: tuple[int, int, int], count: int, l1: float, clipping: Clipping, batch: int
    ) -> None:
        gradients, parameters = pointer(ends[0], real), pointer(ends[1], real)
        out, factor = pointer(ends[2], real), real(factor_of(clipping, batch))
        first = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        for i in range(first, count, cuda.gridDim.x * THREADS):
            out[i] = penalized(gradients[i] * factor, parameters[i], real(l1))

    return adjust_gradients
