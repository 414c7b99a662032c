"""A float64 map of each column: for fixed layers, and to fill a matrix with one row."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.cuda.kernels import gemm, walk
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.matrices import shape_of
from fastnn.cuda.kernels.walk import THREADS, Walk
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.runtime.device import Device
from fastnn.plan.parameters import padded

DOUBLE = Form(np.float64, 0)


def table(card: Card, rows: Any, real: Any = np.float64) -> Operand:
    """Rows of constants, as a plain matrix on the device."""
    height, width = np.shape(rows)
    array = card.from_host(np.pad(np.asarray(rows, real), ((0, 0), (0, padded(width) - width))))
    return Operand(
        Form(real, 0), Stored(array.address, array.strides[0], 0), height, width, owner=array
    )


@functools.cache
def scale_kernel(source: Form, target: Form) -> Kernel:
    read, read_terms, write = gemm.reader(source, 4), gemm.reader(DOUBLE, 4), gemm.writer(target, 4)
    real = target.real

    def scale_one(j: int, args: Any) -> Any:
        x, center, factor, shift = args
        return real((np.float64(x[j]) - center[j]) * factor[j] + shift[j])

    scaled = tabulated(4, scale_one)

    @device_function
    def emit(job: Any, x: Any, row: int, column: int) -> None:
        _, terms, out = job
        center, factor = read_terms(terms, 0, column), read_terms(terms, 1, column)
        write(out, row, column, scaled((x, center, factor, read_terms(terms, 2, column))))

    fetch = device_function(lambda job, row, column: read(job[0], row, column))
    apply = walk.traversal(np.float64, 4, fetch, emit)

    @kernel(threads=THREADS, overlaps=True)
    def scale_columns(where: Walk, x: Stored, terms: Stored, out: Stored) -> None:
        ptx.await_predecessor()
        apply(where, (x, terms, out))

    return scale_columns


def scale(device: Device, x: Operand, terms: Operand, out: Operand) -> None:
    """`out = (x - center) * factor + shift`, by the three rows of `terms`."""
    kernel = scale_kernel(x.form, out.form)
    walk.launch(device, kernel, shape_of(x), x.stored, terms.stored, out.stored)


def repeat(device: Device, row: Operand, terms: Operand, out: Operand) -> None:
    """`scale`, with the same `row` for each row of `out`."""
    scale(device, row._replace(stored=Stored(row.stored.address, 0, 0), rows=out.rows), terms, out)
