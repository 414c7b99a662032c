"""The steps of a plan. They name tensors; a back end chooses how to store them and which to fuse.

A tensor is written by one step and never changed. Whatever `Backward` needs from the inside of a
block, its `Forward` keeps in a form of the back end's choice.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Rule
from fastnn.plan.network import Block, Network


@dataclass(frozen=True, eq=False)
class Tensor:
    """A `(batch rows, width)` matrix. Two tensors are the same only if they are one object."""

    width: int


class Statistics(Enum):
    """What a block's norm normalizes by."""

    TRACK = auto()  # the batch's; the stored ones move toward it by the norm's momentum
    MEASURE = auto()  # the batch's; they replace the stored ones
    STORED = auto()  # the stored ones, which stay as they are


@dataclass(frozen=True)
class Load:
    """Gathers the batch's rows from an array of the `Feed`, converted to the model's dtype."""

    source: Literal["x", "y", "weight"]
    out: Tensor


@dataclass(frozen=True)
class Store:
    """Writes `x` to the batch's rows of `Feed.out`. The batch is not shuffled."""

    x: Tensor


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
    """Overwrites the gradients of the block's parameters, and gives `dx` unless it is None."""

    forward: Forward
    dy: Tensor
    dx: Tensor | None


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
class Update:
    """Applies `rule` to every parameter, with the batch's coefficients.

    With `clip`, it uses the gradients times `optimizers.clip_factor`. If a new parameter or moment
    is not finite, the result of this batch, or of a later one in the same run, is not finite.
    """

    rule: Rule
    clip: bool


Step = Load | Store | Forward | Backward | Add | Score | Update


def inputs(step: Step) -> tuple[Tensor, ...]:
    """The tensors that a step reads."""
    match step:
        case Store(x) | Forward(x=x):
            return (x,)
        case Backward(forward, dy):
            return forward.x, dy
        case Add(a, b):
            return a, b
        case Score(_, prediction, target, _, weight):
            return (prediction, target, weight) if weight else (prediction, target)
    return ()


@dataclass(frozen=True, eq=False)
class Plan:
    """Passes over one batch that share their tensors. Most plans have a single pass.

    The gradient buffer must hold the gradients after a pass with `Backward` steps and no `Update`.
    A pass with both may keep them elsewhere.
    """

    network: Network
    passes: tuple[tuple[Step, ...], ...]
