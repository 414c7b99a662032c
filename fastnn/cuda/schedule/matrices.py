"""Gives every tensor of a plan a form and a matrix."""

from collections import defaultdict

from fastnn.cuda.kernels import gemm
from fastnn.cuda.kernels.gemm import Form, Operand
from fastnn.cuda.kernels.gemm.tiling import STRIP
from fastnn.cuda.kernels.rescale import WIDE
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.schedule.operations import (
    FinishBackward,
    Learn,
    Normalize,
    NormalizeBackward,
    Operation,
    Project,
    Scale,
    traffic,
)
from fastnn.plan.steps import Add, Load, Score, Store, Tensor


def product_form(device: Device, precision: str, operations: list[Operation], rows: int) -> Form:
    """Thin products are bound by memory, where plain float32 takes less room than its three parts.

    Hopper can split it as it multiplies, at half the speed.
    """
    form = gemm.form(device, precision)
    weights = [op.affine.weight for op in operations if isinstance(op, Project)]
    thin = rows <= STRIP or all(max(weight.rows, weight.width) <= STRIP for weight in weights)
    return Form(form.real, 0) if thin and form.planes == 3 and device.capability == (9, 0) else form


def _choose_forms(operations: list[Operation], product: Form) -> dict[Tensor, Form]:
    """Each tensor is stored once: as the products read it if one does, and otherwise plainly.

    Where products round to bfloat16, so do their results, but for those whose reader needs more.
    """
    plain = Form(product.real, 0)
    forms: dict[Tensor, Form] = {}
    factors: list[Tensor] = []
    for operation in operations:
        reads, writes = traffic(operation)
        rounds = isinstance(operation, Project) and product.planes == 1
        forms |= dict.fromkeys(writes, product if rounds else plain)
        if isinstance(operation, Score | Store | Scale | Normalize | NormalizeBackward):
            forms |= dict.fromkeys(reads, plain)
        elif isinstance(operation, Project):
            factors.append(operation.x)
        elif isinstance(operation, Learn):
            factors += reads
    return forms | dict.fromkeys(factors, product) | {t: WIDE for t in forms if t.wide}


def allocate(
    device: Device, operations: list[Operation], product: Form, rows: int, loads: int
) -> dict[Tensor, Operand]:
    """A matrix for each tensor, with room for `loads` batches if it is loaded.

    A matrix is used again as soon as it is free, since it is then likely to be in the cache.
    """
    forms = _choose_forms(operations, product)
    last_use = {tensor: op for op in operations for tensor in traffic(op)[0]}
    # A `Learn` may run beside all that follows it, and a `Load` runs steps ahead.
    kept = {tensor for op in operations if isinstance(op, Learn) for tensor in (op.x, op.dz)}
    kept |= {op.out for op in operations if isinstance(op, Load)}
    matrices: dict[Tensor, Operand] = {}
    spare: dict[tuple[Form, int], list[Operand]] = defaultdict(list)

    def release(operation: Operation) -> None:
        for tensor in dict.fromkeys(traffic(operation)[0]):
            if last_use[tensor] is operation and tensor not in kept:
                spare[forms[tensor], tensor.width].append(matrices[tensor])

    for operation in operations:
        # These read each value before they write it, and in the same thread.
        in_place = isinstance(operation, Add | FinishBackward)
        if in_place:
            release(operation)
        for out in traffic(operation)[1]:
            loaded, free = isinstance(operation, Load), spare[forms[out], out.width]
            if free and not loaded:
                matrices[out] = free.pop()
            else:
                height = rows * loads if loaded else rows
                matrices[out] = Operand.allocate(device, forms[out], height, out.width)
        if not in_place:
            release(operation)
    return matrices
