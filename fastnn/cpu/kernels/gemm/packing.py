"""Copies blocks of a product's operands to a thread's scratch, in the order they will be read."""

from fastnn.compiler.cpu.pointers import Matrix, Strided, advance, prefetch, row
from fastnn.compiler.cpu.shuffles import transpose_square
from fastnn.compiler.cpu.simd import lanes, load, store
from fastnn.compiler.jit import subroutine
from fastnn.cpu.kernels.gemm.cells import corner

# The scratch has a large area that stays in the L2 cache, then a medium one. The rest is small.
LARGE_BYTES, MEDIUM_BYTES = 256 << 10, 96 << 10
MEDIUM_AT, SMALL_AT = LARGE_BYTES, LARGE_BYTES + MEDIUM_BYTES

AHEAD = 8  # rows that are on their way from memory


@subroutine
def pack(x: Strided, rows: int, columns: int, out: Matrix, spacing: int) -> None:
    """Copies `x` to panels of `out.pitch` columns, `spacing` elements apart, in the order it lies.

    The panels have room for whole squares of a register's width.
    """
    step = lanes(out.data)
    if x.across == 1:
        whole = columns // step * step
        for i in range(rows):
            source, target, room = advance(x.data, i * x.down), row(out, i), out.pitch
            for j in range(0, whole, step):
                prefetch(source, j + AHEAD * x.down)
                store(target, j, step, load(source, j, step))
                room -= step
                if room == 0:
                    target, room = advance(target, spacing - out.pitch), out.pitch
            if whole < columns:
                store(target, whole, step, load(source, whole, columns - whole))
        return
    for j in range(0, columns, step):
        panel, place = divmod(j, out.pitch)
        strip = Matrix(advance(out.data, panel * spacing + place), out.pitch)
        if x.down == 1 and 4 * rows > step:
            for i in range(0, rows, step):
                source = corner(x, i, j).data
                transpose_square(source, x.across, columns - j, rows - i, row(strip, i), out.pitch)
        else:
            for i in range(rows):
                for lane in range(min(step, columns - j)):
                    row(strip, i)[lane] = corner(x, i, j + lane).data[0]
