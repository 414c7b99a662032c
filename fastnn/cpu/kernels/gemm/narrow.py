"""The products of narrow layers, with the lanes along the batch's rows, and the way there and back.

A row of such a matrix has a vector for each feature. Past the batch's last row, inputs repeat that
row and gradients are 0. Items are those rows, or for a transposition the batch's.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.lane_tiles import multiply_lanes, sum_over_lanes
from fastnn.compiler.cpu.pointers import (
    ABSENT,
    NO_VIEWS,
    Matrix,
    Reals,
    Strided,
    Views,
    advance,
    pointer_like,
    pointer_to,
    present,
    row,
)
from fastnn.compiler.cpu.shuffles import transpose_square
from fastnn.compiler.cpu.simd import first_lanes, lane_sum, lanes, load, splat, store
from fastnn.cpu.kernels.gemm.cells import Cell
from fastnn.cpu.runtime.walker import kernel

_FEW_COLUMNS = 2  # which take less time one value after another than by shuffles


class Project(NamedTuple):
    """`out = (x @ weight + bias) * factor`, as in a `Gemm`."""

    x: Matrix
    weight: Strided
    out: Matrix
    n: int
    k: int
    bias: Reals = 0
    factor: Matrix = ABSENT
    gate: float = 0.0


@kernel(Project)
def project(step: Ref, part: Ref) -> None:
    s = step[0]
    x, bias = Strided(s.x.data, s.x.pitch, 0), Matrix(s.bias, 0)
    multiply_lanes(Cell(part[0].last, s.n, s.k, x, s.weight, s.out, bias, s.factor, s.gate))


class Learn(NamedTuple):
    """A weight's gradient, from the `pairs` of an input and a gradient that follow it.

    That of any bias is from `dy`.
    """

    out: Matrix
    m: int
    n: int
    pairs: int
    dbias: Reals = 0
    dy: Matrix = ABSENT


@kernel(Learn)
def learn(step: Ref, part: Ref) -> None:
    s, rows = step[0], part[0].last
    unused, vector = Strided(s.dbias, 0, 0), lanes(s.dbias)
    sizes = Cell(s.m, s.n, rows, unused, unused, s.out, s.dy, s.dy, 0.0)
    sum_over_lanes(sizes, pointer_to(np.int64, advance(step, 1)), s.pairs)
    for j in range(s.n if present(s.dbias) else 0):
        total = splat(s.dbias, 0)
        for i in range(rows):
            total += load(row(s.dy, i), j * vector, vector)
        s.dbias[j] = lane_sum(total)


class Transpose(NamedTuple):
    """Between a `plain` matrix and one with `lanes`.

    The plain one may instead be in `views`, or be the batch's rows of `feed` from `column` on.
    """

    plain: Matrix
    lanes: Matrix
    width: int
    is_gradient: int = 0
    views: Views = NO_VIEWS
    feed: Annotated[Any, Matrix] = 0
    column: int = 0


@kernel(Transpose)
def to_lanes(step: Ref, part: Ref) -> None:
    s, rows = step[0], part[0].rows
    x, vector = s.plain, lanes(s.plain.data)
    if present(s.views.data):
        x = Matrix(s.views.data[0].data, s.views.data[0].down)
    for top in range(0, rows, vector):
        source, out, count = row(x, top), row(s.lanes, top // vector), min(rows - top, vector)
        if x.pitch == 1 and s.width == 1:
            store(out, 0, vector, load(source, 0, count))
        elif s.width <= _FEW_COLUMNS and count == vector:
            for j in range(s.width):
                for i in range(vector):
                    out[j * vector + i] = source[i * x.pitch + j]
        else:
            for j in range(0, s.width, vector):  # a last square spills into the next row
                target = advance(out, j * vector)
                transpose_square(advance(source, j), x.pitch, count, s.width - j, target, vector)
        for j in range(0, s.width * vector if count < vector else 0, vector):
            fill = type(out[0])(0) if s.is_gradient else out[j + count - 1]
            store(out, j, vector, first_lanes(load(out, j, vector), count, fill))


@kernel(Transpose)
def to_rows(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    out, vector = s.plain, lanes(s.plain.data)
    square = pointer_like(out.data, p.scratch)
    if present(s.feed):
        out = Matrix(advance(row(s.feed[0], p.start), s.column), s.feed[0].pitch)
    for top in range(0, p.rows, vector):
        source, target, count = (
            row(s.lanes, top // vector),
            row(out, top),
            min(p.rows - top, vector),
        )
        if out.pitch == 1:
            store(target, 0, count, load(source, 0, vector))
        elif s.width <= _FEW_COLUMNS:
            for j in range(s.width):
                for i in range(count):
                    target[i * out.pitch + j] = source[j * vector + i]
        else:
            for j in range(0, s.width, vector):
                transpose_square(
                    advance(source, j * vector), vector, s.width - j, vector, square, vector
                )
                for i in range(count):
                    store(target, i * out.pitch + j, s.width - j, load(square, i * vector, vector))
