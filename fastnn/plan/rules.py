"""Derivatives: a forward and a reverse rule for each operation, whose results are operations.

The rules derive everything. `passes.prune` then drops what nobody asked for. Those of the
operations in `plan/smooth.py` give such operations again, and so apply to their own results.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fastnn.plan import polynomials
from fastnn.plan.inputs import lookups
from fastnn.plan.network import Whitening
from fastnn.plan.operations import (
    Activate,
    Add,
    Constant,
    Derive,
    Load,
    Mix,
    Normalize,
    NormGradient,
    Operation,
    Parameter,
    ParameterGradient,
    Polynomial,
    Product,
    Rescale,
    Slope,
    Tensor,
    Terms,
    WeightGradient,
)
from fastnn.plan.polynomials import of, product

Changes = dict[Tensor, Tensor]  # each tensor's derivative, unless that is 0


def _linear_rule(operation: Operation, change: Tensor, out: Tensor) -> Operation:
    """From a change of the one input to that of the output, with the parameters held."""
    match operation:
        case Rescale():
            return Rescale(change, out, factor=operation.factor)
        case Mix():
            return Mix(change, out, operation.matrix)
        case Product():
            return replace(operation, x=change, out=out, affine=operation.affine.without_bias())
        case lookups.Gather():
            return lookups.forward_rule(operation, change, out)
        case Activate(slope=Tensor() as slope):
            return Slope(change, slope, out, operation.neuron)
        # Norms are as `folding.separate` leaves them: linear, or with a symmetric Jacobian.
        case Normalize(norm=Whitening()):
            return replace(operation, x=change, out=out)
        case Normalize():
            return NormGradient(operation.x, change, out, operation.norm, learns=False)
    raise TypeError(f"{type(operation).__name__} has no forward rule")


def _reverse_rule(operation: Operation, dy: Tensor) -> list[Operation]:
    """From the output's gradient to those of the parameters, and last to that of the one input."""
    match operation:
        case Parameter(slot=slot):
            return [ParameterGradient(dy, slot)]
        case lookups.Gather():
            return lookups.reverse_rule(operation, dy)
        case Load() | Constant() | Activate(slope=None):
            return []
    dx = operation.reads[0].like()
    match operation:
        case Rescale():
            return [Rescale(dy, dx, factor=operation.factor)]
        case Mix():
            return [Mix(dy, dx, operation.matrix.T)]
        case Product(x=x, affine=affine, transposed=False):
            return [WeightGradient(x, dy, affine), Product(dy, dx, affine, transposed=True)]
        case Product(x=x, affine=affine):
            bare = affine.without_bias()
            return [WeightGradient(dy, x, bare), Product(dy, dx, bare)]
        case Activate(slope=Tensor() as slope):
            return [Slope(dy, slope, dx, operation.neuron)]
        case Normalize():
            return [NormGradient(operation.x, dy, dx, operation.norm, learns=True)]
    raise TypeError(f"{type(operation).__name__} has no reverse rule")


def _values(operation: Operation) -> dict[Tensor, Terms]:
    """What an operation that works value by value writes. Both rules follow from `_slopes`."""
    match operation:
        case Add(a, b, out):
            return {out: of(a) + of(b)}
        case Polynomial(terms, out):
            return {out: terms}
        case Derive(results=results):  # the last has no slope, since none is ever needed
            return {each: of(each) for each in results[:3] if each}
    return {}


def _slopes(operation: Operation, terms: Terms) -> dict[Tensor, Terms]:
    """The derivatives, by each input, of one of its `_values` or of one of these."""
    if isinstance(operation, Derive):
        following = dict(zip(operation.results, operation.results[1:]))
        return {operation.x: of(following[terms[0][1][0]]) if terms else ()}
    return {x: polynomials.partial(terms, x) for x in operation.reads}


def _written(terms: Terms, like: Tensor, derived: list[Operation]) -> Tensor:
    """A tensor that holds these terms."""
    alone = [polynomials.lone((term,)) for term in terms]
    if not all(alone):
        derived.append(Polynomial(polynomials.total([terms]), out := like.like()))
        return out
    *others, total = filter(None, alone)
    for term in reversed(others):
        derived.append(Add(term, total, total := like.like()))
    return total


class Curvature(NamedTuple):
    """A sum of second derivatives. A term has a factor, and the `Changes` of its two directions.

    It goes forward as one tensor, however many terms it has (Li et al., 2023).
    """

    terms: Sequence[tuple[float, Changes, Changes]]
    changes: Changes


def forward(
    operations: Sequence[Operation], firsts: Sequence[Changes], seconds: Sequence[Curvature] = ()
) -> Iterator[list[Operation]]:
    """For each operation, those that take changes past it. Their tensors join those changes."""
    for operation in operations:
        derived: list[Operation] = []
        values = _values(operation)
        for terms, changes in [*(Curvature((), each) for each in firsts), *seconds]:
            if not values and operation.reads and operation.reads[0] in changes:
                out = changes[operation.writes[0]] = operation.writes[0].like()
                derived.append(_linear_rule(operation, changes[operation.reads[0]], out))
            for out, value in values.items():
                slopes = _slopes(operation, value)
                found = [product(slope, of(changes.get(a))) for a, slope in slopes.items()]
                found += [
                    product(bend, of(left.get(a), right.get(b), times=factor))
                    for factor, left, right in terms
                    for a, slope in slopes.items()
                    for b, bend in _bends(operation, slope).items()
                ]
                if total := polynomials.total(found):
                    changes[out] = _written(total, out, derived)
        yield derived


def _bends(operation: Operation, slope: Terms) -> dict[Tensor, Terms]:
    """It leaves out a fourth derivative, which only tensors that nobody reads would hold."""
    is_last = isinstance(operation, Derive) and slope == of(operation.results[-1])
    return {} if is_last else _slopes(operation, slope)


def reverse(
    operations: Sequence[Operation], seeds: Mapping[Tensor, Tensor]
) -> tuple[list[Operation], dict[Tensor, Tensor]]:
    """Takes the gradients of some tensors back, to those of all that lead to them."""
    derived: list[Operation] = []
    gradients: dict[Tensor, Tensor] = {}
    terms: dict[Tensor, Terms] = defaultdict(tuple, {x: of(dx) for x, dx in seeds.items()})
    readers = Counter(x for operation in operations for x in operation.reads)

    def add_up(tensor: Tensor) -> None:
        """As soon as no reader is left, which puts one layer's sums next to each other."""
        if not readers[tensor] and terms[tensor] and tensor not in gradients:
            gradients[tensor] = _written(terms[tensor], tensor, derived)

    for tensor in seeds:
        add_up(tensor)
    for operation in reversed(operations):
        values = _values(operation)
        for out in (out for out in values if out in gradients):
            for x, slope in _slopes(operation, values[out]).items():
                terms[x] += product(slope, of(gradients[out]))
        if not values and operation.writes and operation.writes[0] in gradients:
            derived += (found := _reverse_rule(operation, gradients[operation.writes[0]]))
            if found and operation.reads:
                terms[operation.reads[0]] += of(found[-1].writes[0])
        readers.subtract(operation.reads)
        for x in operation.reads:
            add_up(x)
    return list(_accumulated(derived)), gradients


def _accumulated(operations: list[Operation]) -> Iterator[Operation]:
    """A weight that serves in several products gets the sum of their gradients."""
    seen = set()
    for operation in operations:
        if isinstance(operation, WeightGradient):
            operation = replace(operation, adds=operation.affine.weight in seen)
            seen.add(operation.affine.weight)
        yield operation
