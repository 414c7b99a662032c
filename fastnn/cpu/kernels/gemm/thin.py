"""Products with a few columns, as a last layer's has, which would leave most lanes of a tile idle.

Their lanes run along k instead, so A needs contiguous rows.
"""

from fastnn.compiler.cpu.host import UNIT
from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.microkernel import DOT_COLUMNS, multiply_dots
from fastnn.compiler.cpu.pointers import Matrix, Strided, pointer_like
from fastnn.compiler.cpu.simd import lanes
from fastnn.cpu.kernels.gemm.cells import (
    Gemm,
    cell,
    even_step,
    layer,
    piece,
    transposed,
    with_operands,
)
from fastnn.cpu.kernels.gemm.packing import pack
from fastnn.cpu.runtime.walker import kernel

_DEPTH_BYTES = 4096
_BLOCK_BYTES = 16 << 10  # of A, which stays in the L1 cache for all the columns


@kernel(Gemm)
def multiply(step: Ref, part: Ref) -> None:
    """For a product with no factor, and at most a register's worth of columns."""
    p = part[0]
    for number in range(p.first, p.last):
        x = cell(step[0], p, number)
        vector = lanes(x.c.data)
        depth = even_step(x.k, _DEPTH_BYTES // UNIT.size * vector, vector)
        width, near = even_step(x.n, DOT_COLUMNS, 1), 0
        while near < x.k:
            y = layer(x, near, depth)
            pitch = (y.k + vector - 1) // vector * vector
            if y.b.down != 1:
                columns = Matrix(pointer_like(y.c.data, p.scratch), pitch)
                pack(transposed(y.b), y.n, y.k, columns, 0)
                y = with_operands(y, y.k, y.a, Strided(columns.data, 1, pitch))
            rows = 4 * (_BLOCK_BYTES // UNIT.size * vector // (4 * pitch))
            for i in range(0, y.m, rows):
                for j in range(0, y.n, width):
                    multiply_dots(piece(y, i, j, rows, width))
            near += depth
