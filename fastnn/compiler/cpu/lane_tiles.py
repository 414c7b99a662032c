"""The tiles of products whose lanes lie along the batch's rows, so that any width fills them.

A row of such a matrix holds a vector for each feature, with a lane for each of a few rows of the
batch. Weights are broadcast from where they lie, so nothing is packed or masked.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastnn.compiler.cpu import vector_ir as v
from fastnn.compiler.cpu.microkernel import (
    DOT_COLUMNS,
    DOT_ROWS,
    VECTORS,
    Operands,
    at,
    emit_factor,
    heights,
    on_cell,
    tile_rows,
    zeros,
)
from fastnn.compiler.cpu.vector_ir import I64, Builder, Value


def _product_tile(b: Builder, o: Operands, rows: list[Value], left: Value, features: int) -> None:
    lanes, columns = o.register.count, [b.add(left, I64(j)) for j in range(features)]
    sums = [zeros(b, o, columns) for _ in rows]
    with b.if_then(cgutils.is_not_null(b, o.addend)):
        for j, column in enumerate(columns):
            bias = v.splat(b, b.load(b.gep(o.addend, [column])), lanes)
            for totals in sums:
                b.store(bias, totals[j])
    inputs = [at(b, o.a, row, o.a_down) for row in rows]
    weights = [at(b, o.b, column, o.b_across) for column in columns]
    with cgutils.for_range(b, o.k) as loop:
        values = [v.load(b, at(b, x, loop.index, I64(lanes)), lanes) for x in inputs]
        for j, line in enumerate(weights):
            weight = v.splat(b, b.load(at(b, line, loop.index, o.b_down)), lanes)
            for value, totals in zip(values, sums):
                b.store(v.multiply_add(b, weight, value, b.load(totals[j])), totals[j])

    def places(base: Value, pitch: Value) -> list[Value]:
        corners = [at(b, at(b, base, row, pitch), left, I64(lanes)) for row in rows]
        return [b.gep(corner, [I64(j * lanes)]) for corner in corners for j in range(features)]

    every = [total for totals in sums for total in totals]
    emit_factor(
        b, o, every, lambda: (v.load(b, p, lanes) for p in places(o.factor, o.factor_pitch))
    )
    for place, total in zip(places(o.c, o.c_pitch), every):
        v.store(b, place, b.load(total))


@on_cell
def multiply_lanes(b: Builder, o: Operands) -> None:
    """A, C and the factor have lanes, and `m` rows. B is the weight, and the addend the bias."""
    with cgutils.for_range_slice(b, I64(0), o.m, I64(VECTORS)) as (top, _):
        rows, start = tile_rows(b, o, top, VECTORS), I64(0)
        for features in dict.fromkeys([*heights(VECTORS), 2, 1]):
            stop = b.sub(o.n, b.urem(b.sub(o.n, start), I64(features)))
            with cgutils.for_range_slice(b, start, stop, I64(features)) as (left, _count):
                _product_tile(b, o, rows, left, features)
            start = stop


def _gradient_tile(b: Builder, o: Operands, pairs: Any, top: Value, left: Value) -> None:
    (table, count), lanes = pairs, o.register.count
    rows = tile_rows(b, o, top, DOT_ROWS)
    columns = tile_rows(b, o._replace(m=o.n), left, DOT_COLUMNS)
    sums = [zeros(b, o, columns) for _ in rows]
    with cgutils.for_range(b, count) as pair:
        words = [b.load(b.gep(at(b, table, pair.index, I64(4)), [I64(i)])) for i in range(4)]
        x, dy = (
            [at(b, b.inttoptr(data, o.c.type), feature, I64(lanes)) for feature in features]
            for data, features in [(words[0], rows), (words[2], columns)]
        )
        with cgutils.for_range(b, o.k) as loop:
            right = [v.load(b, at(b, line, loop.index, words[3]), lanes) for line in dy]
            for line, totals in zip(x, sums):
                value = v.load(b, at(b, line, loop.index, words[1]), lanes)
                for other, total in zip(right, totals):
                    b.store(v.multiply_add(b, value, other, b.load(total)), total)
    found = v.lane_sums(b, [b.load(total) for totals in sums for total in totals])
    # Columns past the last are padding, which is to stay 0. Rows past it repeat the last.
    inside = v.mask(b, b.sub(o.n, left), DOT_COLUMNS)
    for i, row in enumerate(rows):
        own = v.shuffle(b, found, found, [*range(i * DOT_COLUMNS, (i + 1) * DOT_COLUMNS)])
        zero = ir.Constant(own.type, None)
        v.store(b, b.gep(at(b, o.c, row, o.c_pitch), [left]), b.select(inside, own, zero))


@on_cell
def sum_over_lanes(b: Builder, o: Operands, table: Value, count: Value) -> None:
    """C is the `(m, n)` sum of `x.T @ dy` for `count` pairs of matrices, which have `k` rows."""
    with (
        cgutils.for_range_slice(b, I64(0), o.m, I64(DOT_ROWS)) as (top, _),
        cgutils.for_range_slice(b, I64(0), o.n, I64(DOT_COLUMNS)) as (left, _count),
    ):
        _gradient_tile(b, o, (table, count), top, left)
