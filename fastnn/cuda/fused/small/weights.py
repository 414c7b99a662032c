"""The kernel that ends a step: every parameter's gradient and update, a square for each block."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.fused import learning
from fastnn.cuda.fused.learning import NO_STATE
from fastnn.cuda.fused.small import products
from fastnn.cuda.fused.small.products import THREADS, Side
from fastnn.cuda.fused.tiles import NO_QUAD, SIDE, ZERO, Matrix
from fastnn.cuda.kernels import table
from fastnn.cuda.kernels.learning import Flat
from fastnn.plan.operations import UpdateKind

SQUARE = 2 * SIDE


class Piece(NamedTuple):
    """Up to `SQUARE` rows and columns of parameters, whose gradient is `x.T @ dz`."""

    offset: int  # of the square's corner, in the flat buffers
    pitch: int
    rows: int
    columns: int
    x: int  # the address of the square's first input feature; 0 for the batch's own input
    first_input: int
    dz: int  # the address of its first output feature; 0 if the gradient is in its buffer already
    late: int  # whether the gradient depends on the kernel just before this one


_FIELDS = len(Piece._fields)
_fields = tabulated(_FIELDS, lambda i, address: pointer(address, np.int64)[i])


@functools.cache
def weights_kernel(precision: str, update: UpdateKind, depth: int) -> Kernel:
    """`depth` is the pitch of the activations, which are 0 past the batch's rows."""
    fetch, apply = learning.learner(update)
    plain, transposed = Side(2, transposed=False), Side(2, transposed=True)
    multiply = products.product(precision, plain, plain, depth, awaits=False)
    multiply_input = products.product(precision, transposed, plain, depth, awaits=True)

    @kernel(
        threads=THREADS,
        blocks=products.residents(4),
        shared=products.scratch_bytes(4),
        overlaps=True,
        quick_division=True,
    )
    def learn_weights(
        jobs: int, x: Matrix, flat: Flat, decayed: int, batch: int, result: int
    ) -> None:
        job, tile = Piece(*_fields(jobs + 8 * _FIELDS * cuda.blockIdx.x)), cuda.threadIdx.x >> 6
        element = 4 * (cuda.threadIdx.x & 63)
        row, column = products.position(element)
        row, column = row + SIDE * (tile >> 1), column + SIDE * (tile & 1)
        offset = job.offset + row * job.pitch + column
        inside = (row < job.rows) & (column < job.columns)
        state = fetch(flat, offset) if inside else NO_STATE
        coefficients = table.coefficients_of(batch, ZERO)

        dz = Matrix(job.dz, depth, job.columns, depth)
        if job.dz == 0:
            ptx.await_predecessor()
            gradient = learning.load_quad(flat.gradients + 4 * offset) if inside else NO_QUAD
        else:
            if job.x == 0:
                multiply_input(x, job.first_input, dz, 0)
            else:
                if job.late:
                    ptx.await_predecessor()
                multiply(Matrix(job.x, depth, job.rows, depth), 0, dz, 0)
            gradient = products.total_quad(tile, element)
        ptx.await_predecessor()  # it may still be reading these weights
        if inside:
            apply(flat, offset, state, gradient, offset < decayed, coefficients, result)

    return learn_weights
