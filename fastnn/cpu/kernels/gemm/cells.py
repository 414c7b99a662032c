"""What the kernels of a matrix product share: their record, and the pieces they cut it into."""

from typing import NamedTuple

from fastnn.compiler.cpu.pointers import (
    ABSENT,
    NO_VIEWS,
    Matrix,
    Reals,
    Strided,
    Views,
    advance,
    pointer_like,
    present,
    row,
)
from fastnn.compiler.cpu.simd import lanes
from fastnn.cpu.runtime.walker import BATCH_ROWS, Part, span
from fastnn.formulas.elementary import formula


class Gemm(NamedTuple):
    """`c = (a @ b + bias) * factor`, cut along k, or along m and n. The cells are the items.

    Each cut of k has its own `c`, `spacing` elements after the one before, for `sum_slices` to add
    up. `m` or `k` may be `BATCH_ROWS`. With a cut of only that one into as many cells as parts,
    each part reads just its own rows of the batch.

    `bias` and `factor` may be absent. A `gate` above 0 stands for each factor that is not 0.
    """

    a: Strided
    b: Strided
    c: Matrix
    m: int
    n: int
    k: int
    bias: Reals = 0
    m_cuts: int = 1
    n_cuts: int = 1
    k_cuts: int = 1
    spacing: int = 0
    factor: Matrix = ABSENT
    gate: float = 0.0
    left: int = 0  # the columns before this are left out. With it, n is not cut
    views: Views = NO_VIEWS  # if it is there, each part reads A from here instead
    adds: int = 0  # whether `c` takes the place of the bias

    def cut(self, m_cuts: int, n_cuts: int) -> "Gemm":
        return self._replace(m_cuts=m_cuts, n_cuts=n_cuts)


class Cell(NamedTuple):
    """`c = (a @ b + addend) * factor`, as in `Gemm`. The addend may be `c` itself."""

    m: int
    n: int
    k: int
    a: Strided
    b: Strided
    c: Matrix
    addend: Matrix
    factor: Matrix
    gate: float


@formula
def corner(x: Strided, i: int, j: int) -> Strided:
    return Strided(advance(x.data, i * x.down + j * x.across), x.down, x.across)


@formula
def transposed(x: Strided) -> Strided:
    return Strided(x.data, x.across, x.down)


@formula
def _corner_if(x: Matrix, i: int, j: int, wanted: bool) -> Matrix:
    there = wanted and present(x.data)
    return Matrix(advance(row(x, i), j) if there else pointer_like(x.data, 0), x.pitch)


@formula
def piece(x: Cell, i: int, j: int, m: int, n: int) -> Cell:
    """Up to `m` rows and `n` columns of the result, from `(i, j)` on."""
    return Cell(
        min(m, x.m - i), min(n, x.n - j), x.k, corner(x.a, i, 0), corner(x.b, 0, j),
        Matrix(advance(row(x.c, i), j), x.c.pitch),
        _corner_if(x.addend, i, j, True), _corner_if(x.factor, i, j, True), x.gate,
    )  # fmt: skip


@formula
def layer(x: Cell, near: int, k: int) -> Cell:
    """Up to `k` terms of the sums, from `near` on. The layers of a cell are to run in order."""
    return Cell(
        x.m, x.n, min(k, x.k - near), corner(x.a, 0, near), corner(x.b, near, 0), x.c,
        x.c if near else x.addend, _corner_if(x.factor, 0, 0, near + k >= x.k), x.gate,
    )  # fmt: skip


@formula
def with_operands(x: Cell, k: int, a: Strided, b: Strided) -> Cell:
    return Cell(x.m, x.n, k, a, b, x.c, x.addend, x.factor, x.gate)


@formula
def even_step(count: int, most: int, unit: int) -> int:
    """The length of the fewest equal blocks of `count`, in whole units. `most` is in such too."""
    if count <= most:
        return most
    blocks = (count + most - 1) // most
    return (count + blocks * unit - 1) // (blocks * unit) * unit


@formula
def cell(s: Gemm, p: Part, number: int) -> Cell:
    m = p.rows if s.m == BATCH_ROWS else s.m
    k = p.rows if s.k == BATCH_ROWS else s.k
    vector = lanes(s.c.data)
    cut, place = (number, 0) if s.k_cuts > 1 else (0, number)
    down, across = divmod(place, s.n_cuts) if s.n_cuts > 1 else (place, 0)
    top, bottom = span(m, s.m_cuts, down)
    left, right = span((s.n + vector - 1) // vector, s.n_cuts, across)
    near, far = span(k, s.k_cuts, cut)
    a = s.views.data[p.number * s.views.pitch] if present(s.views.data) else s.a
    c = Matrix(advance(s.c.data, cut * s.spacing), s.c.pitch)
    whole = Cell(
        m, s.n, far - near, corner(a, 0, near), corner(s.b, near, 0), c,
        c if s.adds else _corner_if(Matrix(s.bias, 0), 0, 0, cut == 0), s.factor, s.gate,
    )  # fmt: skip
    return piece(whole, top, s.left + left * vector, bottom - top, (right - left) * vector)
