"""The operations that every plan is a list of. A tensor is written once, by one of them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Rule
from fastnn.plan.network import Affine, BatchNorm, Neuron, RowNorm, Whitening
from fastnn.plan.parameters import Segment, Slot

Source = Literal["x", "y", "weight"]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A `(batch rows, width)` matrix. Two tensors are the same only if they are one object."""

    width: int
    double: bool = False  # float64 in any model; only the ends of a plan have such tensors

    def like(self) -> "Tensor":
        return Tensor(self.width, self.double)


@dataclass(frozen=True, eq=False)
class Operation:
    """`inputs` and `outputs` name the fields that are tensors. An optional one may be None."""

    inputs: ClassVar[tuple[str, ...]] = ("x",)
    outputs: ClassVar[tuple[str, ...]] = ("out",)

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (getattr(self, name) for name in self.inputs)))

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (getattr(self, name) for name in self.outputs)))

    @property
    def parts(self) -> tuple["Operation", ...]:
        """Itself, or the operations that were fused into it."""
        return (self,)


@dataclass(frozen=True, eq=False)
class Load(Operation):
    """Gathers the batch's rows from an array of the `Feed`, converted to the tensor's dtype."""

    source: Source
    out: Tensor
    inputs = ()


@dataclass(frozen=True, eq=False)
class Store(Operation):
    """Writes `x` to the batch's rows of `Feed.out`, in every `stride`th column from `column` on."""

    x: Tensor
    column: int = 0
    stride: int = 1
    outputs = ()


@dataclass(frozen=True, eq=False)
class Constant(Operation):
    """Each row of `out` is `values`."""

    values: np.ndarray
    out: Tensor
    inputs = ()


@dataclass(frozen=True, eq=False)
class Parameter(Operation):
    """Each row of `out` is a vector of parameters."""

    slot: Slot
    out: Tensor
    inputs = ()


@dataclass(frozen=True, eq=False)
class ParameterGradient(Operation):
    """Overwrites the gradient of a `Parameter` with the column sums of `dy`."""

    dy: Tensor
    slot: Slot
    inputs, outputs = ("dy",), ()


@dataclass(frozen=True, eq=False)
class Rescale(Operation):
    """`out = (x - center) * factor + shift` in float64. Each constant is a vector or a number."""

    x: Tensor
    out: Tensor
    center: np.ndarray | float = 0.0
    factor: np.ndarray | float = 1.0
    shift: np.ndarray | float = 0.0

    @property
    def constants(self) -> np.ndarray:
        """The three, as `(3, width)`."""
        zeros = np.zeros(self.x.width)
        return np.stack([zeros + self.center, zeros + self.factor, zeros + self.shift])


@dataclass(frozen=True, eq=False)
class Mix(Operation):
    """`out = x @ matrix`, for a constant matrix. Both tensors are `double`, or neither."""

    x: Tensor
    out: Tensor
    matrix: np.ndarray


@dataclass(frozen=True, eq=False)
class Add(Operation):
    """`out = a + b`."""

    a: Tensor
    b: Tensor
    out: Tensor
    inputs = ("a", "b")


Terms = tuple[tuple[float, tuple[Tensor, ...]], ...]  # each a coefficient, and its factors


@dataclass(frozen=True, eq=False)
class Polynomial(Operation):
    """`out` is the sum of `terms`, value by value. No tensor is `double`, and no term constant."""

    terms: Terms
    out: Tensor

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(x for _, factors in self.terms for x in factors))


@dataclass(frozen=True, eq=False)
class Product(Operation):
    """`out = x @ weight + bias`, or if it is `transposed`, `out = x @ weight.T`."""

    x: Tensor
    out: Tensor
    affine: Affine
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class WeightGradient(Operation):
    """Writes the gradients of a `Linear`'s parameters, from its input and `dy`.

    If it `adds`, the weight's joins that of an earlier one. Only one of them has the bias.
    """

    x: Tensor
    dy: Tensor
    affine: Affine
    adds: bool = False
    inputs, outputs = ("x", "dy"), ()


class Statistics(Enum):
    """What a norm normalizes by. A `RowNorm` has no stored statistics, and ignores this."""

    TRACK = auto()  # the batch's; the stored ones move toward it by the norm's momentum
    MEASURE = auto()  # the batch's; they replace the stored ones
    STORED = auto()  # the stored ones, which stay as they are


class NormKind(Enum):
    """Which kernels a norm takes. The last four are the variants of batch norm."""

    ROWS = auto()
    WHITENING = auto()
    STORED = auto()
    WHOLE_BATCH = auto()
    GHOSTS = auto()
    RENORM = auto()


@dataclass(frozen=True, eq=False)
class Normalize(Operation):
    """`out = norm(x)`. A back end keeps the statistics that it used, for its `NormGradient`."""

    x: Tensor
    out: Tensor
    norm: BatchNorm | RowNorm | Whitening
    statistics: Statistics

    @property
    def measures(self) -> bool:
        """Whether it takes statistics over the batch, and so over the rows of all ranks."""
        return not isinstance(self.norm, RowNorm) and self.statistics is not Statistics.STORED

    @property
    def momentum(self) -> float:
        """How far the stored statistics move, if it `measures`."""
        return getattr(self.norm, "momentum", 0.0) if self.statistics is Statistics.TRACK else 1.0

    @property
    def kind(self) -> NormKind:
        match self.norm, self.statistics:
            case RowNorm(), _:
                return NormKind.ROWS
            case Whitening(), _:
                return NormKind.WHITENING
            case _, Statistics.STORED:
                return NormKind.STORED
            case BatchNorm(ghost_size=int()), Statistics.TRACK:
                return NormKind.GHOSTS
            case BatchNorm(renorm=tuple()), Statistics.TRACK:
                return NormKind.RENORM
        return NormKind.WHOLE_BATCH


@dataclass(frozen=True, eq=False)
class NormGradient(Operation):
    """Any `dx` of the `Normalize` of `x`. If it `learns`, its parameters' gradients too."""

    x: Tensor
    dy: Tensor
    dx: Tensor | None
    norm: BatchNorm | RowNorm | Whitening
    learns: bool
    inputs, outputs = ("x", "dy"), ("dx",)


@dataclass(frozen=True, eq=False)
class Activate(Operation):
    """`out = dropout(activation(x))`, and any `slope` of the two together."""

    x: Tensor
    out: Tensor
    slope: Tensor | None
    neuron: Neuron
    outputs = ("out", "slope")


@dataclass(frozen=True, eq=False)
class Derive(Operation):
    """`results` are an activation of `x` and its first three derivatives. Any may be None."""

    x: Tensor
    results: tuple[Tensor | None, ...]
    activation: ActivationLayer

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, self.results))


class Kept(Enum):
    """Which tensor of an `Activate` its slopes are known from."""

    SLOPE = auto()
    OUTPUT = auto()  # which is 0 where the slope is; all other slopes are equal
    INPUT = auto()  # or that of the batch norm that it is fused with


@dataclass(frozen=True, eq=False)
class Slope(Operation):
    """`dx = dy * slope`, with the slopes of an `Activate`, of which `source` was `kept`."""

    dy: Tensor
    source: Tensor
    dx: Tensor
    neuron: Neuron
    kept: Kept = Kept.SLOPE
    inputs, outputs = ("dy", "source"), ("dx",)


@dataclass(frozen=True, eq=False)
class Score(Operation):
    """Adds up `weight * loss` over the rows: the batch's result.

    A row's loss is the mean over its columns of an `ElementwiseLoss`, or its `CrossEntropy`, whose
    target is one column of class numbers (`labels`) or a probability for each class. `gradient` is
    that of the sum divided by the batch's row count.
    """

    prediction: Tensor
    target: Tensor
    weight: Tensor | None
    gradient: Tensor | None
    loss: LossFunction
    labels: bool
    inputs, outputs = ("prediction", "target", "weight"), ("gradient",)


@dataclass(frozen=True, eq=False)
class Evaluate(Operation):
    """Runs `formulas.rows.tape.instructions` on each row, in float64.

    Their matrices are `operands` and then `results`, which are all `double` or none. If it
    `scores`, it has the batch's result, as a `Score` has.
    """

    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    table: np.ndarray
    registers: int
    scores: bool

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.operands

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return self.results


def scores(operation: Operation) -> bool:
    return isinstance(operation, Score) or (isinstance(operation, Evaluate) and operation.scores)


@dataclass(frozen=True, eq=False)
class AllReduce(Operation):
    """Gives the whole gradient buffer to `Ranks.add_gradients`."""

    inputs = outputs = ()


class UpdateKind(NamedTuple):
    """What an optimizer's kernels depend on. `clip` applies `optimizers.clip_factor`."""

    rule: Rule
    clip: bool


@dataclass(frozen=True, eq=False)
class Update(Operation):
    """Applies the rule to each of `segments`, with the batch's coefficients. No other one changes.

    If a new parameter or moment is not finite, the result of this batch, or of a later one in the
    same run, is not finite. Clipping takes the norm of the whole gradient buffer.
    """

    kind: UpdateKind
    segments: tuple[Segment, ...]
    inputs = outputs = ()


@dataclass(frozen=True, eq=False)
class Fused(Operation):
    """Two operations in one kernel. The tensor between them is never stored."""

    first: Operation
    second: Operation

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return self.first.reads + tuple(t for t in self.second.reads if t not in self.first.writes)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return self.second.writes

    @property
    def parts(self) -> tuple[Operation, ...]:
        return self.first, self.second


@dataclass(frozen=True, eq=False)
class Polynomials(Operation):
    """Several of one width in one kernel, which takes a few values at a time through them all."""

    members: tuple[Polynomial, ...]

    @property
    def reads(self) -> tuple[Tensor, ...]:
        return tuple(x for member in self.members for x in member.reads)

    @property
    def writes(self) -> tuple[Tensor, ...]:
        return tuple(member.out for member in self.members)

    @property
    def parts(self) -> tuple[Operation, ...]:
        return self.members
