"""A plan's steps, taken apart into what one kernel can do."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np

from fastnn.plan import steps
from fastnn.plan.network import Affine, Block, Norm
from fastnn.plan.steps import (
    Add,
    AllReduce,
    Backward,
    Forward,
    Load,
    Map,
    Plan,
    Score,
    Seed,
    Store,
    Tensor,
    Update,
)

_LARGE_WEIGHT = 1 << 21  # values, from which a weight's gradient fills the card by itself
_FEW_ROWS = 512  # up to which that product takes less time than the weight's update


@dataclass(frozen=True)
class Finish:
    """`forward.y`, from the input `z` of the block's batch norm, activation and dropout."""

    forward: Forward
    z: Tensor


@dataclass(frozen=True)
class FinishBackward:
    """`dz` unless it is None, and if it `learns` the gradients of the norm's parameters."""

    forward: Forward
    z: Tensor
    dy: Tensor
    dz: Tensor | None
    learns: bool


@dataclass(frozen=True)
class Normalize:
    """A norm that has kernels of its own, from plain matrices to plain ones."""

    forward: Forward
    z: Tensor
    out: Tensor


@dataclass(frozen=True)
class NormalizeBackward:
    forward: Forward
    z: Tensor
    dy: Tensor
    dz: Tensor | None
    learns: bool


@dataclass(frozen=True)
class Project:
    """`out = x @ weight + bias`; or going `back`, `out = x @ weight.T`. `then` is its epilogue."""

    affine: Affine
    back: bool
    x: Tensor
    out: Tensor
    then: Finish | FinishBackward | None = None


@dataclass(frozen=True)
class Learn:
    """The gradients of a `Linear`'s parameters, from its input and the gradient of its output.

    If it `updates`, the weight's is applied at once and not stored.
    """

    affine: Affine
    x: Tensor
    dz: Tensor
    updates: bool = False


@dataclass(frozen=True, eq=False)
class Scale:
    """`out = (x - center) * factor + shift`, with those three as the rows of `constants`."""

    x: Tensor
    out: Tensor
    constants: np.ndarray


@dataclass(frozen=True, eq=False)
class Mix:
    """`out = x @ constants`, for wide tensors."""

    x: Tensor
    out: Tensor
    constants: np.ndarray


Operation = (
    Load | Store | Seed | Add | Score | AllReduce | Update | Scale | Mix | Project | Learn
    | Finish | FinishBackward | Normalize | NormalizeBackward
)  # fmt: skip


def expand(plan: Plan, rows: int) -> list[list[Operation]]:
    """The operations of each pass, for batches of up to `rows` rows."""
    kept: dict[Forward, list[Normalize | Finish]] = {}

    def operations(step: steps.Step) -> Iterator[Operation]:
        if isinstance(step, Forward):
            yield from _forward(step, kept.setdefault(step, []))
        elif isinstance(step, Backward):
            yield from _backward(step, kept[step.forward])
        elif isinstance(step, Map):
            yield from _map(step)
        else:
            yield step

    passes = [_fuse([op for step in part for op in operations(step)]) for part in plan.passes]
    return list(map(_update_early, passes)) if rows <= _FEW_ROWS else passes


def _forward(step: Forward, after_product: list[Normalize | Finish]) -> Iterator[Operation]:
    block, z = step.block, step.x
    finishes = block.norm or block.activation or (block.dropout and step.training)
    if block.affine:
        z = Tensor(block.outputs) if finishes else step.y
        yield Project(block.affine, False, step.x, z)
    if block.norm and not isinstance(block.norm, Norm):
        after_product.append(Normalize(step, z, z := Tensor(z.width)))
        step = replace(step, block=replace(block, affine=None, norm=None))
    if finishes:
        after_product.append(Finish(step, z))
    yield from after_product


def _backward(step: Backward, after_product: list[Normalize | Finish]) -> Iterator[Operation]:
    affine, dy = step.forward.block.affine, step.dy
    for operation in reversed(after_product):
        is_last = operation is after_product[0]
        dz = step.dx if is_last and not affine else Tensor(dy.width)
        if isinstance(operation, Finish):
            yield FinishBackward(operation.forward, operation.z, dy, dz, step.learns)
        else:
            plain = dz and Tensor(dz.width)
            yield NormalizeBackward(operation.forward, operation.z, dy, plain, step.learns)
            if dz and plain:  # a block that does nothing, to give the result its form
                copy = replace(operation.forward, block=Block(0, dz.width, dz.width), y=dz)
                yield Finish(copy, plain)
        dy = dz or dy
    if affine and step.learns:
        yield Learn(affine, step.forward.x, dy)
    if affine and step.dx:
        yield Project(affine, True, dy, step.dx)


def _map(step: Map) -> Iterator[Operation]:
    if step.factor.ndim == 1:
        yield Scale(step.x, step.out, np.stack([step.center, step.factor, step.shift]))
        return
    centered, mixed = (Tensor(step.x.width, wide=True) for _ in range(2))
    zeros, ones = np.zeros(step.x.width), np.ones(step.x.width)
    yield Scale(step.x, centered, np.stack([step.center, ones, zeros]))
    yield Mix(centered, mixed, step.factor)
    yield Scale(mixed, step.out, np.stack([zeros, ones, step.shift]))


def _fuse(operations: list[Operation]) -> list[Operation]:
    """Moves each transform with no norm into the product that only it reads the result of."""
    readers = Counter(tensor for operation in operations for tensor in traffic(operation)[0])
    products: dict[Tensor, tuple[int, Project]] = {}
    fused: list[Operation] = []
    for operation in operations:
        if isinstance(operation, Project):
            products[operation.out] = len(fused), operation
        elif isinstance(operation, Finish | FinishBackward) and not operation.forward.block.norm:
            if isinstance(operation, Finish):
                source, alone = operation.z, bool(operation.forward.block.affine)
            else:
                source, alone = operation.dy, readers[operation.dy] == 1
            goes_back = isinstance(operation, FinishBackward)
            if alone and source in products and products[source][1].back == goes_back:
                place, product = products[source]
                fused[place] = replace(product, then=operation)
                continue
        fused.append(operation)
    return fused


def _update_early(operations: list[Operation]) -> list[Operation]:
    """Has each large weight updated by the product that gives its gradient, after its last use."""
    update = operations[-1]
    if not isinstance(update, Update) or update.clip or AllReduce in map(type, operations):
        return operations
    ordered = list(operations)
    for i, learn in enumerate(operations):
        if isinstance(learn, Learn) and fills_card(learn) and not learn.affine.magnitude:
            early, following = replace(learn, updates=True), operations[i + 1]
            reads = isinstance(following, Project) and following.affine == learn.affine
            ordered[i : i + 2] = (following, early) if reads else (early, following)
    return ordered


def fills_card(operation: Learn) -> bool:
    return operation.affine.weight.size >= _LARGE_WEIGHT


def traffic(operation: Operation) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The tensors that an operation reads, and those that it writes."""
    match operation:
        case Project(_, _, x, z, Finish(forward)):
            return (x,), (z, forward.y) if forward.training else (forward.y,)
        case Project(_, _, x, _, FinishBackward(_, z, _, Tensor() as dz)):
            return (x, z), (dz,)
        case Project(_, _, x, out) | Normalize(_, x, out) | Scale(x, out) | Mix(x, out):
            return (x,), (out,)
        case Learn(_, x, dz):
            return (x, dz), ()
        case Finish(forward, z):
            return (z,), (forward.y,)
        case FinishBackward(_, z, dy, result) | NormalizeBackward(_, z, dy, result):
            return (z, dy), (result,) if result else ()
        case Load(out=out) | Seed(out=out) | Add(out=out):
            return steps.inputs(operation), (out,)
        case Score(gradient=result):
            return steps.inputs(operation), (result,) if result else ()
        case Store() | AllReduce() | Update():
            return steps.inputs(operation), ()
        case _:
            assert_never(operation)
