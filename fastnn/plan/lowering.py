"""The plans that a model runs: one for each thing that a user can ask of it."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from fastnn.formulas.losses import LossFunction
from fastnn.formulas.rows.tape import RowFormula
from fastnn.plan import operations as op
from fastnn.plan import rules, smooth
from fastnn.plan.derivatives import Derivatives
from fastnn.plan.network import BatchNorm, Network, Whitening
from fastnn.plan.operations import Operation, Statistics, Tensor, UpdateKind
from fastnn.plan.parameters import Segment
from fastnn.plan.passes import Plan, Sum
from fastnn.plan.ranks import Ranks
from fastnn.plan.rows import RowSteps
from fastnn.plan.trace import Trace


class Objective(NamedTuple):
    """A loss, and the form of the data that it gets."""

    loss: LossFunction | RowFormula
    labels: bool
    weighted: bool
    stored: bytes = b""  # the statistics buffer, if the loss takes derivatives

    @property
    def order(self) -> int:
        """That of the highest derivative that it takes."""
        return self.loss.order if isinstance(self.loss, RowFormula) else 0


def prediction(network: Network, drops: bool = False) -> Plan:
    """`Feed.x` to `Feed.out`, in inference mode but for any dropout."""
    trace = Trace(network, drops=drops)
    trace.add(op.Store(trace.result()))
    return trace.plan()


def evaluation(network: Network, objective: Objective) -> Plan:
    """The loss, in inference mode."""
    trace = _trace_for(network, objective, None)
    _score(trace, objective, learns=False)
    return trace.plan()


def measurement(
    network: Network, norms: tuple[BatchNorm | Whitening, ...], ranks: Ranks | None
) -> Plan:
    """Replaces the statistics of these norms with one batch's, with dropout off."""
    trace = Trace(network, measured=norms)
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
    frozen: tuple[BatchNorm | Whitening, ...] = (),
) -> Plan:
    """One whole optimizer step, of these segments or else of all.

    The `frozen` norms go by their stored statistics, whatever the others do.
    """
    trace, segments = _trace_for(network, objective, statistics), segments or network.segments
    _freeze(trace, frozen)
    trace.reverse(_score(trace, objective))
    trace.add(*_ending(network, update, ranks, segments))
    return trace.plan(ranks, learned=segments)


def _freeze(trace: Trace, norms: tuple[BatchNorm | Whitening, ...]) -> None:
    for i, each in enumerate(trace.stages[0]):
        if isinstance(each, op.Normalize) and each.norm in norms:
            trace.stages[0][i] = replace(each, statistics=Statistics.STORED)


def _ending(
    network: Network, update: UpdateKind | None, ranks: Ranks | None, segments: tuple[Segment, ...]
) -> tuple[Operation, ...]:
    if update and update.rule.muon:
        hidden = {affine.weight for affine in network.affines[:-1]}
        segments = tuple(each._replace(orthogonal=each.slot in hidden) for each in segments)
    return (*[op.AllReduce()] * bool(ranks), *([op.Update(update, segments)] if update else []))


def summing(
    network: Network,
    objectives: tuple[Objective, ...],
    rows: tuple[int, ...],
    update: UpdateKind | None = None,
    ranks: Ranks | None = None,
    segments: tuple[Segment, ...] | None = None,
) -> Sum:
    """As `training`, on several losses and with stored statistics.

    With no `update` it gives the gradient of what `evaluation` does, and so has no dropout.
    """
    terms, segments = [], segments or network.segments
    for objective in objectives:
        trace = _trace_for(network, objective, Statistics.STORED, drops=bool(update))
        trace.reverse(_score(trace, objective))
        terms.append(trace.plan(learned=segments))
    ending = _ending(network, update, ranks, segments)
    return Sum(tuple(terms), rows, Plan(network, (ending,), ranks))


def differentiation(
    network: Network,
    segments: tuple[Segment, ...] | None = None,
    frozen: tuple[BatchNorm | Whitening, ...] = (),
) -> Plan:
    """Two stages from `Feed.x` to `Feed.out`: input to output, then its gradient to the input's."""
    trace = Trace(network, Statistics.TRACK, drops=True)
    _freeze(trace, frozen)
    trace.add(op.Store(trace.result()))
    trace.stages.append([])
    return _taken_back(trace, "x", segments or network.segments)


def pullback(network: Network) -> Plan:
    """From `Feed.x`, and the output's gradient as `Feed.y`, to the input's. In inference mode."""
    return _taken_back(Trace(network), "y", network.segments)


def _taken_back(trace: Trace, source: op.Source, learned: tuple[Segment, ...]) -> Plan:
    """Ends with the gradients of the parameters and the input, from that of the output."""
    network, last, seeds = trace.network, trace.network.last, {}
    trace.add(op.Load(source, dy := Tensor(network.outputs, double=bool(last))))
    if trace.constants:
        dy, rest = (trace.mix(dy, placement.T) for placement in trace.placements())
        seeds[trace.constants] = trace.converted(rest, double=False)
    seeds[trace.y] = trace.map(dy, 0.0, last.std, double=False) if last else dy
    dx = trace.reverse(seeds)[trace.x]
    trace.add(op.Store(trace.in_user_units(dx, 1.0, network.gives_double)))
    return trace.plan(learned=learned)


def updating(
    network: Network, update: UpdateKind, segments: tuple[Segment, ...] | None = None
) -> Plan:
    """Applies the gradients in the gradient buffer."""
    return Plan(network, (_ending(network, update, None, segments or network.segments),))


def goes_forward(network: Network) -> bool:
    """Whether its Jacobian is cheaper by inputs. Its norms must then be `folding.separate`d."""
    return network.inputs < network.outputs


def jacobian(network: Network) -> Plan:
    """`Feed.x` to `(rows, outputs * inputs)`, in inference mode."""
    trace, inputs, last = Trace(network), network.inputs, network.last
    if goes_forward(network):
        y = trace.result()
        whole = trace.stages[0][1:]
        for column in range(inputs):
            seed = trace.constant(np.arange(inputs) == column)
            trace.add(op.Store(_forward(trace, whole, seed, y), column, inputs))
        return trace.plan()
    for column in range(network.scored):
        seed = trace.constant(np.arange(network.scored) == column)
        derived, gradients = rules.reverse(trace.body, {trace.y: seed})
        trace.add(*derived)
        # The output's scale comes last, in float64, where it cannot overflow.
        scale = last.std[column] if last else 1.0
        dx = trace.in_user_units(gradients[trace.x], scale, network.gives_double)
        trace.add(op.Store(dx, column * inputs))
    if trace.constants:
        zeros = trace.constant(np.zeros(trace.constants.width * inputs), network.gives_double)
        trace.add(op.Store(zeros, network.scored * inputs))
    return trace.plan()


def _forward(trace: Trace, operations: list[Operation], change: Tensor, y: Tensor) -> Tensor:
    """From a change of the loaded data to that of `y`."""
    changes = {trace.data: change}
    for derived in rules.forward(operations, [changes]):
        trace.add(*derived)
    return changes[y]


def linearization(network: Network) -> Plan:
    """`prediction`, and a stage that multiplies a vector by the Jacobian or its transpose."""
    trace = Trace(network)
    y, forward = trace.result(), goes_forward(network)
    whole = trace.stages[0][1:]
    trace.add(op.Store(y))
    trace.stages.append([op.Load("x", vector := (trace.data if forward else y).like())])
    result = (
        _forward(trace, whole, vector, y) if forward else trace.reverse({y: vector})[trace.data]
    )
    trace.add(op.Store(result))
    return trace.plan()


def probing(network: Network, objective: Objective | None, keys: tuple[str, ...]) -> Plan:
    """Stores side by side the inputs of these layers and then, with a loss, their gradients.

    It tracks statistics as training does, with dropout off.
    """
    stored = objective.stored if objective and objective.order else None
    trace = Trace(network, Statistics.TRACK, stored=stored)
    probed = [trace.inputs[key] for key in keys]
    if objective:
        gradients = trace.reverse(_score(trace, objective))
        probed += [gradients[tensor] for tensor in probed]
    trace.add(*map(op.Store, probed, accumulate((each.width for each in probed), initial=0)))
    return trace.plan()


def hessian(network: Network, stored: bytes, whole: bool = False) -> Plan:
    """`Feed.x` to `(rows, outputs * inputs * inputs)`; if `whole`, after outputs and Jacobian."""
    smooth.check(network, 2, learns=False)
    trace, outputs = Trace(network, stored=stored), network.outputs
    derivatives = Derivatives(trace, network.gives_double)
    derivatives.store(*((outputs, outputs * (1 + network.inputs)) if whole else (None, 0)))
    trace.add(*[op.Store(trace.result())] if whole else [])
    return trace.plan()


def application(network: Network, formula: RowFormula, stored: bytes) -> Plan:
    """`Feed.x` and `Feed.y` to the formula's values, in inference mode."""
    smooth.check(network, formula.order, learns=False)
    trace = Trace(network, stored=stored if formula.order else None)
    trace.add(op.Store(trace.converted(RowSteps(trace, formula).values(), network.gives_double)))
    return trace.plan()


def _trace_for(
    network: Network, objective: Objective, statistics: Statistics | None, drops: bool = True
) -> Trace:
    """For training with these statistics, or with None for inference."""
    learns, used = statistics is not None, statistics or Statistics.STORED
    if not objective.order:
        return Trace(network, used, learns and drops)
    if network.norms and used is not Statistics.STORED:
        raise mixes_rows(network, "a loss on derivatives")
    smooth.check(network, objective.order, learns)
    return Trace(network, used, learns and drops, stored=objective.stored)


def mixes_rows(network: Network, what: str) -> ValueError:
    return ValueError(
        f"the batch statistics of layer {network.norms[0].key} would mix the rows, and {what} "
        "needs them apart; use fit(..., freeze_statistics=True), freeze that layer with rates=, "
        "or put LayerNorm in its place"
    )


def _score(trace: Trace, objective: Objective, learns: bool = True) -> dict[Tensor, Tensor]:
    """Adds the loss, and gives the gradients that the way back starts from."""
    (loss, labels, weighted, _), last, y = objective, trace.network.last, trace.y
    if isinstance(loss, RowFormula):
        return RowSteps(trace, loss).score(weighted, learns)
    if last and loss.in_user_units:  # in float64, as `Unstandardize` itself is
        y = trace.outputs(double=True)
        trace.add(op.Load("y", target := y.like()))
    else:
        change = (last.mean, 1 / last.std) if last else None
        target = trace.load("y", 1 if labels else y.width, change)
    weight, dy = Tensor(1, y.double) if weighted else None, y.like()
    trace.add(*[op.Load("weight", weight)] if weight else [])
    trace.add(op.Score(y, target, weight, dy, loss, labels))
    unseen = trace.constants
    return {y: dy} | ({unseen: trace.constant(np.zeros(unseen.width))} if unseen else {})
