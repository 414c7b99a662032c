"""The steps of a plan. They name tensors; a back end chooses how to store them and which to fuse.

A tensor is written by one step and never changed. Whatever `Backward` needs from the inside of a
block, its `Forward` keeps in a form of the back end's choice.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol

import numpy as np

from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Rule
from fastnn.plan.network import Block, Network

Source = Literal["x", "y", "weight"]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A `(batch rows, width)` matrix. Two tensors are the same only if they are one object."""

    width: int
    wide: bool = False  # float64 in any model; only `Load`, `Map`, `Score` and `Store` take one


class Statistics(Enum):
    """What a block's norm normalizes by. A `RowNorm` has no stored statistics, and ignores this."""

    TRACK = auto()  # the batch's; the stored ones move toward it by the norm's momentum
    MEASURE = auto()  # the batch's; they replace the stored ones
    STORED = auto()  # the stored ones, which stay as they are


@dataclass(frozen=True)
class Load:
    """Gathers the batch's rows from an array of the `Feed`, converted to the tensor's dtype."""

    source: Source
    out: Tensor


@dataclass(frozen=True)
class Store:
    """Writes `x` to the batch's rows of `Feed.out`, which are not shuffled.

    Its columns go to every `stride`th one from `column` on.
    """

    x: Tensor
    column: int = 0
    stride: int = 1


@dataclass(frozen=True, eq=False)
class Map:
    """`out = (x - center) * factor + shift`, in float64 and with float64 constants.

    `center` and `shift` are vectors. `factor` is a vector, or a square matrix to multiply by.
    """

    x: Tensor
    out: Tensor
    center: np.ndarray
    factor: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class Seed:
    """Each row of `out` is 1 in `column` and otherwise 0."""

    column: int
    out: Tensor


@dataclass(frozen=True)
class Forward:
    """`y = block(x)`. Only with `training` does dropout apply, and a `Backward` follow."""

    block: Block
    x: Tensor
    y: Tensor
    statistics: Statistics
    training: bool


@dataclass(frozen=True)
class Backward:
    """Overwrites the gradients of the block's parameters, and gives `dx` unless it is None.

    Without `learns` it gives only `dx` and leaves what `forward` kept, so others may follow it.
    There may then be no gradient buffer.
    """

    forward: Forward
    dy: Tensor
    dx: Tensor | None
    learns: bool = True


@dataclass(frozen=True)
class Add:
    """`out = a + b`."""

    a: Tensor
    b: Tensor
    out: Tensor


@dataclass(frozen=True)
class Score:
    """Adds up `weight * loss` over the rows: the batch's result.

    A row's loss is the mean over its columns of an `ElementwiseLoss`, or its `CrossEntropy`, whose
    target is one column of class numbers (`labels`) or a probability for each class. `gradient` is
    that of the sum divided by the batch's row count.
    """

    loss: LossFunction
    prediction: Tensor
    target: Tensor
    labels: bool
    weight: Tensor | None
    gradient: Tensor | None


@dataclass(frozen=True)
class AllReduce:
    """Gives the whole gradient buffer to `Peers.add_gradients`."""


@dataclass(frozen=True)
class Update:
    """Applies `rule` to every parameter, with the batch's coefficients.

    With `clip`, it uses the gradients times `optimizers.clip_factor`. If a new parameter or moment
    is not finite, the result of this batch, or of a later one in the same run, is not finite.
    """

    rule: Rule
    clip: bool


Step = Load | Store | Map | Seed | Forward | Backward | Add | Score | AllReduce | Update


def inputs(step: Step) -> tuple[Tensor, ...]:
    """The tensors that a step reads."""
    match step:
        case Store(x) | Map(x) | Forward(x=x):
            return (x,)
        case Backward(forward, dy):
            return forward.x, dy
        case Add(a, b):
            return a, b
        case Score(_, prediction, target, _, weight):
            return (prediction, target, weight) if weight else (prediction, target)
    return ()


class Peers(Protocol):
    """Processes that run one plan together, each on its own rows of every batch, which may be none.

    Each call works in place on host arrays, and leaves the same bits in every process. Wherever a
    step would divide by the batch's rows, it divides by `all_rows`. A norm that measures calls
    `merge` in its `Forward` and `add` in its `Backward`, once each and in the order of the steps.
    Ghost batches stay within a process, so such a norm merges what it tracks, and adds nothing.
    """

    def merge(self, rows: int, mean: np.ndarray, var: np.ndarray) -> None:
        """From the float64 mean and biased variance of this process's `rows`, to those of all.

        With no rows they may hold anything. For whitening, `mean` is `(groups, size)`, and `var` is
        the `(groups, size, size)` covariances, before `eps` is added.
        """

    def add(self, sums: np.ndarray) -> None:
        """Adds up the float64 sums over rows that a norm's backward pass needs.

        The gradients of that norm's weight and bias are then made from these totals.
        """

    def add_gradients(self, network: Network, gradients: np.ndarray) -> None:
        """Adds up the gradient buffers. Those that were made from totals count once."""


@dataclass(frozen=True, eq=False)
class Plan:
    """Passes over one batch that share their tensors. Most plans have a single pass.

    The gradient buffer must hold the gradients after a pass with `Backward` steps and no `Update`.
    A pass with both may keep them elsewhere.
    """

    network: Network
    passes: tuple[tuple[Step, ...], ...]
    peers: Peers | None = None
