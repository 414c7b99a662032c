"""A trained network reduced to a few kinds of step, with its numbers in them, for use elsewhere.

Each step maps a row to a row. Arrays are float64, whatever dtype the step is to run in.
"""

from typing import NamedTuple

import numpy as np

from fastnn.formulas.activations import ActivationLayer


class Product(NamedTuple):
    """`x @ matrix + bias`."""

    matrix: np.ndarray
    bias: np.ndarray


class Mix(NamedTuple):
    """A `Product` whose matrix is `(blocks, size, size)` along its diagonal, and cut to the row."""

    blocks: np.ndarray
    bias: np.ndarray


class Rescale(NamedTuple):
    """`(x - center) * scale + shift`."""

    center: np.ndarray
    scale: np.ndarray
    shift: np.ndarray


class Normalize(NamedTuple):
    """`(x - mean) / sqrt(var + eps)` over each of `groups` runs of `size` values.

    If not `centered`, the mean counts as 0.
    """

    groups: int
    size: int
    centered: bool
    eps: float


class Bypass(NamedTuple):
    """`x + steps(x)`."""

    steps: tuple["Primitive", ...]


Primitive = Product | Mix | Rescale | Normalize | ActivationLayer | Bypass


class Frozen(NamedTuple):
    """`first` and `last` run in float64, and `body`, between them, in `dtype`."""

    inputs: int
    outputs: int
    dtype: np.dtype
    result_dtype: np.dtype
    first: tuple[Primitive, ...]
    body: tuple[Primitive, ...]
    last: tuple[Primitive, ...]
