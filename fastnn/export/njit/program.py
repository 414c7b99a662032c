"""Lays a plan out as steps on one row. All that a call writes lies in a frame of its own."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from fastnn import replay
from fastnn.compiler.cpu.host import CACHE_LINE, UNIT
from fastnn.compiler.cpu.kernel import Kernel, encoder, leaves
from fastnn.compiler.cpu.pointers import ABSENT, Matrix, address, aligned_zeros
from fastnn.cpu.kernels import elementwise, polynomials
from fastnn.cpu.kernels.inputs import lookups
from fastnn.cpu.kernels.norms import row_norm
from fastnn.cpu.runtime.walker import Part
from fastnn.export.folding import Folded
from fastnn.export.njit import kernels
from fastnn.plan import lowering, passes
from fastnn.plan import operations as op
from fastnn.plan.inputs.lookups import Gather
from fastnn.plan.network import RowNorm
from fastnn.plan.operations import Operation, Tensor
from fastnn.plan.parameters import padded

MAX_FRAME = 256 * 1024  # bytes; some systems give a thread only 512 KiB of stack
_DOUBLE = np.dtype(np.float64)
_SCRATCH = 2048  # bytes, for a row norm's terms
_FRAME = replay.Address(0, "frame")


class Row(NamedTuple):
    """A row in the frame, `offset` bytes in."""

    offset: int
    width: int
    dtype: np.dtype

    @property
    def matrix(self) -> Matrix:
        return Matrix(_FRAME + self.offset, 0)


class RowStage(NamedTuple):
    """Running `code` reads `source` and leaves its result in `target`, or else at `places`."""

    source: Row
    target: Row
    places: np.ndarray  # of each column that it stores, among the frame's numbers
    code: int  # the address of a `kernels.Code`


class RowProgram:
    """The `stages` of a plan for derivatives up to `order`, and the memory that they point to."""

    def __init__(self, model: Folded, order: int) -> None:
        self._model, self._order, network = model, order, model.network
        if order == 2:
            whole = lowering.hessian(network, model.statistics(), whole=True)
            plan = passes.fuse(whole, passes.Fusion(0))
        else:
            plan = (lowering.linearization if order else lowering.prediction)(network)
        self._plan, self._used = passes.release(plan), _SCRATCH
        self._stored = {store.x for store in plan.every(op.Store)}
        self._arrays: list[np.ndarray] = []
        self._table = 0  # the address of any table's one copy
        self._rows: dict[Tensor, Row] = {}
        self._moments: dict[Tensor, list[Row]] = {}  # a row norm's mean and variance, by its input
        self._spare: dict[int, list[int]] = defaultdict(list)
        stages = [self._lower(stage) for stage in plan.stages]
        self.frame_bytes = self._used + max(words.nbytes for *_, words, _ in stages)
        if self.frame_bytes > MAX_FRAME:
            raise ValueError(
                f"a call would need {self.frame_bytes // 1024} KiB of stack, and as_njit allows "
                f"{MAX_FRAME // 1024}; use the model's own methods for a network this large"
            )
        self.stages = [RowStage(x, y, at, self._code(*code)) for x, y, at, *code in stages]

    def __reduce__(self) -> tuple[Any, ...]:
        return RowProgram, (self._model, self._order)  # addresses mean nothing elsewhere

    def _lower(
        self, stage: passes.Stage
    ) -> tuple[Row, Row, np.ndarray, np.ndarray, list[replay.Place]]:
        self._words, self._places = bytearray(), list[replay.Place]()
        zeros = Part._make([0] * kernels.PART_WORDS)
        self._append(zeros._replace(parts=1, last=1, rows=1, scratch=_FRAME))
        for operation in stage:
            for tensor in operation.writes:
                dtype = _DOUBLE if tensor.double else self._model.dtype
                self._rows[tensor] = self._take(tensor.width, dtype)
            self._add(operation, *(self._rows[t] for t in operation.reads + operation.writes))
            for tensor in (t for t in self._plan.frees[operation] if t not in self._stored):
                for offset, width, dtype in self._rows[tensor], *self._moments.get(tensor, ()):
                    self._spare[padded(width) * dtype.itemsize].append(offset)
        ends = self._rows[stage[0].writes[0]], self._rows[stage[-1].reads[0]]
        stores = [each for each in stage if isinstance(each, op.Store)]
        return *ends, self._located(stores), np.frombuffer(self._words, np.int64), self._places

    def _located(self, stores: list[op.Store]) -> np.ndarray:
        places = np.zeros(sum(store.x.width for store in stores), np.int64)
        for store in stores:
            offset, width, dtype = self._rows[store.x]
            columns = np.arange(width)
            places[store.column + store.stride * columns] = offset // dtype.itemsize + columns
        return places

    def _add(self, operation: Operation, *rows: Row) -> None:
        """`rows` are those that it reads, and then those that it writes."""
        x, out = rows[0], rows[-1]
        match operation:
            case op.Load() | op.Store():
                pass  # the caller does these
            case op.Rescale():
                self._rescale(x, out, *operation.constants)
            case op.Constant():
                self._fill(out, operation.values)
            case op.Parameter(slot):
                self._fill(out, self._model.parameter(slot))
            case op.Derive() | op.Polynomial() | op.Polynomials():
                matrices = {t: self._rows[t].matrix for t in operation.reads + operation.writes}
                if isinstance(operation, op.Derive):
                    self._step(*elementwise.derive(operation, matrices), x.dtype)
                else:
                    members: Any = operation.parts
                    records = tuple(polynomials.records(members, matrices))
                    self._step(polynomials.evaluate, records, x.dtype)
            case Gather():
                self._gather(operation, x, rows[1].matrix if operation.direction else ABSENT, out)
            case op.Mix():
                self._product(x, out, operation.matrix, 0.0)
            case op.Product(affine=affine, transposed=transposed):
                weight, bias = self._model.linear(affine)
                weight, bias = (weight.T, 0.0) if transposed else (weight, bias)
                self._product(x, out, weight, bias)
            case op.Add() | op.Slope():
                operands, multiplies = (row.matrix for row in rows), isinstance(operation, op.Slope)
                record = elementwise.Combine._make([*operands, x.width, multiplies])
                self._step(elementwise.combine, record, x.dtype)
            case op.Activate(neuron=(_, activation, _, _), slope=slope) if activation:
                kernel = elementwise.activate(type(activation), "both" if slope else "value")
                values = elementwise.Activate(x.matrix, rows[1].matrix, x.width, slope=out.matrix)
                values = values._replace(parameter=activation.parameter, reach=activation.reach)
                self._step(kernel, values, x.dtype)
            case op.Normalize(norm=RowNorm() as norm) | op.NormGradient(norm=RowNorm() as norm):
                self._row_norm(operation.reads[0], norm, *rows)
            case op.Normalize(norm=norm):
                self._stored_norm(x, out, *self._model.stored_norm(norm)[:3])
            case op.NormGradient(norm=norm):
                matrix = self._model.stored_norm(norm).transposed().matrix
                self._stored_norm(rows[1], out, 0.0, matrix, 0.0)
            case _:
                raise TypeError(f"as_njit has no kernel for {operation}")

    def _product(self, x: Row, out: Row, matrix: np.ndarray, bias: Any, block: int = 1) -> None:
        (inputs, outputs), vector = matrix.shape, UNIT.size // x.dtype.itemsize
        panels = np.pad(matrix, [(0, 0), (0, -outputs % vector)]).reshape(inputs, -1, vector)
        record = kernels.RowProduct(
            x=x.matrix.data,
            out=out.matrix.data,
            panels=self._keep(panels.swapaxes(0, 1), x.dtype),
            bias=self._vector(bias, outputs, x.dtype),
            inputs=inputs,
            outputs=outputs,
            block=block,
            last_top=x.width - inputs,
        )
        self._step(kernels.product, record, x.dtype)

    def _gather(self, gather: Gather, x: Row, direction: Matrix, out: Row) -> None:
        table, words, block = gather.table, gather.table.words(passing=True), padded(1)
        self._table = self._table or self._keep(self._model.parameter(table.weight), x.dtype)
        groups, locate = self._keep(words, words.dtype), lookups.locate[x.dtype]
        layout = lookups.Layout(groups, len(words), table.axes, locate, block)
        scratch = self._take(lookups.scratch_bytes(block) // _DOUBLE.itemsize, _DOUBLE)
        ends = x.matrix, direction, out.matrix, scratch.matrix.data
        kernel = lookups.gather(*lookups.variant(table.axes, table.width))
        self._step(kernel, lookups.Gather(layout, self._table, *ends), x.dtype)
        self._spare[lookups.scratch_bytes(block)].append(scratch.offset)

    def _fill(self, out: Row, values: np.ndarray) -> None:
        source = Matrix(self._vector(values, out.width, out.dtype), 0)
        zeros = Matrix(self._vector(0.0, out.width, out.dtype), 0)
        record = elementwise.Combine(source, zeros, out.matrix, out.width, multiplies=False)
        self._step(elementwise.combine, record, out.dtype)

    def _rescale(self, x: Row, out: Row, *terms: Any) -> None:
        center, scale, shift = (self._vector(term, x.width, _DOUBLE) for term in terms)
        dtype = min(x.dtype, out.dtype)
        forms = x.width, x.dtype != dtype, out.dtype != dtype
        record = elementwise.Rescale(x.matrix, out.matrix, center, scale, shift, *forms)
        self._step(elementwise.rescale, record, dtype)

    def _stored_norm(self, x: Row, out: Row, center: Any, matrix: np.ndarray, shift: Any) -> None:
        """For blocks along the diagonal, a vector of columns reads only its own band of rows."""
        if matrix.ndim == 1:
            self._rescale(x, out, center, matrix, shift)
            return
        size, vector, columns = matrix.shape[1], UNIT.size // x.dtype.itemsize, np.arange(x.width)
        height = min(x.width, vector + 2 * size)
        tops = np.minimum(columns // vector * vector // size * size, x.width - height)
        rows, centered = tops + np.arange(height)[:, None], self._take(x.width, x.dtype)
        band = matrix[columns // size, rows % size, columns % size]
        self._rescale(x, centered, center, 1.0, 0.0)
        band = np.where(rows // size == columns // size, band, 0)
        self._product(centered, out, band, shift, size)
        self._spare[padded(x.width) * x.dtype.itemsize].append(centered.offset)

    def _row_norm(self, key: Tensor, norm: RowNorm, x: Row, *others: Row) -> None:
        if key not in self._moments:
            self._moments[key] = [self._take(norm.groups, _DOUBLE) for _ in range(2)]
        (*dy, out), channels = others, x.width // norm.length
        weight, bias = (
            0 if values is None else self._vector(values, channels, x.dtype)
            for values in self._model.row_norm(norm)
        )
        mean, var = (row.matrix.data for row in self._moments[key])
        shape = norm.groups, channels // norm.groups, norm.length, norm.centered, norm.eps
        given = x.matrix, out.matrix, weight, bias, mean, var
        record = row_norm.Segments(*given, *shape, norm.groups)
        record = record._replace(dy=dy[0].matrix if dy else ABSENT)
        self._step(row_norm.backward if dy else row_norm.forward, record, x.dtype)

    def _take(self, width: int, dtype: np.dtype) -> Row:
        size = padded(width) * dtype.itemsize
        if not self._spare[size]:
            self._spare[size].append(self._used)
            self._used += -(-size // CACHE_LINE) * CACHE_LINE
        return Row(self._spare[size].pop(), width, dtype)

    def _step(self, kernel: Kernel, record: Any, dtype: np.dtype) -> None:
        """`record` may be a plain tuple of several."""
        header = [kernel[dtype], kernels.STEP_HEADER + len(leaves(record))]
        self._words += np.array(header, np.int64).tobytes()
        for each in record if type(record) is tuple else [record]:
            self._append(each)

    def _append(self, record: Any) -> None:
        self._places += replay.places(leaves(record), len(self._words) // 8)
        self._words += encoder(type(record))(record)

    def _keep(self, values: np.ndarray, dtype: np.dtype) -> int:
        """The address of a lasting copy."""
        self._arrays.append(aligned_zeros(values.size, dtype))
        self._arrays[-1].reshape(values.shape)[...] = values
        return address(self._arrays[-1])

    def _vector(self, values: Any, width: int, dtype: np.dtype) -> int:
        return self._keep(np.pad(np.broadcast_to(values, width), (0, -width % padded(1))), dtype)

    def _code(self, words: Any, places: Any) -> int:
        relative = np.zeros_like(words)
        relative[[place.position for place in places]] = -1
        tables = (self._keep(table, words.dtype) for table in (words, relative))
        return self._keep(np.array([*tables, len(words), self._used]), words.dtype)
