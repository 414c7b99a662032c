"""The CPU back end, on NumPy arrays."""

from typing import Any

import numpy as np
from numpy import ndarray

from fastnn.cpu import host, op_routines
from fastnn.cpu.pointers import aligned_zeros
from fastnn.cpu.program import Program
from fastnn.cpu.templates import run
from fastnn.formulas.activations import ActivationLayer
from fastnn.plan.backend import NormArrays


class CpuBackend:
    """See `plan.backend.Backend`."""

    name = "cpu"
    description = f"{host.UNIT.name} ({host.MODEL})"

    empty: Any = staticmethod(np.empty)
    zeros = staticmethod(aligned_zeros)
    overlap = staticmethod(np.may_share_memory)
    build = staticmethod(Program)

    def from_host(self, array: ndarray) -> ndarray:
        return array

    to_host = stage = from_host

    def copy(self, source: ndarray, out: ndarray) -> None:
        out[...] = source

    def find_invalid(self, x: ndarray, low: float, high: float, whole: bool) -> int:
        contiguous, size = x.flags.c_contiguous, x.size
        if not contiguous and x.flags.f_contiguous and self.find_invalid(x.T, low, high, whole) < 0:
            return -1  # in the order that it lies, which is several times as fast
        found = np.array(size, np.int64)
        run(op_routines.scan, (x, found), contiguous, low, high, whole)
        return first if (first := found.item()) < size else -1

    def matmul(
        self, a: ndarray, b: ndarray, bias: ndarray | None, out: ndarray, precision: str
    ) -> None:
        run(op_routines.matmul, (a, b, bias, out), precision)

    def column_sums(self, x: ndarray, out: ndarray) -> None:
        run(op_routines.column_sums, (x, out))

    def activate(
        self, activation: ActivationLayer, x: ndarray, dy: ndarray | None, out: ndarray
    ) -> None:
        flat = x.ravel(), None if dy is None else dy.ravel(), out.ravel()
        run(op_routines.activate, flat, activation)

    def batch_norm(self, x: ndarray, arrays: NormArrays, measure: bool, out: ndarray) -> None:
        weight, bias, mean, var, eps = arrays
        run(
            op_routines.batch_norm,
            (x, None, out, weight, bias, None, None, mean, var),
            eps,
            measure,
        )

    def batch_norm_backward(
        self,
        dy: ndarray,
        x: ndarray,
        arrays: NormArrays,
        out: ndarray,
        dweight: ndarray,
        dbias: ndarray,
    ) -> None:
        weight, _, mean, var, eps = arrays
        run(
            op_routines.batch_norm,
            (x, dy, out, weight, None, dweight, dbias, mean, var),
            eps,
            False,
        )

    def row_norm(self, x: ndarray, arrays: NormArrays, centered: bool, out: ndarray) -> None:
        weight, bias, mean, var, eps = arrays
        run(
            op_routines.norm_of_rows,
            (x, None, out, weight, bias, None, None, mean, var),
            eps,
            centered,
        )

    def row_norm_backward(
        self,
        dy: ndarray,
        x: ndarray,
        arrays: NormArrays,
        centered: bool,
        out: ndarray,
        dweight: ndarray,
        dbias: ndarray,
    ) -> None:
        weight, _, mean, var, eps = arrays
        run(
            op_routines.norm_of_rows,
            (x, dy, out, weight, None, dweight, dbias, mean, var),
            eps,
            centered,
        )
