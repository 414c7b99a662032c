"""The CPU back end: NumPy arrays, and each op as a short routine of the kernels that models run."""

import math

import numpy as np

from fastnn.cpu import elementwise, gemm, host, norm, norm_planes, row_norm, sharing, transfer
from fastnn.cpu.norm_steps import Vectors
from fastnn.cpu.pointers import ABSENT, Matrix, Strided, address, aligned_zeros
from fastnn.cpu.program import Program
from fastnn.cpu.routine import Routine
from fastnn.cpu.workspace import DOUBLE, Workspace
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.backend import Buffers, NormArrays
from fastnn.plan.network import padded
from fastnn.plan.steps import Plan

_RUN = 1024  # a flat array is shared out in rows of this many values


def _routine(dtype: np.dtype, work: int) -> Routine:
    return Routine(Workspace(dtype, sharing.parts_for(work)))


def _strided(x: np.ndarray) -> Strided:
    down, across = x.strides
    return Strided(address(x), down // x.itemsize, across // x.itemsize)


def _rows(x: np.ndarray) -> Matrix:
    return Matrix(address(x), math.prod(x.shape[1:]))


class CpuBackend:
    """See `plan.backend.Backend`."""

    name = "cpu"
    description = f"{host.UNIT.name} ({host.MODEL})"

    empty = staticmethod(np.empty)
    zeros = staticmethod(aligned_zeros)
    overlap = staticmethod(np.may_share_memory)

    def from_host(self, array: np.ndarray) -> np.ndarray:
        return array

    to_host = stage = from_host

    def copy(self, source: np.ndarray, out: np.ndarray) -> None:
        out[...] = source

    def find_invalid(self, x: np.ndarray, low: float, high: float, whole: bool) -> int:
        routine = _routine(DOUBLE, x.size * sharing.VALUE_WORK // 4)
        found = np.full(routine.space.parts, x.size, np.int64)
        (rows, width), (data, down, across) = x.shape, _strided(x)
        # Short contiguous rows are scanned as longer ones. The last few values follow as one more.
        length = _RUN if x.flags.c_contiguous else max(width, 1)
        if x.flags.c_contiguous:
            rows, down, across = x.size // length, length, 1
        kernel, limits = transfer.scan(x.dtype), (whole, low, high)
        routine.add(
            kernel, transfer.Scan(data, down, across, address(found), length, 0, *limits), rows
        )
        done = rows * length
        if done < x.size:
            rest = transfer.Scan(
                data + done * x.itemsize, 0, 1, address(found), x.size - done, done, *limits
            )
            routine.add(kernel, rest, 1)
        routine.once()
        first = int(found.min())
        return first if first < x.size else -1

    def build(self, plan: Plan, buffers: Buffers, rows: int | None) -> Program:
        return Program(plan, buffers, rows)

    def matmul(
        self, a: np.ndarray, b: np.ndarray, bias: np.ndarray | None, out: np.ndarray, precision: str
    ) -> None:
        (m, k), n = a.shape, b.shape[1]
        routine = _routine(out.dtype, sharing.product_work(m, n, k))
        parts = routine.space.parts
        cuts = sharing.depth_cuts(m, n, k, parts)
        c, spacing, grid = _rows(out), 0, (*sharing.grid(m, n, parts), 1)
        if cuts > 1:
            (c, spacing), grid = routine.space.slices(cuts, m, padded(n)), (1, 1, cuts)
        product = gemm.Product(_strided(a), _strided(b), c, address(bias), m, n, k, *grid, spacing)
        routine.add(gemm.multiply, product, max(cuts, parts))
        if cuts > 1:
            routine.barrier()
            routine.add(gemm.sum_slices, gemm.Slices(c, spacing, cuts, _rows(out), n), m)
        routine.once()

    def column_sums(self, x: np.ndarray, out: np.ndarray) -> None:
        rows, width = x.shape
        routine = _routine(x.dtype, x.size * sharing.VALUE_WORK)
        total, moment = routine.space.doubles_per_part(width, 2)
        routine.add(
            norm.sum_columns,
            norm.Sums(_rows(x), ABSENT, ABSENT, ABSENT, ABSENT, total, moment, width),
            rows,
        )
        routine.barrier()
        routine.add(norm.sum_parts, norm.Total(total, address(out), width), 1)
        routine.once()

    def activate(
        self, activation: ActivationLayer, x: np.ndarray, dy: np.ndarray | None, out: np.ndarray
    ) -> None:
        routine = _routine(x.dtype, x.size * sharing.VALUE_WORK)
        kernel = elementwise.activate(type(activation), "value" if dy is None else "chain")
        rows, rest = divmod(x.size, _RUN)
        options = activation.parameter, activation.reach
        for start, count, width in [(0, rows, _RUN), (rows * _RUN * x.itemsize, 1, rest)]:
            if count and width:
                a, b, c = (Matrix(address(array) + start, _RUN) for array in (x, out, dy))
                record = elementwise.Activate(a, b, c, ABSENT, ABSENT, ABSENT, width, *options)
                routine.add(kernel, record, count)
        routine.once()

    def batch_norm(self, x: np.ndarray, arrays: NormArrays, measure: bool, out: np.ndarray) -> None:
        rows, channels, length = x.shape
        routine = _routine(x.dtype, 2 * x.size * sharing.VALUE_WORK)
        if length > 1:
            record = _planes(x, None, out, arrays, None, None, measure)
            routine.add(norm_planes.forward, record, channels)
        else:
            vectors = _vectors(routine, arrays)
            if measure:
                routine.add(norm.measure, vectors.measure(_rows(x)))
                routine.barrier()
                routine.add(norm.merge, vectors.merge(), 1)
                routine.barrier()
            routine.add(norm.prepare, _terms(vectors, arrays))
            routine.add(
                elementwise.activate(None, "value"), vectors.normalize(_rows(x), _rows(out))
            )
        routine.once(rows)

    def batch_norm_backward(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        arrays: NormArrays,
        out: np.ndarray,
        dweight: np.ndarray,
        dbias: np.ndarray,
    ) -> None:
        rows, channels, length = x.shape
        routine = _routine(x.dtype, 2 * x.size * sharing.VALUE_WORK)
        if length > 1:
            record = _planes(x, dy, out, arrays, dweight, dbias, False)
            routine.add(norm_planes.backward, record, channels)
        else:
            vectors, g, z = _vectors(routine, arrays), _rows(dy), _rows(x)
            routine.add(norm.prepare, _terms(vectors, arrays))
            routine.add(norm.sum_columns, vectors.sums(g, ABSENT, ABSENT, z))
            routine.barrier()
            gradients = _rows(out), address(dweight), address(dbias)
            routine.add(norm.backward, vectors.gradient(g, z, *gradients, measured=True))
        routine.once(rows)

    def row_norm(self, x: np.ndarray, arrays: NormArrays, centered: bool, out: np.ndarray) -> None:
        routine = _routine(x.dtype, 2 * x.size * sharing.VALUE_WORK)
        routine.add(row_norm.forward, _segments(x, arrays, centered, out), len(arrays.mean))
        routine.once()

    def row_norm_backward(
        self,
        dy: np.ndarray,
        x: np.ndarray,
        arrays: NormArrays,
        centered: bool,
        out: np.ndarray,
        dweight: np.ndarray,
        dbias: np.ndarray,
    ) -> None:
        routine = _routine(x.dtype, 2 * x.size * sharing.VALUE_WORK)
        record = _segments(x, arrays, centered, out, _rows(dy))
        row_norm.add_backward(routine, record, len(arrays.mean), address(dweight), address(dbias))
        routine.resume()
        routine.once()


def _vectors(routine: Routine, arrays: NormArrays) -> Vectors:
    vectors = Vectors(routine.space, len(arrays.mean), arrays.eps)
    vectors.use(address(arrays.mean), address(arrays.var))
    return vectors


def _terms(vectors: Vectors, arrays: NormArrays) -> norm.Terms:
    return vectors.terms(Matrix(address(arrays.weight), 0), Matrix(address(arrays.bias), 0))


def _segments(
    x: np.ndarray, arrays: NormArrays, centered: bool, out: np.ndarray, dy: Matrix = ABSENT
) -> row_norm.Segments:
    (_, groups, channels, length), (weight, bias, mean, var) = x.shape, map(address, arrays[:4])
    shape = groups, channels, length, centered, arrays.eps, 1
    return row_norm.Segments(_rows(x), _rows(out), weight, bias, mean, var, *shape, dy)


def _planes(
    x: np.ndarray,
    dy: np.ndarray | None,
    out: np.ndarray,
    norm: NormArrays,
    dweight: np.ndarray | None,
    dbias: np.ndarray | None,
    measure: bool,
) -> norm_planes.Planes:
    arrays = x, dy, out, norm.weight, norm.bias, dweight, dbias, norm.mean, norm.var
    return norm_planes.Planes._make([*map(address, arrays), *x.shape, measure, norm.eps])
