"""`python -m fastnn` prints what fastnn runs on."""

import platform
from importlib import metadata

import numpy as np

import fastnn
from fastnn import cache, devices


def _gpu() -> str:
    try:
        return devices.backend_named("cuda").description
    except fastnn.DeviceError as error:
        return f"none ({' '.join(str(error).split())})"


if __name__ == "__main__":
    print(f"fastnn: {fastnn.__version__}")
    print(f"Python: {platform.python_version()}")
    print(f"Numba: {metadata.version('numba')}")
    print(f"NumPy: {np.__version__}")
    print(f"vector unit: {devices.CPU.description}")
    print(f"threads: {fastnn.get_num_threads()}")
    print(f"GPU: {_gpu()}")
    print(f"cache: {cache.root()}")
