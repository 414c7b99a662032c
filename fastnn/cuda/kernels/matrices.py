"""Slots of the flat buffers, and parts of matrices, in the terms that kernels take."""

from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.walk import Shape
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.plan.parameters import Slot

ABSENT = Stored(0, 0, 0)


def address_of(buffer: DeviceArray | None, slot: Slot | None) -> int:
    """The address of a slot in a flat buffer, or 0 if either is absent."""
    if buffer is None or slot is None:
        return 0
    return buffer.address + slot.offset * buffer.dtype.itemsize


def flat(buffer: DeviceArray) -> Operand:
    """A flat buffer, as a matrix of one row."""
    return Operand(Form(buffer.dtype.type, 0), Stored(buffer.address, 0, 0), 1, buffer.size)


def within(whole: Operand, slot: Slot) -> Operand:
    """A slot of a matrix of one row."""
    (address, _, plane), size = whole.stored, whole.form.itemsize
    stored = Stored(address + slot.offset * size, slot.pitch * size, plane)
    return Operand(whole.form, stored, slot.rows, slot.width)


def below(matrix: Operand) -> Operand:
    """The matrix of the same shape that follows this one."""
    address, pitch, plane = matrix.stored
    return matrix._replace(stored=Stored(address + matrix.rows * pitch, pitch, plane))


def shape_of(matrix: Operand) -> Shape:
    return Shape(matrix.rows, matrix.columns, 1, 4, matrix.form.itemsize)
