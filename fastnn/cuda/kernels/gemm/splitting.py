"""The product of plain float32 matrices on Hopper, which splits them on their way to the ring.

Every block splits what it reads, so a large product is faster on operands that were split once.
A small or thin one is spared that launch and that trip through memory. The two warpgroups that
produce take the steps in turn, so one waits for its loads while the other splits.
"""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import (
    DeviceFunction,
    cuda,
    instruction,
    int32,
    shared_memory,
    unroll,
)
from fastnn.cuda.kernels.gemm import warpgroups
from fastnn.cuda.kernels.gemm.epilogues import Epilogue
from fastnn.cuda.kernels.gemm.operands import Operand, Stored, ragged_reader, splitter
from fastnn.cuda.kernels.gemm.tiling import STRIP, Orientation, Tile, Work, locate, placer
from fastnn.cuda.kernels.gemm.warpgroups import CONSUMERS, Ring, advanced, ring_for
from fastnn.cuda.runtime.device import Device

_PLANES = 3
_STAGES = 4  # an even number, so that each is always filled by the same threads
_GROUP = 128  # threads that move one step
_THREADS = 32 * CONSUMERS + 2 * _GROUP
_NO_RUN = (np.float32(0),) * 4

_load_run, _store_run = ptx.loader(np.float32, 4), ptx.storer(np.int32, 2, "shared")
_gain_registers, _shed_registers = warpgroups.register_movers(152, 104)  # from 128
# `wgmma` reads shared memory by another way than ordinary stores write it.
_publish_stores = instruction("fence.proxy.async.shared::cta;")


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    chosen = product_kernel(tile, Orientation(not a.transposed, b.transposed), epilogue)
    device.launch(chosen, warpgroups.blocks_for(device, work), a.stored, b.stored, work, out)


@functools.cache
def product_kernel(tile: Tile, orientation: Orientation, epilogue: Epilogue) -> Kernel:
    ring = ring_for(tile, _PLANES, _STAGES)
    open_ring, produce = warpgroups.opener(ring, _GROUP // 32), _producer(ring, tile, orientation)
    consume = warpgroups.consumer(ring, tile, _PLANES, orientation, epilogue)
    Arguments: Any = epilogue.Arguments

    @kernel(_THREADS, blocks=1, shared=ring.end, overlaps=True, quick_division=True)
    def product_splitting(a: Stored, b: Stored, work: Work, arguments: Arguments) -> None:
        warp = open_ring()
        if warp < CONSUMERS:
            _gain_registers()
            consume(work, arguments, warp)
        else:
            _shed_registers()
            produce(a, b, work, warp >> 2 & 1)

    return product_splitting


def _producer(ring: Ring, tile: Tile, orientation: Orientation) -> DeviceFunction:
    """`produce(a, b, work, wait)` moves every second step of the block's units, after `wait`."""
    columns, depth, rows = tile
    stages, stage_bytes, _, full, empty, _ = ring
    read_a, put_a = _mover(tile, rows, orientation.a_along_k)
    read_b, put_b = _mover(tile, columns, orientation.b_along_k)
    b_offset = rows // STRIP * tile.strip_bytes

    @device_function
    def produce(a: Stored, b: Stored, work: Work, wait: int) -> None:
        # In phase 1, the first wait for each stage is over at once.
        unit, stage, phase = int32(cuda.blockIdx.x), int32(0), int32(1)
        while unit < work.units:
            row_tile, column_tile, part = locate(work, unit)
            k, end = int32(part * work.span), int32(min((part + 1) * work.span, work.k))
            while k < end:
                if not wait:
                    left = read_a((a, row_tile * rows, work.m, k, end))
                    right = read_b((b, column_tile * columns, work.n, k, end))
                    ptx.mbarrier_wait(shared_memory() + empty + 8 * stage, phase)
                    target = shared_memory() + stage * stage_bytes
                    put_a(target, left, work.m - row_tile * rows)
                    put_b(target + b_offset, right, work.n - column_tile * columns)
                    _publish_stores()
                    cuda.syncwarp()
                    if cuda.threadIdx.x & 31 == 0:
                        ptx.mbarrier_arrive(shared_memory() + full + 8 * stage)
                stage, phase = advanced(stage, phase, stages)
                k, wait = ptx.opaque(k + depth), wait ^ 1
            unit = int32(unit + cuda.gridDim.x)

    return produce


def _mover(tile: Tile, width: int, along_k: bool) -> tuple[DeviceFunction, DeviceFunction]:
    """`read((stored, first, extent, k, end))` gives a thread's share of an operand for one step.

    It comes in runs of four, with zeros past the ends. `put(target, runs, extent)` stores its
    planes, but for a strip past the `extent`, whose products nobody reads.
    """
    place, split, plane_bytes = placer(tile, along_k), splitter(4), tile.plane_bytes
    read_ragged, per_row = ragged_reader(np.float32, 4), (tile.depth if along_k else STRIP) // 4
    turns, turn_rows = STRIP * tile.depth // 4 // _GROUP, _GROUP // per_row  # for each strip
    strips, strip_bytes = width // STRIP, tile.strip_bytes

    def whole_run(turn: int, at: tuple[int, int, int]) -> Any:
        address, pitch, rows = at
        return _load_run(address + turn * turn_rows * pitch) if turn * turn_rows < rows else _NO_RUN

    def ragged_run(turn: int, at: tuple[int, int, int, int]) -> Any:
        address, pitch, rows, columns = at
        left = columns if turn * turn_rows < rows else int32(0)
        return read_ragged((address + turn * turn_rows * pitch, 4, left))

    whole_runs, ragged_runs = tabulated(turns, whole_run), tabulated(turns, ragged_run)

    @device_function
    def corner() -> tuple[int, int]:
        thread = cuda.threadIdx.x & _GROUP - 1
        return thread // per_row, thread % per_row * 4

    def read_strip(strip: int, at: tuple[Stored, int, int, int, int]) -> Any:
        (stored, first, extent, k, end), (y, x) = at, corner()
        first += strip * STRIP
        row, column = (first + y, k + x) if along_k else (k + y, first + x)
        rows, columns = (extent, end) if along_k else (end, extent)
        below, left = int32(rows - row), int32(columns - column)
        address = stored.address + row * stored.pitch + 4 * column
        if (left <= 0) | ((left >= 4) & ((address | stored.pitch) & 15 == 0)):
            return whole_runs((address, stored.pitch, below if left > 0 else int32(0)))
        return ragged_runs((address, stored.pitch, below, left))

    @device_function
    def put(target: int, runs: Any, extent: int) -> None:
        y, x = corner()
        for strip in unroll(strips):
            if strip == 0 or strip * STRIP < extent:
                for turn in unroll(turns):
                    row, planes = y + turn * turn_rows, split(runs[strip][turn])
                    offset = place(row, x) if along_k else place(x, row)
                    for plane in unroll(_PLANES):
                        first = target + strip * strip_bytes + plane * plane_bytes
                        _store_run(first + offset, planes[plane])

    return tabulated(strips, read_strip), put
