"""Sums of products of tensors, value by value, and their algebra."""

from collections import defaultdict
from collections.abc import Iterable

from fastnn.plan.operations import Tensor, Terms


def of(*factors: Tensor | None, times: float = 1.0) -> Terms:
    """One term. None stands for a tensor of zeros."""
    return ((times, factors),) if all(factors) else ()  # type: ignore[return-value]


def total(polynomials: Iterable[Terms]) -> Terms:
    """Their sum, with like terms joined."""
    places: dict[Tensor, int] = {}
    joined: dict[tuple[Tensor, ...], float] = defaultdict(float)
    for terms in polynomials:
        for coefficient, factors in terms:
            ordered = sorted(factors, key=lambda each: places.setdefault(each, len(places)))
            joined[tuple(ordered)] += coefficient
    return tuple((coefficient, factors) for factors, coefficient in joined.items() if coefficient)


def product(left: Terms, right: Terms) -> Terms:
    return tuple((a * b, first + second) for a, first in left for b, second in right)


def partial(terms: Terms, x: Tensor) -> Terms:
    """The derivative by one of its tensors."""
    return tuple(
        (coefficient, factors[:i] + factors[i + 1 :])
        for coefficient, factors in terms
        for i, factor in enumerate(factors)
        if factor is x
    )


def lone(terms: Terms) -> Tensor | None:
    """The tensor that it is equal to, if it is no more than that."""
    match terms:
        case ((1.0, (tensor,)),):
            return tensor
    return None
