"""The simulator catches the faults that it is there for."""

import numpy as np
import pytest

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer, shared_memory, shared_pointer

load = ptx.loader(np.float32, 4)


@kernel(1)
def read(address: int) -> None:
    load(address)


@pytest.mark.parametrize(("offset", "fault"), [(16, "bounds"), (-16, "bounds"), (4, "aligned")])
def test_bad_addresses(simulated, offset, fault):
    x = simulated.empty((7,), np.float32)
    simulated.device.launch(read, 1, x.address)
    with pytest.raises(AssertionError, match=fault):
        simulated.device.launch(read, 1, x.address + offset)


def test_memory_that_was_dropped(simulated):
    address = simulated.empty((4,), np.float32).address
    simulated.device.free_memory()
    with pytest.raises(AssertionError, match="bounds"):
        simulated.device.launch(read, 1, address)


def test_a_wait_that_never_ends(simulated):
    @kernel(64, shared=8)
    def stuck() -> None:
        if cuda.threadIdx.x == 0:
            ptx.mbarrier_init(shared_memory(), 65)
        cuda.syncthreads()
        ptx.mbarrier_arrive(shared_memory())
        ptx.mbarrier_wait(shared_memory(), 0)

    with pytest.raises(AssertionError, match="hangs"):
        simulated.device.launch(stuck, 1)


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_barrier(simulated, waits):
    @kernel(64, shared=4)
    def broadcast(out: int) -> None:
        slot = shared_pointer(shared_memory(), np.float32)
        if cuda.threadIdx.x == 0:
            slot[0] = np.float32(1)
        if waits:
            cuda.syncthreads()
        pointer(out, np.float32)[64 * cuda.blockIdx.x + cuda.threadIdx.x] = slot[0]

    out = simulated.empty((128,), np.float32)
    simulated.device.launch(broadcast, 2, out.address)
    assert (out.numpy() == 1).all() == waits
