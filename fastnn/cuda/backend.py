"""The back-end interface on one GPU."""

import math

import numpy as np

from fastnn.cuda.eager import routines
from fastnn.cuda.kernels import gemm, strided, update
from fastnn.cuda.runtime.array import DeviceArray, host_view
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.schedule import program, streaming, sums
from fastnn.plan.backend import Array, Buffers, Program, SumProgram
from fastnn.plan.passes import Plan, Sum

_STAGED_SHARE = 0.5  # of the free memory; the rest is for the model and its workspace


class CudaBackend:
    """See `fastnn.plan.backend.Backend` for what each method does."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.name = f"cuda:{device.index}"
        self.description = "{} (sm_{}{})".format(device.driver.name, *device.capability)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> DeviceArray:
        dtype = np.dtype(dtype)
        memory = self.device.allocate(math.prod(shape) * dtype.itemsize)
        return DeviceArray(self, memory, memory.address, tuple(shape), dtype)

    def zeros(self, size: int, dtype: np.dtype) -> DeviceArray:
        array = self.empty((size,), dtype)
        self.device.zero(array.address, array.nbytes)
        return array

    def from_host(self, array: np.ndarray) -> DeviceArray:
        out = self.empty(array.shape, array.dtype)
        self.device.upload(out.address, array)
        return out

    def to_host(self, array: Array) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        out, source = np.empty(array.shape, array.dtype), self.packed(array)
        self.device.download(out, source.address)
        return out

    def packed(self, array: DeviceArray, copy: bool = False) -> DeviceArray:
        """`array` if it is contiguous, or else a copy that is."""
        if array.contiguous and not copy:
            return array
        out = self.empty(array.shape, array.dtype)
        self.copy(array, out)
        return out

    def stage(self, array: np.ndarray) -> Array:
        large = array.nbytes > streaming.PIECE_BYTES  # asking for the free memory takes a while
        if large and array.nbytes > _STAGED_SHARE * self.device.free_memory():
            return array
        # Transposing on the host would take far longer than the transfer.
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            return self.from_host(array.T).T
        return self.from_host(array)

    def copy(self, source: DeviceArray, out: DeviceArray) -> None:
        strided.copy(self.device, source, out)

    def blend(
        self, source: DeviceArray, out: DeviceArray, factor: float, fades: bool = True
    ) -> None:
        update.blend(source, out, factor, fades)

    def overlap(self, a: DeviceArray, b: DeviceArray) -> bool:
        return np.may_share_memory(host_view(a), host_view(b))

    def find_invalid(self, x: DeviceArray, low: float, high: float, whole: bool) -> int:
        return strided.find_invalid(self.device, x, low, high, whole)

    def build(self, plan: Plan, buffers: Buffers, rows: int | None) -> Program:
        return program.Program(self, plan, buffers, rows)

    def build_sum(self, plans: Sum, buffers: Buffers) -> SumProgram:
        return sums.SumProgram(self, plans, buffers)

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array, precision: str) -> None:
        gemm.matmul(self.device, a, b, bias, out, precision)

    column_sums = routines.column_sums
    activate = routines.activate
    batch_norm = routines.batch_norm
    row_norm = routines.row_norm
