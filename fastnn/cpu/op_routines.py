"""Each op as a short routine of the kernels that models run. These are builders for `templates`."""

import numpy as np

from fastnn.cpu import elementwise, gemm, norm, norm_planes, row_norm, sharing, transfer
from fastnn.cpu.cells import Product
from fastnn.cpu.norm_steps import Vectors
from fastnn.cpu.pointers import ABSENT, Matrix
from fastnn.cpu.products import Multiplier
from fastnn.cpu.routine import Routine
from fastnn.cpu.sharing import VALUE_WORK
from fastnn.cpu.templates import Argument
from fastnn.cpu.workspace import DOUBLE, Workspace
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.network import padded

Built = tuple[Routine, int]
_RUN = 1024  # a flat array is shared out in rows of this many values


def _routine(dtype: np.dtype, work: int) -> Routine:
    return Routine(Workspace(dtype, sharing.parts_for(work)))


def _runs(x: Argument) -> list[tuple[int, int, int]]:
    """A contiguous array as long rows, then the rest: the first value, rows and width of each."""
    rows, rest = divmod(x.size, _RUN)
    return [run for run in [(0, rows, _RUN), (rows * _RUN, 1, rest)] if run[1] and run[2]]


def scan(
    x: Argument, found: Argument, contiguous: bool, low: float, high: float, whole: bool
) -> Built:
    routine = _routine(DOUBLE, x.size * VALUE_WORK // 4)
    for start, rows, width in _runs(x) if contiguous else [(0, *x.shape)]:
        strides = (_RUN, 1) if contiguous else x.strided[1:]
        data = x.address + start * x.dtype.itemsize
        record = transfer.Scan(data, *strides, found.address, width, start, whole, low, high)
        routine.add(transfer.scan(x.dtype), record, rows)
    return routine, 1


def matmul(a: Argument, b: Argument, bias: Argument, out: Argument, precision: str) -> Built:
    (m, k), n = a.shape, b.shape[1]
    routine = _routine(out.dtype, sharing.product_work(m, n, k))
    parts = routine.space.parts
    cuts = sharing.depth_cuts(m, n, k, parts)
    c, spacing, grid = out.rows, 0, (*sharing.grid(m, n, parts), 1)
    if cuts > 1:
        (c, spacing), grid = routine.space.slices(cuts, m, padded(n)), (1, 1, cuts)
    product = Product(a.strided, b.strided, c, bias.address, m, n, k, *grid, spacing)
    routine.add(*Multiplier(out.dtype, precision).step(product))
    if cuts > 1:
        routine.barrier()
        routine.add(gemm.sum_slices, gemm.Slices(c, spacing, cuts, out.rows, n), m)
    return routine, 1


def column_sums(x: Argument, out: Argument) -> Built:
    (rows, width), routine = x.shape, _routine(x.dtype, x.size * VALUE_WORK)
    total, moment = routine.space.doubles_per_part(width, 2)
    record = norm.Sums(x.rows, ABSENT, ABSENT, ABSENT, ABSENT, total, moment, width)
    routine.add(norm.sum_columns, record, rows)
    routine.barrier()
    routine.add(norm.sum_parts, norm.Total(total, out.address, width), 1)
    return routine, 1


def activate(x: Argument, dy: Argument, out: Argument, activation: ActivationLayer) -> Built:
    routine = _routine(x.dtype, x.size * VALUE_WORK)
    kernel = elementwise.activate(type(activation), "chain" if dy.address else "value")
    options = activation.parameter, activation.reach
    for start, rows, width in _runs(x):
        a, b, c = (Matrix(array.address + start * x.dtype.itemsize, _RUN) for array in (x, out, dy))
        routine.add(
            kernel, elementwise.Activate(a, b, c, ABSENT, ABSENT, ABSENT, width, *options), rows
        )
    return routine, 1


def batch_norm(
    x: Argument,
    dy: Argument,
    out: Argument,
    weight: Argument,
    bias: Argument,
    dweight: Argument,
    dbias: Argument,
    mean: Argument,
    var: Argument,
    eps: float,
    measure: bool,
) -> Built:
    """The backward pass if there is a `dy`, and otherwise the forward one."""
    (rows, channels, length), routine = x.shape, _routine(x.dtype, 2 * x.size * VALUE_WORK)
    if length > 1:
        addresses = (
            array.address for array in (x, dy, out, weight, bias, dweight, dbias, mean, var)
        )
        record = norm_planes.Planes._make([*addresses, *x.shape, measure, eps])
        routine.add(norm_planes.backward if dy.address else norm_planes.forward, record, channels)
        return routine, 1
    vectors = Vectors(routine.space, channels, eps)
    vectors.use(mean.address, var.address)
    if measure:
        routine.add(norm.measure, vectors.measure(x.rows))
        routine.barrier()
        routine.add(norm.merge, vectors.merge(), 1)
        routine.barrier()
    routine.add(norm.prepare, vectors.terms(Matrix(weight.address, 0), Matrix(bias.address, 0)))
    if dy.address:
        routine.add(norm.sum_columns, vectors.sums(dy.rows, ABSENT, ABSENT, x.rows))
        routine.barrier()
        gradients = out.rows, dweight.address, dbias.address
        routine.add(norm.backward, vectors.gradient(dy.rows, x.rows, *gradients, measured=True))
    else:
        routine.add(elementwise.activate(None, "value"), vectors.normalize(x.rows, out.rows))
    return routine, rows


def norm_of_rows(
    x: Argument,
    dy: Argument,
    out: Argument,
    weight: Argument,
    bias: Argument,
    dweight: Argument,
    dbias: Argument,
    mean: Argument,
    var: Argument,
    eps: float,
    centered: bool,
) -> Built:
    """As for `batch_norm`."""
    (_, groups, channels, length), routine = x.shape, _routine(x.dtype, 2 * x.size * VALUE_WORK)
    vectors = weight.address, bias.address, mean.address, var.address
    record = row_norm.Segments(
        x.rows, out.rows, *vectors, groups, channels, length, centered, eps, 1, dy.rows
    )
    if dy.address:
        row_norm.add_backward(routine, record, mean.size, dweight.address, dbias.address)
        routine.resume()
    else:
        routine.add(row_norm.forward, record, mean.size)
    return routine, 1
