"""The product for any card from Ampere on: `cp.async`, `ldmatrix` and `mma.sync`.

A block's eight warps take 64 x 32 of the tile each.
"""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, int32, shared_memory, unroll
from fastnn.cuda.kernels.gemm.epilogues import (
    PATCH_BYTES,
    PATCH_COLUMNS,
    PATCH_ROWS,
    PATCH_VALUES,
    Epilogue,
    patch_finisher,
)
from fastnn.cuda.kernels.gemm.operands import Operand, Stored
from fastnn.cuda.kernels.gemm.tiling import (
    ROWS,
    SPLIT_PRODUCTS,
    STRIP,
    Orientation,
    Tile,
    Work,
    locate,
    placer,
)
from fastnn.cuda.runtime.device import Device

_THREADS = 256
_RING_BYTES = 96 * 1024  # what every card since Ampere allows a block
_PATCHES = STRIP // PATCH_ROWS  # of each warp, one above the other
_SUMS = _PATCHES * PATCH_VALUES


def launch(
    device: Device, a: Operand, b: Operand, tile: Tile, work: Work, epilogue: Epilogue, out: Any
) -> None:
    chosen = product_kernel(
        tile, a.form.planes, Orientation(not a.transposed, b.transposed), epilogue
    )
    device.launch(chosen, work.units, a.stored, b.stored, work, out)


@functools.cache
def product_kernel(tile: Tile, planes: int, orientation: Orientation, epilogue: Epilogue) -> Kernel:
    columns, depth, _ = tile
    stage_bytes, b_offset = planes * tile.plane_bytes, ROWS // STRIP * tile.strip_bytes
    stages = _RING_BYTES // stage_bytes
    copy_a, copy_b = (_copier(tile, planes, along_k) for along_k in orientation)
    multiply = _multiplier(tile, planes, orientation)
    finish = patch_finisher(epilogue, _PATCHES, downward=True)
    copy_wait = ptx.copy_wait(stages - 2)
    Arguments: Any = epilogue.Arguments

    @kernel(_THREADS, blocks=1, shared=_RING_BYTES, overlaps=True, quick_division=True)
    def product_mma(a: Stored, b: Stored, work: Work, arguments: Arguments) -> None:
        row_tile, column_tile, part = locate(work, cuda.blockIdx.x)
        row, column, warp = row_tile * ROWS, column_tile * columns, cuda.threadIdx.x >> 5 & 7
        warp_row, warp_column = (warp >> 2) * STRIP, (warp & 3) * PATCH_COLUMNS
        sums = cuda.local.array(_SUMS, np.float32)
        for i in unroll(_SUMS):
            sums[i] = 0
        ptx.await_predecessor()

        # Each turn starts the copies at `ahead`, and multiplies those from `stages - 1` turns ago.
        start, end = int32(part * work.span), int32(min((part + 1) * work.span, work.k))
        ahead, filling, lag = start, int32(0), (stages - 1) * depth
        while ahead - lag < end:
            copy_wait()
            cuda.syncthreads()
            if ahead < end:
                stage = shared_memory() + filling * stage_bytes
                copy_a(stage, a, row, work.m, ahead, end)
                copy_b(stage + b_offset, b, column, work.n, ahead, end)
            ptx.copy_commit()
            filling = int32(0 if filling == stages - 1 else filling + 1)
            if ahead - lag >= start:
                stage = shared_memory() + filling * stage_bytes
                multiply(sums, stage, warp_row, stage + b_offset, warp_column)
            ahead = ptx.opaque(ahead + depth)

        cuda.syncthreads()  # the stages become room for the patches
        staging, rows = shared_memory() + warp * PATCH_BYTES, (part + 1) * work.m
        corner = part * work.m + row + warp_row, column + warp_column
        finish(arguments, sums, staging, corner, (rows, work.emitted))

    return product_mma


def _copier(tile: Tile, planes: int, along_k: bool) -> DeviceFunction:
    """`copy(target, stored, first, extent, k, end)` starts one operand's copies for one step."""
    place, plane_bytes = placer(tile, along_k), tile.plane_bytes
    per_row = (tile.depth if along_k else ROWS) // 8  # threads, of 8 elements each
    turns, turn_rows = ROWS * tile.depth // 8 // _THREADS, _THREADS // per_row

    @device_function
    def copy(target: int, stored: Stored, first: int, extent: int, k: int, end: int) -> None:
        thread = cuda.threadIdx.x & _THREADS - 1
        y, x = thread // per_row, thread % per_row * 8
        row, column = (first + y, k + x) if along_k else (k + y, first + x)
        rows, columns = (extent, end) if along_k else (end, extent)
        size = int32(2 * min(max(int32(columns - column), 0), 8))
        source = stored.address + row * stored.pitch + 2 * column
        for i in unroll(turns):
            below = i * turn_rows
            offset = place(y + below, x) if along_k else place(x, y + below)
            inside = size if int32(rows - row) > below else int32(0)
            for plane in unroll(planes):
                address = source + below * stored.pitch + plane * stored.plane
                ptx.copy_async(target + plane * plane_bytes + offset, address, inside)

    return copy


def _fragment_loader(tile: Tile, planes: int, along_k: bool, k_first: bool) -> DeviceFunction:
    """`load((stage, across, k))` gives the four words of a 16 x 16 square for each plane.

    Its 8 x 8 quarters come down and then along K, as `mma` takes A, or `k_first` for two of B.
    """
    place, plane_bytes = placer(tile, along_k), tile.plane_bytes
    load = ptx.load_matrices(4, transposed=not along_k)

    def of_plane(plane: int, at: tuple[int, int, int]) -> Any:
        stage, across, k = at
        lane = cuda.threadIdx.x & 31
        odd, late, line = lane & 8, lane >> 1 & 8, lane & 7
        across, k = (across + late, k + odd) if k_first else (across + odd, k + late)
        offset = place(across + line, k) if along_k else place(across, k + line)
        return load(stage + plane * plane_bytes + offset)

    return tabulated(planes, of_plane)


def _multiplier(tile: Tile, planes: int, orientation: Orientation) -> DeviceFunction:
    """`multiply(sums, a, row, b, column)` adds one step to a warp's sums."""
    load_a = _fragment_loader(tile, planes, orientation.a_along_k, k_first=False)
    load_b = _fragment_loader(tile, planes, orientation.b_along_k, k_first=True)
    depth, products = tile.depth, len(SPLIT_PRODUCTS)

    @device_function
    def patch_product(sums: Any, first: int, a: Any, left: Any, right: Any) -> None:
        ptx.mma(sums, first, a, left[0], left[1])
        ptx.mma(sums, first + 4, a, left[2], left[3])
        ptx.mma(sums, first + 8, a, right[0], right[1])
        ptx.mma(sums, first + 12, a, right[2], right[3])

    def rounded(sums: Any, first: int, a: Any, left: Any, right: Any) -> None:
        patch_product(sums, first, a[0], left[0], right[0])

    def split(sums: Any, first: int, a: Any, left: Any, right: Any) -> None:
        # Tensor cores round toward zero, so they sum only 16 of K, and ordinary adds the rest.
        partial = cuda.local.array(PATCH_VALUES, np.float32)
        for i in unroll(PATCH_VALUES):
            partial[i] = 0
        for p in unroll(products):
            of_a, of_b = SPLIT_PRODUCTS[p]
            patch_product(partial, 0, a[of_a], left[of_b], right[of_b])
        for i in unroll(PATCH_VALUES):
            sums[first + i] += partial[i]

    add_patch = device_function(rounded if planes == 1 else split)

    @device_function
    def multiply(sums: Any, a: int, row: int, b: int, column: int) -> None:
        k = int32(0)
        while k < depth:
            left, right = load_b((b, column, k)), load_b((b, column + 16, k))
            for patch in unroll(_PATCHES):
                if planes > 1:
                    cuda.syncwarp()  # keeps the assembler from loading so far ahead that it spills
                rows = load_a((a, row + PATCH_ROWS * patch, k))
                add_patch(sums, PATCH_VALUES * patch, rows, left, right)
            # Unrolled, a split would spill.
            k = int32(k + 16) if planes == 1 else ptx.opaque(k + 16)

    return multiply
