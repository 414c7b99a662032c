"""One GPU as the CUDA driver offers it. Every call to the driver is here, and nothing else is."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnn.compiler.cuda.kernel import Kernel
from fastnn.compiler.cuda.toolchain import INSTALL, TensorMap
from fastnn.errors import DeviceError

from cuda.bindings import driver as cu  # isort: skip (`toolchain` explains a missing package)

Grid = int | tuple[int, ...]
Handle = Any  # a stream, an event or a graph

_REMEDIES = {
    "NO_DEVICE": 'no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "cpu"',
    "NOT_INITIALIZED": 'CUDA does not survive a fork; start processes with the "spawn" method',
    "OUT_OF_MEMORY": "the GPU is out of memory; use a smaller batch or model, or free other arrays",
    "SYSTEM_DRIVER_MISMATCH": "the NVIDIA driver was updated while loaded; restart the machine",
    "INVALID_IMAGE": f"the NVIDIA driver is older than the compiler; update it, or {INSTALL}",
}
_OLDEST = (7, 5)
_CAPTURES_OVERLAPS = 12030  # the first driver that puts dependent launches in a graph: CUDA 12.3


class OutOfMemoryError(DeviceError):
    """The card, or the host's pinned memory, is full."""


def _checked(returned: tuple[Any, ...]) -> Any:
    """The first result of a driver call, which comes after its status."""
    status = returned[0]
    if status:
        name = status.name.removeprefix("CUDA_ERROR_")
        remedy = _REMEDIES.get(name, "the GPU failed; if this repeats, restart the process")
        kind = OutOfMemoryError if name == "OUT_OF_MEMORY" else DeviceError
        raise kind(f"{remedy} ({status.name})")
    return returned[1] if len(returned) > 1 else None


@functools.cache
def device_count() -> int:
    try:
        status = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        message = 'no NVIDIA driver was found; install one, or use device="cpu"'
        raise DeviceError(message) from error
    _checked(status)
    return _checked(cu.cuDeviceGetCount())


def device_of(address: int) -> int:
    """The index of the GPU that holds `address`."""
    device_count()
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, index = cu.cuPointerGetAttribute(ordinal, address)
    if status:
        raise ValueError(f"the array's address {address:#x} is not on a GPU ({status.name})")
    return int(index)


class Driver:
    """A GPU's primary context, which PyTorch, CuPy and Numba use too. Calls need it `enter`ed."""

    def __init__(self, index: int) -> None:
        if not 0 <= index < device_count():
            raise DeviceError(f'there is no "cuda:{index}": {device_count()} GPUs are visible')
        device = _checked(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(cu.cuDeviceGetAttribute(key, device))

        self.index = index
        major, minor = (attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = major, minor
        if self.capability < _OLDEST:
            raise DeviceError(
                f'"cuda:{index}" has compute capability {self.capability}, but fastnn needs '
                f'{_OLDEST} (Turing) or later; use device="cpu"'
            )
        self.name = _checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
        self.processors = attribute("MULTIPROCESSOR_COUNT")
        self.shared_limit = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.total_memory = _checked(cu.cuDeviceTotalMem(device))
        version = _checked(cu.cuDriverGetVersion())
        self.overlaps = self.capability >= (9, 0) and version >= _CAPTURES_OVERLAPS
        self.default_stream = cu.CUstream(cu.CU_STREAM_LEGACY)
        self._context = _checked(cu.cuDevicePrimaryCtxRetain(device))

    def enter(self) -> bool:
        """Makes the context current in this thread, and tells whether `leave` must undo that."""
        if int(_checked(cu.cuCtxGetCurrent())) == int(self._context):
            return False
        _checked(cu.cuCtxPushCurrent(self._context))
        return True

    def leave(self) -> None:
        _checked(cu.cuCtxPopCurrent())

    def free_memory(self) -> int:
        return _checked(cu.cuMemGetInfo())

    def allocate(self, size: int) -> int:
        return int(_checked(cu.cuMemAlloc(size)))

    def free(self, address: int) -> None:
        _checked(cu.cuMemFree(address))

    def allocate_pinned(self, size: int) -> int:
        return int(_checked(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))

    def free_pinned(self, address: int) -> None:
        _checked(cu.cuMemFreeHost(address))

    def upload(self, target: int, source: int, size: int) -> None:
        _checked(cu.cuMemcpyHtoD(target, source, size))

    def download(self, target: int, source: int, size: int) -> None:
        _checked(cu.cuMemcpyDtoH(target, source, size))

    def copy(self, stream: Handle, target: int, source: int, size: int) -> None:
        _checked(cu.cuMemcpyAsync(target, source, size, stream))

    def zero(self, stream: Handle, address: int, size: int) -> None:
        _checked(cu.cuMemsetD8Async(address, 0, size, stream))

    def load(self, kernel: Kernel) -> Callable[..., None]:
        """The function that launches `kernel`: `launch(stream, grid, shared, *scalars)`."""
        return _Function(kernel, self).launch

    def largest_cluster(self, kernel: Kernel) -> int:
        """How many of its blocks can form a cluster, if each takes a whole multiprocessor."""
        return _Function(kernel, self).largest_cluster(self.shared_limit)

    def new_stream(self) -> Handle:
        return _checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def record(self, stream: Handle) -> Handle:
        """A new event, which happens when the stream's work so far is done."""
        event = _checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))
        _checked(cu.cuEventRecord(event, stream))
        return event

    def await_event(self, event: Handle) -> None:
        _checked(cu.cuEventSynchronize(event))

    def destroy_event(self, event: Handle) -> None:
        _checked(cu.cuEventDestroy(event))

    def order(self, first: Handle, then: Handle) -> None:
        """Makes what comes next on the stream `then` wait for the work so far on `first`."""
        event = self.record(first)
        _checked(cu.cuStreamWaitEvent(then, event, 0))
        self.destroy_event(event)

    def await_all_streams(self) -> None:
        _checked(cu.cuCtxSynchronize())

    def capture(self, stream: Handle, enqueue: Callable[[], None]) -> Handle:
        """A graph of what `enqueue` puts on `stream`, and on the streams that wait for it."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _checked(cu.cuStreamBeginCapture(stream, mode))
        try:
            enqueue()
        finally:
            ended = cu.cuStreamEndCapture(stream)
        graph = _checked(ended)
        try:
            return _checked(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def replay(self, stream: Handle, graph: Handle) -> None:
        _checked(cu.cuGraphLaunch(graph, stream))

    def destroy_graph(self, graph: Handle) -> None:
        _checked(cu.cuGraphExecDestroy(graph))

    def tensor_map(
        self, address: int, shape: Sequence[int], strides: Sequence[int], box: Sequence[int]
    ) -> bytes:
        """Describes bfloat16 numbers for TMA, innermost axis first; that one has no stride.

        A box is swizzled by the length of its rows, 64 or 128 bytes. Outside the shape are zeros.
        """
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            len(shape),
            address,
            [cu.cuuint64_t(extent) for extent in shape],
            [cu.cuuint64_t(stride) for stride in strides],
            [cu.cuuint32_t(extent) for extent in box],
            [cu.cuuint32_t(1) for _ in box],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{2 * box[0]}B"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        return ctypes.string_at(_checked(encoded).getPtr(), 128)


class _Function:
    """A loaded kernel. It keeps one buffer for arguments, so a launch only has to fill that."""

    def __init__(self, kernel: Kernel, driver: Driver) -> None:
        module = _checked(cu.cuModuleLoadData(kernel.cubin(driver.capability)))
        self._handle = _checked(cu.cuModuleGetFunction(module, kernel.name.encode()))
        self._shared_allowed = 0
        self._last: tuple[Any, ...] = ()  # what the configuration holds
        formats = [_format(scalar) for scalar in kernel.scalars]
        offsets = np.cumsum([0, *(struct.calcsize("=" + f) for f in formats)], dtype=np.int64)
        self._buffer = np.zeros(offsets[-1] + 8, np.uint8)
        pack_into = struct.Struct("=" + "".join(formats)).pack_into
        self._pack = functools.partial(pack_into, self._buffer.data, 0)
        self._table = offsets + self._buffer.ctypes.data
        self._table_address = self._table.ctypes.data
        self._config = _configuration(kernel, driver.overlaps)
        if kernel.cluster > 8:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def largest_cluster(self, shared: int) -> int:
        self._configure(cu.CUstream(cu.CU_STREAM_LEGACY), 16, shared)
        status, size = cu.cuOccupancyMaxPotentialClusterSize(self._handle, self._config)
        return 1 if status else max(size, 1)  # where clusters are not offered, neither is this

    def launch(self, stream: Handle, grid: Grid, shared: int, *scalars: Any) -> None:
        if (stream, grid, shared) != self._last:
            self._configure(stream, grid, shared)
        self._pack(*scalars)
        _checked(cu.cuLaunchKernelEx(self._config, self._handle, self._table_address, 0))

    def _configure(self, stream: Handle, grid: Grid, shared: int) -> None:
        config, self._last = self._config, ()
        if shared > self._shared_allowed:
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared)
            self._shared_allowed = shared
        axes = (*grid, 1, 1)[:3] if isinstance(grid, tuple) else (grid, 1, 1)
        config.gridDimX, config.gridDimY, config.gridDimZ = axes
        config.sharedMemBytes, config.hStream = shared, stream
        self._last = stream, grid, shared

    def _set(self, name: str, value: int) -> None:
        attribute = getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        _checked(cu.cuFuncSetAttribute(self._handle, attribute, value))


def _format(scalar: Any) -> str:
    """The `struct` format of a parameter, padded to a multiple of 8 bytes."""
    if scalar is TensorMap:
        return "128s"
    dtype = np.dtype(scalar)
    code = {"i8": "q", "u8": "Q", "i4": "i", "u4": "I"}.get(dtype.str[1:], dtype.char)
    return code + "x" * (8 - dtype.itemsize)


def _configuration(kernel: Kernel, can_overlap: bool) -> Any:
    attributes = []

    def value_of(name: str) -> Any:
        attributes.append(cu.CUlaunchAttribute())
        attributes[-1].id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if kernel.cluster > 1:
        cluster = value_of("CLUSTER_DIMENSION").clusterDim
        cluster.x, cluster.y, cluster.z = kernel.cluster, 1, 1
    if kernel.cooperative:
        value_of("COOPERATIVE").cooperative = 1
    if kernel.overlaps and can_overlap:
        value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    config = cu.CUlaunchConfig()
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config
