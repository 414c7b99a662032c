"""The CUDA back end: `@cuda.jit` kernels with inline PTX, replayed as graphs."""

from fastnn.cuda import catalogue
from fastnn.cuda.eager import replay
from fastnn.cuda.interop import adopt, backend
from fastnn.cuda.runtime.array import DeviceArray
from fastnn.cuda.runtime.driver import device_count

__all__ = ["DeviceArray", "adopt", "backend", "catalogue", "device_count", "replay"]
