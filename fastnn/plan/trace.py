"""A network's forward operations, from the user's data to the user's units."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastnn.plan import operations as op
from fastnn.plan import rules
from fastnn.plan.inputs.lookups import Bend, Gather, no_second_derivatives
from fastnn.plan.network import Affine, Network, Neuron, Node, Scaling, Skip, Table
from fastnn.plan.operations import Operation, Statistics, Tensor
from fastnn.plan.passes import Plan, prune
from fastnn.plan.polynomials import of
from fastnn.plan.ranks import Ranks
from fastnn.plan.smooth import Smooth


class Trace:
    """The operations from the data to the last layer that is not fixed, which others can extend.

    `body` has those between the fixed layers, which lead from `x` to `y`, and `inputs` each layer's
    input by its key. With the `stored` statistics' bytes, they are those of `plan/smooth.py`.
    """

    def __init__(
        self,
        network: Network,
        statistics: Statistics = Statistics.STORED,
        drops: bool = False,
        measured: Collection[object] = (),
        stored: bytes | None = None,
    ) -> None:
        self.network, self._statistics, self._drops = network, statistics, drops
        self._measured, first = measured, network.first
        self.stages: list[list[Operation]] = [[]]
        self._smooth = None if stored is None else Smooth(self.stages[0], stored)
        self.inputs: dict[str, Tensor] = {}
        self.x = self.load("x", network.inputs, (first.mean, first.factor) if first else None)
        self.data, start = self.stages[0][0].writes[0], len(self.stages[0])
        self.y = self._apply(network.nodes, self.x)
        self.body, self.constants = self.stages[0][start:], None
        if network.constants:
            self.constants = Tensor(network.constants.width)
            self.add(op.Parameter(network.constants, self.constants))

    def add(self, *operations: Operation) -> None:
        self.stages[-1] += operations

    def plan(self, ranks: Ranks | None = None, **needs: Any) -> Plan:
        plan = prune(Plan(self.network, tuple(map(tuple, self.stages)), ranks), **needs)
        if plan.every(Bend):
            raise no_second_derivatives()
        return plan

    def _apply(self, nodes: tuple[Node, ...], x: Tensor) -> Tensor:
        for node in nodes:
            self.inputs[node.key], out = x, x.like()
            match node:
                case Skip():
                    self.add(op.Add(x, self._apply(node.nodes, x), out))
                case Affine():
                    self.add(op.Product(x, out := Tensor(node.weight.width), node))
                case Table():
                    last = node.groups[-1]
                    self.add(Gather(x, None, out := Tensor(last.out + last.width), node))
                case Scaling(weight=slot):
                    self.add(op.Parameter(slot, factors := x.like()))
                    self.add(op.Polynomial(of(x, factors), out))
                case Neuron(activation=None) if not (self._drops and node.dropout):
                    out = x
                case Neuron() if self._smooth:
                    out = self._smooth.neuron(node, x)
                case Neuron():
                    self._activate(x, out, node)
                case _ if self._smooth:
                    out = self._smooth.norm(node, x)
                case _:
                    statistics = Statistics.MEASURE if node in self._measured else self._statistics
                    self.add(op.Normalize(x, out, node, statistics))
            x = out
        return x

    def _activate(self, x: Tensor, out: Tensor, neuron: Neuron) -> None:
        """Dropout joins the activation right before it."""
        before = self.stages[0][-1]
        if isinstance(before, op.Activate) and before.neuron.salt == neuron.salt:
            x, neuron = before.x, before.neuron._replace(dropout=neuron.dropout)
            self.stages[0].pop()
        self.add(op.Activate(x, out, x.like(), neuron))

    def load(self, source: op.Source, width: int, change: tuple[Any, Any] | None = None) -> Tensor:
        """`change` is a center and a factor, which apply before the data is rounded."""
        self.add(op.Load(source, x := Tensor(width, double=change is not None)))
        return self.map(x, *change, double=False) if change else x

    def constant(self, values: np.ndarray, double: bool = False) -> Tensor:
        self.add(op.Constant(values, out := Tensor(len(values), double)))
        return out

    def map(self, x: Tensor, center: Any, factor: Any, shift: Any = 0.0, *, double: bool) -> Tensor:
        """`(x - center) @ factor + shift`, where a diagonal factor is a vector."""
        if np.ndim(factor) == 2:
            self.add(op.Rescale(x, centered := Tensor(x.width, double=True), center))
            x, center, factor = self.mix(centered, factor), 0.0, 1.0
        self.add(op.Rescale(x, out := Tensor(x.width, double), center, factor, shift))
        return out

    def converted(self, x: Tensor, double: bool) -> Tensor:
        return x if x.double == double else self.map(x, 0.0, 1.0, double=double)

    def mix(self, x: Tensor, matrix: np.ndarray) -> Tensor:
        self.add(op.Mix(x, out := Tensor(matrix.shape[1], x.double), matrix))
        return out

    def outputs(self, double: bool) -> Tensor:
        """Those before any constants, in the user's units."""
        if last := self.network.last:
            return self.map(self.y, 0.0, last.std, last.mean, double=double)
        return self.converted(self.y, double)

    def result(self) -> Tensor:
        """What `predict` gives."""
        y = self.outputs(self.network.gives_double)
        if not self.constants:
            return y
        parts = y, self.converted(self.constants, y.double)
        left, right = map(self.mix, parts, self.placements())
        self.add(op.Add(left, right, out := left.like()))
        return out

    def placements(self) -> list[np.ndarray]:
        """The matrices that put the outputs, and the constants after them, in their columns."""
        return np.split(np.eye(self.network.outputs), [self.network.scored])

    def reverse(self, seeds: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Takes gradients back through all the operations so far."""
        derived, gradients = rules.reverse(self.stages[0], seeds)
        self.add(*derived)
        return gradients

    def in_user_units(self, dx: Tensor, scale: float, double: bool) -> Tensor:
        """A gradient of `x`, times `scale`."""
        network = self.network
        if not (network.first or network.last):
            return dx
        factor = network.first.factor.T if network.first else 1.0
        return self.map(dx, 0.0, scale * factor, double=double)
