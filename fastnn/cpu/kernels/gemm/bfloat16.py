"""Dense products on AVX512-BF16, at up to twice the rate of float32.

Packing rounds both operands, and puts two k's into each 32-bit element. From there on the product
is one of float32 elements with half the depth, and runs on the same tiles.
"""

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.microkernel import VECTORS, multiply_paired_panel
from fastnn.compiler.cpu.pointers import Matrix, Strided, advance, pointer_like, prefetch, row
from fastnn.compiler.cpu.shuffles import pairs_in_turn, pairs_zipped
from fastnn.compiler.cpu.simd import load, store
from fastnn.cpu.kernels.gemm.cells import (
    Cell,
    Gemm,
    cell,
    corner,
    even_step,
    layer,
    piece,
    transposed,
    with_operands,
)
from fastnn.cpu.kernels.gemm.dense import KC, MC, NC_VECTORS
from fastnn.cpu.kernels.gemm.packing import AHEAD, MEDIUM_AT, pack
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula

_LANES = 16
_WIDTH = VECTORS * _LANES
_COLUMNS = 2 * NC_VECTORS * _LANES  # in a block of B, whose pairs are half as deep as float32's
_PITCH = KC // 2 + _LANES  # of A's packed rows, which this keeps from sharing cache sets


@formula
def _pair_columns(x: Strided, rows: int, k: int, out: Matrix) -> None:
    """For `x` with contiguous rows of `k`."""
    for i in range(rows):
        source = corner(x, i, 0).data
        for j in range(0, k, 2 * _LANES):
            prefetch(source, j + 2 * x.down)
            prefetch(source, j + 2 * x.down + _LANES)
            first, second = load(source, j, k - j), load(source, j + _LANES, max(k - j - _LANES, 0))
            store(row(out, i), j // 2, _LANES, pairs_in_turn(first, second))


@formula
def _pair_rows(x: Strided, k: int, columns: int, out: Matrix, spacing: int) -> None:
    """For `x` with `k` contiguous rows. The result is in panels, as that of `pack`."""
    for i in range(0, k, 2):
        source, target, room = corner(x, i, 0).data, row(out, i // 2), out.pitch
        for j in range(0, columns, _LANES):
            prefetch(source, j + AHEAD * x.down)
            prefetch(source, j + (AHEAD + 1) * x.down)
            second = load(source, j + x.down, columns - j if i + 1 < k else 0)
            store(target, j, _LANES, pairs_zipped(load(source, j, columns - j), second))
            room -= _LANES
            if room == 0:
                target, room = advance(target, spacing - out.pitch), out.pitch


@formula
def _multiply_block(x: Cell, scratch: int) -> None:
    pairs = (x.k + 1) // 2
    spacing = (pairs + _LANES - 1) // _LANES * _LANES * _WIDTH
    panels, room = pointer_like(x.c.data, scratch), pointer_like(x.c.data, scratch + MEDIUM_AT)
    if x.b.across == 1:
        _pair_rows(x.b, x.k, x.n, Matrix(panels, _WIDTH), spacing)
    else:
        for j in range(0, x.n, _LANES):
            count = min(_LANES, x.n - j)
            _pair_columns(transposed(corner(x.b, 0, j)), count, x.k, Matrix(room, _PITCH))
            strip = Matrix(advance(panels, j // _WIDTH * spacing + j % _WIDTH), _WIDTH)
            pack(Strided(room, 1, _PITCH), pairs, count, strip, 0)
    for i in range(0, x.m, MC):
        a, rows = corner(x.a, i, 0), min(MC, x.m - i)
        if a.across == 1:
            _pair_columns(a, rows, x.k, Matrix(room, _PITCH))
        else:
            _pair_rows(transposed(a), x.k, rows, Matrix(room, MC), 0)
        left = Strided(room, _PITCH, 1) if a.across == 1 else Strided(room, 1, MC)
        for j in range(0, x.n, _WIDTH):
            right = Strided(advance(panels, j // _WIDTH * spacing), _WIDTH, 1)
            multiply_paired_panel(with_operands(piece(x, i, j, MC, _WIDTH), pairs, left, right))


@kernel(Gemm)
def multiply(step: Ref, part: Ref) -> None:
    """For float32 operands that each have contiguous rows or contiguous columns."""
    p = part[0]
    for number in range(p.first, p.last):
        x = cell(step[0], p, number)
        depth, block = even_step(x.k, KC, 2), _COLUMNS
        for j in range(0, x.n, block):
            for near in range(0, max(x.k, 1), depth):
                _multiply_block(layer(piece(x, 0, j, x.m, block), near, depth), p.scratch)
