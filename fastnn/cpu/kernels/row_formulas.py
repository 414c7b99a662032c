"""Runs a formula's instructions, each on a block of rows at a time. Items are rows."""

from typing import NamedTuple

import numpy as np

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import (
    DoubleMatrix,
    Reals,
    Words,
    advance,
    pointer_like,
    pointer_to,
    row,
)
from fastnn.compiler.cpu.simd import lanes, lanewise, load, splat, store
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import exp
from fastnn.formulas.rows.tape import EXP, LOAD, MULTIPLY_ADD, NUMBER, SCORE, SHARE, STORE, operate

BLOCK = 64  # rows, and so the length of a register


class Instructions(NamedTuple):
    """A `Matrix` for each operand and each result follows it. Each part has its own registers."""

    table: Words
    length: int
    registers: DoubleMatrix
    like: Reals = 0


@kernel(Instructions)
def evaluate(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    matrices, registers = pointer_to(np.int64, advance(step, 1)), row(s.registers, p.number)
    vector, total = lanes(registers), 0.0
    for top in range(p.first, p.last, BLOCK):
        rows = min(BLOCK, p.last - top)
        for at in range(0, 5 * s.length, 5):
            code, first, second = s.table[at], s.table[at + 1], s.table[at + 2]
            c = advance(registers, s.table[at + 3] * BLOCK)
            out = advance(registers, s.table[at + 4] * BLOCK)
            if code == LOAD or code == STORE:
                pitch = matrices[2 * first + 1]
                column = advance(pointer_like(s.like, matrices[2 * first]), top * pitch + second)
                for i in range(rows if code == LOAD else 0):
                    out[i] = column[i * pitch]
                for i in range(rows if code == STORE else 0):
                    column[i * pitch] = c[i]
            elif code == NUMBER or code == SHARE:
                number = 1.0 / p.all_rows if code == SHARE else np.int64(first).view(np.float64)
                for i in range(0, rows, vector):
                    store(out, i, vector, splat(out, number))
            elif code == SCORE:
                for i in range(rows):
                    total += c[i]
            else:
                a, b = advance(registers, first * BLOCK), advance(registers, second * BLOCK)
                if code == MULTIPLY_ADD:
                    for i in range(0, rows, vector):
                        value = load(a, i, vector) * load(b, i, vector) + load(c, i, vector)
                        store(out, i, vector, value)
                elif code == EXP:
                    for i in range(0, rows, vector):
                        store(out, i, vector, lanewise(exp, load(a, i, vector)))
                else:
                    for i in range(rows):
                        out[i] = operate(code, a[i], b[i], c[i])
    if total != 0.0:  # a run that only stores has no result
        p.result[0] += total
