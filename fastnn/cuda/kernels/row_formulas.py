"""Runs a formula's instructions. A thread takes a row, so a warp never parts at an instruction."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.kernels import within_block
from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.polynomials import ENTRY, entry, matrix_at
from fastnn.cuda.kernels.table import RESULT_SLOTS
from fastnn.cuda.runtime.array import Card
from fastnn.formulas.rows.tape import LOAD, NUMBER, SCORE, SHARE, STORE, operate
from fastnn.plan.operations import Evaluate, Tensor

_THREADS = 64  # few, so that a small batch spreads over many multiprocessors
_MOST_VALUES = 1 << 24  # in the registers of all threads together


class _Program(NamedTuple):
    """Addresses. A register has a value for each thread of the grid."""

    table: int
    length: int
    matrices: int
    registers: int


@functools.cache
def formula_kernel(real: Any) -> Kernel:
    """Its matrices are plain."""
    block_sum, size = (
        within_block.across(within_block.plus, np.float64, _THREADS),
        np.dtype(real).itemsize,
    )

    @kernel(threads=_THREADS, overlaps=True)
    def evaluate_rows(
        program: _Program, rows: int, all_rows: int, skipped: int, result: int
    ) -> None:
        table, numbers = pointer(program.table, np.int64), pointer(program.table, np.float64)
        thread, threads = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x, cuda.gridDim.x * _THREADS
        own, total = pointer(program.registers + 8 * thread, np.float64), 0.0
        ptx.await_predecessor()
        for row in range(thread, rows, threads):
            for at in range(0, 5 * program.length, 5):
                code, a, b = table[at], table[at + 1], table[at + 2]
                c, out = table[at + 3] * threads, table[at + 4] * threads
                if code == LOAD or code == STORE:
                    x = matrix_at(pointer(program.matrices, np.int64), ENTRY * a, skipped)
                    cell = pointer(x.address + row * x.pitch + b * size, real)
                    if code == LOAD:
                        own[out] = cell[0]
                    else:
                        cell[0] = real(own[c])
                elif code == NUMBER or code == SHARE:
                    own[out] = numbers[at + 1] if code == NUMBER else 1 / all_rows
                elif code == SCORE:
                    total += own[c]
                else:
                    own[out] = operate(code, own[a * threads], own[b * threads], own[c])
        total = block_sum(total, _THREADS)
        if result and cuda.threadIdx.x == 0:
            pointer(result, np.float64)[cuda.blockIdx.x] = total

    return evaluate_rows


class Evaluator:
    """An `Evaluate`, for matrices of up to `rows` rows."""

    def __init__(
        self,
        card: Card,
        operation: Evaluate,
        matrices: Mapping[Tensor, Operand],
        loaded: Collection[Tensor],
        rows: int,
    ) -> None:
        tensors, block = operation.operands + operation.results, _THREADS * operation.registers
        self._device, self._scores = card.device, operation.scores
        self._kernel = formula_kernel(matrices[tensors[0]].form.real)
        self._blocks = min(-(-rows // _THREADS), RESULT_SLOTS - 1, -(-_MOST_VALUES // block))
        entries = np.array([entry(matrices[x], x in loaded) for x in tensors], np.int64)
        registers = card.empty((self._blocks * block,), np.dtype(np.float64))
        self._arrays = card.from_host(operation.table), card.from_host(entries), registers
        table, *others = (array.address for array in self._arrays)
        self._program = _Program(table, len(operation.table), *others)

    def launch(self, rows: int, all_rows: int, skipped: int, result: int) -> None:
        """If it scores, it leaves its sum in the slots at `result`."""
        arguments = self._program, rows, all_rows, skipped, result * self._scores
        self._device.launch(self._kernel, min(-(-rows // _THREADS), self._blocks), *arguments)
