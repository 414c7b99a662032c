"""Dense matrix products: the cache blocking around the tile kernel.

The loops are those of BLIS. A `KC x NC` block of B is packed into panels and stays in the L2 cache
while `MC` rows of A at a time run down each panel. An operand that is cheap to read where it lies
is not packed.
"""

from fastnn.compiler.cpu.host import UNIT
from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.microkernel import VECTORS, multiply_panel
from fastnn.compiler.cpu.pointers import Matrix, Strided, advance, pointer_like, present, row
from fastnn.compiler.cpu.simd import lanes
from fastnn.cpu.kernels.gemm.cells import (
    Cell,
    Gemm,
    cell,
    even_step,
    layer,
    piece,
    transposed,
    with_operands,
)
from fastnn.cpu.kernels.gemm.packing import LARGE_BYTES, MEDIUM_AT, SMALL_AT, pack
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula

KC = 256
NC_VECTORS = LARGE_BYTES // KC // UNIT.size
MC = 48  # whole tiles of every height

_REUSE = 32  # packing an operand pays once the other one has this many rows or columns
_NEAR_BYTES = 512  # rows this close together stream as well as a packed panel


@formula
def _multiply_block(x: Cell, scratch: int) -> None:
    """A cell whose B is one block."""
    a, b, vector = x.a, x.b, lanes(x.c.data)
    itemsize, width = UNIT.size // vector, VECTORS * vector
    panels = Matrix(pointer_like(x.c.data, scratch), width)
    columns = Matrix(pointer_like(x.c.data, scratch + MEDIUM_AT), MC)
    spacing = (x.k + vector - 1) // vector * vector * width
    pack_b = b.across != 1 or (x.m >= _REUSE and abs(b.down) * itemsize > _NEAR_BYTES)
    far = abs(a.across) * itemsize
    pack_a = x.n > width and far > _NEAR_BYTES and far % 256 == 0
    if pack_b:
        pack(b, x.k, x.n, panels, spacing)
    for i in range(0, x.m, MC):
        for j in range(0, x.n, width):
            tiles = piece(x, i, j, MC, width)
            if pack_a and j == 0:
                pack(transposed(tiles.a), x.k, tiles.m, columns, 0)
            left = Strided(columns.data, 1, MC) if pack_a else tiles.a
            right = Strided(advance(panels.data, j // width * spacing), width, 1)
            multiply_panel(with_operands(tiles, x.k, left, right if pack_b else tiles.b))


@formula
def _multiply_cell(x: Cell, scratch: int) -> None:
    vector = lanes(x.c.data)
    block, absent = NC_VECTORS * vector, Matrix(pointer_like(x.c.data, 0), 0)
    # A few columns would leave most lanes idle, so then the transpose is computed, in the scratch.
    flipped = 2 * x.n <= vector and x.m >= vector and x.k >= vector and not present(x.factor.data)
    flipped = flipped and x.a.down == 1
    depth, zero = even_step(x.k, KC, 1), type(x.c.data[0])(0)
    for j in range(0, x.m if flipped else x.n, block):
        if flipped:
            strip = piece(x, j, 0, block, x.n)
            out = Matrix(pointer_like(x.c.data, scratch + SMALL_AT), block)
            a, b = transposed(strip.b), transposed(strip.a)
            strip = Cell(x.n, strip.m, x.k, a, b, out, absent, absent, 0.0)
        else:
            strip = piece(x, 0, j, x.m, block)
        near = 0
        while near < max(x.k, 1):  # with no k at all, C still gets its bias
            _multiply_block(layer(strip, near, depth), scratch)
            near += depth
        for column in range(x.n if flipped else 0):
            for i in range(strip.n):
                shift = row(x.addend, j + i)[column] if present(x.addend.data) else zero
                row(x.c, j + i)[column] = row(strip.c, column)[i] + shift


@kernel(Gemm)
def multiply(step: Ref, part: Ref) -> None:
    p = part[0]
    for number in range(p.first, p.last):
        _multiply_cell(cell(step[0], p, number), p.scratch)
