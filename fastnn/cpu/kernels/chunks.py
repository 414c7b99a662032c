"""Takes a large batch through a network a few rows at a time, so that they stay in the cache.

Each part runs a routine of its own on its chunks, and adds up their gradients in float64.
"""

from typing import NamedTuple

from fastnn.compiler.cpu.kernel import Ref
from fastnn.compiler.cpu.pointers import DoubleMatrix, Matrix, Words, changed, pointer_like, row
from fastnn.compiler.cpu.simd import lanes, load, load_like, store, widen
from fastnn.cpu.kernels.gemm.cells import even_step
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.walker import kernel, run_phase, with_items


class Chunks(NamedTuple):
    """For each part: its routine's code, the `size` gradients that this writes, and their sums."""

    codes: Words
    gradients: Matrix
    sums: DoubleMatrix
    size: int
    rows: int  # the most in a chunk


@kernel(Chunks)
def for_chunks(step: Ref, part: Ref) -> None:
    s, p = step[0], part[0]
    gradients, sums = row(s.gradients, p.number), row(s.sums, p.number)
    vector = lanes(gradients)
    batch_norm.clear(sums, s.size)
    rows, alone = even_step(p.last - p.first, s.rows, 1), with_items(p, 0, 1, 0, 0)
    for top in range(p.first, p.last, rows):
        chunk = changed(changed(alone, "start", p.start + top), "rows", min(rows, p.last - top))
        run_phase(pointer_like(s.codes, s.codes[p.number]), 0, chunk)
        for j in range(0, s.size, vector):
            gradient = widen(load(gradients, j, vector))
            store(sums, j, vector, load_like(gradient, sums, j, vector) + gradient)
