"""The kernels as functions. Each runs where its arrays live, and takes any strides.

The result is float32 if the main inputs are, and otherwise float64. `out=` takes the main result.
Every activation has a pair here, such as `gelu(x)` and `gelu_backward(dy, x)`.
"""

from collections.abc import Callable
from typing import Any

from fastnn.ops import norms
from fastnn.ops.activations import FUNCTIONS
from fastnn.ops.linear import linear, linear_backward, matmul
from fastnn.ops.norms import *  # noqa: F403

__all__ = ["linear", "linear_backward", "matmul"]
__all__ += norms.__all__
__all__ += FUNCTIONS
globals().update(FUNCTIONS)


def __getattr__(name: str) -> Callable[..., Any]:
    """Tells type checkers of the activations' functions."""
    raise AttributeError(f"fastnn.ops has no function {name!r}")
