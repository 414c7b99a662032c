"""The kernels as functions. Each runs where its arrays live, and takes any strides.

The result is float32 if the main inputs are, and otherwise float64. `out=` takes the main result.
Every activation has a pair here, such as `gelu(x)` and `gelu_backward(dy, x)`.
"""

from collections.abc import Callable
from typing import Any

from fastnn.ops.activations import FUNCTIONS
from fastnn.ops.linear import linear, linear_backward, matmul
from fastnn.ops.norms import Statistics, batch_norm, batch_norm_backward, batch_norm_inference
from fastnn.ops.row_norms import (
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)

__all__ = [
    "Statistics",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_inference",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "matmul",
    "rms_norm",
    "rms_norm_backward",
]
__all__ += FUNCTIONS
globals().update(FUNCTIONS)


def __getattr__(name: str) -> Callable[..., Any]:
    """Tells type checkers of the activations' functions."""
    raise AttributeError(f"fastnn.ops has no function {name!r}")
