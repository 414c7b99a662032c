"""The plans that a model runs: one for each thing that a user can ask of it."""

from typing import NamedTuple

from fastnn.formulas.losses import LossFunction
from fastnn.plan.network import Network, Node, Skip
from fastnn.plan.steps import (
    Add,
    Backward,
    Forward,
    Load,
    Plan,
    Score,
    Statistics,
    Step,
    Store,
    Tensor,
    Update,
)

Tape = list["Forward | Tape"]  # the forward steps in order; a nested tape is a skip connection


class Objective(NamedTuple):
    """A loss, and the form of the data that it gets."""

    loss: LossFunction
    labels: bool
    weighted: bool


def prediction(network: Network) -> Plan:
    """`Feed.x` to `Feed.out`, in inference mode."""
    trace = _Trace(network, Statistics.STORED, training=False)
    return Plan(network, ((*trace.steps, Store(trace.output)),))


def evaluation(network: Network, objective: Objective) -> Plan:
    """The loss, in inference mode."""
    trace = _Trace(network, Statistics.STORED, training=False)
    trace.score(objective, None)
    return Plan(network, (tuple(trace.steps),))


def measurement(network: Network) -> Plan:
    """Replaces the stored statistics with one batch's, with dropout off."""
    steps = _Trace(network, Statistics.MEASURE, training=False).steps
    last = max(i for i, step in enumerate(steps) if isinstance(step, Forward) and step.block.norm)
    return Plan(network, (tuple(steps[: last + 1]),))


def training(network: Network, objective: Objective, update: Update, frozen: bool) -> Plan:
    """One whole optimizer step."""
    trace = _Trace(network, Statistics.STORED if frozen else Statistics.TRACK, training=True)
    gradient = Tensor(network.outputs)
    trace.score(objective, gradient)
    trace.backward(trace.tape, gradient, needs_dx=False)
    return Plan(network, ((*trace.steps, update),))


def differentiation(network: Network) -> Plan:
    """Two passes from `Feed.x` to `Feed.out`: input to output, then its gradient to the input's."""
    trace = _Trace(network, Statistics.TRACK, training=True)
    forward = (*trace.steps, Store(trace.output))
    gradient = Tensor(network.outputs)
    trace.steps = [Load("x", gradient)]
    dx = trace.backward(trace.tape, gradient, needs_dx=True)
    assert dx is not None
    return Plan(network, (forward, (*trace.steps, Store(dx))))


def updating(network: Network, update: Update) -> Plan:
    """Applies the gradients in the gradient buffer."""
    return Plan(network, ((update,),))


class _Trace:
    """The steps of a forward pass, which a loss and a backward pass can extend."""

    def __init__(self, network: Network, statistics: Statistics, training: bool) -> None:
        self.statistics, self.training = statistics, training
        x = Tensor(network.inputs)
        self.steps: list[Step] = [Load("x", x)]
        self.output, self.tape = self.forward(network.nodes, x)

    def forward(self, nodes: tuple[Node, ...], x: Tensor) -> tuple[Tensor, Tape]:
        tape: Tape = []
        for node in nodes:
            if isinstance(node, Skip):
                inner, inner_tape = self.forward(node.nodes, x)
                tape.append(inner_tape)
                x = self.add(x, inner)
            elif node.affine or node.norm or node.activation or (node.dropout and self.training):
                step = Forward(node, x, Tensor(node.outputs), self.statistics, self.training)
                self.steps.append(step)
                tape.append(step)
                x = step.y
        return x, tape

    def score(self, objective: Objective, gradient: Tensor | None) -> None:
        target = Tensor(1 if objective.labels else self.output.width)
        weight = Tensor(1) if objective.weighted else None
        self.steps.append(Load("y", target))
        if weight:
            self.steps.append(Load("weight", weight))
        loss, labels, _ = objective
        self.steps.append(Score(loss, self.output, target, labels, weight, gradient))

    def backward(self, tape: Tape, dy: Tensor, needs_dx: bool) -> Tensor | None:
        """Goes back through `tape`, and stops early where nothing before it learns."""
        first = -1 if needs_dx else next((i for i, e in enumerate(tape) if _learns(e)), len(tape))
        for position in reversed(range(max(first, 0), len(tape))):
            entry, goes_on = tape[position], position > first
            if isinstance(entry, Forward):
                dx = Tensor(entry.x.width) if goes_on else None
                self.steps.append(Backward(entry, dy, dx))
            else:
                inner = self.backward(entry, dy, goes_on)
                dx = self.add(dy, inner) if inner else None
            dy = dx or dy
        return dy if needs_dx else None

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        out = Tensor(a.width)
        self.steps.append(Add(a, b, out))
        return out


def _learns(entry: Forward | Tape) -> bool:
    if isinstance(entry, Forward):
        block = entry.block
        return bool(block.affine or (block.norm and block.norm.weight))
    return any(map(_learns, entry))
