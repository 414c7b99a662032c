"""What a back end offers. Callers have checked every argument; a back end trusts them."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.optimizers import COEFFICIENTS
from fastnn.plan.passes import Plan, Sum

Precision = Literal["float32", "float64", "bfloat16"]
DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float64": np.dtype(np.float64),
    "bfloat16": np.dtype(np.float32),
}

# A back end's own array: np.ndarray or DeviceArray. Both have shape, dtype, strides (in bytes),
# ndim, size and T, and a reshape that gives a view of a contiguous array or adds an axis of one.
# The dtype is bool, an integer, float32 or float64.
Array = Any

# One row of the table that drives a run. All that changes from step to step is here.
BATCH = np.dtype(
    [
        ("start", np.int64),  # the batch is positions [start, start + rows) of the epoch
        ("rows", np.int64),
        ("order", np.int64),  # the key of `random.shuffled`; IN_ORDER for no shuffling
        ("noise", np.int64),  # the key of `random.row_key`, for dropout
        ("clip_norm", np.float64),
        ("coefficients", np.float64, COEFFICIENTS),  # for the optimizer's rule
        ("tracked", np.int64),  # the batches that the stored statistics have seen before this one
        ("all_rows", np.int64),  # if it is more, what a gradient is divided by: all ranks' rows
    ]
)


class Feed(NamedTuple):
    """The arrays of a run: matrices of any dtype and strides, but for `index` and `out`.

    Position `p` of an epoch is row `index[shuffled(p, rows, order)]` of `x`, `y` and `weight`.
    `index` is a contiguous int64 vector, or None for every row.
    """

    rows: int  # the positions in an epoch
    x: Array | None
    y: Array | None = None
    weight: Array | None = None  # (n, 1)
    index: Array | None = None  # type: ignore[assignment]
    out: Array | None = None  # contiguous, in the dtype of the tensors that are stored


class Feeds(NamedTuple):
    """For each term of a `Sum`: its arrays, and the factor on its gradients."""

    feeds: tuple[Feed, ...]
    weights: tuple[float, ...]


@dataclass
class Buffers:
    """A model's flat state, laid out by its `Network`. Programs keep these arrays' addresses.

    `version` changes whenever parameters or statistics have changed, by a run or in any other way.
    A program that keeps something derived from them derives it again when it sees a new version.
    """

    precision: Precision
    parameters: Array
    statistics: Array  # float64
    gradients: Array | None = None  # None until a plan needs it; so are the moments
    moments: tuple[Array, ...] = ()  # at least `Rule.moments` of them
    version: int = 0


class Program(Protocol):
    """A plan with its workspace. One thread uses it at a time; others may use other programs."""

    def run(self, feed: Feed, batches: np.ndarray, stage: int = 0) -> np.ndarray:
        """Runs one of the stages on each of `batches` in turn; returns their float64 results."""

    def sweep(self, feed: Feed) -> float:
        """Runs a plan whose rows are independent on all of them, in chunks; sums the results."""

    def again(self, x: Any) -> Array | None:
        """The last `sweep`, replayed from `x` to a new `out`; or None if `x` has another form."""


class SumProgram(Protocol):
    """A `Sum` with its workspace."""

    def run(self, feeds: Feeds, batches: np.ndarray) -> np.ndarray:
        """Takes a step for each column of `(terms, steps)` batches, and gives a result for each.

        The ending has the first term's batch, and its result. A batch may have no rows.
        """


class NormArrays(NamedTuple):
    """A norm's arrays. With `dy` it goes back, to the gradients `out`, `dweight` and `dbias`.

    The parameters are `(C,)`. The float64 mean and biased variance are `(C,)` for a batch norm, and
    `(N * G,)` for a row norm.
    """

    x: Array
    dy: Array | None
    out: Array
    weight: Array | None
    bias: Array | None
    dweight: Array | None
    dbias: Array | None
    mean: Array
    var: Array


class Backend(Protocol):
    """One device. Results are written to `out` arguments, which are contiguous and overlap nothing.

    Kernel inputs are contiguous and share one float dtype unless a method says otherwise. Any
    array may be empty, except in the norms.
    """

    name: str  # "cpu" or "cuda:N"
    description: str  # the hardware, in a few words

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        """A new contiguous array."""

    def zeros(self, size: int, dtype: np.dtype) -> Array:
        """A new flat array of zeros, aligned to 64 bytes."""

    def from_host(self, array: np.ndarray) -> Array:
        """`array` on this device. It may share memory with `array`."""

    def to_host(self, array: Array) -> np.ndarray:
        """`array` on the host. It may share memory with `array`."""

    def stage(self, array: np.ndarray) -> Array:
        """`array` ready for a `Feed`: on the device if it fits, or else as it is, to be streamed.

        `Feed.out` may be on the host too, so that a result too large for the device streams back.
        """

    def copy(self, source: Array, out: Array) -> None:
        """`out[...] = source`, for equal shapes; each has any strides and dtype."""

    def blend(self, source: Array, out: Array, factor: float, fades: bool = True) -> None:
        """`out += factor * (source - out)`; or unless it `fades`, `out += factor * source`.

        Both are flat buffers of one size and dtype, and are not empty.
        """

    def overlap(self, a: Array, b: Array) -> bool:
        """Whether two arrays may share memory."""

    def find_invalid(self, x: Array, low: float, high: float, whole: bool) -> int:
        """The row-major position of the first value outside `[low, high]`, or -1 if there is none.

        NaN is outside, and with `whole` so is any fraction. The matrix `x` has any form.
        """

    def build(self, plan: Plan, buffers: Buffers, rows: int | None) -> Program:
        """A program that can `run` batches of up to `rows` rows, or with None can `sweep`."""

    def build_sum(self, plans: Sum, buffers: Buffers) -> SumProgram:
        """No term of it takes statistics over its batch."""

    def matmul(self, a: Array, b: Array, bias: Array | None, out: Array, precision: str) -> None:
        """`out = a @ b + bias`. `a` and `b` have any strides."""

    def column_sums(self, x: Array, out: Array) -> None:
        """`out = x.sum(0)` for a matrix, as accurate as a float64 sum."""

    def activate(self, activation: ActivationLayer, x: Array, dy: Array | None, out: Array) -> None:
        """`out = f(x)`, or with `dy`, `out = dy * f'(x)`. The arrays have any one shape."""

    def batch_norm(self, arrays: NormArrays, eps: float, measure: bool) -> None:
        """Normalizes `(N, C, L)`, or goes back. With `measure`, it first writes the statistics."""

    def row_norm(self, arrays: NormArrays, eps: float, centered: bool) -> None:
        """Measures and normalizes each `x[n, g]` of `(N, G, C / G, L)`, or goes back.

        If not `centered`, the mean is taken to be 0.
        """
