"""Lowers a chunk of rows through narrow layers, with the lanes along the rows.

With the lanes along the features, a width of 20 fills 20 of 32, and a last layer 1 of 16. Here
every width fills its vectors. The products have kernels of their own. The elementwise kernels serve
as they are, on rows that have a vector for each feature. The ends of a plan keep plain matrices.
"""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np

from fastnn.compiler.cpu.host import UNIT
from fastnn.compiler.cpu.microkernel import VECTORS
from fastnn.compiler.cpu.pointers import ABSENT, NO_VIEWS, Matrix, Strided, Views
from fastnn.cpu.kernels import elementwise, losses, polynomials, transfer
from fastnn.cpu.kernels.gemm import narrow
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import Workspace
from fastnn.cpu.schedule.general import Schedule
from fastnn.cpu.schedule.matrices import Matrices, slot_address
from fastnn.cpu.schedule.ports import Ports
from fastnn.formulas.losses import ElementwiseLoss
from fastnn.plan import operations as op
from fastnn.plan import passes
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Fused, Operation, Tensor
from fastnn.plan.passes import Plan

_LAYERS = op.Product | op.WeightGradient | op.Activate | op.Slope | op.Derive | op.Polynomial
_ENDS = (
    op.Load | op.Store | op.Constant | op.Parameter | op.ParameterGradient | op.Rescale | op.Mix
    | op.Score | op.Evaluate | op.Add | op.AllReduce | op.Update
)  # fmt: skip
_WIDEST = 96  # beyond this, rows fill their vectors anyway, and skipping zeros begins to pay
_CACHED_BYTES = 400 << 10  # of a chunk's tensors
_MOST_TILES = 8  # in a chunk

# Costs for one row, in the time of a multiply-add on whole registers.
_VALUE = 6  # of the passes over one vector of a product's result
_ROW = 4  # of starting a row, with the lanes along the features
_LANE_SUM = 2  # of one weight's gradient, for each chunk
_TRANSPOSE = 8  # of one vector


def _has_lanes(operation: Operation) -> bool:
    match operation.parts[0]:
        case op.Score(prediction=x, loss=loss):
            return isinstance(loss, ElementwiseLoss) and not x.double
        case op.Add(out=out):
            return not out.double
        case first:
            return isinstance(first, _LAYERS)


def tile_rows(itemsize: int) -> int:
    return VECTORS * UNIT.size // itemsize


def chunk_rows(plan: Plan, itemsize: int) -> int:
    """For a released plan."""
    tile = tile_rows(itemsize)
    return tile * min(
        max(_CACHED_BYTES // (passes.peak_width(plan) * itemsize * tile), 1), _MOST_TILES
    )


def suits(plan: Plan, itemsize: int, rows: int) -> bool:
    """Whether it has kernels for a released plan, and those take so many rows through it sooner."""
    return _is_possible(plan) and _gain(plan, itemsize, rows) > 1


def _is_possible(plan: Plan) -> bool:
    return (
        plan.network.widest <= _WIDEST
        and len(plan.stages) == 1
        and all(isinstance(each, _LAYERS | _ENDS) for each in plan.every(Operation))
        and not any(each.neuron.dropout for each in plan.every(op.Activate | op.Slope))
        and not any(affine.magnitude for affine in plan.network.affines)
    )


def _gain(plan: Plan, itemsize: int, rows: int) -> float:
    lanes, tile, chunk = UNIT.size // itemsize, tile_rows(itemsize), chunk_rows(plan, itemsize)
    plain, idle = 0.0, (rows + -rows % tile) / rows
    ours = _TRANSPOSE * (plan.network.inputs + plan.network.outputs) / lanes
    for each in plan.every(op.Product | op.WeightGradient):
        learns = isinstance(each, op.WeightGradient)
        k, n = each.x.width, (each.dy if learns else each.out).width
        vectors = -(-n // lanes)
        plain += min(k * vectors, n * (-(-k // lanes) + 3)) + _VALUE * vectors + _ROW
        ours += (k + _VALUE) * n / lanes * (1 if learns else idle)
        ours += _LANE_SUM * k * n / min(rows, chunk) if learns and not each.adds else 0
    return plain / ours


def arranged(plan: Plan) -> Plan:
    """A fused plan, released, with all of a weight's gradients where the last of them was."""
    (stage,), waiting = plan.stages, defaultdict(list)
    ordered: list[Operation] = []
    last = {each.affine.weight: each for each in plan.every(op.WeightGradient)}
    for operation in stage:
        if isinstance(operation, op.WeightGradient):
            waiting[weight := operation.affine.weight].append(operation)
            ordered += waiting[weight] if last[weight] is operation else []
        else:
            ordered.append(operation)
    return passes.release(plan.rewritten("ordered", [ordered]))


class _Lanes(Matrices):
    def pitch(self, width: int) -> int:
        """An odd number of vectors, so that a column spreads over the cache's sets."""
        return (width | 1) * (UNIT.size // self._space.dtype.itemsize)

    def new(self, tensor: Tensor) -> Matrix:
        dtype, lanes, pitch = self._space.dtype, self.pitch(1), self.pitch(tensor.width)
        return Matrix(
            self._space.allocate(-(-self._rows // lanes) * pitch + lanes**2, dtype), pitch
        )


class NarrowSchedule(Schedule):
    """For one part of an `arranged` plan that it `suits`, with no `Update`."""

    def __init__(self, plan: Plan, buffers: Buffers, rows: int, parts: int) -> None:
        assert parts == 1
        self._lanes = _Lanes(Workspace(buffers.parameters.dtype, 1), rows)
        self._vector = self._lanes.pitch(1)
        self._views: dict[Tensor, Views] = {}
        self._constants = {each.out: each.values for each in plan.every(op.Constant)}
        backward = itertools.dropwhile(lambda each: not op.scores(each), plan.operations)
        self._after_loss = {tensor for each in backward for tensor in each.writes}
        self._gradients = defaultdict(list)
        for each in plan.every(op.WeightGradient):
            self._gradients[each.affine.weight].append(each)
        super().__init__(plan, buffers, rows, parts)

    def _add(self, routine: Routine, operation: Operation, ports: Ports) -> None:
        direct = isinstance(operation, op.Store) and operation.stride == 1
        has_lanes = _has_lanes(operation) or (direct and operation.reads[0] in self._lanes)
        own = self._lanes if has_lanes else self._matrices
        for tensor in operation.reads:
            if tensor not in own and tensor not in operation.writes:
                (self._to_lanes if has_lanes else self._to_rows)(routine, tensor)
        self._lanes.dying = list(self._matrices.dying)
        if has_lanes and isinstance(operation, op.Store):
            record = narrow.Transpose(ABSENT, self._lanes[operation.x], operation.x.width)
            routine.add(narrow.to_rows, record._replace(feed=ports.out, column=operation.column))
        elif has_lanes:
            self._add_with_lanes(routine, operation)
        else:
            super()._add(routine, operation, ports)
        self._lanes.release_dying(later=isinstance(operation, op.WeightGradient))

    def _to_lanes(self, routine: Routine, x: Tensor) -> None:
        if x in self._constants:
            row = np.repeat(self._constants[x], self._vector)
            self._lanes.define(x, Matrix(self._space.constant(row), 0))
            return
        views = self._views.get(x, NO_VIEWS)
        record = narrow.Transpose(self._matrices[x], self._lanes.define(x), x.width, views=views)
        routine.add(narrow.to_lanes, record._replace(is_gradient=x in self._after_loss))

    def _to_rows(self, routine: Routine, x: Tensor) -> None:
        routine.add(
            narrow.to_rows, narrow.Transpose(self._matrices.define(x), self._lanes[x], x.width)
        )

    def _load(self, routine: Routine, load: op.Load, ports: Ports) -> None:
        """Rows that only go on to lanes are left where they lie, if they are in order."""
        x, dtype = load.out, self._matrices.dtype(load.out)
        if not all(map(_has_lanes, self._readers[x])):
            super()._load(routine, load, ports)
            return
        source, views = (
            ports.source(load.source, dtype),
            self._views.setdefault(x, self._space.views()),
        )
        out = self._matrices.define(x, self._space.run(self._rows, dtype) if x.width == 1 else None)
        record = transfer.Gather(source, *self._selected, out, x.width, False)
        routine.add(transfer.dispatch, record._replace(views=views, rows=ports.rows))

    def _add_with_lanes(self, routine: Routine, operation: Operation) -> None:
        m, vector, width = self._lanes, self._vector, operation.reads[0].width * self._vector
        records: list[Any]
        match operation:
            case op.Product():
                kernel, records = narrow.project, [self._project(operation, operation.out)]
            case Fused(op.Product() as product, op.Slope(source=source, dx=dx, kept=kept)):
                kernel, gate = narrow.project, float(kept is op.Kept.OUTPUT)
                records = [self._project(product, dx)._replace(factor=m[source], gate=gate)]
            case op.WeightGradient(affine=affine):
                if operation is not self._gradients[affine.weight][-1]:
                    return
                kernel, records = narrow.learn, self._learn(self._gradients[affine.weight])
            case op.Activate(x, out, slope, (_, layer, _, _)) if layer:
                kernel = elementwise.activate(type(layer), "both" if slope else "value")
                slopes = m.define(slope) if slope else ABSENT
                record = elementwise.Activate(m[x], m.overwrite(out, x), width, slope=slopes)
                records = [record._replace(parameter=layer.parameter, reach=layer.reach)]
            case op.Derive(x, (value, *others)):
                m.define_all(filter(None, others))
                if value:
                    m.overwrite(value, x)
                kernel, record = elementwise.derive(operation, m)
                records = [record._replace(width=width)]
            case op.Polynomials(members):
                m.define_all(operation.writes)
                kernel, (head, *records) = polynomials.evaluate, polynomials.records(members, m)
                records.insert(0, head._replace(width=width))
            case op.Add(a, b, out) | op.Slope(b, a, out):
                operands, multiplies = (
                    (m[a], m[b], m.overwrite(out, a, b)),
                    type(operation) is op.Slope,
                )
                kernel, records = (
                    elementwise.combine,
                    [elementwise.Combine(*operands, width, multiplies)],
                )
            case op.Score(loss=ElementwiseLoss() as loss):
                kernel, records = (
                    losses.elementwise_with_lanes(type(loss)),
                    [self._scored(operation)],
                )
            case _:
                raise TypeError(f"narrow layers have no kernel for {operation}")
        routine.add_table(kernel, records, rows_per_item=vector)

    def _scored(self, score: op.Score) -> losses.Score:
        m, width = self._lanes, score.prediction.width
        return losses.Score(
            prediction=m[score.prediction],
            target=m[score.target],
            weight=m[score.weight] if score.weight else ABSENT,
            gradient=m.define(score.gradient or score.prediction.like()),
            constants=self._space.constant(score.loss.constants(width)),
            width=width,
        )

    def _project(self, product: op.Product, out: Tensor) -> narrow.Project:
        slot, parameters = product.affine.weight, self._buffers.parameters
        strides = (1, slot.pitch) if product.transposed else (slot.pitch, 1)
        return narrow.Project(
            x=self._lanes[product.x],
            weight=Strided(slot_address(parameters, slot), *strides),
            out=self._lanes.define(out),
            n=out.width,
            k=product.x.width,
            bias=0 if product.transposed else slot_address(parameters, product.affine.bias),
        )

    def _learn(self, operations: list[op.WeightGradient]) -> list[Any]:
        slot, gradients = operations[0].affine.weight, self._buffers.gradients
        out = Matrix(slot_address(gradients, slot), slot.pitch)
        head = narrow.Learn(out, slot.rows, slot.width, len(operations))
        for each in (each for each in operations if each.affine.bias):
            dbias = slot_address(gradients, each.affine.bias)
            head = head._replace(dbias=dbias, dy=self._lanes[each.dy])
        return [head, *(self._lanes[x] for each in operations for x in (each.x, each.dy))]
