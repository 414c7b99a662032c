"""The product on Hopper: TMA fills a ring of stages in shared memory, and `wgmma` empties it.

Each block stays resident and takes unit after unit. One warp is the producer, which runs ahead
into the next unit while the two consumer warpgroups, of 64 rows each, finish the last.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import ptx
from fastnn.cuda.device import Device
from fastnn.cuda.gemm.epilogues import (
    PATCH_BYTES,
    PATCH_COLUMNS,
    PATCH_ROWS,
    PATCH_VALUES,
    Epilogue,
    patch_finisher,
)
from fastnn.cuda.gemm.operands import Operand, Stored
from fastnn.cuda.gemm.tiling import ROWS, SPLIT_PRODUCTS, STRIP, Layout, Tile, Work, locate
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.ptx import int32
from fastnn.cuda.toolchain import (
    DeviceFunction,
    TensorMap,
    cuda,
    device_function,
    instruction,
    shared_memory,
    unroll,
)

_CONSUMERS = 8  # warps
_RING_BYTES, _MOST_STAGES = 192 * 1024, 8

_copy_box = instruction(
    "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
    "[$0], [$1, {$2, $3, $4}], [$5];",
    operands="rlrrrr",
)
_prefetch_map = instruction("prefetch.tensormap [$0];", "", "l")
_elect = instruction("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }", "r")
# Three warpgroups start with 168 registers a thread, and the producer's gives most to the others.
_shed_registers = instruction("setmaxnreg.dec.sync.aligned.u32 40;")
_gain_registers = instruction("setmaxnreg.inc.sync.aligned.u32 232;")
_nothing = device_function(lambda: None)
_wgmma_fence = instruction("wgmma.fence.sync.aligned;")
_wgmma_commit = instruction("wgmma.commit_group.sync.aligned;")
_wgmma_wait_previous = instruction("wgmma.wait_group.sync.aligned 1;")


class _Ring(NamedTuple):
    """The plan of shared memory. The stages come first; the last four fields are offsets."""

    stages: int
    stage_bytes: int
    staging: int  # a patch for each consumer warp
    full: int  # an mbarrier for each stage, which TMA completes
    empty: int  # and one at which each consumer warp arrives
    end: int


def _ring(tile: Tile, planes: int) -> _Ring:
    stage_bytes = planes * tile.plane_bytes
    stages = min(_RING_BYTES // stage_bytes, _MOST_STAGES)
    staging = stages * stage_bytes
    full = staging + _CONSUMERS * PATCH_BYTES
    return _Ring(stages, stage_bytes, staging, full, full + 8 * stages, full + 16 * stages)


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    planes, layout = a.form.planes, Layout(not a.transposed, b.transposed)
    a_map = _tensor_map(device, a.stored, work.m, work.k, planes, layout.a_along_k, tile.depth)
    b_map = _tensor_map(device, b.stored, work.n, work.k, planes, layout.b_along_k, tile.depth)
    turns = -(-work.units // device.processors)
    blocks = -(-work.units // turns)  # more would finish no sooner
    device.launch(product_kernel(tile, planes, layout, epilogue), blocks, a_map, b_map, work, out)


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
def product_kernel(tile: Tile, planes: int, layout: Layout, epilogue: Epilogue) -> Kernel:
    columns, depth, _ = tile
    stages, _, staging, full, empty, end = _ring(tile, planes)
    produce, accumulate = _producer(tile, planes, layout), _accumulator(tile, planes, layout)
    count, patches = columns // 2, columns // PATCH_COLUMNS
    finish = patch_finisher(epilogue)
    Arguments: Any = epilogue.Arguments
    # A tile with fewer sums leaves registers for other kernels to start beside it.
    borrows = count * (1 if planes == 1 else 2) >= 128
    gain, shed = (_gain_registers, _shed_registers) if borrows else (_nothing, _nothing)

    @device_function
    def consume(work: Work, arguments: Any, warp: int) -> None:
        sums = cuda.local.array(count, np.float32)
        patch = shared_memory() + staging + warp * PATCH_BYTES
        unit, stage, phase = int32(cuda.blockIdx.x), int32(0), int32(0)
        while unit < work.units:
            row_tile, column_tile, part = locate(work, unit)
            steps = int32((min(work.span, work.k - part * work.span) + depth - 1) // depth)
            stage, phase = accumulate(sums, warp >> 2, steps, stage, phase)
            row, rows = part * work.m + row_tile * ROWS + PATCH_ROWS * warp, (part + 1) * work.m
            for i in unroll(patches):
                column = column_tile * columns + i * PATCH_COLUMNS
                if (row < rows) & (column < work.n):
                    first = i * PATCH_VALUES
                    finish(arguments, sums, first, patch, (row, column), (rows, work.n))
            unit = int32(unit + cuda.gridDim.x)

    @kernel(
        32 * (_CONSUMERS + (4 if borrows else 1)),
        blocks=1,
        shared=end,
        overlaps=True,
        quick_division=True,
    )
    def product_wgmma(a: TensorMap, b: TensorMap, work: Work, arguments: Arguments) -> None:
        # The shuffle tells the assembler that the whole warp agrees.
        warp = int32(cuda.shfl_sync(-1, int32(cuda.threadIdx.x >> 5), 0))
        if cuda.threadIdx.x == 0:
            _prefetch_map(a)
            _prefetch_map(b)
            for stage in unroll(stages):
                ptx.mbarrier_init(shared_memory() + full + 8 * stage, 1)
                ptx.mbarrier_init(shared_memory() + empty + 8 * stage, _CONSUMERS)
            ptx.mbarrier_init_fence()
        cuda.syncthreads()
        ptx.await_predecessor()
        if warp < _CONSUMERS:
            gain()
            consume(work, arguments, warp)
        else:
            shed()
            if warp == _CONSUMERS and _elect():
                produce(a, b, work)

    return product_wgmma


@device_function
def _advanced(stage: int, phase: int, stages: int) -> tuple[int, int]:
    wraps = stage == stages - 1
    return int32(0 if wraps else stage + 1), int32(phase ^ 1 if wraps else phase)


def _producer(tile: Tile, planes: int, layout: Layout) -> DeviceFunction:
    """`produce(a, b, work)` copies the steps of all the block's units. TMA pads with zeros."""
    (columns, depth, _), (a_along_k, b_along_k) = tile, layout
    stages, stage_bytes, _, full, empty, _ = _ring(tile, planes)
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
                stage, phase = _advanced(stage, phase, stages)
                k = ptx.opaque(k + depth)
            unit = int32(unit + cuda.gridDim.x)

    return produce


def _descriptor(tile: Tile, along_k: bool) -> tuple[int, int]:
    """A `wgmma` operand's descriptor less its address, and what 16 further along K adds to it."""
    row_bytes = 2 * (tile.depth if along_k else STRIP)
    swizzle = {128: 1, 64: 2}[row_bytes]
    between_strips, between_eight_rows = tile.strip_bytes >> 4, 8 * row_bytes >> 4
    fields = between_strips << 16 | between_eight_rows << 32 | swizzle << 62
    return int(np.uint64(fields).astype(np.int64)), (32 if along_k else 16 * row_bytes) >> 4


def _multiplier(tile: Tile, planes: int, layout: Layout) -> DeviceFunction:
    """`multiply(sums, stage, group, adds)` starts a stage's products, onto `sums` if it `adds`."""
    count, stage_bytes = tile.columns // 2, planes * tile.plane_bytes
    wgmma = instruction(
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{tile.columns}k16.f32.bf16.bf16 "
        f"{ptx.registers(0, count)}, ${count}, ${count + 1}, adds, 1, 1, "
        f"{int(not layout.a_along_k)}, {int(not layout.b_along_k)}; }}",
        operands="llr",
        accumulators=count,
    )
    (a_fields, a_step), (b_fields, b_step) = (_descriptor(tile, along_k) for along_k in layout)
    strip, plane = tile.strip_bytes >> 4, tile.plane_bytes >> 4  # descriptors count in 16 bytes
    pairs = SPLIT_PRODUCTS if planes == 3 else ((0, 0),)
    products, substeps = len(pairs), tile.depth // 16

    @device_function
    def multiply(sums: Any, stage: int, group: int, adds: int) -> None:
        first = (shared_memory() + stage * stage_bytes) >> 4
        a, b = first + group * strip, first + ROWS // STRIP * strip
        _wgmma_fence()
        for p in unroll(products):
            for i in unroll(substeps):
                a_part = a_fields | (a + pairs[p][0] * plane + i * a_step) & 0x3FFF
                b_part = b_fields | (b + pairs[p][1] * plane + i * b_step) & 0x3FFF
                wgmma(sums, 0, a_part, b_part, 1 if p + i else adds)
        _wgmma_commit()

    return multiply


def _accumulator(tile: Tile, planes: int, layout: Layout) -> DeviceFunction:
    """`accumulate(sums, group, steps, stage, phase)` sums a unit; gives the next stage and phase.

    The loops test at the bottom, on a counter that the compiler cannot follow. If it unrolls one
    or finds a way around it, it copies the accumulators, and the assembler serialises every wgmma.
    """
    count = tile.columns // 2
    stages, _, _, full, empty, _ = _ring(tile, planes)
    multiply = _multiplier(tile, planes, layout)
    await_products = instruction("wgmma.wait_group.sync.aligned 0;", accumulators=count)

    @device_function
    def release(stage: int) -> None:
        if cuda.threadIdx.x & 31 == 0:
            ptx.mbarrier_arrive(shared_memory() + empty + 8 * stage)

    def rounded(sums: Any, group: int, steps: int, stage: int, phase: int) -> tuple[int, int]:
        step, previous = int32(0), stage
        while True:
            ptx.mbarrier_wait(shared_memory() + full + 8 * stage, phase)
            multiply(sums, stage, group, step)
            _wgmma_wait_previous()
            if step:
                release(previous)
            previous = stage
            stage, phase = _advanced(stage, phase, stages)
            step = ptx.opaque(step + 1)
            if step >= steps:
                break
        await_products(sums, 0)
        release(previous)
        return stage, phase

    def split(sums: Any, group: int, steps: int, stage: int, phase: int) -> tuple[int, int]:
        # Tensor cores round toward zero, so they sum only one step, and ordinary adds do the rest.
        # While one warpgroup adds, the other has the tensor cores.
        partial = cuda.local.array(count, np.float32)
        for i in unroll(count):
            sums[i] = 0
        step = int32(0)
        while True:
            ptx.mbarrier_wait(shared_memory() + full + 8 * stage, phase)
            multiply(partial, stage, group, 0)
            await_products(partial, 0)
            release(stage)
            for i in unroll(count):
                sums[i] += partial[i]
            stage, phase = _advanced(stage, phase, stages)
            step = ptx.opaque(step + 1)
            if step >= steps:
                break
        return stage, phase

    return device_function(rounded if planes == 1 else split)
