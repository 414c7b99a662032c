"""Chooses a product's kernel, and adds up its slices of K in a fixed order."""

import functools
from typing import Any

import numpy as np

from fastnn.cuda import ptx, strided
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.device import Device
from fastnn.cuda.gemm import ampere, hopper, operands, plain, tiling
from fastnn.cuda.gemm.conversion import convert
from fastnn.cuda.gemm.epilogues import Epilogue, Output, RaggedOutput, store, store_ragged
from fastnn.cuda.gemm.operands import Form, Operand, Stored
from fastnn.cuda.kernel import Kernel, kernel
from fastnn.cuda.toolchain import cuda, tabulated, unroll

_LONGEST_AXIS = 2**31 - 1024  # tensor-core kernels count rows, columns and K in 32 bits
_THREADS = 256
_AT_ONCE = 4  # slices that a thread loads before it adds them


def matmul(
    device: Device,
    a: DeviceArray,
    b: DeviceArray,
    bias: DeviceArray | None,
    out: DeviceArray,
    precision: str,
) -> None:
    """`out = a @ b + bias`. `a` and `b` have any strides."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and n and k):
        if bias is None:
            device.zero(out.address, out.nbytes)
        else:
            strides = (0, bias.dtype.itemsize)
            rows = DeviceArray(out.backend, bias, bias.address, (m, n), bias.dtype, strides)
            strided.copy(device, rows, out)
        return
    form, size, places = _arrange(device, precision, a.shape, a.strides, b.shape, b.strides)
    with device:
        memory = device.allocate(size)
        left, right = _operands_at(memory.address, places)
        convert(device, (a, left), (b, right))
        added = 0 if bias is None else bias.address
        if n % 4 or out.address % 16:
            ragged = RaggedOutput(out.address, n, added)
            multiply(device, left, right, store_ragged(form.real), ragged)
        else:
            aligned = Output(Stored(out.address, n * out.dtype.itemsize, 0), added)
            multiply(device, left, right, store(form), aligned)


@functools.lru_cache(1024)
def _arrange(
    device: Device, precision: str, *geometry: tuple[int, ...]
) -> tuple[Form, int, tuple[Operand, ...]]:
    """From two matrices' shapes and strides: the result's form, and room for the operands."""
    shapes, form = geometry[::2], operands.form(device, precision)
    plain_form = Form(form.real, 0)
    form = plain_form if max(map(max, shapes)) > _LONGEST_AXIS else form
    size, places = 0, []
    for (rows, columns), (down, along) in zip(shapes, geometry[1::2]):
        # Stored the way that the matrix is, unless such rows would be mostly padding.
        transposed = rows > columns if min(rows, columns) < 8 else abs(down) < abs(along)
        height, pitch = (columns, form.pitch(rows)) if transposed else (rows, form.pitch(columns))
        places.append(Operand(form, Stored(size, pitch, height * pitch), rows, columns, transposed))
        size += -(-max(form.planes, 1) * height * pitch // 256) * 256
    return plain_form, size, tuple(places)


@functools.lru_cache(1024)
def _operands_at(base: int, places: tuple[Operand, ...]) -> list[Operand]:
    return [p._replace(stored=p.stored._replace(address=base + p.stored.address)) for p in places]


def multiply(device: Device, a: Operand, b: Operand, epilogue: Epilogue, arguments: Any) -> None:
    """Queues `a @ b`, whose values go to the epilogue. No axis is empty."""
    form, m, n = a.form, a.rows, b.columns
    tile, work = tiling.choose(device.capability, device.processors, form, m, n, a.columns)
    family = (hopper if device.capability == (9, 0) else ampere) if form.planes else plain
    if work.span >= work.k:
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
    _, fetch, emit = epilogue

    def load_slice(i: int, at: tuple[int, int, int]) -> Any:
        address, stride, left = at
        return load(address + i * stride) if i < left else (real(0), real(0), real(0), real(0))

    load_slices = tabulated(_AT_ONCE, load_slice)

    @kernel(_THREADS, overlaps=True)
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
