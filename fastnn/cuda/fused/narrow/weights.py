"""Each warp's jobs: loading its squares of the weights, and summing and using their gradients."""

from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import ptx, table
from fastnn.cuda.fused import learning, tiles
from fastnn.cuda.fused.learning import NO_STATE, Flat, Learner
from fastnn.cuda.fused.narrow.layout import Job, Layout
from fastnn.cuda.fused.staging import Step
from fastnn.cuda.fused.tiles import NO_PATCH, NO_QUAD, PATCH, SIDE, ZERO, Matrix, get, put
from fastnn.cuda.toolchain import (
    DeviceFunction,
    cuda,
    device_function,
    shared_memory,
    tabulated,
    unroll,
)

_FIELDS = len(Job._fields)
_load_field = ptx.loader(np.int32, hint="nc")
_fields = tabulated(_FIELDS, lambda i, address: _load_field(address + 4 * i))


class Sums(NamedTuple):
    """A lane's local arrays: a patch for each tile of its jobs, and two sums for each bias tile."""

    weights: np.ndarray
    biases: np.ndarray


def job_reader(layout: Layout) -> DeviceFunction:
    """The device function from the address of the job table to this warp's jobs."""
    warps = layout.warps

    def read(turn: int, address: int) -> Job:
        return Job(*_fields(address + 4 * _FIELDS * (turn * warps + (cuda.threadIdx.x >> 5))))

    return tabulated(layout.turns, read)


@device_function
def _has_bias(job: Job, j: int) -> bool:
    """Whether this lane looks after four biases of the job's column `j` of tiles."""
    return (job.bias_offset >= 0) & (SIDE * j < job.columns) & (tiles.corner()[0] == 0)


@device_function
def _offset(job: Job, i: int, j: int, r: int) -> int:
    """Where row `r` of the lane's patch of tile `i, j` lies in the flat buffers, or -1."""
    row, column = tiles.corner()
    row += SIDE * i + r
    inside = (row < job.rows) & (SIDE * j < job.columns)
    return job.offset + row * job.pitch + SIDE * j + column if inside else -1


@device_function
def _bias_gradient(biases: np.ndarray, index: int) -> Any:
    """Finishes the sums over rows, and lays them out as a row of a patch."""
    even, odd = tiles.lane_sum(biases[2 * index], 4), tiles.lane_sum(biases[2 * index + 1], 4)
    source = 2 * tiles.corner()[1]
    return (
        cuda.shfl_sync(0xFFFFFFFF, even, source),
        cuda.shfl_sync(0xFFFFFFFF, odd, source),
        cuda.shfl_sync(0xFFFFFFFF, even, source + 4),
        cuda.shfl_sync(0xFFFFFFFF, odd, source + 4),
    )


def _placer(layout: Layout) -> DeviceFunction:
    """`place(job, i, j, patch)` stores a tile of weights in shared memory, if there is one."""
    form = tiles.FORMATS[layout.precision]
    size, pack, store = form.size, form.pack, form.store

    @device_function
    def place(job: Job, i: int, j: int, patch: Any) -> None:
        if (SIDE * i < job.rows) & (SIDE * j < job.columns):
            store(shared_memory() + job.weights + size * (i * (job.pitch >> 4) + j), pack(patch))

    return place


@device_function
def _place_bias(job: Job, j: int, quad: Any) -> None:
    tiles.store_shared_quad(shared_memory() + job.bias + 4 * (SIDE * j + tiles.corner()[1]), quad)


def loading(layout: Layout) -> DeviceFunction:
    """`load(jobs, parameters)` brings the warp's weights and biases into shared memory."""
    turns, span, place = layout.turns, layout.span, _placer(layout)
    values = PATCH * span * span

    @device_function
    def load(jobs: Any, parameters: int) -> None:
        patches = cuda.local.array(values, np.float32)
        for turn in unroll(turns):
            job = jobs[turn]
            matrix = Matrix(parameters + 4 * job.offset, job.pitch, job.rows, job.columns)
            for n in unroll(span * span):
                put(patches, n, tiles.fetch(matrix, n // span * SIDE, n % span * SIDE))
            # As the first row of a tile, the biases fall to the lanes that look after them.
            exists = job.bias_offset >= 0
            bias = Matrix(parameters + 4 * job.bias_offset, 0, int(exists), job.columns)
            left, right = tiles.fetch(bias, 0, 0)[:4], NO_QUAD
            if span > 1:
                right = tiles.fetch(bias, 0, SIDE)[:4]
            for n in unroll(span * span):
                place(job, n // span, n % span, get(patches, n))
            for j in unroll(span):
                if _has_bias(job, j):
                    _place_bias(job, j, right if j else left)

    return load


def summing(layout: Layout) -> DeviceFunction:
    """`accumulate(sums, jobs)` adds the slab's `x.T @ dz` and column sums of `dz`."""
    form, turns, span = tiles.FORMATS[layout.precision], layout.turns, layout.span
    size, load, unpack, multiply = form.size, form.load_transposed, form.unpack, form.multiply
    depth, pitch = layout.bands * layout.height, form.size * layout.columns

    @device_function
    def accumulate(sums: Sums, jobs: Any) -> None:
        for turn in unroll(turns):
            job = jobs[turn]
            if job.rows == 0:
                continue
            x, dz = shared_memory() + size * job.x, shared_memory() + size * job.dz
            for k in unroll(depth):
                upper = load(x + k * pitch)
                lower = load(x + k * pitch + size) if span > 1 else upper
                for j in unroll(span):
                    gradient = load(dz + k * pitch + j * size)
                    for i in unroll(span):
                        n = (turn * span + i) * span + j
                        patch = multiply(lower if i else upper, gradient, get(sums.weights, n))
                        put(sums.weights, n, patch)
                    p, n = unpack(gradient), 2 * (turn * span + j)
                    sums.biases[n] += (p[0] + p[1]) + (p[2] + p[3])
                    sums.biases[n + 1] += (p[4] + p[5]) + (p[6] + p[7])

    return accumulate


def clearing(layout: Layout) -> DeviceFunction:
    patches, biases = layout.turns * layout.span**2, 2 * layout.turns * layout.span

    @device_function
    def clear(sums: Sums) -> None:
        for n in unroll(patches):
            put(sums.weights, n, NO_PATCH)
        for n in unroll(biases):
            sums.biases[n] = ZERO

    return clear


def storing(layout: Layout) -> DeviceFunction:
    """`store(sums, jobs, gradients)` writes the sums to a buffer laid out like the parameters."""
    turns, span = layout.turns, layout.span

    @device_function
    def store(sums: Sums, jobs: Any, gradients: int) -> None:
        for turn in unroll(turns):
            job = jobs[turn]
            for n in unroll(span * span):
                patch = get(sums.weights, turn * span * span + n)
                for r in unroll(2):
                    offset = _offset(job, n // span, n % span, r)
                    if offset >= 0:
                        learning.store_quad(gradients + 4 * offset, patch[4:] if r else patch[:4])
            for j in unroll(span):
                quad = _bias_gradient(sums.biases, turn * span + j)
                if _has_bias(job, j):
                    offset = job.bias_offset + SIDE * j + tiles.corner()[1]
                    learning.store_quad(gradients + 4 * offset, quad)

    return store


def updating(layout: Layout, learner: Learner) -> DeviceFunction:
    """`update(sums, jobs, flat, step)` sums the gradients, and applies them on and off the chip."""
    turns, span, place, (fetch, apply) = layout.turns, layout.span, _placer(layout), learner
    accumulate, squares = summing(layout), layout.span**2

    def fetch_row(n: int, arguments: Any) -> Any:
        jobs, flat = arguments
        offset = _offset(jobs[n // (2 * squares)], n // (2 * span) % span, n // 2 % span, n % 2)
        return offset, (fetch(flat, offset) if offset >= 0 else NO_STATE)

    def fetch_bias(n: int, arguments: Any) -> Any:
        jobs, flat = arguments
        job, j = jobs[n // span], n % span
        offset = job.bias_offset + SIDE * j + tiles.corner()[1] if _has_bias(job, j) else -1
        return offset, (fetch(flat, offset) if offset >= 0 else NO_STATE)

    fetch_rows = tabulated(2 * turns * squares, fetch_row)
    fetch_biases = tabulated(turns * span, fetch_bias)

    @device_function
    def update(sums: Sums, jobs: Any, flat: Flat, step: Step) -> None:
        rows, biases = fetch_rows((jobs, flat)), fetch_biases((jobs, flat))
        coefficients = table.coefficients_of(step.batch, ZERO)
        accumulate(sums, jobs)
        for n in unroll(turns * squares):
            patch, upper, lower = get(sums.weights, n), NO_QUAD, NO_QUAD
            offset, state = rows[2 * n]
            if offset >= 0:
                upper = apply(flat, offset, state, patch[:4], True, coefficients, step.result)
            offset, state = rows[2 * n + 1]
            if offset >= 0:
                lower = apply(flat, offset, state, patch[4:], True, coefficients, step.result)
            place(jobs[n // squares], n // span % span, n % span, upper + lower)
        for n in unroll(turns * span):
            quad, (offset, state) = _bias_gradient(sums.biases, n), biases[n]
            if offset >= 0:
                quad = apply(flat, offset, state, quad, False, coefficients, step.result)
                _place_bias(jobs[n // span], n % span, quad)

    return update
