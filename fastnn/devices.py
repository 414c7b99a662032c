"""Finds the back end for a device name or an array, and takes arrays as users have them."""

import functools
import importlib
import re
from typing import Any

import numpy as np

from fastnn.cpu.backend import CpuBackend
from fastnn.plan.backend import Array, Backend

CPU: Backend = CpuBackend()
_NATIVE = frozenset(np.dtype(code) for code in "?bBhHiIlLqQfd")


def backend_named(device: object) -> Backend:
    """The back end of "cpu", "cuda" or "cuda:N". A `torch.device` does as well."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(device))
    if not match:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")
    if match[0] == "cpu":
        return CPU
    return cuda().backend(int(match[1] or 0))


def backend_of(array: Array) -> Backend:
    """Where an array that `as_array` returned lives."""
    return CPU if isinstance(array, np.ndarray) else array.backend


@functools.cache
def cuda() -> Any:
    """The CUDA back end, which is imported only once a GPU is asked for."""
    return importlib.import_module("fastnn.cuda")


def gpu_count() -> int:
    return cuda().device_count()


def on_gpu(data: object) -> bool:
    # `is_cuda` comes first because reading the interface takes PyTorch several microseconds.
    return getattr(data, "is_cuda", None) is True or hasattr(data, "__cuda_array_interface__")


def _is_tensor(data: object) -> bool:
    """Whether it is PyTorch's."""
    return hasattr(type(data), "bfloat16")


def as_host_array(name: str, data: Any) -> np.ndarray:
    """`as_array`, on the host. PyTorch brings its own tensors there, which needs no back end."""
    return to_host(as_array(name, data.detach().cpu() if _is_tensor(data) else data))


def as_array(name: str, data: Any) -> Array:
    """`data` as real numbers that kernels can read: on its own device, and uncopied if possible."""
    if type(data) is np.ndarray and data.dtype in _NATIVE and data.flags.aligned:
        return data
    if getattr(data, "requires_grad", None) is True:
        data = data.detach()
    if on_gpu(data):
        return cuda().adopt(data)
    if _is_tensor(data):  # perhaps on another kind of accelerator
        data = data.cpu()
    if _is_tensor(data) and data.is_floating_point() and data.itemsize < 4:
        data = data.float()  # NumPy lacks most of PyTorch's narrow types
    if hasattr(type(data), "toarray"):
        raise TypeError(f"{name} must be dense, got a sparse matrix; convert it with .toarray()")
    try:
        if isinstance(data, np.ma.MaskedArray):
            data = np.ma.filled(data.astype(np.float64), np.nan)
        array = np.asarray(data)
        if array.dtype == object:
            if hasattr(data, "isna"):  # pandas's nullable columns
                array = np.where(data.isna(), np.nan, array)
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    dtype = array.dtype.newbyteorder("=")
    if dtype not in _NATIVE:
        dtype = np.dtype(np.float32 if dtype.itemsize < 4 else np.float64)
    return np.require(array, dtype, "A")


def to_host(array: Array) -> np.ndarray:
    return backend_of(array).to_host(array)


def move(array: Array, backend: Backend) -> Array:
    """`array` on `backend`, uncopied if it is there."""
    return array if backend_of(array) is backend else backend.from_host(to_host(array))
