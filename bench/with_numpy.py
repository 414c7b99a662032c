"""NumPy and its OpenBLAS as a contender, in the ops that it does in one call each."""

import numpy as np
import pytest

to_numpy = np.asarray


def kernel(op, arrays, device):
    x, dy, weight, bias = arrays
    calls = {
        "matmul": lambda: x @ weight,
        "linear": lambda: (x @ weight.T + bias, dy.T @ x, dy.sum(0), dy @ weight)[-1],
        "relu": lambda: (np.maximum(x, 0), dy * (x > 0))[1],
        "sine": lambda: (np.sin(x), dy * np.cos(x))[1],
        "tanh": lambda: dy * (1 - np.tanh(x) ** 2),
    }
    return calls.get(op.name) or pytest.skip("NumPy has no such kernel")
