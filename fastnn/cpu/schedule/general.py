"""Turns a plan into routines of CPU kernels.

Each part takes its own rows of the batch through the whole network, so activations stay in one
core's cache. The parts meet only for batch statistics, for weight gradients and for the update.
"""

from typing import NamedTuple

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, Matrix, Strided
from fastnn.compiler.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.kernels import elementwise, losses, polynomials, row_formulas, transfer
from fastnn.cpu.kernels.gemm import cells, dense
from fastnn.cpu.kernels.inputs import lookups
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import BATCH_ROWS
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace
from fastnn.cpu.schedule import norms
from fastnn.cpu.schedule.learning import Learner, layout
from fastnn.cpu.schedule.linear import Factor, LinearSteps, add_column_sums
from fastnn.cpu.schedule.matrices import Matrices, slot_address
from fastnn.cpu.schedule.normalizer import UNSCALED, Context, Normalizer, Scaling
from fastnn.cpu.schedule.ports import Ports
from fastnn.formulas import random
from fastnn.formulas.losses import CrossEntropy, ElementwiseLoss
from fastnn.plan import operations as op
from fastnn.plan.backend import Buffers
from fastnn.plan.inputs.lookups import Gather, Scatter
from fastnn.plan.network import Neuron
from fastnn.plan.operations import Fused, Operation, Tensor
from fastnn.plan.parameters import ALIGNMENT, padded
from fastnn.plan.passes import Fusion, Plan, Stage

FUSIONS = Fusion.NORM_ACTIVATION | Fusion.PRODUCT_SLOPE | Fusion.GATES


class Compiled(NamedTuple):
    """A stage of a plan."""

    routine: Routine
    ports: Ports


def _leaves_zeros(neuron: Neuron) -> bool:
    """Whether many of its results, and of its slopes, may be 0."""
    return neuron.gates or bool(neuron.dropout)


class Schedule:
    """A routine for each stage of a released plan, for up to `rows` rows in `parts` parts.

    For inference, `prologue` must run whenever the parameters or statistics have changed. If its
    rows are a chunk of a step's, that step's `learner` gets those for any table's gradient.
    """

    def __init__(
        self, plan: Plan, buffers: Buffers, rows: int, parts: int, learner: Learner | None = None
    ) -> None:
        self._plan, self._buffers, self._rows = plan, buffers, rows
        self._space = Workspace(buffers.parameters.dtype, parts)
        self._matrices, self.prologue = Matrices(self._space, rows), Routine(self._space)
        (self._selected,) = self._space.doubles_per_part(rows, 1)  # as large as int64
        self._learner = Learner(self._space, buffers, plan.network)
        self._keeper = learner or self._learner
        if not learner:
            self._learner.expect(plan, rows)
        self._norms: dict[tuple[Tensor, object], Normalizer] = {}
        learners = plan.every(op.WeightGradient | op.NormGradient | op.ParameterGradient | Scatter)
        self._learns = any(getattr(each, "learns", True) for each in learners)
        self._readers: dict[Tensor, list[Operation]] = {}
        for operation in plan.operations:
            for tensor in operation.reads:
                self._readers.setdefault(tensor, []).append(operation)
        sparse = [each for each in plan.every(op.Activate | op.Slope) if _leaves_zeros(each.neuron)]
        self._with_zeros = {each.writes[0]: each for each in sparse + plan.every(op.Load)}
        forward = [each for each in plan.every(op.Product) if not each.transposed]
        self._products: dict[Operation, LinearSteps] = {
            each: self._linear(each) for each in forward
        }
        self._layers = {each.affine.weight: self._products[each] for each in reversed(forward)}
        back = {each.affine.weight: each for each in plan.every(op.Product) if each.transposed}
        self._transposed = set(back)
        # A Jacobian has no use for the last product itself.
        self._layers |= {w: self._linear(each) for w, each in back.items() if w not in self._layers}
        for each in plan.every(op.WeightGradient):  # a loss may need nothing of a layer's output
            if each.affine.weight not in self._layers:
                self._layers[each.affine.weight] = self._linear(each)
        learned = [each.affine.weight for each in plan.every(op.WeightGradient)]
        self._learning = {weight: self._layers[weight] for weight in reversed(learned)}
        self._by_columns = {each.x for each in forward if self._products[each].gathers_columns}
        self.stages = [self._lower(stage) for stage in plan.stages]
        for routine in (self.prologue, *(stage.routine for stage in self.stages)):
            routine.finish()

    def _linear(self, product: op.Product | op.WeightGradient) -> LinearSteps:
        (load, *_, last), readers = self._plan.stages[0], self._readers[product.x]
        learns = any(isinstance(reader, op.WeightGradient) for reader in readers)
        update = last.kind if isinstance(last, op.Update) and not self._plan.ranks else None
        source = self._with_zeros.get(product.x)
        return LinearSteps(
            self._space,
            self._buffers,
            self._rows,
            product.affine,
            update=update if learns else None,
            gathered=product.x in load.writes and len(readers) == 1 + learns,
            zeros=isinstance(source, op.Load | op.Activate),
        )

    def _lower(self, stage: Stage) -> Compiled:
        routine, ports = Routine(self._space, FLUSH_SUBNORMALS), Ports()
        if any(isinstance(operation, op.Load) for operation in stage):
            record = transfer.Select(ports.rows, bool(self._by_columns), *self._selected)
            routine.add(transfer.select, record)
        for operation in stage:
            self._matrices.dying = list(self._plan.frees[operation])
            self._add(routine, operation, ports)
            # Other parts may read a weight gradient's operands until the next product is done.
            self._matrices.release_dying(later=isinstance(operation, op.WeightGradient))
        if self._learns and stage is self._plan.stages[-1] and not self._plan.every(op.Update):
            self._finish_gradients(routine)
            self._learner.write_gradient(routine)
        return Compiled(routine, ports)

    def _add(self, routine: Routine, operation: Operation, ports: Ports) -> None:
        matrices = self._matrices
        match operation:
            case op.Load():
                self._load(routine, operation, ports)
            case op.Store(x, column, stride):
                record = transfer.Scatter(ports.out, column, stride, matrices[x], x.width)
                routine.add(transfer.scatter, record, dtype=matrices.dtype(x))
            case op.Constant(values, out):  # one row serves for all
                row = np.pad(values, (0, padded(out.width) - out.width))
                matrices.define(out, Matrix(self._space.constant(row, matrices.dtype(out)), 0))
            case op.Parameter(slot, out):
                matrices.define(out, Matrix(slot_address(self._buffers.parameters, slot), 0))
            case op.ParameterGradient(dy, slot):
                total = slot_address(self._buffers.gradients, slot)
                add_column_sums(routine, matrices[dy], dy.width, total)
            case Gather():
                self._gather(routine, operation)
            case Scatter():
                self._keeper.keep(routine, operation, matrices)
            case op.Polynomials(members):
                matrices.define_all(operation.writes)
                routine.add_table(polynomials.evaluate, polynomials.records(members, matrices))
            case op.Derive(x, (value, *others)):
                matrices.define_all(filter(None, others))
                if value:
                    matrices.overwrite(value, x)
                routine.add(*elementwise.derive(operation, matrices))
            case op.Evaluate():
                self._evaluate(routine, operation)
            case op.Rescale(x, out):
                terms = [self._space.constant(each, DOUBLE) for each in operation.constants]
                ends, forms = (matrices[x], matrices.define(out)), (x.width, x.double, out.double)
                routine.add(elementwise.rescale, elementwise.Rescale._make([*ends, *terms, *forms]))
            case op.Mix():
                self._mix(routine, operation)
            case op.Add(a, b, out) | op.Slope(b, a, out):
                operands = matrices[a], matrices[b], matrices.overwrite(out, a, b)
                combined = elementwise.Combine(*operands, a.width, isinstance(operation, op.Slope))
                routine.add(elementwise.combine, combined, dtype=matrices.dtype(a))
            case op.Product(x, out, transposed=False):
                self._products[operation].forward(routine, matrices[x], matrices.define(out))
            case op.Product():
                self._multiply_back(routine, operation, None)
            case Fused(op.Product() as product, op.Slope() as slope):
                self._multiply_back(routine, product, slope)
            case op.WeightGradient(x, dy, affine):
                linear, goes_on = self._layers[affine.weight], affine.weight in self._transposed
                still_read = linear.learn(routine, operation, matrices[x], matrices[dy], goes_on)
                matrices.pinned.update(still_read)
            case op.Activate(x, out):
                self._activate(routine, operation, matrices[x], matrices.overwrite(out, x))
            case op.Normalize():
                self._normalize(routine, operation, None)
            case Fused(op.Normalize() as norm, op.Activate() as activate):
                self._normalize(routine, norm, activate)
            case op.NormGradient(x, dy, dx, layer, learns):
                gradients = self._buffers.gradients if learns else None
                dweight, dbias = (slot_address(gradients, s) for s in (layer.weight, layer.bias))
                ends = matrices[dy], matrices.overwrite(dx or x.like(), dy)
                self._norms[x, layer].backward(routine, *ends, dweight, dbias)
            case op.Score():
                self._score(routine, operation)
            case op.AllReduce():
                self._all_reduce(routine)
            case op.Update():
                if not self._plan.ranks:
                    self._finish_gradients(routine)
                self._learner.update(routine, operation, self._learning)
            case _:
                raise TypeError(f"the CPU has no kernel for {operation}")

    def _load(self, routine: Routine, load: op.Load, ports: Ports) -> None:
        tensor, width, special = load.out, load.out.width, None
        by_columns, dtype = tensor in self._by_columns, self._matrices.dtype(tensor)
        if by_columns:
            special = self._space.columns(self._rows, width)
        elif width == 1 and (load.source == "weight" or not tensor.double):
            special = self._space.run(self._rows, dtype)
        source, out = ports.source(load.source, dtype), self._matrices.define(tensor, special)
        record = transfer.Gather(source, *self._selected, out, width, by_columns)
        reader, *others = self._readers[tensor]
        if not others and (layer := self._products.get(reader)):
            record = record._replace(views=layer.borrow_input(), rows=ports.rows)
        routine.add(transfer.dispatch, record, width if by_columns else BATCH_ROWS)

    def _gather(self, routine: Routine, gather: Gather) -> None:
        table, matrices = gather.table, self._matrices
        record = lookups.Gather(
            layout=layout(self._space, table, passing=True),
            table=slot_address(self._buffers.parameters, table.weight),
            x=matrices[gather.x],
            direction=matrices[gather.direction] if gather.direction else ABSENT,
            out=matrices.define(gather.out),
        )
        routine.add(lookups.gather(*lookups.variant(table.axes, table.width)), record)

    def _mix(self, routine: Routine, mix: op.Mix) -> None:
        (k, n), parts, dtype = mix.matrix.shape, self._space.parts, self._matrices.dtype(mix.x)
        product = cells.Gemm(
            a=Strided(*self._matrices[mix.x], 1),
            b=Strided(self._space.shared_constant(mix.matrix, dtype), n, 1),
            c=self._matrices.define(mix.out),
            m=BATCH_ROWS,
            n=n,
            k=k,
            m_cuts=parts,
        )
        routine.add(dense.multiply, product, parts, dtype)

    def _evaluate(self, routine: Routine, formula: op.Evaluate) -> None:
        space, tensors = self._space, formula.operands + formula.results
        self._matrices.define_all(formula.results)
        (registers,) = space.doubles_per_part(max(formula.registers, 1) * row_formulas.BLOCK, 1)
        table = space.constant(formula.table, formula.table.dtype)
        head = row_formulas.Instructions(table, len(formula.table), registers)
        records = [head, *(self._matrices[each] for each in tensors)]
        routine.add_table(row_formulas.evaluate, records, self._matrices.dtype(tensors[0]))

    def _multiply_back(self, routine: Routine, product: op.Product, slope: op.Slope | None) -> None:
        matrices, factor = self._matrices, Factor()
        if slope:
            gate = 1 / (1 - slope.neuron.dropout) if slope.kept is op.Kept.OUTPUT else 0.0
            factor = Factor(matrices[slope.source], gate, gaps=bool(gate or slope.neuron.dropout))
        dy, dx = matrices[product.x], matrices.define(slope.dx if slope else product.out)
        zeros = isinstance(self._with_zeros.get(product.x), op.Slope)
        self._layers[product.affine.weight].backward(routine, dy, zeros, dx, factor)

    def _normalize(self, routine: Routine, norm: op.Normalize, then: op.Activate | None) -> None:
        prologue = None if self._learns else self.prologue
        context = Context(self._space, self._buffers, self._rows, prologue, self._plan.ranks)
        steps = self._norms[norm.x, norm.norm] = norms.STEPS[norm.kind](context, norm)
        x, y = self._matrices[norm.x], self._matrices.overwrite((then or norm).out, norm.x)
        x, scaling = steps.forward(routine, x, y)
        if then:
            self._activate(routine, then, x, y, scaling)
        elif scaling is not UNSCALED:
            scaled = elementwise.Activate(x, y, norm.x.width, *scaling)
            routine.add(elementwise.activate(None, "value"), scaled)

    def _activate(
        self,
        routine: Routine,
        operation: op.Activate,
        x: Matrix,
        y: Matrix,
        scaling: Scaling = UNSCALED,
    ) -> None:
        (_, activation, dropout, salt), width = operation.neuron, operation.x.width
        slope = self._matrices.define(operation.slope) if operation.slope else ABSENT
        record = elementwise.Activate(x, y, width, *scaling)
        if activation:
            kernel = elementwise.activate(type(activation), "both" if operation.slope else "value")
            record = record._replace(parameter=activation.parameter, reach=activation.reach)
            routine.add(kernel, record._replace(slope=slope))
        elif scaling is not UNSCALED:
            routine.add(elementwise.activate(None, "value"), record)
        if dropout:
            drop = elementwise.Drop(
                x=y if activation or scaling is not UNSCALED else x,
                y=y,
                earlier_slope=slope if activation else ABSENT,
                slope=slope,
                width=width,
                salt=salt,
                threshold=random.drop_threshold(dropout),
                scale=1 / (1 - dropout),
            )
            routine.add(elementwise.drop, drop)

    def _score(self, routine: Routine, score: op.Score) -> None:
        width, loss, matrices = score.prediction.width, score.loss, self._matrices
        dtype = matrices.dtype(score.prediction)
        record = losses.Score(
            prediction=matrices[score.prediction],
            target=matrices[score.target],
            weight=matrices[score.weight] if score.weight else ABSENT,
            gradient=matrices.define(score.gradient or score.prediction.like()),
            constants=self._space.constant(loss.constants(width), dtype),
            width=width,
        )
        if isinstance(loss, ElementwiseLoss):
            routine.add(losses.elementwise(type(loss)), record, dtype=dtype)
            return
        assert isinstance(loss, CrossEntropy)
        gaps, odds, masses = self._space.per_part(padded(width) * ALIGNMENT, 3)
        record = record._replace(labels=score.labels, smoothing=loss.label_smoothing)
        routine.add(losses.cross_entropy, record._replace(gaps=gaps, odds=odds, masses=masses))

    def _finish_gradients(self, routine: Routine) -> None:
        routine.resume()
        for layer in self._learning.values():
            layer.finish(routine)

    def _all_reduce(self, routine: Routine) -> None:
        ranks, network, gradients = self._plan.ranks, self._plan.network, self._buffers.gradients
        assert ranks and gradients is not None
        self._finish_gradients(routine)
        self._learner.write_gradient(routine)
        routine.pause(lambda rows: ranks.add_gradients(network, gradients))
