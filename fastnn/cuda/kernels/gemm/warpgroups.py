"""What Hopper's products share: a ring of stages in shared memory, which `wgmma` empties.

Each block stays resident and takes unit after unit. Its first two warpgroups are the consumers, of
half a tile each. The warps after them fill the ring, and run ahead into the next unit.
"""

from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import (
    DeviceFunction,
    cuda,
    instruction,
    int32,
    shared_memory,
    unroll,
)
from fastnn.cuda.kernels.gemm.epilogues import (
    PATCH_BYTES,
    PATCH_COLUMNS,
    PATCH_ROWS,
    PATCH_VALUES,
    Epilogue,
    patch_finisher,
)
from fastnn.cuda.kernels.gemm.tiling import SPLIT_PRODUCTS, STRIP, Orientation, Tile, Work, locate
from fastnn.cuda.runtime.device import Device

CONSUMERS = 8  # warps
_RING_BYTES = 192 * 1024

_wgmma_fence = instruction("wgmma.fence.sync.aligned;")
_wgmma_commit = instruction("wgmma.commit_group.sync.aligned;")
_wgmma_wait_previous = instruction("wgmma.wait_group.sync.aligned 1;")


class Ring(NamedTuple):
    """The plan of shared memory. The stages come first; the last four fields are offsets."""

    stages: int
    stage_bytes: int
    staging: int  # a patch for each consumer warp
    full: int  # an mbarrier for each stage, which its producers complete
    empty: int  # and one at which each consumer warp arrives
    end: int


def ring_for(tile: Tile, planes: int, most: int = 8) -> Ring:
    stage_bytes = planes * tile.plane_bytes
    stages = min(_RING_BYTES // stage_bytes, most)
    staging = stages * stage_bytes
    full = staging + CONSUMERS * PATCH_BYTES
    return Ring(stages, stage_bytes, staging, full, full + 8 * stages, full + 16 * stages)


def register_movers(consumers: int, producers: int) -> tuple[DeviceFunction, DeviceFunction]:
    """What each kind of warpgroup calls to get this many registers a thread, from equal shares."""
    take = instruction(f"setmaxnreg.inc.sync.aligned.u32 {consumers};")
    return take, instruction(f"setmaxnreg.dec.sync.aligned.u32 {producers};")


def blocks_for(device: Device, work: Work) -> int:
    """The fewest that finish as soon as one for each multiprocessor would."""
    turns = -(-work.units // device.processors)
    return -(-work.units // turns)


def sums_in(tile: Tile) -> int:
    """The values of a tile that each consumer thread holds."""
    return tile.rows * tile.columns // (32 * CONSUMERS)


def _second_group(tile: Tile) -> tuple[int, int]:
    """How many strips down and across the second warpgroup's half starts."""
    return (0, 1) if tile.rows == STRIP else (1, 0)


@device_function
def advanced(stage: int, phase: int, stages: int) -> tuple[int, int]:
    wraps = stage == stages - 1
    return int32(0 if wraps else stage + 1), int32(phase ^ 1 if wraps else phase)


def opener(ring: Ring, arrivals: int) -> DeviceFunction:
    """`open_ring()` starts a kernel whose stages take `arrivals` to fill, and gives the warp."""
    stages, _, _, full, empty, _ = ring

    @device_function
    def open_ring() -> int:
        # The shuffle tells the assembler that the whole warp agrees.
        warp = int32(cuda.shfl_sync(-1, int32(cuda.threadIdx.x >> 5), 0))
        if cuda.threadIdx.x == 0:
            for stage in unroll(stages):
                ptx.mbarrier_init(shared_memory() + full + 8 * stage, arrivals)
                ptx.mbarrier_init(shared_memory() + empty + 8 * stage, CONSUMERS)
            ptx.mbarrier_init_fence()
        cuda.syncthreads()
        ptx.await_predecessor()
        return warp

    return open_ring


def consumer(
    ring: Ring, tile: Tile, planes: int, orientation: Orientation, epilogue: Epilogue
) -> DeviceFunction:
    """`consume(work, arguments, warp)` sums the block's units and hands them to the epilogue."""
    (columns, depth, rows), (down, across), count = tile, _second_group(tile), sums_in(tile)
    accumulate, patches = _accumulator(ring, tile, planes, orientation), count // PATCH_VALUES
    finish, prefetch = patch_finisher(epilogue, patches, downward=False), epilogue.prefetch
    staging = ring.staging

    @device_function
    def consume(work: Work, arguments: Any, warp: int) -> None:
        sums, group = cuda.local.array(count, np.float32), warp >> 2
        patch = shared_memory() + staging + warp * PATCH_BYTES
        top, left = PATCH_ROWS * (warp if down else warp & 3), group * across * STRIP
        unit, stage, phase = int32(cuda.blockIdx.x), int32(0), int32(0)
        while unit < work.units:
            row_tile, column_tile, part = locate(work, unit)
            steps = int32((min(work.span, work.k - part * work.span) + depth - 1) // depth)
            row, end = part * work.m + row_tile * rows + top, (part + 1) * work.m
            column, lane = column_tile * columns + left, cuda.threadIdx.x & 31
            for i in unroll(patches // 2):
                ahead = column + PATCH_COLUMNS * (2 * i + (lane >> 4))
                if (row + (lane & 15) < end) & (ahead < work.n):
                    prefetch(arguments, row + (lane & 15), ahead)
            stage, phase = accumulate(sums, group, steps, stage, phase)
            finish(arguments, sums, patch, (row, column), (end, work.emitted))
            unit = int32(unit + cuda.gridDim.x)

    return consume


def _descriptor(tile: Tile, along_k: bool) -> tuple[int, int]:
    """A `wgmma` operand's descriptor less its address, and what 16 further along K adds to it."""
    row_bytes = 2 * (tile.depth if along_k else STRIP)
    swizzle = {128: 1, 64: 2}[row_bytes]
    between_strips, between_eight_rows = tile.strip_bytes >> 4, 8 * row_bytes >> 4
    fields = between_strips << 16 | between_eight_rows << 32 | swizzle << 62
    return int(np.uint64(fields).astype(np.int64)), (32 if along_k else 16 * row_bytes) >> 4


def _multiplier(tile: Tile, planes: int, orientation: Orientation) -> DeviceFunction:
    """`multiply(sums, stage, group, adds)` starts a stage's products, onto `sums` if it `adds`."""
    count, stage_bytes = sums_in(tile), planes * tile.plane_bytes
    wgmma = instruction(
        f"{{ .reg .pred adds; setp.ne.b32 adds, ${count + 2}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.bf16.bf16 "
        f"{ptx.registers(0, count)}, ${count}, ${count + 1}, adds, 1, 1, "
        f"{int(not orientation.a_along_k)}, {int(not orientation.b_along_k)}; }}",
        operands="llr",
        accumulators=count,
    )
    (a_fields, a_step), (b_fields, b_step) = (_descriptor(tile, along_k) for along_k in orientation)
    strip, plane = tile.strip_bytes >> 4, tile.plane_bytes >> 4  # descriptors count in 16 bytes
    pairs = SPLIT_PRODUCTS if planes == 3 else ((0, 0),)
    products, substeps = len(pairs), tile.depth // 16
    (down, across), a_strips = _second_group(tile), tile.rows // STRIP

    @device_function
    def multiply(sums: Any, stage: int, group: int, adds: int) -> None:
        first = (shared_memory() + stage * stage_bytes) >> 4
        a, b = first + group * down * strip, first + (a_strips + group * across) * strip
        _wgmma_fence()
        for p in unroll(products):
            for i in unroll(substeps):
                a_part = a_fields | (a + pairs[p][0] * plane + i * a_step) & 0x3FFF
                b_part = b_fields | (b + pairs[p][1] * plane + i * b_step) & 0x3FFF
                wgmma(sums, 0, a_part, b_part, 1 if p + i else adds)
        _wgmma_commit()

    return multiply


def _accumulator(ring: Ring, tile: Tile, planes: int, orientation: Orientation) -> DeviceFunction:
    """`accumulate(sums, group, steps, stage, phase)` sums a unit; gives the next stage and phase.

    The loops test at the bottom, on a counter that the compiler cannot follow. If it unrolls one
    or finds a way around it, it copies the accumulators, and the assembler serialises every wgmma.
    """
    count = sums_in(tile)
    stages, _, _, full, empty, _ = ring
    multiply = _multiplier(tile, planes, orientation)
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
            stage, phase = advanced(stage, phase, stages)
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
            stage, phase = advanced(stage, phase, stages)
            step = ptx.opaque(step + 1)
            if step >= steps:
                break
        return stage, phase

    return device_function(rounded if planes == 1 else split)
