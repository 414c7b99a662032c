"""`BatchWhitening`: each direction sums over the batch, solves each group, and mixes columns."""

import numpy as np

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.kernels.norms.whitening import groups, passes
from fastnn.cuda.kernels.norms.whitening.groups import Slopes, Tracked, Work
from fastnn.cuda.kernels.norms.whitening.passes import RUN, THREADS, Shape, Term
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.cuda.schedule import exchanges
from fastnn.cuda.schedule.pointwise import StepContext
from fastnn.formulas import whitening
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Neuron, Whitening
from fastnn.plan.operations import Normalize
from fastnn.plan.parameters import padded

_LEAST_CHUNK = 16  # rows
_MOST_CHUNKS = 128  # one block adds up all of a group's
_BLOCKS_PER_PROCESSOR = 16


class Whitener:
    """On plain matrices of up to `rows` rows. With other ranks, it waits for the device."""

    def __init__(
        self, card: Card, buffers: Buffers, operation: Normalize, neuron: Neuron | None, rows: int
    ) -> None:
        norm, width = operation.norm, operation.x.width
        assert isinstance(norm, Whitening)
        self._device, self._buffers, self._norm = card.device, buffers, norm
        self._real = buffers.parameters.dtype.type
        self.measures, self._momentum = operation.measures, operation.momentum
        self._shape = Shape(rows, width, norm.size, padded(width))
        self._groups = -(-width // norm.size)
        self._cross_blocks = -(-padded(width) * -(-norm.size // RUN) // THREADS)
        self._arrays: list[DeviceArray] = []

        def keep(array: DeviceArray) -> int:
            self._arrays.append(array)
            return array.address

        def room(*shape: int) -> int:
            return keep(card.empty(shape, np.dtype(np.float64)))

        pitch, squares = padded(width), whitening.matrices(norm.iterations) * norm.size**2
        self._work = Work(
            sums=room(max(self._chunks(rows), 1), norm.size + 1, pitch),
            chunks=0,
            squares=room(self._groups, squares),
            group_bytes=8 * squares,
            traces=room(self._groups),
            mean=room(pitch),
            projection=room(norm.size, pitch),
            table=0,
            products=0,
        )
        self._dy_center = room(pitch)
        self._sheet, self._dy_sheet = room(norm.size, pitch), room(norm.size, pitch)
        self._forward_work = self._backward_work = self._work
        if self.measures:
            tables = whitening.forward_table, whitening.backward_table
            self._forward_work, self._backward_work = (
                self._work._replace(
                    table=keep(card.from_host(table.view(np.int64))), products=len(table)
                )
                for table in (make(norm.iterations) for make in tables)
            )

    def forward(self, z: Operand, y: Operand, step: StepContext) -> None:
        norm, buffers, work = self._norm, self._buffers, self._forward_work
        shape = summed = self._shape._replace(rows=z.rows)
        shift = z.stored.address
        if self.measures:
            work = work._replace(chunks=self._cross(shape, z, 0, z))
        if step.ranks and self.measures:
            exchanges.merge(self._device, step.ranks, shape, work, z)
            summed, work, shift = shape._replace(rows=1), work._replace(chunks=1), 0
        mean = address_of(buffers.statistics, norm.mean)
        projection = address_of(buffers.statistics, norm.projection)
        weight = address_of(buffers.parameters, norm.weight)
        stored = Tracked(mean, projection, self._momentum)
        arguments = summed, work, stored, shift, norm.eps, weight, self._sheet
        self._device.launch(groups.forward_kernel(self._real), self._groups, *arguments)
        terms = [Term(z.stored, work.mean, self._sheet)]
        self._mix(shape, terms, address_of(buffers.parameters, norm.bias), y)

    def backward(
        self, dy: Operand, z: Operand, dz: Operand, step: StepContext, learns: bool
    ) -> None:
        norm, buffers, work = self._norm, self._buffers, self._backward_work
        shape, gradients = self._shape._replace(rows=z.rows), buffers.gradients if learns else None
        dweight, dbias = address_of(gradients, norm.weight), address_of(gradients, norm.bias)
        if self.measures or dweight:
            work = work._replace(chunks=self._cross(shape, z, work.mean, dy))
        summed = shape
        if step.ranks and self.measures:
            exchanges.add(self._device, step.ranks, shape, work)
            summed, work = shape._replace(rows=step.all_rows), work._replace(chunks=1)
        slopes = Slopes(dweight, dbias, self._dy_center, self._dy_sheet, self._sheet)
        weight = address_of(buffers.parameters, norm.weight)
        kernel = groups.backward_kernel(self._real)
        self._device.launch(kernel, self._groups, summed, work, weight, slopes)
        if dz.stored.address:
            terms = [Term(dy.stored, self._dy_center, self._dy_sheet)]
            terms += [Term(z.stored, work.mean, self._sheet)] if self.measures else []
            self._mix(shape, terms, 0, dz)

    def _chunks(self, rows: int) -> int:
        enough = -(-_BLOCKS_PER_PROCESSOR * self._device.processors // self._cross_blocks)
        return min(-(-rows // _LEAST_CHUNK), enough, _MOST_CHUNKS)

    def _cross(self, shape: Shape, x: Operand, center: int, dy: Operand) -> int:
        """Queues `passes.cross_kernel`, and returns the number of its chunks."""
        chunks, arguments = self._chunks(shape.rows), (x.stored, center, dy.stored, self._work.sums)
        kernel = passes.cross_kernel(self._real)
        self._device.launch(kernel, (self._cross_blocks, chunks), shape, *arguments)
        return chunks

    def _mix(self, shape: Shape, terms: list[Term], bias: int, out: Operand) -> None:
        blocks = -(-shape.pitch * -(-shape.rows // RUN) // THREADS)
        arguments = shape, (terms[0], terms[-1]), len(terms), bias, out.stored
        self._device.launch(passes.mix_kernel(self._real), blocks, *arguments)
