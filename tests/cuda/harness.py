"""How tests reach kernels with no GPU: a simulated back end, and the assembler's report."""

import functools
import importlib
import re
from pathlib import Path
from typing import NamedTuple

import pytest

from fastnn.compiler.cuda import toolchain
from fastnn.cuda.backend import CudaBackend
from fastnn.cuda.runtime import driver
from fastnn.cuda.runtime.device import Device
from fastnn.errors import DeviceError

TURING, AMPERE, HOPPER = TARGETS = (7, 5), (8, 0), (9, 0)


@functools.cache
def has_gpu():
    try:
        return driver.device_count() > 0
    except DeviceError:
        return False


def simulated_backend(capability=HOPPER, processors=4, memory=1 << 30):
    """A back end whose kernels run in the simulator. `device.driver.launched` counts them."""
    pytest.importorskip("greenlet")
    from tests.cuda import simulator, stand_ins

    for path in sorted(Path(__file__).parent.glob("stand_ins_*.py")):
        importlib.import_module(f"tests.cuda.{path.stem}")
    device = Device(simulator.SimulatedDriver(capability, processors, memory, stand_ins.built_ins))
    device.pool = simulator.ExactPool(device.driver, lambda: None)
    return CudaBackend(device)


class Assembly(NamedTuple):
    registers: int
    stack: int  # bytes of local memory for each thread: spills, and arrays that left the registers
    serialised: bool  # whether the assembler had to make each wgmma wait for the one before it
    ptx: str
    cubin: bytes
    report: str


def assemble(kernel, capability):
    """Compiles a kernel for a target, just as a launch would."""
    code = kernel.ptx(capability)
    cubin, report = toolchain.assemble(code, capability)
    registers = int(re.search(r"[Uu]sed (\d+) registers", report)[1])
    stack = max(map(int, re.findall(r"(\d+) bytes stack frame", report)))
    return Assembly(registers, stack, "serialized" in report, code, cubin, report)
