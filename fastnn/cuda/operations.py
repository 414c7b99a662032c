"""A plan's blocks, taken apart into what one kernel can do, and a matrix for every tensor."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastnn.cuda.device import Device
from fastnn.cuda.gemm import Form, Operand
from fastnn.plan import steps
from fastnn.plan.network import Affine
from fastnn.plan.steps import Add, Backward, Forward, Load, Plan, Score, Store, Tensor, Update


class Project(NamedTuple):
    """`out = x @ weight + bias`; or going `back`, `out = x @ weight.T`."""

    affine: Affine
    back: bool
    x: Tensor
    out: Tensor


class Learn(NamedTuple):
    """The gradients of a `Linear`'s parameters, from its input and the gradient of its output."""

    affine: Affine
    x: Tensor
    dz: Tensor


class Retire(NamedTuple):
    """From here on, the pass neither reads this weight nor writes its gradient."""

    affine: Affine


class Finish(NamedTuple):
    """`forward.y`, from the input `z` of the block's norm."""

    forward: Forward
    z: Tensor


class FinishBackward(NamedTuple):
    """The gradients of the norm's parameters, and `dz` unless it is None."""

    forward: Forward
    z: Tensor
    dy: Tensor
    dz: Tensor | None


Operation = Load | Store | Add | Score | Update | Project | Learn | Retire | Finish | FinishBackward


def expand(plan: Plan) -> list[list[Operation]]:
    """The operations of each pass."""
    inner: dict[Forward, Tensor] = {}

    def operations(step: steps.Step) -> Iterator[Operation]:
        if isinstance(step, Forward):
            yield from _forward(step, inner)
        elif isinstance(step, Backward):
            yield from _backward(step, inner.get(step.forward))
        else:
            yield step

    return [[operation for step in part for operation in operations(step)] for part in plan.passes]


def _forward(step: Forward, inner: dict[Forward, Tensor]) -> Iterator[Operation]:
    block, z = step.block, step.x
    finishes = block.norm or block.activation or (block.dropout and step.training)
    if block.affine:
        z = Tensor(block.outputs) if finishes else step.y
        yield Project(block.affine, False, step.x, z)
    if finishes:
        inner[step] = z
        yield Finish(step, z)


def _backward(step: Backward, z: Tensor | None) -> Iterator[Operation]:
    affine = step.forward.block.affine
    if not affine:
        assert z
        yield FinishBackward(step.forward, z, step.dy, step.dx)
        return
    dz = Tensor(z.width) if z else step.dy
    if z:
        yield FinishBackward(step.forward, z, step.dy, dz)
    yield Learn(affine, step.forward.x, dz)
    if step.dx:
        yield Project(affine, True, dz, step.dx)
    yield Retire(affine)


def _traffic(operation: Operation) -> tuple[tuple[Tensor, ...], Tensor | None]:
    """The tensors that an operation reads, and the one that it writes."""
    match operation:
        case Project(_, _, x, out):
            return (x,), out
        case Learn(_, x, dz):
            return (x, dz), None
        case Finish(forward, z):
            return (z,), forward.y
        case FinishBackward(_, z, dy, dz):
            return (z, dy), dz
        case Load(out=out) | Add(out=out):
            return steps.inputs(operation), out
        case Score(gradient=gradient):
            return steps.inputs(operation), gradient
        case Store(x):
            return (x,), None
    return (), None


def choose_forms(operations: Iterable[Operation], product: Form) -> dict[Tensor, Form]:
    """Each tensor is stored once: as the products read it if one does, and otherwise plainly.

    Where products round to bfloat16, so do their results, but for those that leave the network.
    """
    plain = Form(product.real, 0)
    forms: dict[Tensor, Form] = {}
    for operation in operations:
        reads, out = _traffic(operation)
        if isinstance(operation, Project | Learn | Score | Store):
            leaves = isinstance(operation, Score | Store)
            forms |= dict.fromkeys(reads, plain if leaves else product)
        if out:
            forms[out] = (
                product if isinstance(operation, Project) and product.planes == 1 else plain
            )
    return forms


def allocate(
    device: Device, operations: list[Operation], forms: dict[Tensor, Form], rows: int, loads: int
) -> dict[Tensor, Operand]:
    """A matrix for each tensor, with room for `loads` batches if it is loaded.

    A matrix is used again as soon as it is free, since it is then likely to be in the cache.
    """
    last_use = {tensor: op for op in operations for tensor in _traffic(op)[0]}
    # A `Learn` may run beside all that follows it, and a `Load` runs steps ahead.
    kept = {tensor for op in operations if isinstance(op, Learn) for tensor in (op.x, op.dz)}
    kept |= {op.out for op in operations if isinstance(op, Load)}
    matrices: dict[Tensor, Operand] = {}
    spare: dict[tuple[Form, int], list[Operand]] = defaultdict(list)

    def release(operation: Operation) -> None:
        for tensor in dict.fromkeys(_traffic(operation)[0]):
            if last_use[tensor] is operation and tensor not in kept:
                spare[forms[tensor], tensor.width].append(matrices[tensor])

    for operation in operations:
        # These read each value before they write it, and in the same thread.
        in_place = isinstance(operation, Add | FinishBackward)
        if in_place:
            release(operation)
        if out := _traffic(operation)[1]:
            loaded, free = isinstance(operation, Load), spare[forms[out], out.width]
            if free and not loaded:
                matrices[out] = free.pop()
            else:
                height = rows * loads if loaded else rows
                matrices[out] = Operand.allocate(device, forms[out], height, out.width)
        if not in_place:
            release(operation)
    return matrices
