"""Finds the entries of a table that a block of rows uses, and gathers them."""

import functools
from typing import Annotated, Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import processor as cpu
from fastnn.compiler.cpu.kernel import Kernel, Ref
from fastnn.compiler.cpu.pointers import (
    Matrix,
    Reals,
    advance,
    pointer_like,
    pointer_to,
    present,
    row,
)
from fastnn.compiler.cpu.short import zeros_for
from fastnn.compiler.cpu.simd import lanes, lanewise, load, load_like, splat, store
from fastnn.cpu.runtime.walker import kernel
from fastnn.formulas.elementary import formula
from fastnn.formulas.inputs import MOST_AXES, Group, along, code

Entries = Annotated[Any, np.int32]

BLOCK = 256  # rows whose corners are located at once
_MOST_CORNERS = 1 << MOST_AXES
_UNROLLED = 1, 2, 4, 8  # the widths that have kernels of their own


def scratch_bytes(block: int) -> int:
    """For entries, weights and slopes, and then for coordinates and directions."""
    return 8 * block * (3 * _MOST_CORNERS + 2 * MOST_AXES)


def variant(axes: int, width: int) -> tuple[int, int]:
    """The arguments of `gather` and `scatter`: the corners, and the width if it is unrolled."""
    return 1 << axes, width if width in _UNROLLED else 0


class Layout(NamedTuple):
    """`count` groups, the address of the kernel `locate`, and the rows that this takes at once."""

    groups: Annotated[Any, Group]
    count: int  # type: ignore[assignment]
    axes: int
    locate: int
    block: int


class Points(NamedTuple):
    """`x` and any `direction` have a row for each axis, or `x` one of codes."""

    x: Matrix
    direction: Matrix
    count: int  # type: ignore[assignment]
    layout: Layout
    group: int


@kernel(Points)
def locate(step: Ref, scratch: Ref) -> None:
    """Leaves a row of `block` entries for each corner in the scratch, and their weights after."""
    s = step[0]
    group, block, vector = s.layout.groups[s.group], s.layout.block, lanes(s.x.data)
    entries = pointer_to(np.int32, scratch)
    weights = pointer_like(s.x.data, advance(entries, 2 * _MOST_CORNERS * block))
    slopes, zero = advance(weights, _MOST_CORNERS * block), splat(weights, 0)
    for i in range(0, s.count, vector):
        entry, weight = lanewise(code, load(s.x.data, i, vector), group.size)
        if s.layout.axes:
            entry, weight = lanewise(_first_corner, zero)
        store(entries, i, vector, entry)
        store(weights, i, vector, weight)
        store(slopes, i, vector, zero)
    for axis in range(s.layout.axes):
        x, level = row(s.x, axis), (group.resolution, group.strides[axis], group.mask)
        direction = row(s.direction, axis) if present(s.direction.data) else x
        for corner in range((2 << axis) - 1, -1, -1):
            side = corner >> axis
            for i in range(0, s.count, vector):
                old, new = (corner - (side << axis)) * block + i, corner * block + i
                entry, weight, slope = lanewise(
                    along,
                    load(x, i, vector),
                    load(direction, i, vector),
                    load_like(zero, entries, old, vector),
                    load(weights, old, vector),
                    load(slopes, old, vector),
                    side,
                    level,
                )
                store(entries, new, vector, entry)
                store(weights, new, vector, weight)
                store(slopes, new, vector, slope)


@formula
def _first_corner(zero: Any) -> tuple[np.int32, Any]:
    return np.int32(0), type(zero)(1)


@formula
def located(points: Points, scratch: int) -> tuple[Entries, Reals]:
    """Each corner's entries and factors: its weights, or with a direction their slopes."""
    entries, size = pointer_to(np.int32, scratch), _MOST_CORNERS * points.layout.block
    cpu.invoke(points.layout.locate, points, entries)
    weights = pointer_like(points.x.data, advance(entries, 2 * size))
    return entries, advance(weights, size if present(points.direction.data) else 0)


@formula
def transpose(x: Matrix, top: int, rows: int, column: int, columns: int, out: Matrix) -> None:
    for j in range(columns if present(x.data) else 0):
        source, target = advance(row(x, top), column + j), row(out, j)
        for i in range(rows):
            target[i] = source[i * x.pitch]


class Gather(NamedTuple):
    """Items are rows. If `scratch` is 0, it takes the part's."""

    layout: Layout
    table: Reals
    x: Matrix
    direction: Matrix
    out: Matrix
    scratch: int = 0


@functools.cache
def gather(corners: int, unrolled: int) -> Kernel:
    @kernel(Gather, corners, unrolled)
    def gather_rows(step: Ref, part: Ref) -> None:
        s, p = step[0], part[0]
        layout, block, scratch = s.layout, s.layout.block, s.scratch or p.scratch
        x = Matrix(pointer_like(s.table, scratch + 24 * _MOST_CORNERS * block), block)
        direction = Matrix(row(x, MOST_AXES), block) if present(s.direction.data) else s.direction
        for top in range(p.first, p.last, block):
            rows = min(block, p.last - top)
            transpose(s.x, top, rows, 0, layout.axes, x)
            transpose(s.direction, top, rows, 0, layout.axes, direction)
            for number in range(layout.count):
                group = layout.groups[number]
                width, table = group.width, advance(s.table, group.start)
                out = Matrix(advance(row(s.out, top), group.out), s.out.pitch)
                if corners == 1 and not group.size:
                    for i in range(rows):
                        source, target = advance(row(s.x, top + i), group.column), row(out, i)
                        for j in range(0, width, lanes(table)):
                            store(target, j, width - j, load(source, j, width - j))
                    continue
                transpose(s.x, top, rows, group.column, corners == 1, x)
                entries, factors = located(Points(x, direction, rows, layout, number), scratch)
                width, zero = unrolled or width, zeros_for(table, unrolled)
                for i in range(rows):
                    for j in range(0, width, unrolled or lanes(table)):
                        total = zero
                        for at in range(corners):
                            place = entries[at * block + i] * width + j
                            values = load_like(zero, table, place, width - j)
                            total += values * factors[at * block + i]
                        store(row(out, i), j, width - j, total)

    return gather_rows
