"""The plans that a model runs: one for each thing that a user can ask of it."""

from collections.abc import Collection
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from fastnn.formulas.losses import LossFunction
from fastnn.plan import operations as op
from fastnn.plan import rules
from fastnn.plan.network import Affine, BatchNorm, Network, Neuron, Node, Skip, Whitening
from fastnn.plan.operations import Operation, Statistics, Tensor, UpdateKind
from fastnn.plan.parameters import Segment
from fastnn.plan.passes import Plan, prune
from fastnn.plan.ranks import Ranks


class Objective(NamedTuple):
    """A loss, and the form of the data that it gets."""

    loss: LossFunction
    labels: bool
    weighted: bool


def prediction(network: Network) -> Plan:
    """`Feed.x` to `Feed.out`, in inference mode."""
    trace = _Trace(network)
    trace.add(op.Store(trace.result()))
    return trace.plan()


def evaluation(network: Network, objective: Objective) -> Plan:
    """The loss, in inference mode."""
    trace = _Trace(network)
    trace.score(objective)
    return trace.plan()


def measurement(
    network: Network, norms: tuple[BatchNorm | Whitening, ...], ranks: Ranks | None
) -> Plan:
    """Replaces the statistics of these norms with one batch's, with dropout off."""
    trace = _Trace(network, measured=norms)
    last = [each for each in trace.body if getattr(each, "norm", None) in norms][-1]
    # With its activation, the last norm runs on the kernel that training has compiled.
    after = [each for each in trace.body if isinstance(each, op.Activate) and each.x in last.writes]
    return trace.plan(ranks, wanted=[each.out for each in after])


def training(
    network: Network,
    objective: Objective,
    update: UpdateKind,
    statistics: Statistics,
    ranks: Ranks | None = None,
    segments: tuple[Segment, ...] | None = None,
) -> Plan:
    """One whole optimizer step, of these segments or else of all."""
    trace, segments = _Trace(network, statistics, drops=True), segments or network.segments
    trace.reverse(trace.score(objective))
    trace.add(*[op.AllReduce()] * bool(ranks), op.Update(update, segments))
    return trace.plan(ranks, learned=segments)


def differentiation(network: Network) -> Plan:
    """Two stages from `Feed.x` to `Feed.out`: input to output, then its gradient to the input's."""
    trace, last = _Trace(network, Statistics.TRACK, drops=True), network.last
    trace.add(op.Store(trace.result()))
    trace.stages.append([])
    dy = trace.load("x", network.outputs, (0.0, last.std) if last else None)
    trace.add(op.Store(trace.input_gradient(dy)))
    return trace.plan(learned=network.segments)


def updating(network: Network, update: UpdateKind) -> Plan:
    """Applies the gradients in the gradient buffer."""
    return Plan(network, ((op.Update(update, network.segments),),))


def goes_forward(network: Network) -> bool:
    """Whether its Jacobian is cheaper by inputs. Its norms must then be `folding.separate`d."""
    return network.inputs < network.outputs


def jacobian(network: Network) -> Plan:
    """`Feed.x` to `(rows, outputs * inputs)`, in inference mode."""
    trace, inputs, last = _Trace(network), network.inputs, network.last
    if goes_forward(network):
        whole = trace.whole()
        for column in range(inputs):
            derived, change = rules.forward(whole, seed := Tensor(inputs))
            trace.add(op.Seed(column, seed), *derived, op.Store(change, column, inputs))
        return trace.plan()
    for column in range(network.outputs):
        trace.add(op.Seed(column, seed := Tensor(network.outputs)))
        # The output's scale comes last, in float64, where it cannot overflow.
        dx = trace.input_gradient(seed, last.std[column] if last else 1.0)
        trace.add(op.Store(dx, column * inputs))
    return trace.plan()


def linearization(network: Network) -> Plan:
    """`prediction`, and a stage that multiplies a vector by the Jacobian or its transpose."""
    trace = _Trace(network)
    whole = trace.whole()
    x, y = whole[0].reads[0], whole[-1].writes[0]
    trace.add(op.Store(y))
    if goes_forward(network):
        derived, result = rules.forward(whole, vector := x.like())
    else:
        derived, gradients = rules.reverse(whole, vector := y.like())
        result = gradients[x]
    trace.stages.append([op.Load("x", vector), *derived, op.Store(result)])
    return trace.plan()


def probing(network: Network, objective: Objective | None, keys: tuple[str, ...]) -> Plan:
    """Stores side by side the inputs of these layers and then, with a loss, their gradients.

    It tracks statistics as training does, with dropout off.
    """
    trace = _Trace(network, Statistics.TRACK)
    probed = [trace.inputs[key] for key in keys]
    if objective:
        gradients = trace.reverse(trace.score(objective))
        probed += [gradients[tensor] for tensor in probed]
    trace.add(*map(op.Store, probed, accumulate((each.width for each in probed), initial=0)))
    return trace.plan()


class _Trace:
    """The operations from the data to the last layer that is not fixed, which others can extend.

    `body` has those between the fixed layers, and `inputs` each layer's input by its key.
    """

    def __init__(
        self,
        network: Network,
        statistics: Statistics = Statistics.STORED,
        drops: bool = False,
        measured: Collection[object] = (),
    ) -> None:
        self._network, self._statistics, self._drops = network, statistics, drops
        self._measured, first = measured, network.first
        self.stages: list[list[Operation]] = [[]]
        self.inputs: dict[str, Tensor] = {}
        self._x = self.load("x", network.inputs, (first.mean, first.factor) if first else None)
        start = len(self.stages[0])
        self._y = self._apply(network.nodes, self._x)
        self.body = self.stages[0][start:]

    def add(self, *operations: Operation) -> None:
        self.stages[-1] += operations

    def plan(self, ranks: Ranks | None = None, **needs: Any) -> Plan:
        return prune(Plan(self._network, tuple(map(tuple, self.stages)), ranks), **needs)

    def _apply(self, nodes: tuple[Node, ...], x: Tensor) -> Tensor:
        for node in nodes:
            self.inputs[node.key], out = x, x.like()
            match node:
                case Skip():
                    self.add(op.Add(x, self._apply(node.nodes, x), out))
                case Affine():
                    self.add(op.Product(x, out := Tensor(node.weight.width), node))
                case Neuron(activation=None) if not (self._drops and node.dropout):
                    out = x
                case Neuron():
                    self._activate(x, out, node)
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
        return self._map(x, *change, double=False) if change else x

    def _map(
        self, x: Tensor, center: Any, factor: Any, shift: Any = 0.0, *, double: bool
    ) -> Tensor:
        """`(x - center) @ factor + shift`, where a diagonal factor is a vector."""
        if np.ndim(factor) == 2:
            centered, mixed = Tensor(x.width, double=True), Tensor(x.width, double=True)
            self.add(op.Rescale(x, centered, center), op.Mix(centered, mixed, factor))
            x, center, factor = mixed, 0.0, 1.0
        self.add(op.Rescale(x, out := Tensor(x.width, double), center, factor, shift))
        return out

    def result(self) -> Tensor:
        """What `predict` gives."""
        last = self._network.last
        return self._map(self._y, 0.0, last.std, last.mean, double=last.double) if last else self._y

    def whole(self) -> list[Operation]:
        """All from the loaded data to the `result`."""
        self.result()
        return self.stages[0][1:]

    def score(self, objective: Objective) -> Tensor:
        """Returns the gradient of the last layer that is not fixed."""
        (loss, labels, weighted), last, y = objective, self._network.last, self._y
        if last and loss.in_user_units:  # in float64, as `Unstandardize` itself is
            y = self._map(y, 0.0, last.std, last.mean, double=True)
            self.add(op.Load("y", target := y.like()))
        else:
            change = (last.mean, 1 / last.std) if last else None
            target = self.load("y", 1 if labels else y.width, change)
        weight, dy = Tensor(1, y.double) if weighted else None, y.like()
        self.add(*[op.Load("weight", weight)] if weight else [])
        self.add(op.Score(y, target, weight, dy, loss, labels))
        return self._map(dy, 0.0, last.std, double=False) if last and y.double else dy

    def reverse(self, dy: Tensor) -> dict[Tensor, Tensor]:
        derived, gradients = rules.reverse(self.body, dy)
        self.add(*derived)
        return gradients

    def input_gradient(self, dy: Tensor, scale: float = 1.0) -> Tensor:
        """In the user's units, times `scale`."""
        dx, network = self.reverse(dy)[self._x], self._network
        if not (network.first or network.last):
            return dx
        factor = network.first.factor.T if network.first else 1.0
        return self._map(dx, 0.0, scale * factor, double=network.gives_double)
