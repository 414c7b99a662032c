"""The CUDA back end: `@cuda.jit` kernels with inline PTX, replayed as graphs."""

from fastnn.cuda import replay
from fastnn.cuda.array import DeviceArray
from fastnn.cuda.interop import adopt, backend

__all__ = ["DeviceArray", "adopt", "backend", "replay"]
