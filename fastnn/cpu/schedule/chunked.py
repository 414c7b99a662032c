"""Lowers a training step to chunks of rows that stay in the cache.

It serves large batches, narrow layers, each `Sum`, and losses on derivatives, which hold many
values for each row.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn.compiler.cpu.pointers import ABSENT, DoubleMatrix, Matrix, address, aligned_zeros
from fastnn.compiler.cpu.processor import FLUSH_SUBNORMALS
from fastnn.cpu.kernels import chunks
from fastnn.cpu.kernels.gemm.dense import MC
from fastnn.cpu.kernels.norms import batch_norm
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import Workspace
from fastnn.cpu.schedule import narrow
from fastnn.cpu.schedule.general import Schedule
from fastnn.cpu.schedule.learning import Learner
from fastnn.plan import operations as op
from fastnn.plan import passes
from fastnn.plan.backend import Buffers, Feed, Feeds
from fastnn.plan.parameters import ALIGNMENT, padded
from fastnn.plan.passes import Plan, Sum

_CACHED_BYTES = 384 << 10  # of a chunk's activations, beside the weights in the L2 cache
_MOST_BYTES = 32 << 20  # of them, if the fewest rows do not fit there
_LEAST_ROWS = 8 * MC  # with fewer, each chunk's passes over the weights would show
_LEAST_CHUNKS = 3  # for each part
_TERM = np.dtype([("offset", np.int64), ("weight", np.float64)])


def takes_derivatives(plan: Plan) -> bool:
    """Whether it has several tensors for each layer's output, and so adds to gradients."""
    adds = any(each.adds for each in plan.every(op.WeightGradient))
    return adds or bool(plan.every(op.Derive))


def chunk_rows(plan: Plan, itemsize: int) -> int:
    """The rows in a chunk of a released plan."""
    if takes_derivatives(plan):
        row = passes.peak_width(plan) * itemsize
        return max(1, min(max(MC, _CACHED_BYTES // row // MC * MC), _MOST_BYTES // row))
    outputs = [product.out.width for product in plan.every(op.Product) if not product.transposed]
    row = padded(plan.network.inputs) + 2 * sum(map(padded, outputs or [plan.network.outputs]))
    return max(_LEAST_ROWS, _CACHED_BYTES // (row * itemsize) // MC * MC)


def as_sum(plan: Plan, itemsize: int, rows: int, parts: int) -> Sum | None:
    """A training step as a sum of one term, if it is to go in chunks."""
    if not (any(map(op.scores, plan.operations)) and plan.every(op.Update)):
        return None
    measures = any(norm.measures for norm in plan.every(op.Normalize))
    is_large = rows >= _LEAST_CHUNKS * chunk_rows(plan, itemsize) * parts
    is_narrow = narrow.suits(plan, itemsize, -(-rows // parts))
    if not (takes_derivatives(plan) or is_narrow) and (measures or plan.ranks or not is_large):
        return None
    ending = tuple(plan.every(op.AllReduce | op.Update))
    learning = replace(plan, stages=(plan.stages[0][: -len(ending)],), ranks=None)
    return Sum((learning,), (rows,), replace(plan, stages=(ending,)))


class Pieces:
    """A schedule for each part, which takes up to `rows` rows through a plan a chunk at a time."""

    def __init__(
        self, plan: Plan, buffers: list[Buffers], rows: int, learner: Learner | None = None
    ) -> None:
        itemsize, rows = buffers[0].parameters.itemsize, -(-rows // len(buffers))
        kind: Any = functools.partial(Schedule, learner=learner)
        self._unit, chunk = 1, chunk_rows(plan, itemsize)
        if narrow.suits(plan, itemsize, rows):
            plan, self._unit = narrow.arranged(plan), narrow.tile_rows(itemsize)
            kind, chunk = narrow.NarrowSchedule, narrow.chunk_rows(plan, itemsize)
        self._rows = min(chunk, rows + -rows % self._unit)
        self._schedules = [kind(plan, each, self._rows, 1) for each in buffers]
        self._ports = [each.stages[0].ports for each in self._schedules]

    def connect(self, feed: Feed) -> None:
        for ports in self._ports:
            ports.connect(feed)

    def places(self, *names: str) -> bytes:
        return b"".join(ports.places(*names) for ports in self._ports)

    def record(self, space: Workspace, term: np.ndarray) -> chunks.Chunks:
        """With no gradients yet."""
        codes = np.array([address(each.stages[0].routine.code) for each in self._schedules])
        code = space.constant(codes, np.dtype(np.int64))
        return chunks.Chunks(
            code, ABSENT, DoubleMatrix(0, 0), 0, self._rows, self._unit, address(term)
        )


class ChunkedSweep:
    """As a `Schedule`, for inference. Each part goes through its share of the rows in chunks."""

    prologue = None

    def __init__(self, plan: Plan, buffers: Buffers, rows: int, parts: int) -> None:
        self._pieces, self._term = Pieces(plan, [buffers] * parts, rows), np.zeros(1, _TERM)
        routine = Routine(Workspace(buffers.parameters.dtype, parts), FLUSH_SUBNORMALS)
        routine.add(chunks.for_chunks, self._pieces.record(routine.space, self._term))
        self.stages = [(routine.finish(), self._pieces)]


class ChunkedSchedule:
    """A routine for a `Sum` of released plans, in `parts` parts."""

    def __init__(self, plans: Sum, buffers: Buffers, parts: int) -> None:
        network, dtype, ranks = plans.ending.network, buffers.parameters.dtype, plans.ending.ranks
        space, size = Workspace(dtype, parts), network.dense_size
        self._gradients = aligned_zeros(parts * size, dtype).reshape(parts, size)
        self._terms = np.zeros(len(plans.terms), _TERM)
        self._layout: tuple[object, ...] = ()
        private = [replace(buffers, gradients=own) for own in self._gradients]
        (sums,), routine = space.doubles_per_part(size, 1), Routine(space, FLUSH_SUBNORMALS)
        self._pieces, self._learner = [], Learner(space, buffers, network)
        for i, (plan, rows) in enumerate(zip(plans.terms, plans.rows)):
            self._learner.expect(plan, rows, address(self._terms[i:]))
            self._pieces.append(pieces := Pieces(plan, private, rows, self._learner))
            own = Matrix(address(self._gradients), size)
            record = pieces.record(space, self._terms[i:])
            routine.add(chunks.for_chunks, record._replace(gradients=own, sums=sums, size=size))
        routine.barrier()
        gradients: Any = buffers.gradients
        totals = batch_norm.Total(sums, address(gradients), ALIGNMENT)
        routine.add(batch_norm.sum_parts, totals, size // ALIGNMENT)
        if ranks or not plans.ending.every(op.Update):
            self._learner.write_gradient(routine)
        if ranks:
            routine.pause(lambda rows: ranks.add_gradients(network, gradients))
        for update in plans.ending.every(op.Update):
            routine.barrier()
            self._learner.update(routine, update, {})
        self._routine = routine.finish()

    def run(self, feeds: Feeds, batches: np.ndarray) -> np.ndarray:
        """As `SumProgram.run`."""
        for feed, pieces in zip(feeds.feeds, self._pieces):
            pieces.connect(feed)
        steps = 1 if self._routine.pauses else batches.shape[1]
        if self._layout != (steps, feeds.weights):
            self._terms[:] = [(i * steps, weight) for i, weight in enumerate(feeds.weights)]
            self._layout = steps, feeds.weights
        return self._routine.run(batches)
