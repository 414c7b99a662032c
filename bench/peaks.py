"""What this CPU can do at most: multiply-adds in registers, and copies of each size."""

import timeit
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import fastnn
from bench import cases
from fastnn.compiler.cpu.pointers import address, aligned_zeros, pointer_to
from fastnn.compiler.cpu.simd import join, lane_sum, lanes, load, store

FOOTPRINTS = [2**power for power in range(15, 30)]  # in bytes


@numba.njit(nogil=True)
def _multiply_add(at, turns):
    """Twelve independent chains, enough to fill any core's pipes. Returns the multiply-adds."""
    data = pointer_to(np.float32, at)
    n = lanes(data)
    factor = data[0]
    a = join(join(load(data, 0, n), load(data, 1, n)), join(load(data, 2, n), load(data, 3, n)))
    b, c = a + 1, a + 2
    for _ in range(turns):
        a, b, c = a * factor + factor, b * factor + factor, c * factor + factor
    data[0] = lane_sum(a * b * c)
    return 12 * n * turns


@numba.njit(nogil=True)
def _copy(at, count, turns):
    """From the first `count` values to the next, and back again. Returns the bytes touched."""
    data = pointer_to(np.float32, at)
    n = lanes(data)
    for turn in range(turns):
        source, target = (0, count) if turn % 2 else (count, 0)
        for i in range(0, count, n):
            store(data, target + i, n, load(data, source + i, n))
    return 8 * count * turns


def measure() -> dict:
    """Float32 multiply-adds a microsecond, and bytes a microsecond for each of `FOOTPRINTS`."""
    threads = fastnn.get_num_threads()
    buffers = [
        aligned_zeros(FOOTPRINTS[-1] // 4 // threads, np.dtype("f4")) for _ in range(threads)
    ]

    def rate(function, *args):
        def everywhere():
            return sum(pool.map(lambda buffer: function(address(buffer), *args), buffers))

        return everywhere() / min(timeit.repeat(everywhere, number=1, repeat=4)) / 1e6

    with ThreadPoolExecutor(threads) as pool:
        counts = [size // 128 // threads * 16 for size in FOOTPRINTS]
        return {
            "multiply_adds": rate(_multiply_add, 10**7),
            "bytes": [rate(_copy, count, max(2, 2**27 // count)) for count in counts],
        }


def floor(peaks: dict, entry: str, case: cases.Case) -> float:
    """The microseconds that the case's products or its bytes take at the peak, whichever is more.

    Bfloat16 is held to the float32 peak, which a CPU with instructions for it can pass.
    """
    products, values = cases.work(entry, case)
    itemsize = np.dtype(cases.dtype_of(case)).itemsize
    # A call touches most values more than once, so take the cache that would hold half of them.
    cache = max(0, np.searchsorted(FOOTPRINTS, values * itemsize / 2, "right") - 1)
    bandwidth = max(peaks["bytes"][cache:])
    return max(products * itemsize / 4 / peaks["multiply_adds"], values * itemsize / bandwidth)
