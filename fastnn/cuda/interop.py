"""The back end of each GPU, and views of other libraries' arrays on it."""

import functools
import sys
import threading
from typing import Any

import numpy as np

from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.runtime import driver
from fastnn.cuda.runtime.array import DEFAULT_STREAMS, DeviceArray, torch_stream
from fastnn.cuda.runtime.device import Device

_backends: dict[int, CudaBackend] = {}
_LEGACY_STREAM = 1
_opening = threading.Lock()


def backend(index: int) -> CudaBackend:
    """The back end of the GPU `"cuda:index"`."""
    if index not in _backends:
        with _opening:
            if index not in _backends:
                _backends[index] = CudaBackend(Device(driver.Driver(index)))
    return _backends[index]


def adopt(array: Any) -> DeviceArray:
    """A view of anything with a `__cuda_array_interface__`.

    Work on the view comes after what the array's stream holds now, and before what it gets later.
    """
    if isinstance(array, DeviceArray):
        return array
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        # PyTorch's interface is slow, names no stream, and refuses tensors that need gradients.
        dtype, index = _dtype(array.dtype), array.get_device()
        strides = tuple([stride * dtype.itemsize for stride in array.stride()])
        view = DeviceArray(
            backend(index), array, array.data_ptr(), tuple(array.shape), dtype, strides
        )
        stream = torch_stream(index)
    else:
        view, stream = _described_by_interface(array)
    if stream not in DEFAULT_STREAMS:
        # A CuPy array does not keep its stream alive, and the view may outlast the caller's block.
        cupy, device = sys.modules.get("cupy"), view.backend.device
        current = cupy and cupy.cuda.get_current_stream(device.index)
        view.owner = (array, current, device.follow(stream))
    return view


class _Borrowed:
    """Lives as long as the views of another library's array do."""

    def __init__(self, array: object) -> None:
        self.array = array


def _described_by_interface(array: Any) -> tuple[DeviceArray, int]:
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported")
    dtype, shape = _dtype(interface["typestr"]), tuple(map(int, interface["shape"]))
    address, readonly = interface["data"]
    if address:
        index = driver.device_of(address)
    else:
        index = array.__dlpack_device__()[1] if hasattr(array, "__dlpack_device__") else 0
    strides = tuple(map(int, interface.get("strides") or ())) or None
    view = DeviceArray(backend(index), array, address or 0, shape, dtype, strides, readonly)
    if any(offset % dtype.itemsize for offset in (view.address, *view.strides)):
        raise ValueError(f"a device array of {dtype} must be aligned to {dtype.itemsize} bytes")
    if interface.get("stream") is None and address and hasattr(array, "__dlpack__"):
        # JAX names no stream, and works on its own. DLPack has it order that before ours. Nothing
        # orders it after ours, so it must not get the memory back until we are done.
        device, view.owner = view.backend.device, _Borrowed(array)
        device.keep_for_queue(view.owner, (array, array.__dlpack__(stream=_LEGACY_STREAM)))
    return view, interface.get("stream") or 0


@functools.cache
def _dtype(foreign: object) -> np.dtype:
    name = str(foreign).removeprefix("torch.")
    try:
        dtype = np.dtype(name)
    except TypeError:
        dtype = np.dtype(object)
    if not dtype.isnative or not (dtype.kind in "biu" or dtype in (np.float32, np.float64)):
        raise TypeError(
            f"a device array must hold float32, float64, integers or booleans, got {name}; "
            "convert it to float32 first"
        )
    return dtype
