"""A plan, and the passes that rewrite it: `prune`, `fuse` and `release`, in that order."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, NamedTuple

from fastnn.plan import listing
from fastnn.plan.inputs.lookups import Scatter
from fastnn.plan.network import BatchNorm, Network
from fastnn.plan.operations import (
    Activate,
    Derive,
    Evaluate,
    Fused,
    Kept,
    Normalize,
    NormGradient,
    Operation,
    ParameterGradient,
    Polynomial,
    Polynomials,
    Product,
    Score,
    Slope,
    Tensor,
    WeightGradient,
)
from fastnn.plan.parameters import Segment, padded
from fastnn.plan.ranks import Ranks

Stage = tuple[Operation, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """Stages that run on one batch and share their tensors. Most plans have a single stage.

    A stage may run again and again after those before it. If it works out gradients and has no
    `Update`, it leaves them in the gradient buffer. Printing shows the plan after each pass.
    """

    network: Network
    stages: tuple[Stage, ...]
    ranks: Ranks | None = None
    frees: Mapping[Operation, list[Tensor]] = field(default_factory=dict)  # see `release`
    title: str = "derived"
    earlier: "Plan | None" = None

    def rewritten(self, title: str, stages: Iterable[Iterable[Operation]]) -> "Plan":
        return replace(self, stages=tuple(map(tuple, stages)), title=title, earlier=self)

    @property
    def operations(self) -> list[Operation]:
        return [operation for stage in self.stages for operation in stage]

    def every(self, kind: Any) -> list[Any]:
        """Its operations of a kind, fused or not."""
        return [part for each in self.operations for part in each.parts if isinstance(part, kind)]

    def _text(self, names: listing.Names) -> str:
        before = f"{self.earlier._text(names)}\n\n" if self.earlier else ""
        stages = (
            "\n".join(f"  {listing.line(op, names, self.frees.get(op, ()))}" for op in stage)
            for stage in self.stages
        )
        return f"{before}{self.title}:\n" + "\nand then:\n".join(stages)

    def __str__(self) -> str:
        return self._text(listing.Names())


class Sum(NamedTuple):
    """One step on several losses, each with a batch of its own, of up to so many `rows`.

    Each of `terms` leaves its gradients. Their weighted sum goes to the gradient buffer, and then
    `ending` runs, which has only an `AllReduce` or an `Update`, or nothing.
    """

    terms: tuple[Plan, ...]
    rows: tuple[int, ...]
    ending: Plan


def prune(plan: Plan, learned: Iterable[Segment] = (), wanted: Collection[Tensor] = ()) -> Plan:
    """Drops all that leads to no result, `wanted` tensor, statistic or `learned` parameter."""
    needed, slots = set(wanted), {segment.slot for segment in learned}
    gone_back: set[tuple[Tensor, object]] = set()  # norms, which keep what they measure for that

    def trimmed(op: Operation) -> Operation | None:
        match op:
            case WeightGradient(affine=(_, *parameters)):
                return None if slots.isdisjoint(parameters) else op
            case ParameterGradient():
                return op if op.slot in slots else None
            case Scatter():
                return op if op.table.weight in slots else None
            case Evaluate(scores=True):
                return op
            case Derive():
                op = replace(op, results=tuple(map(if_needed, op.results)))
                return op if op.writes else None
            case NormGradient():
                learns = op.learns and not slots.isdisjoint((op.norm.weight, op.norm.bias))
                dx = if_needed(op.dx)
                if not (dx or learns):
                    return None
                gone_back.add((op.x, op.norm))
                return replace(op, dx=dx, learns=learns)
            case Score():
                return replace(op, gradient=if_needed(op.gradient))
            case Activate():
                op = replace(op, slope=if_needed(op.slope))
            case Normalize() if op.measures or (op.x, op.norm) in gone_back:
                return op
        return op if not op.writes or needed.intersection(op.writes) else None

    def if_needed(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor in needed else None

    stages: list[list[Operation]] = [[] for _ in plan.stages]
    for stage, kept in zip(plan.stages[::-1], stages[::-1]):
        for operation in filter(None, map(trimmed, reversed(stage))):
            needed.update(operation.reads)
            kept.append(operation)
    return plan.rewritten("pruned", map(reversed, stages))


class Fusion(Flag):
    """What a back end's kernels can do."""

    PRODUCT_ACTIVATION = auto()  # an `Activate` within the product before it
    NORM_ACTIVATION = auto()  # or within the batch norm before it
    PRODUCT_SLOPE = auto()  # a `Slope` within the transposed product before it
    GATES = auto()  # there, ReLU's slopes from its outputs
    RECOMPUTE = auto()  # no slopes are kept but by a product, and a batch norm takes in its `Slope`


def fuse(plan: Plan, fusions: Fusion) -> Plan:
    """Joins neighbours of which the second is the only reader of the first."""
    stages = _pair(_slopes_first(plan), lambda a, b: _fuses_forward(a, b, fusions))
    if Fusion.RECOMPUTE in fusions:
        ours = [op for stage in stages for op in stage if not isinstance(op.parts[0], Product)]
        ends = [(op.parts[-1], op) for op in ours]
        sources = {last.slope: op.reads[0] for last, op in ends if isinstance(last, Activate)}
        stages = _without_slopes(stages, sources, Kept.INPUT)
        stages = _pair(stages, _is_slope_of_norm)
    if Fusion.PRODUCT_SLOPE in fusions:
        stages = _pair(stages, lambda a, b: isinstance(b, Slope) and _is_product(a, True))
    if Fusion.GATES in fusions:
        apart = {op.source for stage in stages for op in stage if isinstance(op, Slope)}
        gates = [op for op in plan.every(Activate) if op.neuron.gates and op.slope not in apart]
        stages = _without_slopes(stages, {op.slope: op.out for op in gates}, Kept.OUTPUT)
    return plan.rewritten("fused", map(_polynomials_together, stages))


def _polynomials_together(stage: list[Operation]) -> Iterator[Operation]:
    for width, run in itertools.groupby(stage, lambda op: type(op) is Polynomial and op.out.width):
        members: Any = tuple(run)
        yield from [Polynomials(members)] if width else members


def _is_product(operation: Operation, transposed: bool) -> bool:
    return isinstance(operation, Product) and operation.transposed == transposed


def _fuses_forward(first: Operation, second: Operation, fusions: Fusion) -> bool:
    if isinstance(first, Normalize) and isinstance(first.norm, BatchNorm):
        possible = Fusion.NORM_ACTIVATION in fusions
    else:
        possible = Fusion.PRODUCT_ACTIVATION in fusions and _is_product(first, transposed=False)
    return possible and isinstance(second, Activate)


def _is_slope_of_norm(first: Operation, second: Operation) -> bool:
    return (
        isinstance(first, Slope) and isinstance(second, NormGradient) and first.source is second.x
    )


def _slopes_first(plan: Plan) -> list[list[Operation]]:
    """A stored batch norm and its activation commute, so forward mode can take reverse's order."""
    inputs = {op.out: op.x for op in plan.every(Normalize) if isinstance(op.norm, BatchNorm)}
    before = {op.slope: inputs.get(op.x) for op in plan.every(Activate)}

    def commute(a: Operation, b: Operation) -> bool:
        return isinstance(a, NormGradient) and isinstance(b, Slope) and before[b.source] is a.x

    def swapped(op: Any) -> tuple[Operation, ...]:
        if not isinstance(op, Fused):
            return (op,)
        norm, slope = vars(op).values()
        return replace(slope, dy=norm.dy, dx=norm.dx), replace(norm, dy=norm.dx, dx=slope.dx)

    return [[each for op in stage for each in swapped(op)] for stage in _pair(plan.stages, commute)]


def _pair(
    stages: Collection[Iterable[Operation]], joins: Callable[[Operation, Operation], bool]
) -> list[list[Operation]]:
    readers = Counter(tensor for stage in stages for op in stage for tensor in op.reads)
    paired: list[list[Operation]] = [[] for _ in stages]
    for stage, done in zip(stages, paired):
        for op in stage:
            between = done[-1].writes if done and joins(done[-1], op) else ()
            if len(between) == 1 and between[0] in op.reads and readers[between[0]] == 1:
                op = Fused(done.pop(), op)
            done.append(op)
    return paired


def _without_slopes(
    stages: list[list[Operation]], sources: Mapping[Tensor | None, Tensor], kept: Kept
) -> list[list[Operation]]:
    """These slopes are no longer stored, and are known from their `sources`."""
    return [[_without_slope(op, sources, kept) for op in stage] for stage in stages]


def _without_slope(op: Operation, sources: Mapping[Tensor | None, Tensor], kept: Kept) -> Operation:
    match op:
        case Fused():
            return Fused(*(_without_slope(each, sources, kept) for each in op.parts))
        case Activate() if op.slope in sources:
            return replace(op, slope=None)
        case Slope() if op.source in sources:
            return replace(op, source=sources[op.source], kept=kept)
    return op


def release(plan: Plan) -> Plan:
    """Lists in `frees` the tensors that each operation is the last to read.

    One that a later stage reads is never freed, since that stage may run again.
    """
    frees: dict[Operation, list[Tensor]] = {}
    needed: set[Tensor] = set()
    for stage in reversed(plan.stages):
        own = {tensor for op in stage for tensor in op.writes}
        for op in reversed(stage):
            frees[op] = [t for t in dict.fromkeys(op.reads) if t in own and t not in needed]
            needed.update(op.reads)
    return replace(plan.rewritten("released", plan.stages), frees=frees)


def peak_width(plan: Plan) -> int:
    """The most values of a row that a released plan holds at once. A `double` one counts twice."""
    held = peak = 0
    for op in plan.operations:
        held += sum(padded(t.width) << t.double for t in op.writes)
        peak = max(peak, held)
        held -= sum(padded(t.width) << t.double for t in plan.frees[op])
    return peak
