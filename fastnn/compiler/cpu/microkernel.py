"""The innermost routines of a matrix product, generated for the host's registers.

The tile kernel keeps a tile of C in registers. For each k it loads one row of B's panel and
broadcasts one column of A, so A may have any strides and its transpose costs nothing.

The two row kernels take a row of A at a time, and visit only the bits that are set in that row's
mask. They load a vector for each multiply-add, so they need B's panel in the L1 cache.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastnn.compiler.cpu import vector_ir as v
from fastnn.compiler.cpu.host import CACHE_LINE, UNIT
from fastnn.compiler.cpu.simd import Context, Type, Typed
from fastnn.compiler.cpu.vector_ir import I1, I32, I64, Builder, Value

VECTORS = UNIT.registers // 8  # across a full panel of B: 6 x 4 tiles with 32 registers, or 6 x 2
ROW_VECTORS = UNIT.registers // 2  # the most of one row that a row kernel keeps in registers
DOT_COLUMNS = UNIT.registers // 8  # in a tile of `multiply_dots`
DOT_ROWS = 4
_MAX_HEIGHT = 8  # each row of A takes a general register
_IN_FLIGHT = 6  # with fewer independent sums, a tile waits on the latency of the multiply-add
_PREFETCH_DEPTH = 32  # a shallower tile is done before C could arrive
_DOT_CHAINS = 4


def heights(vectors: int) -> list[int]:
    """The tiles for a panel this wide, tallest first. The short ones are for the last rows."""
    tallest = min(_MAX_HEIGHT, (UNIT.registers - vectors - 2) // vectors)
    return [tallest] + [height for height in (4, 2) if height * vectors >= _IN_FLIGHT]


class Operands(NamedTuple):
    """The fields of a `cells.Cell`, as values in the IR."""

    m: Value
    n: Value
    k: Value
    a: Value
    a_down: Value
    a_across: Value
    b: Value
    b_down: Value
    b_across: Value
    c: Value
    c_pitch: Value
    addend: Value
    addend_pitch: Value
    factor: Value
    factor_pitch: Value
    gate: Value

    @property
    def register(self) -> Any:
        return ir.VectorType(self.c.type.pointee, v.lanes_of(self.c.type.pointee))


def on_cell(emit: Callable[..., None]) -> Any:
    """An intrinsic of a `Cell` and any further arguments, from `emit(b, operands, *others)`."""

    @intrinsic
    def routine(_: Context, *kinds: Type) -> Typed:
        def codegen(ctx: Context, b: Builder, sig: Any, packed: list[Value]) -> Value:
            cell, *others = cgutils.unpack_tuple(b, packed[0])
            fields = [
                leaf
                for field, kind in zip(cgutils.unpack_tuple(b, cell), kinds[0])
                for leaf in (cgutils.unpack_tuple(b, field) if hasattr(kind, "fields") else [field])
            ]
            emit(b, Operands(*fields), *others)
            return ctx.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(kinds)), codegen

    return routine


def at(b: Builder, base: Value, index: Value, pitch: Value, vector: int = 0) -> Value:
    """`base + index * pitch`, and so many vectors on."""
    return b.gep(base, [b.add(b.mul(index, pitch), I64(vector * v.lanes_of(base.type.pointee)))])


def _for_width(b: Builder, o: Operands, size: Value, most: int) -> Iterator[list[Value | None]]:
    """Opens a branch for each count of vectors that `size` elements may take, up to `most`.

    It yields the vectors' `count` arguments: only the last one may be partial.
    """
    lanes = o.register.count
    width = b.udiv(b.add(size, I64(lanes - 1)), I64(lanes))
    for vectors in range(1, most + 1):
        with b.if_then(b.icmp_signed("==", width, I64(vectors))):
            yield [None] * (vectors - 1) + [b.sub(size, I64((vectors - 1) * lanes))]


def _load_row(b: Builder, base: Value, index: Value, pitch: Value, counts: list[Any]) -> list[Any]:
    lanes = v.lanes_of(base.type.pointee)
    return [v.load(b, at(b, base, index, pitch, j), lanes, n) for j, n in enumerate(counts)]


def tile_rows(b: Builder, o: Operands, top: Value, height: int) -> list[Value]:
    """A tile's rows. Those past the end repeat the last one, so a tile serves several heights."""
    last = b.sub(o.m, I64(1))
    return [v.call(b, "llvm.smin.i64", I64, b.add(top, I64(i)), last) for i in range(height)]


def zeros(b: Builder, o: Operands, counts: list[Any]) -> list[Value]:
    return [cgutils.alloca_once_value(b, o.register(None)) for _ in counts]


def emit_factor(
    b: Builder, o: Operands, totals: list[Value], factors: Callable[[], Iterable[Value]]
) -> None:
    """Multiplies the sums by any factor, or by the gate where that is not 0."""
    zero = o.register(None)
    with (
        b.if_then(cgutils.is_not_null(b, o.factor)),
        b.if_else(b.fcmp_ordered(">", o.gate, o.gate.type(0))) as (gates, multiplies),
    ):
        with gates:
            gate = v.splat(b, b.fptrunc(o.gate, o.register.element), o.register.count)
            for total, factor in zip(totals, factors()):
                open_ = b.fcmp_unordered("!=", factor, zero)
                b.store(b.select(open_, b.fmul(b.load(total), gate), zero), total)
        with multiplies:
            for total, factor in zip(totals, factors()):
                b.store(b.fmul(b.load(total), factor), total)


def _emit_ending(
    b: Builder, o: Operands, top: Value, sums: list[list[Value]], counts: list[Any]
) -> None:
    """Writes the sums to C's rows from `top` on, as far as there are any."""
    done, left = b.append_basic_block(), b.sub(o.m, top)
    pitches = o.c_pitch, o.addend_pitch, o.factor_pitch
    rows = [at(b, base, top, pitch) for base, pitch in zip((o.c, o.addend, o.factor), pitches)]
    for i, totals in enumerate(sums):
        if i:
            b.cbranch(b.icmp_signed(">", left, I64(i)), more := b.append_basic_block(), done)
            b.position_at_end(more)
            rows = [b.gep(row, [pitch]) for row, pitch in zip(rows, pitches)]
        c, addend, factor = rows
        with b.if_then(cgutils.is_not_null(b, o.addend)):
            for total, value in zip(totals, _load_row(b, addend, I64(0), I64(0), counts)):
                b.store(b.fadd(b.load(total), value), total)
        emit_factor(b, o, totals, functools.partial(_load_row, b, factor, I64(0), I64(0), counts))
        for j, (total, count) in enumerate(zip(totals, counts)):
            v.store(b, b.gep(c, [I64(j * o.register.count)]), b.load(total), count)
    b.branch(done)
    b.position_at_end(done)


def _tile_kernel(multiply_add: Callable[[Builder, Value, Value, Value], Value]) -> Any:
    def tile(b: Builder, o: Operands, top: Value, height: int, counts: list[Any]) -> None:
        rows = tile_rows(b, o, top, height)
        a_rows = [at(b, o.a, row, o.a_down) for row in rows]
        sums = [zeros(b, o, counts) for _ in rows]
        with (
            b.if_then(b.icmp_signed(">", o.k, I64(_PREFETCH_DEPTH))),
            cgutils.for_range(b, b.add(rows[-1], I64(1)), top) as row,
        ):
            for j in range(0, len(counts), CACHE_LINE // UNIT.size):
                v.prefetch(b, at(b, o.c, row.index, o.c_pitch, j), write=True)
                with b.if_then(cgutils.is_not_null(b, o.factor)):
                    v.prefetch(b, at(b, o.factor, row.index, o.factor_pitch, j), write=False)
        with cgutils.for_range(b, o.k) as loop:
            right = _load_row(b, o.b, loop.index, o.b_down, counts)
            for a_row, row_sums in zip(a_rows, sums):
                left = v.splat(b, b.load(at(b, a_row, loop.index, o.a_across)), o.register.count)
                for vector, total in zip(right, row_sums):
                    b.store(multiply_add(b, left, vector, b.load(total)), total)
        _emit_ending(b, o, top, sums, counts)

    def shortest(b: Builder, o: Operands, top: Value, options: list[int], counts: Any) -> None:
        """The shortest of the tiles that covers the rows from `top`, or else the tallest."""
        height, *shorter = options
        if not shorter:
            tile(b, o, top, height, counts)
            return
        with b.if_else(b.icmp_signed(">", b.sub(o.m, top), I64(shorter[0]))) as (tall, short):
            with tall:
                tile(b, o, top, height, counts)
            with short:
                shortest(b, o, top, shorter, counts)

    def panel(b: Builder, o: Operands) -> None:
        for counts in _for_width(b, o, o.n, VECTORS):
            options = heights(len(counts))
            with cgutils.for_range_slice(b, I64(0), o.m, I64(options[0])) as (top, _count):
                shortest(b, o, top, options, counts)

    return on_cell(panel)


# These run the tiles down a cell whose B is one panel with contiguous rows. For the second, each
# element of A and B holds the bfloat16 values of two k's.
multiply_panel = _tile_kernel(v.multiply_add)
multiply_paired_panel = _tile_kernel(v.multiply_add_pairs)


def _dot_tile(b: Builder, o: Operands, top: Value, width: int) -> None:
    rows, lanes = tile_rows(b, o, top, DOT_ROWS), o.register.count
    a_rows = [at(b, o.a, row, o.a_down) for row in rows]
    columns = [at(b, o.b, I64(j), o.b_across) for j in range(width)]
    sums = [zeros(b, o, rows) for _ in columns]
    with cgutils.for_range_slice(b, I64(0), o.k, I64(lanes)) as (k, _count):
        values = [v.load(b, b.gep(line, [k]), lanes, b.sub(o.k, k)) for line in a_rows + columns]
        for right, column_sums in zip(values[DOT_ROWS:], sums):
            for left, total in zip(values, column_sums):
                b.store(v.multiply_add(b, left, right, b.load(total)), total)
    for j, column_sums in enumerate(sums):
        totals = v.lane_sums(b, [b.load(total) for total in column_sums])
        results = [b.extract_element(totals, I32(i)) for i in range(DOT_ROWS)]
        slots = [cgutils.alloca_once_value(b, result) for result in results]
        with b.if_then(cgutils.is_not_null(b, o.addend)):
            for row, result, slot in zip(rows, results, slots):
                addend = b.load(b.gep(at(b, o.addend, row, o.addend_pitch), [I64(j)]))
                b.store(b.fadd(result, addend), slot)
        for row, slot in zip(rows, slots):
            b.store(b.load(slot), b.gep(at(b, o.c, row, o.c_pitch), [I64(j)]))


@on_cell
def multiply_dots(b: Builder, o: Operands) -> None:
    """A cell of a few columns and no factor. A's rows and B's columns are contiguous."""
    for width in range(1, DOT_COLUMNS + 1):
        with (
            b.if_then(b.icmp_signed("==", o.n, I64(width))),
            cgutils.for_range_slice(b, I64(0), o.m, I64(DOT_ROWS)) as (top, _count),
        ):
            _dot_tile(b, o, top, width)


@contextlib.contextmanager
def _bit_loop(b: Builder, mask: Value) -> Iterator[Callable[[], Value]]:
    """A loop that ends once its function, which gives the place of the next set bit, finds none."""
    bits = cgutils.alloca_once_value(b, mask)
    start, end = b.append_basic_block(), b.append_basic_block()

    def next_bit() -> Value:
        left, more = b.load(bits), b.append_basic_block()
        b.cbranch(b.icmp_unsigned("!=", left, I64(0)), more, end)
        b.position_at_end(more)
        b.store(b.and_(left, b.sub(left, I64(1))), bits)
        return v.call(b, "llvm.cttz.i64", I64, left, I1(1))

    b.branch(start)
    b.position_at_end(start)
    yield next_bit
    b.branch(start)
    b.position_at_end(end)


def _fetch(b: Builder, ahead: Value, i: Value) -> None:
    """Starts row `i`'s share of a `sparse.Ahead` on its way to the L2 cache."""
    data, pitch, lines, length, share = cgutils.unpack_tuple(b, ahead)
    first, step = b.mul(i, share), I64(CACHE_LINE // v.size_of(data.type.pointee))
    with b.if_then(b.icmp_signed("<", first, lines)):
        last = v.call(b, "llvm.smin.i64", I64, b.add(first, share), lines)
        with (
            cgutils.for_range(b, last, first) as line,
            cgutils.for_range_slice(b, I64(0), length, step) as (j, _count),
        ):
            v.prefetch(b, b.gep(at(b, data, line.index, pitch), [j]), write=False, level=2)


@on_cell
def add_rows(b: Builder, o: Operands, masks: Value, ahead: Value) -> None:
    """Row `i` of C from the k's in `masks[i]`. The rows of A and of B are contiguous."""
    for counts in _for_width(b, o, o.n, ROW_VECTORS):
        with cgutils.for_range(b, o.m) as loop:
            i = loop.index
            a_row = at(b, o.a, i, o.a_down)
            _fetch(b, ahead, i)
            chains = [zeros(b, o, counts) for _ in range(-(-4 // len(counts)))]
            with _bit_loop(b, b.load(b.gep(masks, [i]))) as next_bit:
                for sums in chains:
                    k = next_bit()
                    left = v.splat(b, b.load(b.gep(a_row, [k])), o.register.count)
                    for vector, total in zip(_load_row(b, o.b, k, o.b_down, counts), sums):
                        b.store(v.multiply_add(b, left, vector, b.load(total)), total)
            for other in chains[1:]:
                for total, more in zip(chains[0], other):
                    b.store(b.fadd(b.load(total), b.load(more)), total)
            _emit_ending(b, o, i, chains[:1], counts)


@on_cell
def add_dots(b: Builder, o: Operands, masks: Value, ahead: Value) -> None:
    """Adds to `C[i, j]` for the j's in `masks[i]`. A's rows and B's columns are contiguous."""
    for counts in _for_width(b, o, o.k, ROW_VECTORS):
        with cgutils.for_range(b, o.m) as loop:
            i = loop.index
            _fetch(b, ahead, i)
            left, c_row = _load_row(b, o.a, i, o.a_down, counts), at(b, o.c, i, o.c_pitch)
            with _bit_loop(b, b.load(b.gep(masks, [i]))) as next_bit:
                j = next_bit()
                terms = list(zip(left, _load_row(b, o.b, j, o.b_across, counts)))
                sums = [b.fmul(x, y) for x, y in terms[:_DOT_CHAINS]]
                for x, y in terms[_DOT_CHAINS:]:
                    sums.append(v.multiply_add(b, x, y, sums.pop(0)))
                while len(sums) > 1:
                    sums.append(b.fadd(sums.pop(0), sums.pop(0)))
                target = b.gep(c_row, [j])
                b.store(b.fadd(b.load(target), v.reduce(b, sums[0], b.fadd)), target)
