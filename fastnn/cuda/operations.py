"""A plan's blocks, taken apart into what one kernel can do, and a matrix for every tensor."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fastnn.cuda.device import Device
from fastnn.cuda.gemm import Form, Operand
from fastnn.plan import steps
from fastnn.plan.network import Affine
from fastnn.plan.steps import Add, Backward, Forward, Load, Plan, Score, Store, Tensor, Update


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


class Project(NamedTuple):
    """`out = x @ weight + bias`; or going `back`, `out = x @ weight.T`. `then` is its epilogue."""

    affine: Affine
    back: bool
    x: Tensor
    out: Tensor
    then: Finish | FinishBackward | None = None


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

    return [_fuse([op for step in part for op in operations(step)]) for part in plan.passes]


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


def _fuse(operations: list[Operation]) -> list[Operation]:
    """Moves each transform with no norm into the product that only it reads the result of."""
    readers = Counter(tensor for operation in operations for tensor in _traffic(operation)[0])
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
            if alone and source in products:
                place, product = products[source]
                fused[place] = product._replace(then=operation)
                continue
        fused.append(operation)
    return fused


def _traffic(operation: Operation) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The tensors that an operation reads, and those that it writes."""
    match operation:
        case Project(_, _, x, z, Finish(forward)):
            return (x,), (z, forward.y) if forward.training else (forward.y,)
        case Project(_, _, x, _, FinishBackward(_, z, _, Tensor() as dz)):
            return (x, z), (dz,)
        case Project(_, _, x, out):
            return (x,), (out,)
        case Learn(_, x, dz):
            return (x, dz), ()
        case Finish(forward, z):
            return (z,), (forward.y,)
        case FinishBackward(_, z, dy, dz):
            return (z, dy), (dz,) if dz else ()
        case Load(out=out) | Add(out=out) | Score(gradient=Tensor() as out):
            return steps.inputs(operation), (out,)
        case Score() | Store():
            return steps.inputs(operation), ()
    return (), ()


def choose_forms(operations: Iterable[Operation], product: Form) -> dict[Tensor, Form]:
    """Each tensor is stored once: as the products read it if one does, and otherwise plainly.

    Where products round to bfloat16, so do their results, but for those that leave the network.
    """
    plain = Form(product.real, 0)
    forms: dict[Tensor, Form] = {}
    for operation in operations:
        reads, writes = _traffic(operation)
        rounds = isinstance(operation, Project) and product.planes == 1
        forms |= dict.fromkeys(writes, product if rounds else plain)
        if isinstance(operation, Score | Store):
            forms |= dict.fromkeys(reads, plain)
        elif isinstance(operation, Project | Learn):
            forms |= dict.fromkeys(
                reads if isinstance(operation, Learn) else [operation.x], product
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
        for out in _traffic(operation)[1]:
            loaded, free = isinstance(operation, Load), spare[forms[out], out.width]
            if free and not loaded:
                matrices[out] = free.pop()
            else:
                height = rows * loads if loaded else rows
                matrices[out] = Operand.allocate(device, forms[out], height, out.width)
        if not in_place:
            release(operation)
    return matrices
