"""Takes a large batch through a network a few rows at a time, so that they stay in the cache.

Each part runs a routine of its own on its chunks, and adds up their gradients in float64.
"""

from typing import Annotated, Any, NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Matrix, Words, advance, pointer_like, row
from fastnn.compiler.cpu.simd import lanes, load, load_like, store, widen
from fastnn.cpu.kernels.gemm.cells import even_step
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.walker import Part, kernel, run_phase, span


class Term(NamedTuple):
    """One of a step's losses. Its batch comes `offset` rows of the table after the first one's."""

    offset: int
    weight: float


class Chunks(NamedTuple):
    """For each part: its routine's code, the `size` gradients that this writes, and their sums."""

    codes: Words
    gradients: Matrix
    sums: DoubleMatrix
    size: int
    rows: int  # the most in a chunk
    unit: int  # all chunks but the last have a multiple of this
    term: Annotated[Any, Term]


@kernel(Chunks)
def for_chunks(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    (offset, weight), gradients, sums = s.term[0], row(s.gradients, p.number), row(s.sums, p.number)
    batch, result = advance(p.batch, offset), advance(p.result, offset * p.parts)
    start, order, own_rows, all_rows = p.start, p.order, p.rows, p.all_rows
    if offset:
        start, order, own_rows = batch[0].start, batch[0].order, batch[0].rows
        all_rows = max(batch[0].all_rows, own_rows)
    first, last = span(own_rows, p.parts, p.number)
    rows, fresh, vector = even_step(last - first, s.rows, s.unit), offset == 0, lanes(gradients)
    if fresh and first == last:
        batch_norm.clear(sums, s.size)
    for top in range(first, last, rows):
        count = min(rows, last - top)
        chunk = Part(0, 1, 0, 0, start + top, count, all_rows, order, batch, result, p.scratch)
        run_phase(pointer_like(s.codes, s.codes[p.number]), 0, chunk)
        for j in range(0, s.size, vector):
            total = widen(load(gradients, j, vector)) * weight
            if not fresh:
                total += load_like(total, sums, j, vector)
            store(sums, j, vector, total)
        fresh = False
