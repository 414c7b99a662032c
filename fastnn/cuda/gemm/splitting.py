"""The product of plain float32 matrices on Hopper, which splits them on their way to the ring.

Every block splits what it reads, so a large product is faster on operands that were split once.
A small or thin one is spared that launch and that trip through memory. The two warpgroups that
produce take the steps in turn, so one waits for its loads while the other splits.
"""

import functools
from typing import Any

import numpy as np

from fastnn.cuda import ptx
from fastnn.cuda.device import Device
from fastnn.cuda.gemm import warpgroups
from fastnn.cuda.gemm.epilogues import Epilogue
from fastnn.cuda.gemm.operands import Operand, Stored, ragged_reader, splitter
from fastnn.cuda.gemm.tiling import STRIP, Layout, Tile, Work, locate, placer
from fastnn.cuda.gemm.warpgroups import CONSUMERS, advanced, ring_for
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    instruction,
    int32,
    shared_memory,
    tabulated,
    unroll,
)

_PLANES = 3
_GROUP = 128  # threads that move one step
_NO_RUN = (np.float32(0),) * 4

_load_run, _store_run = ptx.loader(np.float32, 4), ptx.storer(np.int32, 2, "shared")
# `wgmma` reads shared memory by another way than ordinary stores write it.
_publish_stores = instruction("fence.proxy.async.shared::cta;")


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    chosen = product_kernel(tile, Layout(not a.transposed, b.transposed), epilogue)
    device.launch(chosen, warpgroups.blocks_for(device, work), a.stored, b.stored, work, out)


@functools.cache
def product_kernel(tile: Tile, layout: Layout, epilogue: Epilogue) -> Kernel:
    ring = ring_for(tile, _PLANES)
    open_ring, produce = warpgroups.opener(ring, _GROUP // 32), _producer(tile, layout)
    consume = warpgroups.consumer(tile, _PLANES, layout, epilogue)
    Arguments: Any = epilogue.Arguments

    @kernel(32 * CONSUMERS + 2 * _GROUP, blocks=1, shared=ring.end, overlaps=True)
    def product_splitting(a: Stored, b: Stored, work: Work, arguments: Arguments) -> None:
        warp = open_ring()
        if warp < CONSUMERS:
            consume(work, arguments, warp)
        else:
            produce(a, b, work, warp >> 2 & 1)

    return product_splitting


def _producer(tile: Tile, layout: Layout) -> DeviceFunction:
    """`produce(a, b, work, wait)` moves every second step of the block's units, after `wait`."""
    columns, depth, rows = tile
    stages, stage_bytes, _, full, empty, _ = ring_for(tile, _PLANES)
    read_a, put_a = _mover(tile, rows, layout.a_along_k)
    read_b, put_b = _mover(tile, columns, layout.b_along_k)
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
                    left = read_a(a, row_tile * rows, work.m, k, end)
                    right = read_b(b, column_tile * columns, work.n, k, end)
                    ptx.mbarrier_wait(shared_memory() + empty + 8 * stage, phase)
                    put_a(shared_memory() + stage * stage_bytes, left)
                    put_b(shared_memory() + stage * stage_bytes + b_offset, right)
                    _publish_stores()
                    cuda.syncwarp()
                    if cuda.threadIdx.x & 31 == 0:
                        ptx.mbarrier_arrive(shared_memory() + full + 8 * stage)
                stage, phase = advanced(stage, phase, stages)
                k, wait = ptx.opaque(k + depth), wait ^ 1
            unit = int32(unit + cuda.gridDim.x)

    return produce


def _mover(tile: Tile, width: int, along_k: bool) -> tuple[DeviceFunction, DeviceFunction]:
    """`read(stored, first, extent, k, end)` gives a thread's share of one operand for one step.

    It comes in runs of four, with zeros past the ends. `put(target, runs)` stores its planes.
    """
    place, split, plane_bytes = placer(tile, along_k), splitter(4), tile.plane_bytes
    read_ragged, per_row = ragged_reader(np.float32, 4), (tile.depth if along_k else width) // 4
    turns, turn_rows = width * tile.depth // 4 // _GROUP, _GROUP // per_row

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

    @device_function
    def read(stored: Stored, first: int, extent: int, k: int, end: int) -> Any:
        y, x = corner()
        row, column = (first + y, k + x) if along_k else (k + y, first + x)
        rows, columns = (extent, end) if along_k else (end, extent)
        below, left = int32(rows - row), int32(columns - column)
        address = stored.address + row * stored.pitch + 4 * column
        if (left <= 0) | ((left >= 4) & ((address | stored.pitch) & 15 == 0)):
            return whole_runs((address, stored.pitch, below if left > 0 else int32(0)))
        return ragged_runs((address, stored.pitch, below, left))

    @device_function
    def put(target: int, runs: Any) -> None:
        y, x = corner()
        for turn in unroll(turns):
            row, planes = y + turn * turn_rows, split(runs[turn])
            address = target + (place(row, x) if along_k else place(x, row))
            for plane in unroll(_PLANES):
                _store_run(address + plane * plane_bytes, planes[plane])

    return read, put
