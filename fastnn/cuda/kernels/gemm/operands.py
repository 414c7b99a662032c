"""How a GEMM's operands are stored, and the device functions that write and read them.

Tensor cores take bfloat16. A float32 is exactly the sum of three bfloat16 numbers, which hold eight
of its 24 significant bits each, so a float32 matrix is kept as three bfloat16 planes.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, instruction, pointer
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.elementary import Real

_SECTOR_BYTES = 32
# A split takes six bfloat16 products. In these architectures that type is only twice as fast as
# plain float32 on GeForce cards, and about four times on the others.
_SLOW_TO_SPLIT = ((8, 6), (8, 9), (12, 0), (12, 1))

_leading = instruction("and.b32 $0, $1, 0xffff0000;", "f", "f", pure=True)
_pack_leading = instruction("prmt.b32 $0, $1, $2, 0x7632;", "r", "ff", pure=True)


class Form(NamedTuple):
    """Numbers of type `real`, kept as they are (0 planes), rounded (1) or split exactly (3)."""

    real: Any
    planes: int

    @property
    def itemsize(self) -> int:
        return 2 if self.planes else np.dtype(self.real).itemsize

    def pitch(self, columns: int) -> int:
        """Whole cache lines for all but narrow rows, so that no tile straddles an extra one."""
        step = 64 if columns > 32 else 16
        return -(-columns // step) * step * self.itemsize

    def whole_sectors(self, columns: int) -> int:
        """As many columns as end on a sector. To write part of one, memory must read the rest."""
        return columns + -columns % (_SECTOR_BYTES // self.itemsize)


def form(device: Device, precision: str) -> Form:
    """The form in which `device` multiplies fastest at this precision."""
    if precision == "float64":
        return Form(np.float64, 0)
    if device.capability < (8, 0):
        return Form(np.float32, 0)
    if precision == "bfloat16":
        return Form(np.float32, 1)
    return Form(np.float32, 0 if device.capability in _SLOW_TO_SPLIT else 3)


class Stored(NamedTuple):
    """Where a row-major matrix lies. All three are in bytes; `writer` needs multiples of 16."""

    address: int
    pitch: int  # from a row to the next
    plane: int  # from a plane to the next


class Operand(NamedTuple):
    """A `(rows, columns)` matrix. If it is `transposed`, what is stored is its transpose."""

    form: Form
    stored: Stored
    rows: int
    columns: int
    transposed: bool = False
    owner: object = None  # keeps the memory

    @staticmethod
    def allocate(device: Device, form: Form, rows: int, columns: int) -> "Operand":
        pitch = form.pitch(columns)
        memory = device.allocate(max(form.planes, 1) * rows * pitch)
        stored = Stored(memory.address, pitch, rows * pitch)
        return Operand(form, stored, rows, columns, False, memory)

    @property
    def T(self) -> "Operand":
        form, stored, rows, columns, transposed, owner = self
        return Operand(form, stored, columns, rows, not transposed, owner)

    def head(self, rows: int) -> "Operand":
        return self._replace(rows=rows)


@device_function
def _parts(x: Real) -> tuple[Real, Real, Real]:
    """Three numbers whose leading 16 bits add up to `x`.

    They are cut off, not rounded, so that none overflows and all have the sign of `x`. Infinity
    and NaN go in the last, under a first of ±1: the last part meets only the other factor's first,
    and never a lesser part that happens to be 0.
    """
    finite = x if abs(x) < np.float32(math.inf) else np.float32(math.copysign(np.float32(1), x))
    high = _leading(finite)
    middle = _leading(finite - high)
    return high, middle, x - high - middle


@device_function
def _split_pair(first: Real, second: Real) -> tuple[int, int, int]:
    """Two float32 numbers as a word of each plane."""
    a, b = _parts(first), _parts(second)
    return _pack_leading(a[0], b[0]), _pack_leading(a[1], b[1]), _pack_leading(a[2], b[2])


@functools.cache
def splitter(count: int) -> DeviceFunction:
    """`split(values)` gives the words of each plane, for a tuple of `count` float32 numbers."""
    pairs = tabulated(count // 2, lambda i, v: _split_pair(v[2 * i], v[2 * i + 1]))
    plane_of = tabulated(count // 2, lambda i, args: args[0][i][args[1]])
    planes = tabulated(3, lambda plane, parts: plane_of((parts, plane)))
    return device_function(lambda values: planes(pairs(values)))


@functools.cache
def writer(form: Form, count: int) -> DeviceFunction:
    """`write(stored, row, column, values)` for a tuple of `count` values.

    `count` divides `column`. It is 2, 4 or 8, or for a plain form also 1.
    """
    itemsize, words = form.itemsize, count // 2
    store = ptx.storer(np.int32, words) if form.planes else ptx.storer(form.real, count)

    def plain(stored: Stored, row: int, column: int, values: Any) -> None:
        store(stored.address + row * stored.pitch + column * itemsize, values)

    if not form.planes:
        return device_function(plain)
    packed = tabulated(words, lambda i, v: ptx.pack_bfloat16(v[2 * i], v[2 * i + 1]))
    planes = splitter(count)

    def rounded(stored: Stored, row: int, column: int, values: Any) -> None:
        store(stored.address + row * stored.pitch + column * itemsize, packed(values))

    def split(stored: Stored, row: int, column: int, values: Any) -> None:
        address, parts = stored.address + row * stored.pitch + column * itemsize, planes(values)
        for plane in range(3):
            store(address + plane * stored.plane, parts[plane])

    return device_function(rounded if form.planes == 1 else split)


@functools.cache
def reader(form: Form, count: int) -> DeviceFunction:
    """`read(stored, row, column)` gives the tuple that `writer`'s function wrote."""
    itemsize, words = form.itemsize, count // 2
    load = ptx.loader(np.int32, words) if form.planes else ptx.loader(form.real, count)
    if count == 1 or (form.planes and words == 1):
        load_one = load
        load = device_function(lambda address: (load_one(address),))

    def plain(stored: Stored, row: int, column: int) -> Any:
        return load(stored.address + row * stored.pitch + column * itemsize)

    if not form.planes:
        return device_function(plain)
    unpacked = tabulated(count, lambda i, plane: ptx.unpack_bfloat16(plane[i >> 1])[i & 1])
    added = tabulated(count, lambda i, parts: parts[0][i] + parts[1][i] + parts[2][i])

    def rounded(stored: Stored, row: int, column: int) -> Any:
        return unpacked(load(stored.address + row * stored.pitch + column * itemsize))

    def split(stored: Stored, row: int, column: int) -> Any:
        address = stored.address + row * stored.pitch + column * itemsize
        high, middle = load(address), load(address + stored.plane)
        return added((unpacked(high), unpacked(middle), unpacked(load(address + 2 * stored.plane))))

    return device_function(rounded if form.planes == 1 else split)


@functools.cache
def ragged_reader(real: Any, count: int) -> DeviceFunction:
    """`read((address, stride, left))` gives `count` values, one by one; past `left`, zeros."""

    def element(i: int, at: tuple[int, int, int]) -> Any:
        address, stride, left = at
        return pointer(address + i * stride, real)[0] if i < left else real(0)

    return tabulated(count, element)


@functools.cache
def run_reader(real: Any, count: int) -> DeviceFunction:
    """`read(address, stride, left)` gives the same values, in one access where it can."""
    load, one_by_one = ptx.loader(real, count), ragged_reader(real, count)
    itemsize = np.dtype(real).itemsize

    @device_function
    def read(address: int, stride: int, left: int) -> Any:
        if (stride == itemsize) & (left >= count) & (address & 15 == 0):
            return load(address)
        return one_by_one((address, stride, left))

    return read
