"""The two operations on a table, and their rules. All its other derivatives are made of them."""

from dataclasses import dataclass

import numpy as np

from fastnn.plan.network import Table
from fastnn.plan.operations import Add, Constant, Mix, Operation, Polynomial, Tensor
from fastnn.plan.polynomials import of


@dataclass(frozen=True, eq=False)
class Gather(Operation):
    """`out = layer(x)`; or for a grid, with a `direction`, its derivative as `x` moves that way."""

    x: Tensor
    direction: Tensor | None
    out: Tensor
    table: Table
    inputs = ("x", "direction")


@dataclass(frozen=True, eq=False)
class Scatter(Operation):
    """The table's gradient is the sum of these, one for each `Gather`. All have the same `x`.

    Where an `Update` follows at once, the gradient buffer may hold anything for the table.
    """

    x: Tensor
    direction: Tensor | None
    dy: Tensor
    table: Table
    inputs, outputs = ("x", "direction", "dy"), ()


@dataclass(frozen=True, eq=False)
class Bend(Operation):
    """A grid's second derivative. No back end has it, so a plan that keeps one is refused."""

    x: Tensor
    out: Tensor


def no_second_derivatives() -> ValueError:
    return ValueError(
        "HashGrid has only first derivatives, since its slopes jump from cell to cell, and this "
        "needs its second ones"
    )


def forward_rule(gather: Gather, change: Tensor, out: Tensor) -> Operation:
    if gather.direction:
        return Bend(change, out)
    if gather.table.axes:
        return Gather(gather.x, change, out, gather.table)
    return Mix(change, out, _passed(gather))


def reverse_rule(gather: Gather, dy: Tensor) -> list[Operation]:
    x, table = gather.x, gather.table
    derived: list[Operation] = [Scatter(x, gather.direction, dy, table)]
    if not table.axes:
        return [*derived, Mix(dy, x.like(), _passed(gather).T)]
    if gather.direction:
        return [*derived, Bend(dy, x.like())]
    total = None
    for unit in np.eye(table.axes):
        derived += [
            Constant(unit, direction := x.like()),
            Gather(x, direction, slopes := dy.like(), table),
            Polynomial(of(slopes, dy), terms := dy.like()),
            Mix(terms, column := x.like(), np.tile(unit, (dy.width, 1))),
        ]
        derived += [Add(total, column, x.like())] if total else []
        (total,) = derived[-1].writes
    return derived


def _passed(gather: Gather) -> np.ndarray:
    """An embedding's Jacobian, as `(inputs, outputs)`. A code has no slope."""
    matrix = np.zeros((gather.x.width, gather.out.width))
    for group in (group for group in gather.table.groups if not group.size):
        run = np.arange(group.width)
        matrix[group.column + run, group.out + run] = 1
    return matrix
