"""Matrix products: the cache blocking and packing around the microkernel, and the split into parts.

The loops are those of BLIS. A `KC x NC` block of B is packed into panels and stays in the L2 cache
while `MC` rows of A at a time run down each panel. An operand that is cheap to read where it lies
is not packed.
"""

from typing import Any, NamedTuple

from fastnn.cpu.host import UNIT
from fastnn.cpu.kernel import Ref
from fastnn.cpu.microkernel import VECTORS, multiply_panel, transpose_square
from fastnn.cpu.pointers import (
    Matrix,
    Reals,
    Strided,
    advance,
    pointer_like,
    prefetch,
    prefetch_to_write,
    present,
    row,
)
from fastnn.cpu.simd import lanes, load, splat, store, widen
from fastnn.cpu.walker import BATCH_ROWS, kernel, span
from fastnn.formulas.elementary import formula

KC = 256
NC_BYTES = 1024
MC = 48  # whole tiles of every height
_PANEL_BYTES = VECTORS * UNIT.size

# The scratch holds a block of B, then rows of A, a flipped result, and a row that stays zero.
_A_AT = KC * NC_BYTES
_FLIPPED_AT = _A_AT + KC * MC * 8
_ZEROS_AT = _FLIPPED_AT + 8 * NC_BYTES
SCRATCH_BYTES = _ZEROS_AT + _PANEL_BYTES

_CONSUME_AHEAD = 32  # vectors
_PACK_AHEAD = 8  # rows
_REUSE = 32  # packing an operand pays once the other one has this many rows or columns
_NEAR_BYTES = 512  # rows this close together stream as well as a packed panel


class Product(NamedTuple):
    """`c = a @ b + bias`, cut along k, or along m and n. The cells are the step's items.

    Each cut of k has its own `c`, `spacing` elements after the one before, for `sum_slices` to add
    up. `m` or `k` may be `BATCH_ROWS`. With a cut of only that one into as many cells as parts,
    each part reads just its own rows of the batch.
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
    spacing: int = 0


@formula
def _corner(x: Strided, i: int, j: int) -> Strided:
    return Strided(advance(x.data, i * x.down + j * x.across), x.down, x.across)


@formula
def _pack(x: Strided, rows: int, columns: int, out: Matrix, spacing: int) -> None:
    """Copies `x` to panels of `out.pitch` columns, `spacing` elements apart, in the order it lies.

    The panels have room for whole squares of a register's width.
    """
    step = lanes(out.data)
    if x.across == 1:
        for i in range(rows):
            source, target, room = advance(x.data, i * x.down), row(out, i), out.pitch
            for j in range(0, columns, step):
                prefetch(source, j + _PACK_AHEAD * x.down)
                store(target, j, step, load(source, j, columns - j))
                room -= step
                if room == 0:
                    target, room = advance(target, spacing - out.pitch), out.pitch
        return
    for j in range(0, columns, step):
        panel, place = divmod(j, out.pitch)
        strip = Matrix(advance(out.data, panel * spacing + place), out.pitch)
        if x.down == 1:
            for i in range(0, rows, step):
                source = _corner(x, i, j).data
                transpose_square(source, x.across, columns - j, rows - i, row(strip, i), out.pitch)
        else:
            for i in range(rows):
                for lane in range(min(step, columns - j)):
                    row(strip, i)[lane] = _corner(x, i, j + lane).data[0]


@formula
def _multiply_block(
    m: int, n: int, k: int, a: Strided, b: Strided, c: Matrix, addend: Matrix, scratch: int
) -> None:
    """`c = a @ b + addend` for one block of B."""
    vector = lanes(c.data)
    itemsize, width = UNIT.size // vector, VECTORS * vector
    panels = Matrix(pointer_like(c.data, scratch), width)
    columns = Matrix(pointer_like(c.data, scratch + _A_AT), MC)
    zeros = Matrix(pointer_like(c.data, scratch + _ZEROS_AT), 0)
    spacing = (k + vector - 1) // vector * vector * width
    pack_b = b.across != 1 or (m >= _REUSE and abs(b.down) * itemsize > _NEAR_BYTES)
    pack_a = n > width and abs(a.across) * itemsize > _NEAR_BYTES and a.across * itemsize % 256 == 0
    if pack_b:
        _pack(b, k, n, panels, spacing)
    for i in range(0, m, MC):
        rows, left = min(MC, m - i), _corner(a, i, 0)
        if pack_a:
            _pack(Strided(left.data, a.across, a.down), k, rows, columns, 0)
            left = Strided(columns.data, 1, MC)
        for j in range(0, n, width):
            right = Matrix(_corner(b, 0, j).data, b.down)
            if pack_b:
                right = Matrix(advance(panels.data, j // width * spacing), width)
            d = Matrix(advance(row(addend, i), j), addend.pitch) if present(addend.data) else zeros
            out = Matrix(advance(row(c, i), j), c.pitch)
            multiply_panel(rows, min(width, n - j), k, left, right, out, d)


@formula
def _multiply_cell(
    m: int, n: int, k: int, a: Strided, b: Strided, c: Matrix, bias: Reals, scratch: int
) -> None:
    """`c = a @ b + bias`, a block of B at a time."""
    vector = lanes(c.data)
    block = NC_BYTES // UNIT.size * vector
    # A few columns would leave most lanes idle, so then the transpose is computed, in the scratch.
    flipped = 2 * n <= vector and m >= vector and k >= vector and (a.down == 1 or a.across == 1)
    if flipped:
        m, n, a, b = n, m, Strided(b.data, b.across, b.down), Strided(a.data, a.across, a.down)
    absent = pointer_like(bias, 0)
    blocks = max(1, (k + KC - 1) // KC)  # with no k at all, C still gets its bias
    for j in range(0, n, block):
        count = min(block, n - j)
        out = Matrix(advance(c.data, j), c.pitch)
        addend = Matrix(advance(bias, j) if present(bias) and not flipped else absent, 0)
        if flipped:
            out = Matrix(pointer_like(bias, scratch + _FLIPPED_AT), block)
        for number in range(blocks):
            near, far = span(k, blocks, number)
            left, right = _corner(a, 0, near), _corner(b, near, j)
            _multiply_block(m, count, far - near, left, right, out, addend, scratch)
            addend = out
        if flipped:
            for column in range(m):
                shift = bias[column] if present(bias) else type(c.data[0])(0)
                for i in range(count):
                    row(c, j + i)[column] = row(out, column)[i] + shift


@kernel(Product)
def multiply(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    m = p.rows if s.m == BATCH_ROWS else s.m
    k = p.rows if s.k == BATCH_ROWS else s.k
    vector = lanes(s.c.data)
    for cell in range(p.first, p.last):
        cut, place = (cell, 0) if s.k_cuts > 1 else (0, cell)
        down, across = divmod(place, s.n_cuts) if s.n_cuts > 1 else (place, 0)
        top, bottom = span(m, s.m_cuts, down)
        left, right = span((s.n + vector - 1) // vector, s.n_cuts, across)
        left, right = left * vector, min(right * vector, s.n)
        near, far = span(k, s.k_cuts, cut)
        a, b = _corner(s.a, top, near), _corner(s.b, near, left)
        c = Matrix(advance(row(s.c, top), cut * s.spacing + left), s.c.pitch)
        bias = advance(s.bias, left) if present(s.bias) and cut == 0 else pointer_like(s.bias, 0)
        _multiply_cell(bottom - top, right - left, far - near, a, b, c, bias, p.scratch)


class Slices(NamedTuple):
    """`out` is the sum of `cuts` matrices, `spacing` elements apart. The items are its rows."""

    first: Matrix
    spacing: int
    cuts: int
    out: Matrix
    width: int


@kernel(Slices)
def sum_slices(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    end = p.last * s.first.pitch
    for i in range(p.first, p.last):
        for j in range(0, s.width, lanes(s.out.data)):
            total = widen(splat(s.out.data, 0))
            for cut in range(s.cuts):
                values = advance(s.first.data, cut * s.spacing)
                total += widen(consume(values, i * s.first.pitch + j, end))
            store(row(s.out, i), j, s.width - j, total)


@formula
def consume(values: Reals, index: int, end: int) -> Any:
    """A whole vector that another core wrote, from a stretch that is read once, up to `end`.

    Taken for writing and written to, the line moves to this core. Left shared, it would cost its
    owner five times as much to write again.
    """
    vector = lanes(values)
    prefetch_to_write(values, min(index + _CONSUME_AHEAD * vector, end - 1))
    value = load(values, index, vector)
    store(values, index, vector, splat(values, 0))
    return value
