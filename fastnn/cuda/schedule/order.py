"""The order of a plan's launches, and the copies that some kernels need between them."""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from fastnn.plan import operations as op
from fastnn.plan import passes
from fastnn.plan.network import Affine, BatchNorm, Neuron
from fastnn.plan.operations import Operation
from fastnn.plan.parameters import Slot
from fastnn.plan.passes import Fusion, Plan, Stage
from fastnn.plan.polynomials import of

FUSIONS = ~Fusion.GATES
_LARGE_WEIGHT = 1 << 21  # values, from which a weight's gradient fills the card by itself
_FEW_ROWS = 512  # up to which that product takes less time than the weight's update
_COPY = Neuron("", None, 0.0, 0)


def fills_card(affine: Affine) -> bool:
    return affine.weight.size >= _LARGE_WEIGHT


def updated_early(plan: Plan, rows: int) -> set[Slot]:
    """The large weights that the product which gives their gradient updates at once."""
    updates = [each for each in plan.every(op.Update) if not each.kind.clip]
    adds = any(each.adds for each in plan.every(op.WeightGradient))
    if rows > _FEW_ROWS or plan.ranks or adds or not updates:
        return set()
    affines = (each.affine for each in plan.every(op.WeightGradient))
    large = {affine.weight for affine in affines if fills_card(affine) and not affine.magnitude}
    return large & {s.slot for s in updates[0].segments if s.rate == 1 and not s.orthogonal}


def arranged(plan: Plan, early: Collection[Slot], planes: bool) -> Plan:
    """Fused, in the order of its launches, and released. Products may read `planes`."""
    plan = passes.fuse(_with_own_factors(plan) if planes else plan, FUSIONS)
    stages = (_with_copies(_after_last_use(stage, early)) for stage in plan.stages)
    return passes.release(plan.rewritten("ordered", stages))


def _with_own_factors(plan: Plan) -> Plan:
    """A product gets a copy of any tensor that another kernel can only take in plain form."""
    plain = {t for each in plan.every(op.Mix | op.Evaluate) for t in each.reads + each.writes}
    factors = [t for each in plan.every(op.Product | op.WeightGradient) for t in each.reads]
    copies = {t: t.like() for t in factors if t in plain}

    def rewritten(stage: Stage) -> Iterator[Operation]:
        for operation in stage:
            if isinstance(operation, op.Product | op.WeightGradient):
                own = zip(operation.inputs, operation.reads)
                fields: Any = {name: copies.get(t, t) for name, t in own}
                operation = replace(operation, **fields)
            yield operation
            yield from (op.Polynomial(of(t), copies[t]) for t in operation.writes if t in copies)

    return plan.rewritten("copied", map(rewritten, plan.stages)) if copies else plan


def _after_last_use(stage: Stage, early: Collection[Slot]) -> list[Operation]:
    """An early update waits for the product that reads the weight on the way back."""
    ordered = list(stage)
    for i, (first, second) in enumerate(itertools.pairwise(stage)):
        updates = isinstance(first, op.WeightGradient) and first.affine.weight in early
        if updates and getattr(second.parts[0], "affine", None) == getattr(first, "affine", None):
            ordered[i : i + 2] = second, first
    return ordered


def is_plain(operation: Operation) -> bool:
    """Whether it is a norm whose kernels take plain matrices, and no form that products read."""
    is_norm = isinstance(operation, op.Normalize | op.NormGradient)
    return is_norm and not isinstance(getattr(operation, "norm", None), BatchNorm)


def _with_copies(stage: list[Operation]) -> Iterator[Operation]:
    """Such a norm's result gets its form from its activation, or else from one that only copies."""
    for operation, following in zip(stage, [*stage[1:], None]):
        out = next(iter(operation.writes), None)
        activated = isinstance(following, op.Activate) and following.x is out
        if out and is_plain(operation) and not activated:
            yield replace(operation, **{operation.outputs[0]: (plain := out.like())})
            operation = op.Activate(plain, out, None, _COPY)
        yield operation
