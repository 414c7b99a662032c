"""Arrays of PyTorch, CuPy and Numba go in and out uncopied, and in order with their streams."""

import concurrent.futures
import gc

import numpy as np
import pytest

import fastnn.cuda
from fastnn import DeviceError, ops
from fastnn.cuda.runtime import driver

_CYCLES = 200_000_000  # of `torch.cuda._sleep`: long enough for unordered work to overtake it


@pytest.fixture
def torch(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


def test_torch_shares_memory_both_ways(torch):
    tensor = torch.randn(6, 8, device="cuda", requires_grad=True)[1::2].T
    view = fastnn.cuda.adopt(tensor)
    np.testing.assert_array_equal(view.numpy(), tensor.detach().cpu())
    for back in (torch.as_tensor(view, device="cuda"), torch.from_dlpack(view)):
        assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride())


def test_cupy_shares_memory_both_ways(cupy):
    array = cupy.arange(48.0).reshape(6, 8)[::-2, 1:]
    view = fastnn.cuda.adopt(array)
    np.testing.assert_array_equal(view.numpy(), array.get())
    for back in (cupy.asarray(view), cupy.from_dlpack(view)):
        assert (back.data.ptr, back.strides) == (array.data.ptr, array.strides)


def test_numba_shares_memory_both_ways(gpu):
    from numba import cuda

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    array = cuda.to_device(x, stream=cuda.stream())
    result = cuda.as_cuda_array(ops.matmul(array, x.T))
    np.testing.assert_array_equal(result.copy_to_host(), x @ x.T)


def test_empty_arrays_cross(torch):
    result = ops.matmul(torch.ones(0, 3, device="cuda"), torch.ones(3, 2, device="cuda"))
    assert torch.as_tensor(result, device="cuda").shape == torch.from_dlpack(result).shape == (0, 2)


def test_half_precision_is_refused(torch):
    for dtype in (torch.float16, torch.bfloat16, torch.complex64):
        with pytest.raises(TypeError, match="convert it to float32"):
            fastnn.cuda.adopt(torch.ones(2, dtype=dtype, device="cuda"))


@pytest.mark.parametrize("taker", ["as_tensor", "from_dlpack"])
def test_a_result_lives_as_long_as_its_taker(gpu, torch, taker):
    taken = getattr(torch, taker)(gpu.from_host(np.ones(1000, np.float32)))
    gc.collect()
    gpu.zeros(1000, np.float32)
    assert taken.sum().item() == 1000


@pytest.mark.parametrize("delayed", ["caller", "fastnn"])
def test_work_is_ordered_with_a_side_stream_of_torch(torch, delayed):
    x, out = torch.zeros(64, 64, device="cuda"), torch.zeros(64, 64, device="cuda")
    side = torch.cuda.Stream()
    for value in (1, 2):  # the first turn compiles and allocates, which waits for everything
        torch.cuda.synchronize()
        with torch.cuda.stream(side if delayed == "caller" else torch.cuda.default_stream()):
            torch.cuda._sleep(_CYCLES)
        with torch.cuda.stream(side):
            x.fill_(value)
            result = ops.matmul(x, x)
            ops.matmul(x, x, out=out)
            x.fill_(-7)
            assert (out == 64 * value**2).all()
            assert (torch.as_tensor(result, device="cuda") == 64 * value**2).all()


def test_work_is_ordered_with_a_side_stream_of_cupy(torch, cupy):
    x = cupy.zeros((64, 64), np.float32)
    with cupy.cuda.Stream(non_blocking=True) as side:
        for value in (1, 2):
            with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
                torch.cuda._sleep(_CYCLES)
            x.fill(value)
            assert (cupy.asarray(ops.matmul(x, x)) == 64 * value**2).all()


def test_threads_share_a_gpu(gpu):
    def work(value):
        x = gpu.from_host(np.full((40, 40), value, np.float32))
        return all((ops.matmul(x, x).numpy() == 40 * value**2).all() for _ in range(50))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_a_second_gpu_leaves_the_current_one_alone(torch):
    if driver.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.ones(8, 8, device="cuda:1")
    result = ops.matmul(x, x)
    assert (result.device, torch.cuda.current_device()) == ("cuda:1", 0)
    assert (result.numpy() == 8).all()


def test_a_missing_gpu_and_a_full_one_are_explained(gpu):
    with pytest.raises(DeviceError, match="GPUs are visible"):
        fastnn.cuda.backend(driver.device_count())
    with pytest.raises(DeviceError, match=r"MiB needed.*smaller batch"):
        gpu.empty((2**42,), np.float32)
    assert gpu.zeros(3, np.float32).numpy().tolist() == [0, 0, 0]
