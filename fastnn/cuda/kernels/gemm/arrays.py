"""The product of a user's arrays, which are read in place or first made into operands."""

import functools
from typing import NamedTuple

from fastnn.cuda.kernels import strided
from fastnn.cuda.kernels.gemm import operands, tiling
from fastnn.cuda.kernels.gemm.conversion import convert
from fastnn.cuda.kernels.gemm.epilogues import Output, RaggedOutput, store, store_ragged
from fastnn.cuda.kernels.gemm.operands import Form, Operand, Stored
from fastnn.cuda.kernels.gemm.products import multiply
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.device import Device

# Cycles that the card waits for one more launch. A conversion's tensor maps cannot be replayed.
_LAUNCH_CYCLES, _CONVERSION_CYCLES = 8_000, 30_000
_BYTES_PER_CYCLE = 1700  # of the card's memory

Axes = tuple[int, ...]


class _Route(NamedTuple):
    """How a product's operands come about. Their addresses count from 0."""

    left: Operand
    right: Operand
    room: int  # bytes for the converted operands, or 0 if the arrays serve as they are
    result: Form
    choice: tiling.Choice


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
        _fill(device, bias, out)
        return
    route = _route(device, precision, a.shape, a.strides, b.shape, b.strides)
    left, right, room, result, choice = route
    with device:
        if room:
            memory = device.allocate(room)
            left, right = _moved(left, memory.address), _moved(right, memory.address)
            convert(device, (a, left), (b, right))
        else:
            left, right = _moved(left, a.address), _moved(right, b.address)
        added = 0 if bias is None else bias.address
        if n % 4 or out.address % 16:
            ragged = RaggedOutput(out.address, n, added)
            multiply(device, left, right, store_ragged(result.real), ragged, choice)
        else:
            aligned = Output(Stored(out.address, n * out.dtype.itemsize, 0), added)
            multiply(device, left, right, store(result), aligned, choice)


def _fill(device: Device, bias: DeviceArray | None, out: DeviceArray) -> None:
    if bias is None:
        device.zero(out.address, out.nbytes)
    else:
        rows = DeviceArray(
            out.backend, bias, bias.address, out.shape, bias.dtype, (0, *bias.strides)
        )
        strided.copy(device, rows, out)


@functools.lru_cache(1024)
def _route(
    device: Device, precision: str, a_shape: Axes, a_strides: Axes, b_shape: Axes, b_strides: Axes
) -> _Route:
    """Converted operands multiply faster, but that does not pay for a small or thin product."""
    form, (m, k), n = operands.form(device, precision), a_shape, b_shape[1]
    plain = Form(form.real, 0)
    form = plain if max(m, n, k) > tiling.LONGEST_AXIS else form
    left, right = _in_place(plain, a_shape, a_strides), _in_place(plain, b_shape, b_strides)
    direct, choice = (tiling.choose(device, f, m, n, k, _LAUNCH_CYCLES) for f in (plain, form))
    traffic = (m + n) * k * (plain.itemsize + 3 * form.planes)
    converting = _CONVERSION_CYCLES + traffic / _BYTES_PER_CYCLE
    if left and right and direct.cycles <= choice.cycles + converting:
        return _Route(left, right, 0, plain, direct)
    left, middle = _converted(form, a_shape, a_strides, 0)
    right, end = _converted(form, b_shape, b_strides, middle)
    return _Route(left, right, end, plain, choice)


def _in_place(form: Form, shape: Axes, strides: Axes) -> Operand | None:
    """The matrix as an operand, if one of its axes is contiguous."""
    for inner in (1, 0) if shape[1] > 1 else (0, 1):
        if shape[inner] == 1 or strides[inner] == form.itemsize:
            return Operand(form, Stored(0, strides[1 - inner], 0), shape[0], shape[1], inner == 0)
    return None


def _converted(form: Form, shape: Axes, strides: Axes, start: int) -> tuple[Operand, int]:
    """An operand for the matrix at `start`, and where the next may start."""
    (rows, columns), (down, along) = shape, strides
    # Stored the way that the matrix is, unless such rows would be mostly padding.
    transposed = rows > columns if min(rows, columns) < 8 else abs(down) < abs(along)
    height, pitch = (columns, form.pitch(rows)) if transposed else (rows, form.pitch(columns))
    size = -(-max(form.planes, 1) * height * pitch // 256) * 256
    stored = Stored(start, pitch, height * pitch)
    return Operand(form, stored, rows, columns, transposed), start + size


@functools.lru_cache(1024)
def _moved(operand: Operand, base: int) -> Operand:
    address, pitch, plane = operand.stored
    return operand._replace(stored=Stored(base + address, pitch, plane))
