"""Chooses a product's kernel, and adds up its slices of K in a fixed order."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, unroll
from fastnn.cuda.kernels.gemm import ampere, hopper, plain, splitting, tiling
from fastnn.cuda.kernels.gemm.epilogues import Epilogue, Output, store
from fastnn.cuda.kernels.gemm.operands import Form, Operand, Stored
from fastnn.cuda.runtime.device import Device

_THREADS = 256
_AT_ONCE = 4  # slices that a thread loads before it adds them


def multiply(
    device: Device,
    a: Operand,
    b: Operand,
    epilogue: Epilogue,
    arguments: Any,
    choice: tiling.Choice | None = None,
    room: int = 0,
) -> None:
    """Queues `a @ b`, whose values go to the epilogue. No axis is empty.

    The epilogue may be given up to `room` columns, where that is more than the product has.
    """
    form, m, n = a.form, a.rows, b.columns
    _, tile, work = choice or tiling.choose(device, form, m, n, a.columns)
    if form.planes:
        family = hopper if device.capability == (9, 0) else ampere
    else:
        family = splitting if tile in tiling.SPLITTING else plain
    if work.span >= work.k:
        work = work._replace(emitted=room) if room > n else work
        family.launch(device, a, b, tile, work, epilogue, arguments)
        return
    with device:
        sums = Form(form.real, 0)
        pitch = -(-n // 4) * 4 * sums.itemsize
        scratch = device.scratch(work.slices * m * pitch)
        slices = Stored(scratch.address, pitch, m * pitch)
        family.launch(device, a, b, tile, work, store(sums), Output(slices))
        # Several lanes share the slices of a group of four values, if the card has lanes to spare.
        groups = -(-n // 4)
        spare = min(1024 * device.processors // (m * groups), work.slices // _AT_ONCE, 8)
        shift = max(spare.bit_length() - 1, 0)
        blocks = -(-(m * groups << shift) // _THREADS)
        chosen = slices_kernel(form.real, epilogue)
        device.launch(chosen, blocks, slices, work.slices, m, groups, shift, arguments)


@functools.cache
def slices_kernel(real: Any, epilogue: Epilogue) -> Kernel:
    load, group_bytes = ptx.loader(real, 4), 4 * np.dtype(real).itemsize
    Arguments: Any = epilogue.Arguments
    fetch, emit = epilogue.fetch, epilogue.emit

    def load_slice(i: int, at: tuple[int, int, int]) -> Any:
        address, stride, left = at
        return load(address + i * stride) if i < left else (real(0), real(0), real(0), real(0))

    load_slices = tabulated(_AT_ONCE, load_slice)

    @kernel(_THREADS, overlaps=True, quick_division=True)
    def add_slices(
        slices: Stored, count: int, rows: int, groups: int, shift: int, out: Arguments
    ) -> None:
        lane, warp = cuda.threadIdx.x & 31, (cuda.blockIdx.x * _THREADS + cuda.threadIdx.x) >> 5
        neighbours = 32 >> shift  # lanes that read adjacent groups of one slice
        index, sharer = warp * neighbours + (lane & neighbours - 1), lane >> 5 - shift
        inside, row = index < rows * groups, index // groups
        address, stride = slices.address + index * group_bytes, slices.plane << shift
        address += sharer * slices.plane
        left = (count - 1 - sharer >> shift) + 1 if inside else 0
        sums = cuda.local.array(4, np.float64)
        for i in unroll(4):
            sums[i] = 0
        ptx.await_predecessor()
        while left > 0:
            loaded = load_slices((address, stride, left))
            for i in unroll(4 * _AT_ONCE):
                sums[i & 3] += loaded[i >> 2][i & 3]
            address, left = address + _AT_ONCE * stride, left - _AT_ONCE
        for level in range(shift):
            for i in unroll(4):
                sums[i] += cuda.shfl_xor_sync(-1, sums[i], neighbours << level)
        if inside and sharer == 0:
            column = 4 * (index - row * groups)
            totals = real(sums[0]), real(sums[1]), real(sums[2]), real(sums[3])
            emit(out, fetch(out, row, column), row, column, totals)

    return add_slices
