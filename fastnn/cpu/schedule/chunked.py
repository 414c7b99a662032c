"""Lowers a training step on a large batch to chunks of rows that stay in the cache."""

from dataclasses import replace

import numpy as np

from fastnn.compiler.cpu.pointers import Matrix, address, aligned_zeros
from fastnn.compiler.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.kernels import chunks
from fastnn.cpu.kernels.gemm.dense import MC
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import Workspace
from fastnn.cpu.schedule.general import Compiled, Schedule
from fastnn.cpu.schedule.update import add_update
from fastnn.plan.backend import Buffers
from fastnn.plan.operations import Normalize, Product, Score, Update
from fastnn.plan.parameters import ALIGNMENT, padded
from fastnn.plan.passes import Plan

_CACHED_BYTES = 384 << 10  # of a chunk's activations, beside the weights in the L2 cache
_LEAST_ROWS = 8 * MC  # with fewer, each chunk's passes over the weights would show
_LEAST_CHUNKS = 3  # for each part


def chunk_rows(plan: Plan, itemsize: int, rows: int, parts: int) -> int | None:
    """The rows in a chunk, if the plan's rows are independent and there are enough of them."""
    measures = any(norm.measures for norm in plan.every(Normalize))
    outputs = [product.out.width for product in plan.every(Product) if not product.transposed]
    if measures or plan.ranks or not (plan.every(Score) and plan.every(Update)):
        return None
    row = padded(plan.network.inputs) + 2 * sum(map(padded, outputs or [plan.network.outputs]))
    chunk = max(_LEAST_ROWS, _CACHED_BYTES // (row * itemsize) // MC * MC)
    return chunk if rows >= _LEAST_CHUNKS * chunk * parts else None


class ChunkedSchedule:
    """As a `Schedule`, for a plan that has `chunk_rows`."""

    prologue = None

    def __init__(self, plan: Plan, buffers: Buffers, chunk: int, parts: int) -> None:
        network, dtype, (*learning, update) = plan.network, buffers.parameters.dtype, plan.stages[0]
        assert isinstance(update, Update)
        space, size = Workspace(dtype, parts), network.size
        self._gradients = aligned_zeros(parts * size, dtype).reshape(parts, size)
        without_update = replace(plan, stages=(tuple(learning),))
        private = [replace(buffers, gradients=own) for own in self._gradients]
        self._schedules = [Schedule(without_update, each, chunk, 1) for each in private]
        inner = [schedule.stages[0] for schedule in self._schedules]
        codes = np.array([address(each.routine.code) for each in inner], np.int64)
        (sums,), routine = space.doubles_per_part(size, 1), Routine(space, FLUSH_SUBNORMALS)
        gradients = Matrix(address(self._gradients), size)
        record = chunks.Chunks(space.constant(codes, codes.dtype), gradients, sums, size, chunk)
        routine.add(chunks.for_chunks, record)
        routine.barrier()
        totals = batch_norm.Total(sums, address(buffers.gradients), ALIGNMENT)
        routine.add(batch_norm.sum_parts, totals, size // ALIGNMENT)
        routine.barrier()
        add_update(routine, update, buffers, {})
        self.stages = [Compiled(routine.finish(), [port for each in inner for port in each.ports])]
