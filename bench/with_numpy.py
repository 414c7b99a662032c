"""NumPy's BLAS as a contender, in products on the CPU only."""

import numpy as np
import pytest

to_numpy = np.asarray


def wait(result, device):
    """NumPy returns when it is done."""


def kernel(op, arrays, device, precision):
    if (op, device) != ("matmul", "cpu"):
        pytest.skip("NumPy has no such kernel")
    return lambda: arrays[0] @ arrays[1]
