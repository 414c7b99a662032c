"""Batch whitening, by the steps of `formulas.whitening`. Items are groups, over the whole batch.

All of it is in float64, and every product goes through the ordinary kernel for those.
"""

from typing import Annotated, Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import (
    ABSENT,
    DoubleMatrix,
    Doubles,
    Matrix,
    Reals,
    Strided,
    Views,
    advance,
    pointer_like,
    present,
    row,
)
from fastnn.compiler.cpu.processor import invoke
from fastnn.compiler.cpu.simd import lanes, load, load_like, splat, store, widen
from fastnn.cpu.kernels.gemm import cells
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.walker import Part, kernel, with_items
from fastnn.formulas.elementary import formula
from fastnn.formulas.whitening import DY, DZ, IDENTITY, Y, Z

# A group's squares, after those of the tables. The first has rows of means, sums and the trace.
MEANS, _W, Q, _SPARE = range(-4, 0)


class TableRow(NamedTuple):
    """A row of the table `whitening.PRODUCT`."""

    out: int
    left: int
    right: int
    addend: int
    alpha: float
    beta: float


class Groups(NamedTuple):
    """The forward pass has no `dy`, `dweight` or `dbias`. `weight` and `bias` may be absent."""

    x: Matrix
    out: Matrix
    weight: Reals
    bias: Reals
    stored_mean: Doubles
    stored: DoubleMatrix
    squares: DoubleMatrix  # a row for each group
    bands: DoubleMatrix  # a row for each part: room for three copies of a group's columns
    multiply: int  # the address of `dense.multiply` for float64
    table: Annotated[Any, TableRow]
    products: int
    width: int
    size: int
    pitch: int  # of a square and of a band
    measures: int
    eps: float
    momentum: float
    dy: Matrix = ABSENT
    dweight: Reals = 0
    dbias: Reals = 0


@formula
def _square(s: Groups, group: int, number: int) -> DoubleMatrix:
    start = (number - MEANS) * s.pitch * s.pitch
    return DoubleMatrix(advance(row(s.squares, group), start), s.pitch)


@formula
def _band(s: Groups, p: Part, number: int) -> DoubleMatrix:
    return DoubleMatrix(advance(row(s.bands, p.number), number * p.rows * s.pitch), s.pitch)


@formula
def _multiply(
    s: Groups,
    p: Part,
    a: DoubleMatrix,
    flip: bool,
    b: DoubleMatrix,
    out: DoubleMatrix,
    m: int,
    n: int,
    k: int,
) -> None:
    """`out = a @ b`, or with `flip`, `a.T @ b`."""
    left = Strided(a.data, 1, a.pitch) if flip else Strided(a.data, a.pitch, 1)
    right, bias = Strided(b.data, b.pitch, 1), pointer_like(a.data, 0)
    c, factor = Matrix(out.data, out.pitch), Matrix(bias, 0)
    product = cells.Gemm(left, right, c, m, n, k, bias, 1, 1, 1, 0, factor, 0.0, 0, Views(0, 0), 0)
    invoke(s.multiply, product, with_items(p, p.number, p.parts, 0, 1))


@formula
def _run_table(s: Groups, p: Part, group: int, n: int) -> None:
    spare = _square(s, group, _SPARE)
    for number in range(s.products):
        t = s.table[number]
        _multiply(
            s, p, _square(s, group, t.left), False, _square(s, group, t.right), spare, n, n, n
        )
        out, addend = _square(s, group, t.out).data, _square(s, group, t.addend).data
        vector = lanes(out)
        for j in range(0, n * s.pitch, vector):
            total = t.alpha * load(spare.data, j, vector) + t.beta * load(addend, j, vector)
            store(out, j, vector, total)


@formula
def _centered(x: Matrix, left: int, n: int, rows: int, mean: Doubles, out: DoubleMatrix) -> None:
    """Copies `n` columns of `x` to `out`, less `mean`."""
    for j in range(0, n, lanes(x.data)):
        center = load_like(splat(x.data, 0), mean, j, n - j)
        for i in range(rows):
            store(row(out, i), j, n - j, widen(load(row(x, i), left + j, n - j)) - center)


@formula
def _sums(x: DoubleMatrix, n: int, rows: int, out: Doubles) -> None:
    for j in range(0, n, lanes(out)):
        total = splat(out, 0)
        for i in range(rows):
            total += load(row(x, i), j, n - j)
        store(out, j, n - j, total)


@kernel(Groups)
def measure(step: Ref, part: Ref) -> None:
    """Leaves the means, and the covariance in `Y`."""
    s, p = step[0], part[0]
    centered, share = _band(s, p, 0), 1.0 / max(p.rows, 1)
    for group in range(p.first, p.last):
        left = group * s.size
        n, means, y = min(s.size, s.width - left), _square(s, group, MEANS), _square(s, group, Y)
        for c in range(n):
            means.data[c] = s.x.data[left + c]  # sums about a value of the column lose nothing
        _centered(s.x, left, n, p.rows, means.data, centered)
        _sums(centered, n, p.rows, row(means, 1))
        for c in range(n):
            means.data[c] += row(means, 1)[c] * share
        _centered(s.x, left, n, p.rows, means.data, centered)
        _multiply(s, p, centered, True, centered, y, n, n, p.rows)
        for j in range(n * s.pitch):
            y.data[j] *= share


@kernel(Groups)
def forward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    centered, white = _band(s, p, 0), _band(s, p, 1)
    for group in range(p.first, p.last):
        left = group * s.size
        n, means, w = min(s.size, s.width - left), _square(s, group, MEANS), _square(s, group, _W)
        trace = 1.0
        if s.measures:
            y, identity, trace = _square(s, group, Y), _square(s, group, IDENTITY), 0.0
            for c in range(n):
                row(identity, c)[c] = 1.0
                row(y, c)[c] += s.eps
                trace += row(y, c)[c]
            for j in range(n * s.pitch):
                y.data[j] *= 1.0 / trace
            _run_table(s, p, group, n)
        else:
            for c in range(n):
                means.data[c] = s.stored_mean[left + c]
        row(means, 2)[0] = trace
        _centered(s.x, left, n, p.rows, means.data, centered)
        z, root, keep = _square(s, group, Z), trace**-0.5, 1.0 - s.momentum
        for i in range(n):
            stored = advance(row(s.stored, i), left)
            for c in range(n):
                row(w, i)[c] = row(z, i)[c] * root if s.measures else stored[c]
                if s.measures:
                    stored[c] = keep * stored[c] + s.momentum * row(w, i)[c]
            if s.measures:
                s.stored_mean[left + i] = (
                    keep * s.stored_mean[left + i] + s.momentum * means.data[i]
                )
        _multiply(s, p, centered, False, w, white, p.rows, n, n)
        for j in range(0, n, lanes(s.weight)):
            weight = batch_norm.optional(s.weight, left + j, n - j, 1)
            bias = batch_norm.optional(s.bias, left + j, n - j, 0)
            for i in range(p.rows):
                unit = load_like(weight, row(white, i), j, n - j)
                store(row(s.out, i), left + j, n - j, unit * widen(weight) + widen(bias))


@kernel(Groups)
def correlate(step: Ref, part: Ref) -> None:
    """Leaves `Q`, and the sums of `dy`."""
    s, p = step[0], part[0]
    centered, dy = _band(s, p, 0), _band(s, p, 1)
    for group in range(p.first, p.last):
        left = group * s.size
        n, means = min(s.size, s.width - left), _square(s, group, MEANS)
        _centered(s.x, left, n, p.rows, means.data, centered)
        batch_norm.clear(row(means, 1), n)
        _centered(s.dy, left, n, p.rows, row(means, 1), dy)
        _sums(dy, n, p.rows, row(means, 1))
        _multiply(s, p, centered, True, dy, _square(s, group, Q), n, n, p.rows)


@kernel(Groups)
def backward(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    centered, dy, direct = _band(s, p, 0), _band(s, p, 1), _band(s, p, 2)
    for group in range(p.first, p.last):
        left = group * s.size
        n, means, w = min(s.size, s.width - left), _square(s, group, MEANS), _square(s, group, _W)
        q, spare, dz = _square(s, group, Q), _square(s, group, _SPARE), _square(s, group, DZ)
        of_bias, trace = row(means, 1), row(means, 2)[0]
        for c in range(n):
            weight, of_weight = s.weight[left + c] if present(s.weight) else 1.0, 0.0
            for i in range(n):
                of_weight += row(w, i)[c] * row(q, i)[c]
                row(dz, i)[c] = row(q, i)[c] * (weight * trace**-0.5)
                row(spare, c)[i] = row(w, i)[c] * weight
            if present(s.dweight):
                s.dweight[left + c], s.dbias[left + c] = of_weight, of_bias[c]
            of_bias[c] *= s.measures / p.all_rows
        _centered(s.dy, left, n, p.rows, of_bias, dy)
        _multiply(s, p, dy, False, spare, direct, p.rows, n, n)
        if s.measures:
            _run_table(s, p, group, n)
            y = _square(s, group, Y)
            z = _square(s, group, Z)
            by_y = _square(s, group, DY)
            along = 0.0
            for i in range(n):
                for c in range(n):
                    along += row(by_y, i)[c] * row(y, i)[c] + 0.5 * row(dz, i)[c] * row(z, i)[c]
            for i in range(n):
                for c in range(n):
                    both = row(by_y, i)[c] + row(by_y, c)[i] - (2.0 * along if i == c else 0.0)
                    row(q, i)[c] = both * (1.0 / (trace * p.all_rows))
            _centered(s.x, left, n, p.rows, means.data, centered)
            _multiply(s, p, centered, False, q, dy, p.rows, n, n)
        like = splat(s.weight, 0)
        for i in range(p.rows):
            for j in range(0, n, lanes(s.weight)):
                dx = load_like(like, row(direct, i), j, n - j)
                if s.measures:
                    dx += load_like(like, row(dy, i), j, n - j)
                store(row(s.out, i), left + j, n - j, dx)
