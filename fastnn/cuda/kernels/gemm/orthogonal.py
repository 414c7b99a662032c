"""Muon's iteration on one matrix. All that is not a product is in their epilogues."""

import functools
from typing import Any, NamedTuple

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda
from fastnn.cuda.kernels import within_block
from fastnn.cuda.kernels.gemm.epilogues import Epilogue
from fastnn.cuda.kernels.gemm.operands import Form, Operand, Stored, reader, writer
from fastnn.cuda.kernels.gemm.products import multiply
from fastnn.cuda.runtime.device import Device
from fastnn.formulas.optimizers import Orthogonal, unit_factor
from fastnn.plan.parameters import Slot

_THREADS = 256


class _Shift(NamedTuple):
    stored: Stored
    factor: float
    diagonal: float


@functools.cache
def shifting(form: Form) -> Epilogue:
    """Stores `factor * product + diagonal * I`."""
    real, write = form.real, writer(form, 4)

    def shift_one(j: int, args: Any) -> Any:
        out, place, values = args
        return real(out.factor) * values[j] + (real(out.diagonal) if j == place else real(0))

    shifted = tabulated(4, shift_one)

    @device_function
    def emit(out: _Shift, _: int, row: int, column: int, values: Any) -> None:
        write(out.stored, row, column, shifted((out, row - column, values)))

    return Epilogue(_Shift, device_function(lambda out, row, column: 0), emit)


@functools.cache
def unit_kernel(form: Form) -> Kernel:
    real, read, write = form.real, reader(Form(form.real, 0), 4), writer(form, 4)
    total, scaled = within_block.total_of(_THREADS), tabulated(4, lambda j, a: a[0][j] * a[1])

    @kernel(threads=_THREADS, overlaps=True)
    def to_unit_norm(x: Stored, out: Stored, rows: int, groups: int, squares: int) -> None:
        """A row has `groups` of four values. There is one of `squares` for each block."""
        i = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        ptx.await_predecessor()
        factor = real(unit_factor(total(squares, cuda.gridDim.x)))
        while i < rows * groups:
            row = i // groups
            column = 4 * (i - row * groups)
            write(out, row, column, scaled((read(x, row, column), factor)))
            i += _THREADS * cuda.gridDim.x

    return to_unit_norm


class Orthogonalizer:
    """Works in place on a matrix at `address`, which is laid out as `slot` is.

    Before `enqueue`, the sum of its squares must be in `squares`, in so many `parts`.
    """

    def __init__(
        self, device: Device, form: Form, slot: Slot, muon: Orthogonal, parts: int
    ) -> None:
        (_, rows, width), plain, side = slot, Form(form.real, 0), min(slot[1:])
        memory = device.allocate(slot.size * plain.itemsize)
        self.address, self.squares, self.parts = memory.address, device.allocate(8 * parts), parts
        stored = Stored(memory.address, slot.pitch * plain.itemsize, 0)
        self._device, self._plain = device, Operand(plain, stored, rows, width, owner=memory)
        self._turns = [Operand.allocate(device, form, rows, width) for _ in range(2)]
        self._gram, self._factor = (Operand.allocate(device, form, side, side) for _ in range(2))
        self._iterations = muon.iterations(max(rows, width))

    def enqueue(self) -> None:
        (x, other), gram, factor = self._turns, self._gram, self._factor
        ends, wide = (self._plain.stored, x.stored), x.rows <= x.columns
        shape = x.rows, -(-x.columns // 4)
        self._device.launch(unit_kernel(x.form), self.parts, *ends, *shape, self.squares.address)
        for done, (of_gram, of_factor) in enumerate(self._iterations, 1):
            self._multiply(*((x, x.T) if wide else (x.T, x)), gram, of_gram)
            self._multiply(gram, gram, factor, of_factor)
            out = self._plain if done == len(self._iterations) else other
            self._multiply(*((factor, x) if wide else (x, factor)), out, (1.0, 0.0))
            x, other = other, x

    def _multiply(self, a: Operand, b: Operand, out: Operand, terms: tuple[float, float]) -> None:
        room = out.form.whole_sectors(out.columns)
        multiply(self._device, a, b, shifting(out.form), _Shift(out.stored, *terms), room=room)
