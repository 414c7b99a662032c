"""Each op as a short routine of the kernels that models run. These are builders for `templates`."""

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, Matrix
from fastnn.cpu.eager.templates import Argument
from fastnn.cpu.kernels import copies, elementwise, transfer, update
from fastnn.cpu.kernels.gemm.cells import Gemm
from fastnn.cpu.kernels.gemm.choice import Multiplier
from fastnn.cpu.kernels.gemm.slices import Slices, sum_slices
from fastnn.cpu.kernels.norms import batch_norm, channel_norm, row_norm
from fastnn.cpu.runtime import sharing
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.sharing import VALUE_WORK
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.parameters import ALIGNMENT, padded

_RUN = 1024  # a flat array is shared out in rows of this many values
_TILE_DEPTH = 16  # starting and storing a tile takes as long as this many of its terms
# Down a column of the result, a core prefetches this many of the next part's rows, and each of
# their values then costs this much work. A model's own matrices have gaps for that.
_BORDER_ROWS, _BORDER_WORK = 40, 85
_SUMS_A_MEETING = 1000  # adding up this many of a part's sums takes as long as meeting it
_LONG_SUM = 16  # times the result's longer side; or else a run of terms for each of its rows


def _routine(dtype: np.dtype, work: int, meetings: float = 1) -> Routine:
    return Routine(Workspace(dtype, sharing.parts_for(work, meetings)))


def _runs(x: Argument) -> list[tuple[int, int, int]]:
    """A contiguous array as long rows, then the rest: the first value, rows and width of each."""
    rows, rest = divmod(x.size, _RUN)
    return [run for run in [(0, rows, _RUN), (rows * _RUN, 1, rest)] if run[1] and run[2]]


def scan(arrays: list[Argument], contiguous: bool, low: float, high: float, whole: bool) -> Routine:
    x, found = arrays
    routine = _routine(DOUBLE, x.size * VALUE_WORK // 4)
    for start, rows, width in _runs(x) if contiguous else [(0, *x.shape)]:
        strides = (_RUN, 1) if contiguous else x.strided[1:]
        data = x.address + start * x.dtype.itemsize
        record = transfer.Scan(data, *strides, found.address, width, start, whole, low, high)
        routine.add(transfer.scan(x.dtype), record, rows)
    return routine


def convert(arrays: list[Argument]) -> Routine:
    """Copies a matrix of floats with any strides, or a contiguous vector, to a contiguous one."""
    x, out = arrays
    routine = _routine(out.dtype, x.size * VALUE_WORK)
    for start, rows, width in _runs(x) if len(x.shape) == 1 else [(0, *x.shape)]:
        down, across = x.strided[1:] if len(x.shape) == 2 else (_RUN, 1)
        source = x.address + start * x.dtype.itemsize
        target = Matrix(out.address + start * out.dtype.itemsize, width)
        record = copies.Convert(source, down, across, target, width)
        routine.add(copies.convert(x.dtype), record, rows)
    return routine


def blend(arrays: list[Argument], fades: bool) -> Routine:
    source, out, factor = arrays
    routine = _routine(out.dtype, out.size * VALUE_WORK // 8)
    record = update.Blend(source.address, out.address, factor.address, fades)
    routine.add(update.blend, record, out.size // ALIGNMENT)
    return routine


def _shared_work(m: int, n: int, k: int) -> int:
    """A product's work, or 0 if threads would lose more at their border than they gain."""
    work = sharing.product_work(m, n, k + _TILE_DEPTH) * min(4 * n, ALIGNMENT) // ALIGNMENT
    return work if work > 2 * min(m // 2, _BORDER_ROWS) * n * _BORDER_WORK else 0


def matmul(arrays: list[Argument], precision: str) -> Routine:
    a, b, bias, out = arrays
    (m, k), n = a.shape, b.shape[1]
    routine = _routine(out.dtype, _shared_work(m, n, k) * out.dtype.itemsize // 4)
    parts = routine.space.parts
    # No thread has just written the operands, so only a long sum is worth adding up in slices.
    long = k > min(_LONG_SUM * max(m, n), _RUN * m, sharing.LONGEST_SUM)
    cuts = sharing.depth_cuts(m, n, k, parts) if long else 1
    product = Gemm(a=a.strided, b=b.strided, c=out.rows, m=m, n=n, k=k, bias=bias.address)
    if cuts > 1:
        c, spacing = routine.space.slices(cuts, m, padded(n))
        product = product._replace(c=c, k_cuts=cuts, spacing=spacing)
    else:
        product = product.cut(*sharing.grid(m, n, k, parts))
    for step in Multiplier(out.dtype, precision).steps(product):
        routine.add(*step)
    if cuts > 1:
        routine.barrier()
        routine.add(sum_slices, Slices(c, spacing, cuts, out.rows, n), m)
    return routine


def column_sums(arrays: list[Argument]) -> Routine:
    x, out = arrays
    (rows, width), routine = x.shape, _routine(x.dtype, x.size * VALUE_WORK)
    total, moment = routine.space.doubles_per_part(width, 2)
    record = batch_norm.Sums(x.rows, ABSENT, ABSENT, total, moment, width)
    routine.add(batch_norm.sum_columns, record, rows)
    routine.barrier()
    routine.add(batch_norm.sum_parts, batch_norm.Total(total, out.address, width), 1)
    return routine


def activate(arrays: list[Argument], activation: ActivationLayer) -> Routine:
    x, dy, out = arrays
    routine = _routine(x.dtype, x.size * VALUE_WORK)
    kernel = elementwise.activate(type(activation), "chain" if dy.address else "value")
    parameter, reach = activation.parameter, activation.reach
    for start, rows, width in _runs(x):
        a, b, c = (Matrix(array.address + start * x.dtype.itemsize, _RUN) for array in (x, out, dy))
        record = elementwise.Activate(a, b, width, slope=c, parameter=parameter, reach=reach)
        routine.add(kernel, record, rows)
    return routine


def norm_of_channels(arrays: list[Argument], eps: float, measure: bool) -> Routine:
    """The arrays are those of `NormArrays`."""
    x, addresses = arrays[0], channel_norm.Arrays._make(array.address for array in arrays)
    routine = _routine(x.dtype, x.size * VALUE_WORK // 2)  # its parts have a barrier to pay for
    channel_norm.add_steps(routine, addresses, x.shape, eps, measure)
    return routine


def norm_of_rows(arrays: list[Argument], eps: float, centered: bool) -> Routine:
    """As for `norm_of_channels`."""
    x, dy, out, weight, bias, dweight, dbias, mean, var = arrays
    _, groups, channels, length = x.shape
    routine = _routine(x.dtype, 2 * x.size * VALUE_WORK, 1 + dweight.size / _SUMS_A_MEETING)
    vectors = weight.address, bias.address, mean.address, var.address
    shape = groups, channels, length
    record = row_norm.Segments(x.rows, out.rows, *vectors, *shape, centered, eps, 1, dy.rows)
    if dy.address:
        row_norm.add_backward(routine, record, mean.size, dweight.address, dbias.address)
        routine.resume()
    else:
        routine.add(row_norm.forward, record, mean.size)
    return routine
