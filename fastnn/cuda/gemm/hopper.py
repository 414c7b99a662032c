"""The product on Hopper: TMA fills a ring of stages in shared memory, and `wgmma` empties it.

Each block stays resident and takes unit after unit. One thread is the producer, and runs ahead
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

_WARPS = 8
_RING_BYTES, _MOST_STAGES = 192 * 1024, 8
_REGISTERS = 192  # leaves a quarter of them for a block of a memory-bound kernel to run alongside
DEDICATED = False

_TMA = "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
_copy = instruction(f"{_TMA} [$0], [$1, {{$2, $3, $4}}], [$5];", "", "rlrrrr")
_copy_to_all = instruction(
    f"{_TMA}.multicast::cluster [$0], [$1, {{$2, $3, $4}}], [$5], $6;", "", "rlrrrrh"
)
_elect = instruction("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }", "r")
_meet_cluster = instruction("barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
_prefetch_map = instruction("prefetch.tensormap [$0];", "", "l")
_arrive_at_peer = instruction("mbarrier.arrive.shared::cluster.b64 _, [$0];", "", "r")
_wgmma_fence = instruction("wgmma.fence.sync.aligned;")
_wgmma_commit = instruction("wgmma.commit_group.sync.aligned;")
_wgmma_wait_previous = instruction("wgmma.wait_group.sync.aligned 1;")
STAGGER = True


class _Ring(NamedTuple):
    """Offsets in shared memory. The stages come first."""

    stages: int
    stage_bytes: int
    staging: int  # a patch for each consumer warp
    full: int  # an mbarrier for each stage, which TMA completes
    empty: int  # and one at which every consumer warp of the cluster arrives
    end: int


def _ring(tile: Tile, planes: int) -> _Ring:
    stage_bytes = planes * tile.plane_bytes
    stages = min(_RING_BYTES // stage_bytes, _MOST_STAGES)
    full = stages * stage_bytes + _WARPS * PATCH_BYTES
    return _Ring(
        stages, stage_bytes, stages * stage_bytes, full, full + 8 * stages, full + 16 * stages
    )


class _Feed(NamedTuple):
    """The next step to copy, and where it goes. All are int32."""

    unit: int
    row: int
    column: int
    k: int
    end: int
    stage: int
    phase: int


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    planes, layout = a.form.planes, Layout(not a.transposed, b.transposed)
    a_map = _tensor_map(device, a.stored, work.m, work.k, planes, layout.a_along_k, tile.depth)
    b_map = _tensor_map(device, b.stored, work.n, work.k, planes, layout.b_along_k, tile.depth)
    blocks = min(work.units, max(device.processors // tile.cluster, 1)) * tile.cluster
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


@device_function
def _advanced(stage: int, phase: int, stages: int) -> tuple[int, int]:
    wraps = stage == stages - 1
    return int32(0 if wraps else stage + 1), int32(phase ^ 1 if wraps else phase)


@functools.cache
def product_kernel(tile: Tile, planes: int, layout: Layout, epilogue: Epilogue) -> Kernel:
    columns, depth, cluster = tile
    stages, _, staging, full, empty, end = _ring(tile, planes)
    start, refill = _feeder(tile, planes, layout)
    dedicated = DEDICATED
    accumulate = _accumulator(tile, planes, layout, refill)
    count, patches = columns // 2, columns // PATCH_COLUMNS
    finish = patch_finisher(epilogue)
    Arguments: Any = epilogue.Arguments

    @device_function
    def set_up(a: int, b: int) -> None:
        if cuda.threadIdx.x == 0:
            _prefetch_map(a)
            _prefetch_map(b)
            for stage in unroll(stages):
                ptx.mbarrier_init(shared_memory() + full + 8 * stage, 1)
                ptx.mbarrier_init(shared_memory() + empty + 8 * stage, _WARPS * cluster)
            ptx.mbarrier_init_fence()
        if cluster > 1:
            _meet_cluster()
        else:
            cuda.syncthreads()

    @kernel(
        32 * _WARPS + 32 * dedicated,
        registers=168 if dedicated else _REGISTERS,
        shared=end,
        cluster=cluster,
        overlaps=True,
    )
    def product_wgmma(a: TensorMap, b: TensorMap, work: Work, arguments: Arguments) -> None:
        # The shuffle tells the assembler that the whole warp agrees.
        warp = int32(cuda.shfl_sync(-1, int32(cuda.threadIdx.x >> 5), 0))
        unit, rank = int32(cuda.blockIdx.x // cluster), cuda.blockIdx.x % cluster
        # In phase 1, the wait for a free stage is over at once.
        feed = start(work, unit, int32(0), int32(1))
        set_up(a, b)
        ptx.await_predecessor()
        if dedicated:
            if warp == _WARPS:
                while feed.unit < work.units:
                    feed = refill(a, b, work, feed)
                unit = int32(work.units)
        elif warp == 0:
            ahead = int32(1)
            while ahead < stages:
                feed, ahead = refill(a, b, work, feed), ptx.opaque(ahead + 1)

        sums, stage, phase = cuda.local.array(count, np.float32), int32(0), int32(0)
        while unit < work.units:
            row_tile, column_tile, part = locate(work, unit)
            steps = int32((min(work.span, work.k - part * work.span) + depth - 1) // depth)
            stage, phase, feed = accumulate(sums, warp, steps, stage, phase, (a, b, work), feed)
            row = part * work.m + (row_tile * cluster + rank) * ROWS + 16 * warp
            rows, mine = (part + 1) * work.m, shared_memory() + staging + warp * PATCH_BYTES
            for i in unroll(patches):
                column = column_tile * columns + i * PATCH_COLUMNS
                if (row < rows) & (column < work.n):
                    finish(arguments, sums, i * PATCH_VALUES, mine, (row, column), (rows, work.n))
            unit = int32(unit + cuda.gridDim.x // cluster)
        if cluster > 1:
            _meet_cluster()  # a block must outlive its peers' last arrivals at its barriers

    return product_wgmma


def _feeder(tile: Tile, planes: int, layout: Layout) -> tuple[DeviceFunction, DeviceFunction]:
    """`start` gives a unit's first `_Feed`. `refill` copies one, padded with zeros; gives the next."""
    (columns, depth, cluster), (a_along_k, b_along_k) = tile, layout
    stages, stage_bytes, _, full, empty, _ = _ring(tile, planes)
    strip_bytes, plane_bytes = tile.strip_bytes, tile.plane_bytes
    a_strips, b_strips = ROWS // STRIP, columns // STRIP // cluster  # that this block copies

    @device_function
    def copy_step(a: int, b: int, stage: int, rank: int, row: int, column: int, k: int) -> None:
        landed = shared_memory() + full + 8 * stage
        ptx.mbarrier_expect(landed, stage_bytes)
        for plane in unroll(planes):
            first = shared_memory() + stage * stage_bytes + plane * plane_bytes
            for i in unroll(a_strips):
                x, y = (k, row + STRIP * i) if a_along_k else (row + STRIP * i, k)
                _copy(first + i * strip_bytes, a, x, y, plane, landed)
            for i in unroll(b_strips):
                j = rank * b_strips + i
                x, y = (k, column + STRIP * j) if b_along_k else (column + STRIP * j, k)
                target = first + (a_strips + j) * strip_bytes
                if cluster > 1:
                    _copy_to_all(target, b, x, y, plane, landed, (1 << cluster) - 1)
                else:
                    _copy(target, b, x, y, plane, landed)

    @device_function
    def start(work: Work, unit: int, stage: int, phase: int) -> _Feed:
        row_tile, column_tile, part = locate(work, unit)
        row = int32((row_tile * cluster + cuda.blockIdx.x % cluster) * ROWS)
        k, end = int32(part * work.span), int32(min((part + 1) * work.span, work.k))
        return _Feed(unit, row, int32(column_tile * columns), k, end, stage, phase)

    @device_function
    def refill(a: int, b: int, work: Work, feed: _Feed) -> _Feed:
        unit, row, column, k, end, stage, phase = feed
        if unit >= work.units:
            return feed
        ptx.mbarrier_wait(shared_memory() + empty + 8 * stage, phase)
        if _elect():
            copy_step(a, b, stage, cuda.blockIdx.x % cluster, row, column, k)
        stage, phase = _advanced(stage, phase, stages)
        if k + depth < end:
            return _Feed(unit, row, column, ptx.opaque(k + depth), end, stage, phase)
        return start(work, int32(unit + cuda.gridDim.x // cluster), stage, phase)

    return start, refill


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
        first = ((shared_memory() & 0x3FFFF) + stage * stage_bytes) >> 4  # less the block's rank
        a, b = first + group * strip, first + ROWS // STRIP * strip
        _wgmma_fence()
        for p in unroll(products):
            for i in unroll(substeps):
                a_part = a_fields | ptx.uint32(a + pairs[p][0] * plane + i * a_step) & 0xFFFF
                b_part = b_fields | ptx.uint32(b + pairs[p][1] * plane + i * b_step) & 0xFFFF
                wgmma(sums, 0, a_part, b_part, 1 if p + i else adds)
        _wgmma_commit()

    return multiply


def _accumulator(tile: Tile, planes: int, layout: Layout, refill: DeviceFunction) -> DeviceFunction:
    """`accumulate(sums, stage, phase, steps, group)` sums a unit; gives the next stage and phase.

    The loops test at the bottom, on a counter that the compiler cannot follow. If it unrolls one
    or finds a way around it, it copies the accumulators, and the assembler serialises every wgmma.
    """
    count, cluster = tile.columns // 2, tile.cluster
    stages, _, _, full, empty, _ = _ring(tile, planes)
    multiply = _multiplier(tile, planes, layout)
    await_products = instruction("wgmma.wait_group.sync.aligned 0;", accumulators=count)
    stagger, inline = STAGGER, not DEDICATED

    @device_function
    def release(stage: int) -> None:
        lane, barrier = cuda.threadIdx.x & 31, shared_memory() + empty + 8 * stage
        if lane < cluster:
            if cluster > 1:
                _arrive_at_peer(ptx.peer_address(barrier, lane))
            else:
                ptx.mbarrier_arrive(barrier)

    def rounded(
        sums: Any, warp: int, steps: int, stage: int, phase: int, source: Any, feed: _Feed
    ) -> tuple[int, int, _Feed]:
        group = warp >> 2
        step, previous = int32(0), stage
        while True:
            ptx.mbarrier_wait(shared_memory() + full + 8 * stage, phase)
            multiply(sums, stage, group, step)
            _wgmma_wait_previous()
            if step:
                release(previous)
            if inline:
                if warp == 0:
                    feed = refill(source[0], source[1], source[2], feed)
            previous = stage
            stage, phase = _advanced(stage, phase, stages)
            step = ptx.opaque(step + 1)
            if step >= steps:
                break
        await_products(sums, 0)
        release(previous)
        return stage, phase, feed

    def split(
        sums: Any, warp: int, steps: int, stage: int, phase: int, source: Any, feed: _Feed
    ) -> tuple[int, int, _Feed]:
        group = warp >> 2
        # Tensor cores round toward zero, so they sum only one step, and ordinary adds the rest.
        partial = cuda.local.array(count, np.float32)
        for i in unroll(count):
            sums[i] = 0
        step = int32(0)
        while True:
            ptx.mbarrier_wait(shared_memory() + full + 8 * stage, phase)
            if stagger:
                if (group == 1) & (step == 0):
                    ptx.barrier(1, 256)
            multiply(partial, stage, group, 0)
            if stagger:
                if (group == 0) & (step == 0):
                    ptx.barrier(1, 256)
            if inline:
                if warp == 0:
                    feed = refill(source[0], source[1], source[2], feed)
            await_products(partial, 0)
            release(stage)
            for i in unroll(count):
                sums[i] += partial[i]
            stage, phase = _advanced(stage, phase, stages)
            step = ptx.opaque(step + 1)
            if step >= steps:
                break
        return stage, phase, feed

    return device_function(rounded if planes == 1 else split)
