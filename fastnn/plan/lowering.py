"""The plans that a model runs: one for each thing that a user can ask of it."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastnn.formulas.losses import LossFunction
from fastnn.plan.network import Block, Network, Node, Norm, Skip, Whitening
from fastnn.plan.steps import (
    Add,
    AllReduce,
    Backward,
    Forward,
    Load,
    Map,
    Peers,
    Plan,
    Score,
    Seed,
    Source,
    Statistics,
    Step,
    Store,
    Tensor,
    Update,
)

Tape = list["Forward | _Skipped"]  # the forward steps in order


class _Skipped(NamedTuple):
    """The steps that a skip connection from `x` goes around."""

    x: Tensor
    tape: Tape
    y: Tensor  # their result


class Objective(NamedTuple):
    """A loss, and the form of the data that it gets."""

    loss: LossFunction
    labels: bool
    weighted: bool


def output_is_wide(network: Network) -> bool:
    """Whether predictions and Jacobians are float64 in any model."""
    return bool(network.last and network.last.double)


def prediction(network: Network) -> Plan:
    """`Feed.x` to `Feed.out`, in inference mode."""
    trace = _Trace(network, Statistics.STORED, training=False)
    trace.store_output()
    return Plan(network, (tuple(trace.steps),))


def evaluation(network: Network, objective: Objective) -> Plan:
    """The loss, in inference mode."""
    trace = _Trace(network, Statistics.STORED, training=False)
    trace.score(objective, needs_gradient=False)
    return Plan(network, (tuple(trace.steps),))


def measured(network: Network) -> tuple[Norm | Whitening, ...]:
    """The norms whose statistics are measured again after training: all but Batch Renorm."""
    return tuple(norm for norm in network.norms if not (isinstance(norm, Norm) and norm.renorm))


def measurement(network: Network, norms: tuple[Norm | Whitening, ...], peers: Peers | None) -> Plan:
    """Replaces the statistics of these norms with one batch's, with dropout off."""
    steps = _Trace(network, Statistics.STORED, training=False).steps
    for i, step in enumerate(steps):
        if isinstance(step, Forward) and step.block.norm in norms:
            steps[i], last = replace(step, statistics=Statistics.MEASURE), i
    return Plan(network, (tuple(steps[: last + 1]),), peers)


def training(
    network: Network, objective: Objective, update: Update, frozen: bool, peers: Peers | None = None
) -> Plan:
    """One whole optimizer step."""
    trace = _Trace(network, Statistics.STORED if frozen else Statistics.TRACK, training=True)
    trace.backward(trace.tape, trace.score(objective), needs_dx=False)
    exchange = [AllReduce()] if peers else []
    return Plan(network, ((*trace.steps, *exchange, update),), peers)


def differentiation(network: Network) -> Plan:
    """Two passes from `Feed.x` to `Feed.out`: input to output, then its gradient to the input's."""
    trace = _Trace(network, Statistics.TRACK, training=True)
    trace.store_output()
    forward, trace.steps = tuple(trace.steps), []
    dy = trace.load("x", network.outputs, (0, network.last.std) if network.last else None)
    trace.store_input_gradient(trace.backward(trace.tape, dy, needs_dx=True))
    return Plan(network, (forward, tuple(trace.steps)))


def updating(network: Network, update: Update) -> Plan:
    """Applies the gradients in the gradient buffer."""
    return Plan(network, ((update,),))


def jacobian(network: Network) -> Plan:
    """`Feed.x` to `(rows, outputs * inputs)`, in inference mode: a backward pass an output."""
    trace = _Trace(network, Statistics.STORED, training=True, learns=False)
    for column in range(network.outputs):
        seed = Tensor(network.outputs)
        trace.steps.append(Seed(column, seed))
        dx = trace.backward(trace.tape, seed, needs_dx=True)
        scale = network.last.std[column] if network.last else 1.0
        trace.store_input_gradient(dx, column * network.inputs, scale)
    return Plan(network, (tuple(trace.steps),))


def tangents(network: Network) -> Plan:
    """As `jacobian`, by a forward pass an input. Its norms must be those of `folding.separate`."""
    trace = _Trace(network, Statistics.STORED, True, learns=False, nodes=_apart(network.nodes))
    first, last = network.first, network.last
    for column in range(network.inputs):
        tangent = Tensor(network.inputs)
        trace.steps.append(Seed(column, tangent))
        if first and first.factor.ndim == 1:
            tangent = trace.map(tangent, 0, first.factor, 0, wide=False)
        elif first:  # one row of the matrix is all that counts
            tangent = trace.map(tangent, 0, 0, first.factor[column], wide=False)
        tangent = trace.push(trace.tape, tangent)
        if last:
            tangent = trace.map(tangent, 0, last.std, 0, last.double)
        trace.steps.append(Store(tangent, column, network.inputs))
    return Plan(network, (tuple(trace.steps),))


def _apart(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The same network, with each `Linear` in a block of its own."""
    result: list[Node] = []
    for node in nodes:
        if isinstance(node, Skip):
            result.append(Skip(_apart(node.nodes)))
        else:
            result.append(Block(node.index, node.inputs, node.outputs, node.affine))
            result.append(replace(node, inputs=node.outputs, affine=None))
    return tuple(result)


def probing(network: Network, objective: Objective | None, blocks: tuple[int, ...]) -> Plan:
    """Stores side by side the inputs of these blocks and then, with a loss, their gradients.

    It tracks statistics as training does, with dropout off.
    """
    trace = _Trace(network, Statistics.TRACK, training=True, learns=False)
    probed = [trace.inputs[block] for block in blocks]
    if objective:
        gradient = trace.gradients[trace.output] = trace.score(objective)
        trace.backward(trace.tape, gradient, needs_dx=True)
        probed += [trace.gradients[tensor] for tensor in probed]
    columns = itertools.accumulate((tensor.width for tensor in probed), initial=0)
    return Plan(network, ((*trace.steps, *map(Store, probed, columns)),))


class _Trace:
    """The steps of a forward pass, which a loss and backward passes can extend.

    With `training` but not `learns`, there is no dropout, and parameters get no gradients.
    """

    def __init__(
        self,
        network: Network,
        statistics: Statistics,
        training: bool,
        learns: bool = True,
        nodes: tuple[Node, ...] | None = None,
    ) -> None:
        self.network, self.statistics = network, statistics
        self.training, self.learns = training, learns
        self.steps: list[Step] = []
        self.inputs: dict[int, Tensor] = {}  # by block
        self.gradients: dict[Tensor, Tensor] = {}
        first = network.first
        x = self.load("x", network.inputs, (first.mean, first.factor) if first else None)
        self.output, self.tape = self.forward(nodes or network.nodes, x)

    def load(self, source: Source, width: int, change: tuple[Any, Any] | None = None) -> Tensor:
        """`change` is a center and a factor, which apply before the data is rounded."""
        x = Tensor(width, wide=change is not None)
        self.steps.append(Load(source, x))
        return self.map(x, *change, 0, wide=False) if change else x

    def map(self, x: Tensor, center: Any, factor: Any, shift: Any, wide: bool) -> Tensor:
        out, zeros = Tensor(x.width, wide), np.zeros(x.width)
        self.steps.append(
            Map(x, out, zeros + center, np.ascontiguousarray(zeros + factor), zeros + shift)
        )
        return out

    def store_output(self) -> None:
        y, last = self.output, self.network.last
        self.steps.append(Store(self.map(y, 0, last.std, last.mean, last.double) if last else y))

    def store_input_gradient(self, dx: Tensor, column: int = 0, scale: float = 1.0) -> None:
        first, last = self.network.first, self.network.last
        if first or last:
            factor = first.factor.T if first else 1.0
            dx = self.map(dx, 0, scale * factor, 0, output_is_wide(self.network))
        self.steps.append(Store(dx, column))

    def forward(self, nodes: tuple[Node, ...], x: Tensor) -> tuple[Tensor, Tape]:
        tape: Tape = []
        for node in nodes:
            if isinstance(node, Skip):
                inner, inner_tape = self.forward(node.nodes, x)
                tape.append(_Skipped(x, inner_tape, inner))
                x = self.add(x, inner)
                continue
            self.inputs[node.index] = x
            block = node if self.learns else replace(node, dropout=0.0)
            if block.affine or block.norm or block.activation or (block.dropout and self.training):
                step = Forward(block, x, Tensor(block.outputs), self.statistics, self.training)
                self.steps.append(step)
                tape.append(step)
                x = step.y
        return x, tape

    def score(self, objective: Objective, needs_gradient: bool = True) -> Tensor:
        """Returns the output's gradient, which is written only if it is needed."""
        (loss, labels, weighted), last, output = objective, self.network.last, self.output
        # A loss in the user's units is taken in float64, as `Unstandardize` itself is.
        if last and (wide := loss.in_user_units):
            output, target = (
                self.map(output, 0, last.std, last.mean, wide),
                Tensor(last.width, wide),
            )
            self.steps.append(Load("y", target))
        else:
            change = (last.mean, 1 / last.std) if last else None
            target = self.load("y", 1 if labels else output.width, change)
        weight, gradient = (
            Tensor(1, output.wide) if weighted else None,
            Tensor(output.width, output.wide),
        )
        self.steps += [Load("weight", weight)] if weight else []
        self.steps.append(
            Score(loss, output, target, labels, weight, gradient if needs_gradient else None)
        )
        if last and output.wide and needs_gradient:
            return self.map(gradient, 0, last.std, 0, wide=False)
        return gradient

    def backward(self, tape: Tape, dy: Tensor, needs_dx: bool) -> Tensor:
        """Goes back through `tape` to its input's gradient, or only as far as something learns."""
        first = -1 if needs_dx else next((i for i, e in enumerate(tape) if _learns(e)), len(tape))
        for position in reversed(range(max(first, 0), len(tape))):
            entry, goes_on = tape[position], position > first
            if isinstance(entry, Forward):
                dx = Tensor(entry.x.width) if goes_on else None
                self.steps.append(Backward(entry, dy, dx, self.learns))
                dy = dx or dy
            else:
                self.gradients[entry.y] = dy
                inner = self.backward(entry.tape, dy, goes_on)
                dy = self.add(dy, inner) if goes_on else dy
            self.gradients[entry.x] = dy
        return dy

    def push(self, tape: Tape, tangent: Tensor) -> Tensor:
        """Takes a change of the input along `tape`, whose blocks are `_apart`, to the output."""
        for entry in tape:
            if not isinstance(entry, Forward):
                tangent = self.add(tangent, self.push(entry.tape, tangent))
                continue
            out, affine = Tensor(entry.y.width), entry.block.affine
            if affine:
                linear = replace(entry.block, affine=affine._replace(bias=None))
                self.steps.append(Forward(linear, tangent, out, self.statistics, False))
            elif isinstance(entry.block.norm, Whitening):  # which is linear
                self.steps.append(Forward(entry.block, tangent, out, self.statistics, False))
            else:  # this block's Jacobian is symmetric
                self.steps.append(Backward(entry, tangent, out, learns=False))
            tangent = out
        return tangent

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        out = Tensor(a.width)
        self.steps.append(Add(a, b, out))
        return out


def _learns(entry: Forward | _Skipped) -> bool:
    if isinstance(entry, Forward):
        block = entry.block
        return bool(block.affine or (block.norm and block.norm.weight))
    return any(map(_learns, entry.tape))
