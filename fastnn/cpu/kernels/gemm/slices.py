"""Adds up the results of a product that was cut along k."""

from typing import Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import Matrix, Reals, advance, prefetch_to_write, row
from fastnn.compiler.cpu.simd import lanes, load, splat, store, widen
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula

_CONSUME_AHEAD = 32  # vectors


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
