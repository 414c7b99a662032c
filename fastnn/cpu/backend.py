"""The CPU back end, on NumPy arrays."""

import numpy as np
from numpy import ndarray

from fastnn.compiler.cpu import host
from fastnn.compiler.cpu.pointers import aligned_zeros
from fastnn.cpu.eager import routines
from fastnn.cpu.eager.templates import run
from fastnn.cpu.kernels import transfer
from fastnn.cpu.runtime import recycling
from fastnn.cpu.schedule.program import Program, SumProgram
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.backend import NormArrays

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)
_SHORT_SCAN = 1 << 16  # values, which one thread scans sooner than a routine is found or built


class CpuBackend:
    """See `plan.backend.Backend`."""

    name = "cpu"
    description = f"{host.UNIT.name} ({host.MODEL})"

    empty = staticmethod(recycling.empty)
    zeros = staticmethod(aligned_zeros)
    overlap = staticmethod(np.may_share_memory)
    build = staticmethod(Program)
    build_sum = staticmethod(SumProgram)

    def from_host(self, array: ndarray) -> ndarray:
        return array

    to_host = stage = from_host

    def copy(self, source: ndarray, out: ndarray) -> None:
        flat = source.flags.c_contiguous
        if (
            source.dtype not in _FLOATS
            or out.dtype not in _FLOATS
            or (source.dtype == out.dtype if flat else source.ndim != 2)
            or not (out.flags.c_contiguous and out.flags.aligned and source.flags.aligned)
        ):
            out[...] = source
        else:  # by the threads that will read it, and in a way that can be replayed
            run(routines.convert, (source.ravel(), out.ravel()) if flat else (source, out))

    def blend(self, source: ndarray, out: ndarray, factor: float, fades: bool = True) -> None:
        run(routines.blend, (source, out, np.array(factor)), fades)

    def find_invalid(self, x: ndarray, low: float, high: float, whole: bool) -> int:
        size = x.size
        if size < _SHORT_SCAN:
            first = transfer.scan_now(x, low, high, whole)
            return first if first < size else -1
        contiguous, found = x.flags.c_contiguous, np.array(size, np.int64)
        if not contiguous and x.flags.f_contiguous and self.find_invalid(x.T, low, high, whole) < 0:
            return -1  # in the order that it lies, which is several times as fast
        run(routines.scan, (x, found), contiguous, low, high, whole)
        return first if (first := found.item()) < size else -1

    def matmul(
        self, a: ndarray, b: ndarray, bias: ndarray | None, out: ndarray, precision: str
    ) -> None:
        run(routines.matmul, (a, b, bias, out), precision)

    def column_sums(self, x: ndarray, out: ndarray) -> None:
        run(routines.column_sums, (x, out))

    def activate(
        self, activation: ActivationLayer, x: ndarray, dy: ndarray | None, out: ndarray
    ) -> None:
        flat = x.ravel(), None if dy is None else dy.ravel(), out.ravel()
        run(routines.activate, flat, activation)

    def batch_norm(self, arrays: NormArrays, eps: float, measure: bool) -> None:
        run(routines.norm_of_channels, arrays, eps, measure)

    def row_norm(self, arrays: NormArrays, eps: float, centered: bool) -> None:
        run(routines.norm_of_rows, arrays, eps, centered)
