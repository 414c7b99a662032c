"""Recognizes the plans that the fused paths can run: one training step of a plain stack."""

from typing import Any, NamedTuple

from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.losses import CrossEntropy, ElementwiseLoss
from fastnn.plan import listing, rules
from fastnn.plan import operations as op
from fastnn.plan.lowering import Objective
from fastnn.plan.network import Affine, BatchNorm, Network
from fastnn.plan.operations import NormKind, Operation, Statistics, Tensor
from fastnn.plan.parameters import decay_end
from fastnn.plan.passes import Plan, prune


class Block(NamedTuple):
    """`y = dropout(activation(norm(affine(x))))`, where all but the first may be missing."""

    affine: Affine
    inputs: int
    outputs: int
    norm: BatchNorm | None = None
    activation: ActivationLayer | None = None
    dropout: float = 0.0
    salt: int = 0


class Chain(NamedTuple):
    """Blocks that each feed only the next; then a loss, its gradients, and an update of all."""

    network: Network
    blocks: tuple[Block, ...]
    statistics: Statistics
    objective: Objective
    update: op.Update
    rescales: dict[str, op.Rescale]  # by source: what is done to its columns before rounding

    @property
    def decayed(self) -> int:
        return decay_end(self.update.segments)


def recognize(plan: Plan) -> Chain | None:
    """`plan` as a chain, or None if it does anything more or less."""
    operations, network, scores = plan.operations, plan.network, plan.every(op.Score)
    update = operations[-1]
    if len(scores) != 1 or not isinstance(update, op.Update) or update.segments != network.segments:
        return None
    (score,), loaded = scores, {load.out: load.source for load in plan.every(op.Load)}
    rescales = {loaded[each.x]: each for each in plan.every(op.Rescale) if each.x in loaded}
    data = {source: t for t, source in loaded.items()} | {k: r.out for k, r in rescales.items()}
    forward = operations[: operations.index(score)]
    body = [
        each for each in forward if not (isinstance(each, op.Load) or each in rescales.values())
    ]
    blocks = _blocks(body, data["x"], score.prediction)
    statistics = {norm.statistics for norm in plan.every(op.Normalize)} or {Statistics.TRACK}
    known = isinstance(score.loss, ElementwiseLoss | CrossEntropy) and len(statistics) == 1
    if not (blocks and known and (score.target, score.weight) == (data["y"], data.get("weight"))):
        return None
    expected = (
        *forward,
        score,
        *rules.reverse(body, {score.prediction: score.gradient})[0],
        update,
    )
    if _text(prune(Plan(network, (expected,)), network.segments)) != _text(plan):
        return None
    objective = Objective(score.loss, score.labels, score.weight is not None)
    return Chain(network, blocks, statistics.pop(), objective, update, rescales)


def _text(plan: Plan) -> list[list[str]]:
    names = listing.Names()
    return [[listing.line(operation, names) for operation in stage] for stage in plan.stages]


def _blocks(body: list[Operation], x: Tensor, y: Tensor) -> tuple[Block, ...]:
    """The blocks that lead from `x` to `y`, or none if `body` is anything else."""
    blocks: list[Block] = []
    before: Any = None
    for operation in body:
        match before, operation:
            case _ if operation.reads != (x,):
                return ()
            case _, op.Product(affine=Affine(magnitude=None) as affine, transposed=False):
                blocks.append(Block(affine, affine.weight.rows, affine.weight.width))
            case op.Product(), op.Normalize(
                norm=BatchNorm() as norm, kind=NormKind.STORED | NormKind.WHOLE_BATCH
            ) if operation.statistics is not Statistics.MEASURE:
                blocks[-1] = blocks[-1]._replace(norm=norm)
            case op.Product() | op.Normalize(), op.Activate(neuron=(_, activation, dropout, salt)):
                blocks[-1] = blocks[-1]._replace(activation=activation, dropout=dropout, salt=salt)
            case _:
                return ()
        before, x = operation, operation.writes[0]
    return (
        tuple(blocks) if blocks and x is y and not (blocks[-1].norm or blocks[-1].dropout) else ()
    )
