"""The memory pool, graphs, and the order of work among streams."""

import ctypes
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import fastnn.cuda
from fastnn import DeviceError
from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda import interop
from fastnn.cuda.runtime import array, driver
from fastnn.cuda.runtime.device import Device
from tests.cuda.harness import simulated_backend
from tests.helpers import python_calls_in

SIDE = 0x5150  # a stream of the caller's


@pytest.fixture
def device():
    """A simulated card of 1 MiB, with the real pool."""
    return Device(simulated_backend(memory=1 << 20).device.driver)


def test_a_dropped_block_serves_a_similar_request(device):
    address = device.allocate(10_000).address
    first, second = device.allocate(9_900), device.allocate(9_900)
    assert first.address == address != second.address
    assert 9_900 <= first.size <= 9_900 * 9 / 8


def test_idle_blocks_make_room_before_memory_runs_out(device):
    device.allocate(100_000)
    kept = device.allocate(980_000)
    with pytest.raises(DeviceError, match="MiB needed"):
        device.allocate(kept.size)


def test_most_of_the_card_goes_back_to_other_libraries_at_once(device):
    blocks = [device.allocate(size) for size in (1_000, 500_000, 100_000, 90_000)]
    blocks.clear()
    assert 7 / 8 <= device.driver.free_memory() / (1 << 20) < 1


@kernel(32, overlaps=True)
def add(x: int, y: int, factor: np.float32) -> None:
    ptx.await_predecessor()
    pointer(x, np.float32)[cuda.threadIdx.x] += factor * pointer(y, np.float32)[cuda.threadIdx.x]


def test_a_graph_replays_its_branches_and_keeps_its_memory(backend):
    device, x, y = backend.device, backend.zeros(32, np.float32), backend.zeros(32, np.float32)
    host = device.pinned(32, np.float32)

    def enqueue():
        staged = device.allocate(128)
        device.copy(staged.address, host.ctypes.data, 128)
        with device.branch():
            device.launch(add, 1, y.address, staged.address, 2.0)
        device.launch(add, 1, x.address, staged.address, 1.0)
        device.launch(add, (1, 0), 0, 0, 0.0)
        device.join()
        device.launch(add, 1, x.address, y.address, 10.0)

    graph = device.capture(enqueue)
    assert not x.numpy().any()
    for value in (1, 3):
        host[:] = value
        graph.launch()
        device.synchronize()
    assert (x.numpy() == 1 + 20 + 3 + 80).all()


def test_a_failed_capture_leaves_the_device_usable(backend):
    with pytest.raises(ZeroDivisionError):
        backend.device.capture(lambda: 1 / 0)
    assert backend.zeros(2, np.float32).numpy().tolist() == [0, 0]


def test_a_graph_reuses_scratch_but_not_across_branches(simulated):
    device, addresses = simulated.device, []

    def enqueue():
        addresses.extend(device.scratch(size).address for size in (100, 50))
        with device.branch():
            addresses.append(device.scratch(50).address)

    device.capture(enqueue)
    assert addresses[0] == addresses[1] != addresses[2]


@pytest.fixture
def foreign(simulated, monkeypatch):
    """Makes another library's array of four ones, with changes to its interface."""
    monkeypatch.setitem(interop._backends, 0, simulated)
    monkeypatch.setattr(driver, "device_of", lambda address: 0)
    ones = simulated.from_host(np.ones(4, np.float32))
    interface = {"shape": (4,), "typestr": "<f4", "data": (ones.address, False), "version": 3}
    return lambda **changes: SimpleNamespace(__cuda_array_interface__=interface | changes, _=ones)


@pytest.mark.parametrize("stream", [None, 1, 2])
def test_default_streams_need_no_events(simulated, foreign, stream):
    assert fastnn.cuda.adopt(foreign(stream=stream)).numpy().tolist() == [1] * 4
    assert not simulated.device.driver.orders


def test_a_side_stream_is_ordered_both_ways_while_its_array_is_in_use(simulated, foreign):
    orders = simulated.device.driver.orders
    view = fastnn.cuda.adopt(foreign(stream=SIDE))[1:]
    assert orders[0] == (SIDE, 1)
    orders.clear()
    simulated.device.zero(view.address, 4)
    assert orders == [(1, SIDE)]
    del view
    simulated.zeros(1, np.float32)
    assert orders == [(1, SIDE)]


def test_unreadable_arrays_are_refused(foreign):
    with pytest.raises(TypeError, match="convert it to float32"):
        fastnn.cuda.adopt(foreign(typestr="<f2"))
    with pytest.raises(TypeError, match="masked"):
        fastnn.cuda.adopt(foreign(mask=foreign()))
    with pytest.raises(ValueError, match="aligned"):
        fastnn.cuda.adopt(foreign(strides=(2,)))


def test_dlpack_names_the_gpu_and_makes_the_takers_stream_wait(simulated):
    x = simulated.zeros(4, np.float32)
    capsule = x.__dlpack__(stream=SIDE)
    tensor = array._capsule_pointer(capsule, b"dltensor")
    assert ctypes.c_void_p.from_address(tensor).value == x.address
    assert tuple((ctypes.c_int32 * 2).from_address(tensor + 8)) == x.__dlpack_device__() == (2, 0)
    assert simulated.device.driver.orders == [(1, SIDE)]
    assert x.owner.escaped


def test_an_array_that_names_no_stream_is_ordered_by_dlpack_and_outlives_the_work(
    simulated, foreign
):
    asked, waits, array = [], [], foreign()
    simulated.device.driver.await_all_streams = lambda: waits.append(bool(kept()))
    capsule = threading.Event()  # as a real one does, it holds the memory
    array.__dlpack__, kept = lambda stream: asked.append(stream) or kept(), weakref.ref(capsule)
    view = fastnn.cuda.adopt(array)[1:]
    del capsule
    assert asked == [1] and view.numpy().tolist() == [1] * 3 and not waits
    del view
    simulated.zeros(1, np.float32)
    assert waits == [True] and not kept()


def test_dropping_a_block_or_an_event_runs_no_python_that_could_swallow_ctrl_c(device):
    assert python_calls_in([device.allocate(10_000), device.event()].clear) == []
