"""Products that skip zeros, of which a ReLU leaves half or more.

`by_rows` skips the zeros of A, and `by_dots` the results whose factor is 0. Each takes a row at a
time, and loads a vector of B for each multiply-add, which a core can do at nearly its full rate
from the L1 cache. So half the zeros save about a third of the time. A cell that turns out too dense
goes to a dense kernel. With nothing to skip, these also serve an A of too few rows for a tile.
"""

from typing import NamedTuple

import numpy as np

from fastnn.compiler.cpu.host import L1_BYTES, UNIT
from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.microkernel import ROW_VECTORS, add_dots, add_rows
from fastnn.compiler.cpu.pointers import (
    Matrix,
    Reals,
    Strided,
    Words,
    advance,
    pointer_like,
    pointer_to,
    prefetch,
    present,
    row,
)
from fastnn.compiler.cpu.processor import invoke
from fastnn.compiler.cpu.shuffles import count_bits, nonzero_lanes
from fastnn.compiler.cpu.simd import lanes, load, splat, store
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
from fastnn.cpu.kernels.gemm.packing import LARGE_BYTES, MEDIUM_AT, SMALL_AT, pack
from fastnn.cpu.runtime.walker import kernel, with_items
from fastnn.formulas.elementary import formula

PANEL_BYTES = (L1_BYTES + (16 << 10)) // 2  # the rest is for the rows of A and C that stream past
_ROWS = 256  # of A, for each panel that is packed
_ROWS_AHEAD = 4
_MASK_BITS = 64
_PANEL_VECTORS = 8
_CACHED_BYTES = 512 << 10  # of B, in the L2 cache
_PACKING_ROWS = 6  # with fewer, packing B does not pay
_SAMPLED_LINES, _SAMPLED_LENGTH = 8, 256


@formula
def lines_of_panel(vectors: int, panel_bytes: int) -> int:
    return min(_MASK_BITS, panel_bytes // (vectors * UNIT.size) // 8 * 8)


@formula
def panel_vectors(vectors: int) -> int:
    """How wide the panels of `by_rows` are. One for all needs no packing, or else deep ones pay."""
    return vectors if vectors <= ROW_VECTORS else even_step(vectors, _PANEL_VECTORS, 1)


class Sparse(NamedTuple):
    """A cell with more than `density` of its values not 0 goes to the kernel at `dense`.

    Without `skips`, zeros count as any other value.
    """

    product: Gemm
    dense: int
    density: float
    skips: int
    panel_bytes: int = PANEL_BYTES  # no constant, so that other processors can share the code


class Ahead(NamedTuple):
    """The panel of B that comes next. Each row of this one fetches `share` of its lines."""

    data: Reals
    pitch: int
    lines: int
    length: int
    share: int


@formula
def _ahead(x: Cell, near: int, j: int, k: int, n: int, far: bool) -> Ahead:
    """For up to `k` rows and `n` columns from `(near, j)`, or nothing unless B is `far` away."""
    b, lines, length = corner(x.b, near, j), min(k, x.k - near), min(n, x.n - j)
    if not far or lines <= 0 or length <= 0:
        return Ahead(b.data, 0, 0, 0, 0)
    if b.across != 1:
        b, lines, length = transposed(b), length, lines
    return Ahead(b.data, b.down, lines, length, (lines + x.m - 1) // x.m)


@formula
def _is_far(x: Cell) -> bool:
    """Whether waiting for B would show: it is past the L2 cache, and few rows use each panel."""
    size = x.k * x.n * (UNIT.size // lanes(x.c.data))
    return _PACKING_ROWS <= x.m <= _ROWS // 2 and size > _CACHED_BYTES


@formula
def _is_dense(s: Sparse, x: Strided, rows: int, columns: int) -> bool:
    """By a sample of the lines that are contiguous."""
    if s.density >= 1:
        return False
    if x.across != 1:
        x, rows, columns = transposed(x), columns, rows
    lines, length, found = min(rows, _SAMPLED_LINES), min(columns, _SAMPLED_LENGTH), 0
    for i in range(lines):
        line = corner(x, max(i, i * rows // _SAMPLED_LINES), 0).data
        for j in range(0, length, lanes(line)):
            found += count_bits(nonzero_lanes(load(line, j, length - j)))
    return found >= s.density * lines * length


@formula
def _mark(x: Strided, rows: int, columns: int, run: int, skips: bool, masks: Words) -> None:
    """A bit for each value to be visited: a mask for each row, for one run after another."""
    vector = lanes(x.data)
    for i in range(rows):
        start, mask = 0, advance(masks, i)
        while start < columns:
            values, count, bits = corner(x, i, start).data, min(run, columns - start), 0
            for j in range(0, _MASK_BITS, vector):
                if j < count and skips:
                    prefetch(values, j + _ROWS_AHEAD * x.down)
                    bits |= nonzero_lanes(load(values, j, count - j)) << j
            mask[0] = bits if skips else ~(-2 << count - 1)
            start, mask = start + run, advance(mask, _ROWS)


@formula
def _add_block(x: Cell, skips: bool, far: bool, panel_bytes: int, scratch: int) -> None:
    """A cell whose A is one block."""
    vector = lanes(x.c.data)
    copy, masks = pointer_like(x.c.data, scratch), pointer_to(np.int64, scratch + SMALL_AT)
    a = x.a
    if a.across != 1:
        a = Strided(copy, (x.k + vector - 1) // vector * vector, 1)
        pack(x.a, x.m, x.k, Matrix(copy, a.down), 0)
    x, vectors = with_operands(x, x.k, a, x.b), panel_vectors((x.n + vector - 1) // vector)
    width, depth = vectors * vector, lines_of_panel(vectors, panel_bytes)
    _mark(a, x.m, x.k, depth, skips, masks)
    panel = Matrix(pointer_like(copy, scratch + MEDIUM_AT), width)
    for j in range(0, x.n, width):
        for near in range(0, x.k, depth):
            y = layer(piece(x, 0, j, x.m, width), near, depth)
            top, left = (near + depth, j) if near + depth < x.k else (0, j + width)
            following = _ahead(x, top, left, depth, width, far)
            if y.b.across != 1 or (y.m >= _PACKING_ROWS and y.b.down > width):
                pack(y.b, y.k, y.n, panel, 0)
                y = with_operands(y, y.k, y.a, Strided(panel.data, width, 1))
            add_rows(y, advance(masks, near // depth * _ROWS), following)


@kernel(Sparse)
def by_rows(step: Ref, part: Ref) -> None:
    """For an A with contiguous rows or contiguous columns."""
    s, p = step[0], part[0]
    for number in range(p.first, p.last):
        x = cell(s.product, p, number)
        if x.k == 0 or x.n <= 0 or _is_dense(s, x.a, x.m, x.k):
            invoke(s.dense, step, with_items(p, p.number, p.parts, number, number + 1))
            continue
        vector = lanes(x.c.data)
        rows = even_step(x.m, _ROWS, vector)
        depth = LARGE_BYTES // _ROWS // UNIT.size * vector
        for i in range(0, x.m, rows):
            for near in range(0, x.k, depth):
                block = layer(piece(x, i, 0, rows, x.n), near, depth)
                _add_block(block, s.skips != 0, _is_far(x), s.panel_bytes, p.scratch)


@formula
def _dot_block(x: Cell, skips: bool, far: bool, width: int, scratch: int) -> None:
    """A cell of at most `_ROWS` rows, whose columns' masks fit the scratch."""
    vector, masks = lanes(x.c.data), pointer_to(np.int64, scratch + SMALL_AT)
    factor = Strided(x.factor.data, x.factor.pitch, 1)
    _mark(factor, x.m, x.n, width, skips, masks)
    for i in range(x.m):
        for j in range(0, x.n, vector):
            bias = load(row(x.addend, i), j, x.n - j if present(x.addend.data) else 0)
            store(row(x.c, i), j, x.n - j, bias)
    depth = even_step(x.k, ROW_VECTORS * vector, vector)
    panel = Matrix(pointer_like(x.c.data, scratch + MEDIUM_AT), depth)
    for near in range(0, x.k, depth):
        for j in range(0, x.n, width):
            y = layer(piece(x, 0, j, x.m, width), near, depth)
            top, left = (near, j + width) if j + width < x.n else (near + depth, 0)
            following = _ahead(x, top, left, depth, width, far)
            if y.m >= _PACKING_ROWS and y.b.across > depth:
                pack(transposed(y.b), y.n, y.k, panel, 0)
                y = with_operands(y, y.k, y.a, Strided(panel.data, 1, depth))
            add_dots(y, advance(masks, j // width * _ROWS), following)
    if present(factor.data) and x.gate != 1:
        for i in range(x.m):
            for j in range(0, x.n, vector):
                n = x.n - j
                scale = splat(x.c.data, x.gate) if x.gate else load(row(x.factor, i), j, n)
                store(row(x.c, i), j, n, load(row(x.c, i), j, n) * scale)


@kernel(Sparse)
def by_dots(step: Ref, part: Ref) -> None:
    """For an A with contiguous rows, and a B with contiguous columns.

    It `skips` if and only if there is a factor, and there is then no bias.
    """
    s, p = step[0], part[0]
    for number in range(p.first, p.last):
        x = cell(s.product, p, number)
        if _is_dense(s, Strided(x.factor.data, x.factor.pitch, 1), x.m, x.n):
            invoke(s.dense, step, with_items(p, p.number, p.parts, number, number + 1))
            continue
        rows, width = even_step(x.m, _ROWS, 1), lines_of_panel(ROW_VECTORS, s.panel_bytes)
        columns = 8 * width
        for i in range(0, x.m, rows):
            for j in range(0, x.n, columns):
                _dot_block(
                    piece(x, i, j, rows, columns), s.skips != 0, _is_far(x), width, p.scratch
                )
