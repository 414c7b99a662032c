"""Matrix products: the cache blocking and packing around the microkernel, and the split into parts.

The loops are those of BLIS. A `KC x NC` block of B is packed into panels and stays in the L2 cache
while `MC` rows of A at a time run down each panel. An operand that is cheap to read where it lies
is not packed.
"""

from typing import NamedTuple

from fastnn.cpu.host import UNIT
from fastnn.cpu.kernel import Ref
from fastnn.cpu.microkernel import VECTORS, multiply_panel, transpose_square
from fastnn.cpu.pointers import Matrix, Reals, Strided, advance, pointer_like, present, row
from fastnn.cpu.simd import lanes, load, splat, store, widen
from fastnn.cpu.walker import BATCH_ROWS, kernel, span
from fastnn.formulas.elementary import formula

KC = 512 if UNIT.size == 64 else 256  # processors with narrower vectors have smaller caches too
NC_BYTES = 1024
MC = 48  # whole tiles of every height
_PANEL_BYTES = VECTORS * UNIT.size
_B_BYTES = KC * NC_BYTES
_A_BYTES = KC * MC * 8
SCRATCH_BYTES = _B_BYTES + _A_BYTES + _PANEL_BYTES  # the last stay zero

_REUSE = 32  # packing an operand pays once the other one has this many rows or columns
_NEAR_BYTES = 512  # rows this close together stream as well as a packed panel


class Product(NamedTuple):
    """`c = a @ b + bias`, cut into a grid of cells, which are the step's items.

    Each cut of k has its own `m` rows of `c`, for `sum_slices` to add up. `m` or `k` may be
    `BATCH_ROWS`. With a cut of only that one into as many cells as parts, each part reads just its
    own rows of the batch.
    """

    a: Strided
    b: Strided
    c: Matrix
    bias: Reals
    m: int
    n: int
    k: int
    m_cuts: int
    n_cuts: int
    k_cuts: int


@formula
def _corner(x: Strided, i: int, j: int) -> Strided:
    return Strided(advance(x.data, i * x.down + j * x.across), x.down, x.across)


@formula
def _pack(x: Strided, rows: int, columns: int, out: Matrix) -> None:
    """Copies `x` to `out`, which has room for whole squares of a register's width."""
    step = lanes(out.data)
    if x.across == 1:
        for i in range(rows):
            source, target = advance(x.data, i * x.down), row(out, i)
            for j in range(0, columns, step):
                store(target, j, step, load(source, j, columns - j))
    elif x.down == 1:
        for j in range(0, columns, step):
            for i in range(0, rows, step):
                source, target = _corner(x, i, j).data, advance(row(out, i), j)
                transpose_square(source, x.across, columns - j, rows - i, target, out.pitch)
    else:
        for i in range(rows):
            for j in range(columns):
                row(out, i)[j] = x.data[i * x.down + j * x.across]


@formula
def _multiply_block(
    m: int, n: int, k: int, a: Strided, b: Strided, c: Matrix, addend: Matrix, scratch: int
) -> None:
    """`c = a @ b + addend` for one block of B."""
    itemsize = UNIT.size // lanes(c.data)
    width = _PANEL_BYTES // itemsize
    panels = Matrix(pointer_like(c.data, scratch), width)
    columns = Matrix(pointer_like(c.data, scratch + _B_BYTES), MC)
    zeros = Matrix(pointer_like(c.data, scratch + _B_BYTES + _A_BYTES), 0)
    pack_b = b.across != 1 or (m >= _REUSE and abs(b.down) * itemsize > _NEAR_BYTES)
    pack_a = n > width and abs(a.across) * itemsize > _NEAR_BYTES and a.across * itemsize % 256 == 0
    for i in range(0, m, MC):
        rows, left = min(MC, m - i), _corner(a, i, 0)
        if pack_a:
            _pack(Strided(left.data, a.across, a.down), k, rows, columns)
            left = Strided(columns.data, 1, MC)
        for j in range(0, n, width):
            count, source = min(width, n - j), _corner(b, 0, j)
            right = Matrix(source.data, b.down)
            if pack_b:
                right = Matrix(advance(panels.data, j * KC), width)
                if i == 0:
                    _pack(source, k, count, right)
            d = Matrix(advance(row(addend, i), j), addend.pitch) if present(addend.data) else zeros
            out = Matrix(advance(row(c, i), j), c.pitch)
            multiply_panel(rows, count, k, left, right, out, d)


@kernel(Product)
def multiply(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    m = p.rows if s.m == BATCH_ROWS else s.m
    k = p.rows if s.k == BATCH_ROWS else s.k
    vector = lanes(s.c.data)
    block = NC_BYTES // UNIT.size * vector
    for cell in range(p.first, p.last):
        cut, place = divmod(cell, s.m_cuts * s.n_cuts)
        top, bottom = span(m, s.m_cuts, place // s.n_cuts)
        left, right = span((s.n + vector - 1) // vector, s.n_cuts, place % s.n_cuts)
        left, right = left * vector, min(right * vector, s.n)
        near, far = span(k, s.k_cuts, cut)
        blocks = max(1, (far - near + KC - 1) // KC)  # with no k at all, C still gets its bias
        for j in range(left, right, block):
            c = Matrix(advance(row(s.c, cut * m + top), j), s.c.pitch)
            biased = present(s.bias) and cut == 0
            addend = Matrix(advance(s.bias, j) if biased else pointer_like(s.bias, 0), 0)
            for number in range(blocks):
                start, stop = span(far - near, blocks, number)
                a, b = _corner(s.a, top, near + start), _corner(s.b, near + start, j)
                n = min(block, right - j)
                _multiply_block(bottom - top, n, stop - start, a, b, c, addend, p.scratch)
                addend = c


class Slices(NamedTuple):
    """`out` is the sum of `cuts` blocks of `m` rows of `slices`. The items are its rows."""

    slices: Matrix
    out: Matrix
    m: int
    n: int
    cuts: int


@kernel(Slices)
def sum_slices(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    for i in range(p.first, p.last):
        for j in range(0, s.n, lanes(s.out.data)):
            total = widen(splat(s.out.data, 0))
            for cut in range(s.cuts):
                total += widen(load(row(s.slices, cut * s.m + i), j, s.n - j))
            store(row(s.out, i), j, s.n - j, total)
