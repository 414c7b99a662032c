"""Derivatives: a forward and a reverse rule for each operation, whose results are operations.

The rules derive everything. `passes.prune` then drops what nobody asked for.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastnn.plan.network import Whitening
from fastnn.plan.operations import (
    Activate,
    Add,
    Mix,
    Normalize,
    NormGradient,
    Operation,
    Product,
    Rescale,
    Slope,
    Tensor,
    WeightGradient,
)


def _forward_rule(operation: Operation, changes: list[Tensor], out: Tensor) -> Operation:
    """From a change of each input to that of the output, with the parameters held."""
    change = changes[0]
    match operation:
        case Add():
            return Add(change, changes[1], out)
        case Rescale():
            return Rescale(change, out, factor=operation.factor)
        case Mix():
            return Mix(change, out, operation.matrix)
        case Product():
            return Product(change, out, operation.affine._replace(bias=None))
        case Activate(slope=Tensor() as slope):
            return Slope(change, slope, out, operation.neuron)
        # Norms are as `folding.separate` leaves them: linear, or with a symmetric Jacobian.
        case Normalize(norm=Whitening()):
            return replace(operation, x=change, out=out)
        case Normalize():
            return NormGradient(operation.x, change, out, operation.norm, learns=False)
    raise TypeError(f"{type(operation).__name__} has no forward rule")


def _reverse_rule(operation: Operation, dy: Tensor) -> tuple[list[Operation], list[Tensor]]:
    """From the output's gradient to that of each input, and those of the parameters."""
    dx = operation.reads[0].like()
    match operation:
        case Add():
            return [], [dy, dy]
        case Rescale():
            return [Rescale(dy, dx, factor=operation.factor)], [dx]
        case Mix():
            return [Mix(dy, dx, operation.matrix.T)], [dx]
        case Product(x=x, affine=affine):
            return [WeightGradient(x, dy, affine), Product(dy, dx, affine, transposed=True)], [dx]
        case Activate(slope=Tensor() as slope):
            return [Slope(dy, slope, dx, operation.neuron)], [dx]
        case Normalize():
            return [NormGradient(operation.x, dy, dx, operation.norm, learns=True)], [dx]
    raise TypeError(f"{type(operation).__name__} has no reverse rule")


def forward(operations: Sequence[Operation], change: Tensor) -> tuple[list[Operation], Tensor]:
    """Takes a change of the first operation's input to that of the last one's output."""
    derived, changes = [], {operations[0].reads[0]: change}
    for operation in operations:
        change = changes[operation.writes[0]] = operation.writes[0].like()
        derived.append(_forward_rule(operation, [changes[x] for x in operation.reads], change))
    return derived, change


def reverse(
    operations: Sequence[Operation], dy: Tensor
) -> tuple[list[Operation], dict[Tensor, Tensor]]:
    """Takes the gradient of the last operation's output back, to that of every tensor."""
    derived: list[Operation] = []
    gradients: dict[Tensor, Tensor] = {}
    terms = defaultdict(list, {operations[-1].writes[0]: [dy]})  # one from each reader

    def add_up(tensor: Tensor) -> Tensor:
        total = terms[tensor].pop()
        for term in reversed(terms[tensor]):
            derived.append(Add(term, total, total := tensor.like()))
        gradients[tensor] = total
        return total

    for operation in reversed(operations):
        found, inputs = _reverse_rule(operation, add_up(operation.writes[0]))
        derived += found
        for x, dx in zip(operation.reads, inputs):
            terms[x].append(dx)
    add_up(operations[0].reads[0])
    return derived, gradients
