"""The networks and data that every contender gets."""

import itertools
from typing import NamedTuple

import numpy as np


class Net(NamedTuple):
    """One output means squared error, and more mean cross-entropy."""

    sizes: tuple[int, ...]
    activation: str
    norm: str | None
    batch: int
    optimizer: str = "adam"

    @property
    def regression(self) -> bool:
        return self.sizes[-1] == 1


NETS = {
    "approx": Net((2, 32, 32, 1), "tanh", None, 64),
    "small": Net((32, 128, 64, 2), "relu", "batch", 128),
    "paper": Net((784, 100, 100, 100, 10), "sigmoid", "batch", 60, "sgd"),
    "tabular": Net((54, 256, 256, 256, 7), "relu", "batch", 256),
    "wide": Net((784, 1024, 1024, 1024, 10), "relu", "batch", 1024),
    "field": Net((3, 64, 64, 64, 64, 1), "relu", None, 65536),
    "tall": Net((54, 256, 256, 256, 7), "relu", "batch", 16384),
    "huge": Net((1024, 4096, 4096, 4096, 1000), "relu", "batch", 4096),
}
TRAINED = {
    "cpu": ["approx", "small", "paper", "tabular", "wide"],
    "cuda": ["approx", "paper", "tabular", "field", "tall", "huge"],
}
KERNELS = {  # matmul's shape is (m, k, n)
    "cpu": [
        ("matmul", (128, 128, 128)),
        ("matmul", (60, 784, 100)),
        ("matmul", (2048, 2048, 2048)),
        ("batch_norm", (256, 256)),
        ("batch_norm", (16384, 512)),
        ("batch_norm", (32, 64, 56, 56)),
        ("tanh", (256, 1024)),
        ("gelu", (256, 1024)),
    ],
    "cuda": [
        ("matmul", (1024, 1024, 1024)),
        ("matmul", (4096, 4096, 4096)),
        ("batch_norm", (65536, 1024)),
        ("batch_norm", (128, 256, 56, 56)),
        ("gelu", (65536, 1024)),
    ],
}
LEARNING_RATES = {"adam": 1e-3, "sgd": 0.1}


def epoch_of_data(net: Net, device: str) -> tuple[np.ndarray, np.ndarray]:
    """Whole batches of a task that can be learned, few enough for an epoch to be short."""
    weights = sum(a * b for a, b in itertools.pairwise(net.sizes))
    affordable = (2e9 if device == "cpu" else 6e11) / (weights * net.batch)
    steps = int(np.clip(min(affordable, 5e7 / (net.batch * net.sizes[0])), 8, 1000))
    rng = np.random.default_rng(0)
    x = rng.standard_normal((steps * net.batch, net.sizes[0]), np.float32)
    scores = x @ rng.standard_normal((net.sizes[0], net.sizes[-1]), np.float32)
    return x, np.sin(scores / net.sizes[0] ** 0.5) if net.regression else scores.argmax(1)
