"""Derivatives of a network's outputs by its inputs, in whichever direction takes fewer passes.

Forward, there is one pass for each input and each sum of second derivatives, and it serves all
outputs. Backward, there is one for each output, and that pass then goes forward along an input for
a row of the Hessian. The passes work in standardized units, where nothing overflows, and the scales
of the fixed layers come last, in float64.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from fastnn.formulas.rows.tape import Derivative, Read
from fastnn.plan import operations as op
from fastnn.plan import rules
from fastnn.plan.operations import Tensor
from fastnn.plan.trace import Trace

MOST_PASSES = 10_000

Place = tuple[float, Tensor, int]  # a factor, and a tensor's column


class Derivatives:
    """Adds to a smooth trace. Results are in the user's units, and `double` if that is asked."""

    def __init__(self, trace: Trace, double: bool) -> None:
        self._trace, self._double, network = trace, double, trace.network
        factor = network.first.factor if network.first else np.ones(network.inputs)
        self._factor, self._scales = factor, abs(factor) if factor.ndim == 1 else abs(factor).max(1)
        self._scales[self._scales == 0] = 1  # an input that `Whiten` leaves out
        self._std = network.last.std if network.last else np.ones(network.scored)

    def _along(self, axis: int) -> rules.Changes:
        """The change of `x` with an input, over that input's scale."""
        factor = self._factor
        direction = factor[axis] if factor.ndim == 2 else factor * (np.arange(len(factor)) == axis)
        return {self._trace.x: self._trace.constant(direction / self._scales[axis])}

    def _or_zeros(self, tensor: Tensor | None, like: Tensor) -> Tensor:
        return tensor or self._trace.constant(np.zeros(like.width))

    def by_inputs(self, wanted: Collection[Derivative]) -> dict[Derivative, Tensor]:
        """Each of them, with a column for each output. A layer takes all of them in its turn."""
        trace, operations = self._trace, self._trace.stages[0]
        start = operations.index(trace.body[0])
        after = operations[start + len(trace.body) :]
        del operations[start:]
        firsts = {axis: self._along(axis) for axis in sorted(_axes(wanted))}
        changes, seconds, scales = {}, [], {}
        for derivative in wanted:
            terms = [(c * self._scales[list(axes)].prod(), axes) for c, axes in derivative]
            scale = scales[derivative] = max((c for c, _ in terms), key=abs)
            changes[derivative] = firsts[terms[0][1][0]]
            if _order(derivative) == 2:
                pairs = [(float(c / scale), firsts[i], firsts[j]) for c, (i, j) in terms]
                seconds.append(rules.Curvature(pairs, {}))
                changes[derivative] = seconds[-1].changes
        for own, derived in zip(trace.body, rules.forward(trace.body, [*firsts.values()], seconds)):
            trace.add(own, *derived)
        trace.add(*after)
        found = {each: self._or_zeros(changes[each].get(trace.y), trace.y) for each in wanted}
        for each, x in found.items():
            if trace.network.first or trace.network.last or scales[each] != 1:
                found[each] = trace.map(x, 0.0, scales[each] * self._std, double=self._double)
        return found

    def by_output(self, column: int, axes: Iterable[int]) -> Iterator[Tensor]:
        """One output's gradient, and then the derivative of that by each of `axes`."""
        trace = self._trace
        seed = trace.constant(np.arange(trace.y.width) == column)
        back, gradients = rules.reverse(trace.body, {trace.y: seed})
        back = [operation for operation in back if operation.writes]  # nothing learns from these
        trace.add(*back)
        yield trace.in_user_units(gradients[trace.x], self._std[column], self._double)
        for axis in axes:
            changes = self._along(axis)
            for derived in rules.forward([*trace.body, *back], [changes]):
                trace.add(*derived)
            row = self._or_zeros(changes.get(gradients[trace.x]), trace.x)
            yield trace.in_user_units(row, self._std[column] * self._scales[axis], self._double)

    def places(self, reads: Collection[Read]) -> dict[Read, list[Place]]:
        """Where the terms of each of these derivatives are."""
        wanted = dict.fromkeys(read.derivative for read in reads)
        outputs = sorted({read.column for read in reads})
        columns = {k: _cover(read for read in reads if read.column == k) for k in outputs}
        forward = len(_axes(wanted)) + sum(_order(each) == 2 for each in wanted)
        if _cheaper_forward(forward, sum(1 + 2 * len(axes) for axes in columns.values())):
            found = self.by_inputs(wanted)
            return {read: [(1.0, found[read.derivative], read.column)] for read in reads}
        rows = {k: dict(zip([None, *axes], self.by_output(k, axes))) for k, axes in columns.items()}

        def place(factor: float, axes: tuple[int, ...], own: dict[int | None, Tensor]) -> Place:
            if len(axes) == 1:
                return factor, own[None], axes[0]
            i, j = axes if axes[0] in own else axes[::-1]
            return factor, own[i], j

        return {r: [place(*term, rows[r.column]) for term in r.derivative] for r in reads}

    def store(self, first: int | None, second: int) -> None:
        """Stores any Jacobian and the Hessians, from these columns on. Constants have zeros."""
        trace, n, outputs = self._trace, self._trace.x.width, self._trace.y.width
        if _cheaper_forward(n + n * (n + 1) // 2, outputs * (1 + 2 * n)):
            pairs = [(i, j) for i in range(n) for j in range(i, n)]
            singles = [] if first is None else [(i,) for i in range(n)]
            for ((_, axes),), x in self.by_inputs([((1.0, a),) for a in singles + pairs]).items():
                if first is not None and len(axes) == 1:
                    trace.add(op.Store(x, first + axes[0], n))
                for i, j in dict.fromkeys([axes, axes[::-1]]) if len(axes) == 2 else ():
                    trace.add(op.Store(x, second + i * n + j, n * n))
        else:
            for k in range(outputs):
                rows = self.by_output(k, range(n))
                gradient = next(rows)
                trace.add(*[] if first is None else [op.Store(gradient, first + k * n)])
                for i, row in enumerate(rows):
                    trace.add(op.Store(row, second + (k * n + i) * n))
        for start, size in [(first, n), (second, n * n)] if trace.constants else ():
            zeros = np.zeros((trace.network.outputs - outputs) * size)
            if start is not None:
                trace.add(op.Store(trace.constant(zeros, self._double), start + outputs * size))


def _order(derivative: Derivative) -> int:
    return len(derivative[0][1])


def _axes(derivatives: Iterable[Derivative]) -> set[int]:
    return {axis for derivative in derivatives for _, axes in derivative for axis in axes}


def _cover(reads: Iterable[Read]) -> list[int]:
    """A few rows of the Hessian, which with its symmetry hold all these second derivatives."""
    pairs = [axes for read in reads for _, axes in read.derivative if len(axes) == 2]
    counts, rows = Counter(axis for pair in pairs for axis in pair), {i for i, j in pairs if i == j}
    for pair in pairs:
        rows |= set() if rows.intersection(pair) else {max(pair, key=counts.__getitem__)}
    return sorted(rows)


def _cheaper_forward(forward: int, backward: int) -> bool:
    if min(forward, backward) > MOST_PASSES:
        raise ValueError(
            f"these derivatives would take {min(forward, backward):,} passes through the network, "
            f"and the most is {MOST_PASSES:,}; ask `apply` for just those that you need"
        )
    return forward <= backward
