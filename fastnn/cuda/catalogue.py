"""Cards that are not there: each notes the kernels that it is given, and runs nothing."""

import ctypes
import re
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from fastnn.compiler.cuda.kernel import Kernel
from fastnn.compiler.cuda.toolchain import Capability
from fastnn.cuda import fused
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.runtime.driver import Driver
from fastnn.plan.backend import Array

# For each architecture: the KiB of shared memory that a block may have, and the multiprocessors of
# its best-known cards. Both take part in choosing kernels.
_ARCHITECTURES = {
    "sm_75": (64, [40]),  # T4
    "sm_80": (163, [108]),  # A100
    "sm_86": (99, [82, 80]),  # RTX 3090, A10G
    "sm_89": (99, [128, 142, 58]),  # RTX 4090, L40S, L4
    "sm_90": (227, [132, 114]),  # H100 SXM and H200, H100 PCIe
    "sm_100": (227, [148]),  # B200
    "sm_120": (99, [170, 188]),  # RTX 5090, RTX PRO 6000
}


class Target(NamedTuple):
    capability: Capability
    processors: int
    shared_limit: int


def targets(name: str) -> list[Target]:
    """The cards that "sm_90" stands for, or the one with 114 multiprocessors for "sm_90:114"."""
    match = re.fullmatch(r"(sm_\d+)(?::([1-9]\d{0,3}))?", name)
    if not match or match[1] not in _ARCHITECTURES:
        raise ValueError(
            f"a GPU must be one of {', '.join(_ARCHITECTURES)}, with or without its number of "
            f"multiprocessors as in sm_90:114, got {name!r}"
        )
    capability, (shared, counts) = divmod(int(match[1][3:]), 10), _ARCHITECTURES[match[1]]
    return [Target(capability, n, shared << 10) for n in ([int(match[2])] if match[2] else counts)]


def serves_one_shape(kernel: Kernel) -> bool:
    return kernel.function.__module__.startswith(fused.__name__)


def _nothing(*_: object) -> None:
    return None


class _AbsentDriver:
    """The methods of `Driver`. Its addresses lead nowhere, and all that is read back is zero."""

    index, name, default_stream, total_memory = 0, "no card", None, 1 << 40

    def __init__(self, target: Target) -> None:
        self.capability, self.processors, self.shared_limit = target
        self.kernels: list[Kernel] = []
        self._top, self._pinned = 256, dict[int, Any]()

    def load(self, kernel: Kernel) -> Callable[..., None]:
        self.kernels.append(kernel)
        return _nothing

    def largest_cluster(self, kernel: Kernel) -> int:
        self.load(kernel)
        return 8

    def free_memory(self) -> int:
        return self.total_memory

    def allocate(self, size: int) -> int:
        address, self._top = self._top, self._top + size
        return address

    def allocate_pinned(self, size: int) -> int:
        block = ctypes.create_string_buffer(size)
        self._pinned[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def free_pinned(self, address: int) -> None:
        del self._pinned[address]

    def download(self, target: int, source: int, size: int) -> None:
        ctypes.memset(target, 0, size)

    enter = free = upload = copy = zero = new_stream = order = tensor_map = _nothing
    record = await_event = destroy_event = await_all_streams = _nothing
    capture = replay = destroy_graph = _nothing


class AbsentCard(CudaBackend):
    """A back end whose `kernels` are those that the same calls would load on the target."""

    def __init__(self, target: Target) -> None:
        driver = _AbsentDriver(target)
        super().__init__(Device(cast(Driver, driver)))
        self.kernels = driver.kernels

    def find_invalid(self, x: Array, low: float, high: float, whole: bool) -> int:
        super().find_invalid(x, low, high, whole)
        return -1
