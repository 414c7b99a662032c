"""Recognizes the plans that the fused paths can run: one training step of a plain stack."""

from typing import NamedTuple

from fastnn.plan.lowering import Objective
from fastnn.plan.network import Block, Network, Norm
from fastnn.plan.steps import Backward, Forward, Load, Map, Plan, Score, Statistics, Update


class Chain(NamedTuple):
    """Blocks that each start with a `Linear` and feed only the next; then a loss and an update."""

    network: Network
    blocks: tuple[Block, ...]
    statistics: Statistics
    objective: Objective
    update: Update
    maps: dict[str, Map]  # by source: what is done to each of its columns before it is rounded


def _is_plain(block: Block) -> bool:
    """Whether it is a `Linear` with no weight norm, and any norm is an ordinary batch norm."""
    affine, norm = block.affine, block.norm
    ordinary = norm is None or (isinstance(norm, Norm) and not norm.ghost_size and not norm.renorm)
    return affine is not None and affine.magnitude is None and ordinary


def recognize(plan: Plan) -> Chain | None:
    """`plan` as a chain, or None if it is anything else."""
    steps, *other_passes = plan.passes
    forwards = [step for step in steps if isinstance(step, Forward)]
    scores = [step for step in steps if isinstance(step, Score)]
    update = steps[-1]
    if other_passes or not scores or not isinstance(update, Update):
        return None
    if not all(isinstance(step, Load | Map | Forward | Score | Backward) for step in steps[:-1]):
        return None
    sources = {step.out: step.source for step in steps if isinstance(step, Load)}
    maps = [step for step in steps if isinstance(step, Map)]
    if not all(step.x in sources and step.factor.ndim == 1 for step in maps):
        return None
    blocks = tuple(step.block for step in forwards)
    if blocks != plan.network.nodes or not all(map(_is_plain, blocks)):
        return None
    if blocks[-1].norm or blocks[-1].dropout:
        return None
    objective = Objective(scores[0].loss, scores[0].labels, scores[0].weight is not None)
    by_source: dict[str, Map] = {sources[step.x]: step for step in maps}
    return Chain(plan.network, blocks, forwards[0].statistics, objective, update, by_source)
