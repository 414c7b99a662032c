"""Puts a `RowFormula` at the end of a trace, with all that it reads."""

from fastnn.formulas.rows.tape import (
    LOAD,
    SCORE,
    SHARE,
    STORE,
    Read,
    RowFormula,
    Tape,
    instructions,
)
from fastnn.plan import operations as op
from fastnn.plan.derivatives import Derivatives, Place
from fastnn.plan.operations import Tensor
from fastnn.plan.trace import Trace


class RowSteps:
    """The formula's steps, with tensors to read. Beside a fixed layer, all are `double`."""

    def __init__(self, trace: Trace, formula: RowFormula) -> None:
        self._trace, self._formula, self._tape = trace, formula, Tape()
        self._double = bool(trace.network.first or trace.network.last)
        self._operands: dict[Tensor, int] = {}
        self._loaded: dict[op.Source, Tensor] = {}
        scored = trace.network.scored
        wanted = [read for read in formula.reads if read.derivative and read.column < scored]
        self._places = Derivatives(trace, self._double).places(wanted) if wanted else {}
        self._outputs = [trace.outputs(self._double)]
        self._outputs += [trace.converted(trace.constants, self._double)] if trace.constants else []
        self._values: list[int] = []  # on this tape, of each of the formula's steps
        for step in formula.steps:
            if step.code == LOAD:
                self._values.append(self._sum(self._place(formula.reads[step.a])))
            else:
                operands = [self._values[each] for each in step.operands] or step[1:]
                self._values.append(self._tape.add(step.code, *operands))

    def _place(self, read: Read) -> list[Place]:
        if read.derivative:
            return self._places.get(read, [])  # a constant's is 0
        if read.source == "u":
            past = read.column - self._trace.network.scored
            return [(1.0, self._outputs[past >= 0], past if past >= 0 else read.column)]
        return [(1.0, self._data("x" if read.source == "x" else "y"), read.column)]

    def _data(self, source: op.Source) -> Tensor:
        trace = self._trace
        if source not in self._loaded and source == "x":
            self._loaded[source] = trace.converted(trace.data, self._double)
        elif source not in self._loaded:
            width = self._formula.targets if source == "y" else 1
            trace.add(op.Load(source, loaded := Tensor(width, self._double)))
            self._loaded[source] = loaded
        return self._loaded[source]

    def _sum(self, places: list[Place]) -> int:
        tape = self._tape
        total = tape.zero
        for factor, tensor, column in places:
            loaded = tape.add(LOAD, self._operands.setdefault(tensor, len(self._operands)), column)
            total = tape.times(tape.number(factor), loaded, total)
        return total

    def _finish(self, results: list[list[int]], scores: bool) -> list[Tensor]:
        """Adds the operation. `results` has the value of each column of each tensor it writes."""
        for number, values in enumerate(results, len(self._operands)):
            for column, value in enumerate(values):
                self._tape.add(STORE, number, column, value)
        outs = [Tensor(len(values), self._double) for values in results]
        table, registers = instructions(list(self._tape.steps))
        self._trace.add(op.Evaluate(tuple(self._operands), tuple(outs), table, registers, scores))
        return outs

    def values(self) -> Tensor:
        """A column for each expression."""
        return self._finish([[self._values[each] for each in self._formula.values]], False)[0]

    def score(self, weighted: bool, learns: bool) -> dict[Tensor, Tensor]:
        """As `Score`. If it `learns`, it gives the gradients of what it has read."""
        tape, (loss,) = self._tape, self._formula.values
        weight = self._sum([(1.0, self._data("weight"), 0)]) if weighted else tape.one
        tape.add(SCORE, c=tape.times(weight, self._values[loss]))
        share = tape.times(weight, tape.add(SHARE))
        # The outputs get one even if it is 0, so that every parameter's gradient is written.
        gradients = {x: [tape.zero] * x.width for x in self._outputs if learns}
        for read, slope in self._formula.slopes if learns else ():
            for factor, x, column in self._place(read):
                own = gradients.setdefault(x, [tape.zero] * x.width)
                scale = tape.times(tape.number(factor), share)
                own[column] = tape.times(self._values[slope], scale, own[column])
        return dict(zip(gradients, self._finish(list(gradients.values()), True)))
