"""Gives every tensor of a plan a form and a matrix."""

from collections import defaultdict

from fastnn.cuda.kernels import gemm
from fastnn.cuda.kernels.gemm import Form, Operand
from fastnn.cuda.kernels.gemm.tiling import STRIP
from fastnn.cuda.kernels.rescale import DOUBLE
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.schedule.order import is_plain
from fastnn.plan import operations as op
from fastnn.plan.inputs.lookups import Scatter
from fastnn.plan.operations import Operation, Tensor
from fastnn.plan.passes import Plan


def product_form(device: Device, precision: str, plan: Plan, rows: int) -> Form:
    """Thin products are bound by memory, where plain float32 takes less room than its three parts.

    Hopper can split it as it multiplies, at half the speed.
    """
    form = gemm.form(device, precision)
    weights = [product.affine.weight for product in plan.every(op.Product)]
    thin = rows <= STRIP or all(max(weight.rows, weight.width) <= STRIP for weight in weights)
    return Form(form.real, 0) if thin and form.planes == 3 and device.capability == (9, 0) else form


def _choose_forms(plan: Plan, product: Form) -> dict[Tensor, Form]:
    """Each tensor is stored once: as the products read it if one does, and otherwise plainly.

    Where products round to bfloat16, so do their results, but for those whose reader needs more.
    """
    plain = Form(product.real, 0)
    forms: dict[Tensor, Form] = {}
    for operation in plan.operations:
        rounds = isinstance(operation.parts[0], op.Product) and product.planes == 1
        forms |= dict.fromkeys(operation.writes, product if rounds else plain)
        if isinstance(
            operation, op.Score | op.Store | op.Rescale | op.Mix | op.Evaluate
        ) or is_plain(operation):
            forms |= dict.fromkeys(operation.reads, plain)
    factors = [t for each in plan.every(op.Product | op.WeightGradient) for t in each.reads]
    return forms | dict.fromkeys(factors, product) | {t: DOUBLE for t in forms if t.double}


def allocate(
    device: Device, plan: Plan, product: Form, rows: int, loads: int
) -> dict[Tensor, Operand]:
    """A matrix for each tensor, with room for `loads` batches if it is loaded.

    A matrix is used again as soon as it is free, since it is then likely to be in the cache.
    """
    forms = _choose_forms(plan, product)
    # A parameter's gradient may run beside all that follows it, and a `Load` runs steps ahead.
    beside = plan.every(op.WeightGradient | op.ParameterGradient | Scatter | op.Load)
    kept = {t for each in beside for t in each.reads + each.writes}
    matrices: dict[Tensor, Operand] = {}
    spare: dict[tuple[Form, int], list[Operand]] = defaultdict(list)

    def release(operation: Operation) -> None:
        for tensor in (tensor for tensor in plan.frees[operation] if tensor not in kept):
            spare[forms[tensor], tensor.width].append(matrices[tensor])

    for operation in plan.operations:
        # These read each value before they write it, and in the same thread.
        elementwise = isinstance(operation.parts[0], op.Add | op.Slope | op.NormGradient)
        if in_place := elementwise and not is_plain(operation):
            release(operation)
        for out in operation.writes:
            loaded, free = isinstance(operation, op.Load), spare[forms[out], out.width]
            if free and not loaded:
                matrices[out] = free.pop()
            else:
                height = rows * loads if loaded else rows
                matrices[out] = Operand.allocate(device, forms[out], height, out.width)
        if not in_place:
            release(operation)
    return matrices
