"""The product of bfloat16 planes on Hopper: one thread has TMA fill the ring for `wgmma`."""

import functools
from typing import Any

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel
from fastnn.compiler.cuda.toolchain import (
    DeviceFunction,
    TensorMap,
    cuda,
    instruction,
    int32,
    shared_memory,
    unroll,
)
from fastnn.cuda.kernels.gemm import warpgroups
from fastnn.cuda.kernels.gemm.epilogues import Epilogue
from fastnn.cuda.kernels.gemm.operands import Operand, Stored
from fastnn.cuda.kernels.gemm.tiling import ROWS, STRIP, Orientation, Tile, Work, locate
from fastnn.cuda.kernels.gemm.warpgroups import CONSUMERS, Ring, advanced, ring_for
from fastnn.cuda.runtime.device import Device

_copy_box = instruction(
    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
    "[$0], [$1, {$2, $3, $4}], [$5];",
    operands="rlrrrr",
)
_prefetch_map = instruction("prefetch.tensormap [$0];", "", "l")
_elect = instruction("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }", "r")
_borrowing = warpgroups.register_movers(240, 24)  # from 168, for three warpgroups
_nothing = device_function(lambda: None)


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    planes, orientation = a.form.planes, Orientation(not a.transposed, b.transposed)
    a_map = _tensor_map(device, a.stored, work.m, work.k, planes, orientation.a_along_k, tile.depth)
    b_map = _tensor_map(device, b.stored, work.n, work.k, planes, orientation.b_along_k, tile.depth)
    blocks = warpgroups.blocks_for(device, work)
    device.launch(
        product_kernel(tile, planes, orientation, epilogue), blocks, a_map, b_map, work, out
    )


@functools.lru_cache(1024)
def _tensor_map(
    device: Device, stored: Stored, across: int, k: int, planes: int, along_k: bool, depth: int
) -> bytes:
    """Describes an operand by boxes of one strip, one step and one plane."""
    shape, box = ((k, across), (depth, STRIP)) if along_k else ((across, k), (STRIP, depth))
    strides = (stored.pitch, stored.plane if planes > 1 else stored.pitch)
    with device:
        return device.driver.tensor_map(stored.address, (*shape, planes), strides, (*box, 1))


@functools.cache
def product_kernel(tile: Tile, planes: int, orientation: Orientation, epilogue: Epilogue) -> Kernel:
    ring = ring_for(tile, planes)
    open_ring, produce = warpgroups.opener(ring, 1), _producer(ring, tile, planes, orientation)
    consume = warpgroups.consumer(ring, tile, planes, orientation, epilogue)
    Arguments: Any = epilogue.Arguments
    # A tile with fewer sums leaves registers for other kernels to start beside it.
    borrows = warpgroups.sums_in(tile) * (1 if planes == 1 else 2) >= 128
    gain, shed = _borrowing if borrows else (_nothing, _nothing)
    threads = 32 * (CONSUMERS + (4 if borrows else 1))

    @kernel(threads, blocks=1, shared=ring.end, overlaps=True, quick_division=True)
    def product_wgmma(a: TensorMap, b: TensorMap, work: Work, arguments: Arguments) -> None:
        if cuda.threadIdx.x == 0:
            _prefetch_map(a)
            _prefetch_map(b)
        warp = open_ring()
        if warp < CONSUMERS:
            gain()
            consume(work, arguments, warp)
        else:
            shed()
            if warp == CONSUMERS and _elect():
                produce(a, b, work)

    return product_wgmma


def _producer(ring: Ring, tile: Tile, planes: int, orientation: Orientation) -> DeviceFunction:
    """`produce(a, b, work)` copies the steps of all the block's units. TMA pads with zeros."""
    (columns, depth, _), (a_along_k, b_along_k) = tile, orientation
    stages, stage_bytes, _, full, empty, _ = ring
    strip_bytes, plane_bytes = tile.strip_bytes, tile.plane_bytes
    a_strips, b_strips = ROWS // STRIP, columns // STRIP

    @device_function
    def copy_step(a: int, b: int, stage: int, row: int, column: int, k: int) -> None:
        landed = shared_memory() + full + 8 * stage
        ptx.mbarrier_expect(landed, stage_bytes)
        for plane in unroll(planes):
            first = shared_memory() + stage * stage_bytes + plane * plane_bytes
            for i in unroll(a_strips):
                x, y = (k, row + STRIP * i) if a_along_k else (row + STRIP * i, k)
                _copy_box(first + i * strip_bytes, a, x, y, plane, landed)
            for i in unroll(b_strips):
                x, y = (k, column + STRIP * i) if b_along_k else (column + STRIP * i, k)
                _copy_box(first + (a_strips + i) * strip_bytes, b, x, y, plane, landed)

    @device_function
    def produce(a: int, b: int, work: Work) -> None:
        # In phase 1, the first wait for each stage is over at once.
        unit, stage, phase = int32(cuda.blockIdx.x), int32(0), int32(1)
        while unit < work.units:
            row_tile, column_tile, part = locate(work, unit)
            k, end = int32(part * work.span), int32(min((part + 1) * work.span, work.k))
            while k < end:
                ptx.mbarrier_wait(shared_memory() + empty + 8 * stage, phase)
                copy_step(a, b, stage, row_tile * ROWS, column_tile * columns, k)
                stage, phase = advanced(stage, phase, stages)
                k = ptx.opaque(k + depth)
            unit = int32(unit + cuda.gridDim.x)

    return produce
