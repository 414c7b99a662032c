"""Each warp's jobs: loading its squares of the weights, and summing and using their gradients."""

from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, int32, unroll
from fastnn.cuda.fused import learning, tiles
from fastnn.cuda.fused.learning import NO_STATE
from fastnn.cuda.fused.narrow.layout import BiasJob, Layout, Square
from fastnn.cuda.fused.staging import StagedStep
from fastnn.cuda.fused.tiles import NO_PATCH, NO_QUAD, PATCH, SIDE, ZERO, Matrix, Patch, get, put
from fastnn.cuda.kernels import table
from fastnn.cuda.kernels.learning import Flat, Learner, Quad
from fastnn.cuda.kernels.within_block import ALL_LANES

_load_field = ptx.loader(np.int32, hint="nc")


class Jobs(NamedTuple):
    """A warp's job for each turn."""

    weights: tuple[Square, ...]
    biases: tuple[BiasJob, ...]


class Sums(NamedTuple):
    """A lane's local arrays: a patch for each tile of its jobs, and two sums for each bias job."""

    weights: np.ndarray
    biases: np.ndarray


def sum_counts(layout: Layout) -> tuple[int, int]:
    """The lengths of the arrays in `Sums`."""
    return PATCH * len(layout.jobs()) * layout.span**2, 2 * len(layout.bias_jobs())


def job_reader(layout: Layout) -> DeviceFunction:
    """The device function from the addresses of the layout's two tables to this warp's `Jobs`."""

    def reader(kind: Any, turns: int, warps: int, fields: int) -> DeviceFunction:
        values = tabulated(fields, lambda i, address: _load_field(address + 4 * i))

        def read(turn: int, address: int) -> Any:
            return kind(*values(address + 4 * fields * (turn * warps + (cuda.threadIdx.x >> 5))))

        return tabulated(turns, read)

    weights = reader(Square, *layout.jobs().shape)
    biases = reader(BiasJob, *layout.bias_jobs().shape)
    return device_function(lambda tables: Jobs(weights(tables[0]), biases(tables[1])))


@device_function
def _offset(job: Square, i: int, j: int, r: int) -> int:
    """Where row `r` of the lane's patch of tile `i, j` lies in the flat buffers, or -1."""
    row, column = tiles.corner()
    row += SIDE * i + r
    inside = (row < job.rows) & (SIDE * j < job.columns)
    return int32(job.offset + row * job.pitch + SIDE * j + column if inside else -1)


@device_function
def _bias_offset(job: BiasJob) -> int:
    """Likewise for the biases, which are like the first row of a tile."""
    row, column = tiles.corner()
    return int32(job.offset + column if (job.dz != 0) & (row == 0) else -1)


@device_function
def _bias_gradient(biases: np.ndarray, turn: int) -> Quad:
    """Finishes the sums over rows, and lays them out as a row of a patch."""
    even, odd = tiles.lane_sum(biases[2 * turn], 4), tiles.lane_sum(biases[2 * turn + 1], 4)
    source = 2 * tiles.corner()[1]
    return (
        cuda.shfl_sync(ALL_LANES, even, source),
        cuda.shfl_sync(ALL_LANES, odd, source),
        cuda.shfl_sync(ALL_LANES, even, source + 4),
        cuda.shfl_sync(ALL_LANES, odd, source + 4),
    )


def _placer(layout: Layout) -> DeviceFunction:
    """`place(job, i, j, patch)` stores a tile of weights in shared memory, if there is one."""
    form = tiles.FORMATS[layout.precision]
    size, pack, store = form.size, form.pack, form.store

    @device_function
    def place(job: Square, i: int, j: int, patch: Patch) -> None:
        if (SIDE * i < job.rows) & (SIDE * j < job.columns):
            store(tiles.origin() + job.weights + size * (i * (job.pitch >> 4) + j), pack(patch))

    return place


@device_function
def _place_bias(job: BiasJob, quad: Quad) -> None:
    tiles.store_shared_quad(tiles.origin() + job.bias + 4 * tiles.corner()[1], quad)


def loading(layout: Layout) -> DeviceFunction:
    """`load(jobs, parameters)` brings the warp's weights and biases into shared memory."""
    turns, bias_turns, span = len(layout.jobs()), len(layout.bias_jobs()), layout.span
    place, values = _placer(layout), PATCH * span * span

    def fetch_bias(turn: int, arguments: Any) -> Quad:
        jobs, parameters = arguments
        offset = _bias_offset(jobs[turn])
        return learning.load_quad(parameters + 4 * offset) if offset >= 0 else NO_QUAD

    fetch_biases = tabulated(bias_turns, fetch_bias)

    @device_function
    def load(jobs: Jobs, parameters: int) -> None:
        patches = cuda.local.array(values, np.float32)
        biases = fetch_biases((jobs.biases, parameters))
        for turn in unroll(turns):
            job = jobs.weights[turn]
            view = tiles.view(
                Matrix(parameters + 4 * job.offset, job.pitch, job.rows, job.columns), 0, 0
            )
            for n in unroll(span * span):
                put(patches, n, tiles.fetch(view, n // span, n % span))
            for n in unroll(span * span):
                place(job, n // span, n % span, get(patches, n))
        for turn in unroll(bias_turns):
            if _bias_offset(jobs.biases[turn]) >= 0:
                _place_bias(jobs.biases[turn], biases[turn])

    return load


def summing(layout: Layout) -> DeviceFunction:
    """`accumulate(sums, jobs)` adds the slab's `x.T @ dz` and column sums of `dz`."""
    form, span = tiles.FORMATS[layout.precision], layout.span
    turns, bias_turns = len(layout.jobs()), len(layout.bias_jobs())
    size, unpack, multiply = form.size, form.unpack, form.multiply
    load_x, load_dz = form.loader(True, False), form.loader(True, True)
    depth, pitch = layout.bands * layout.height, form.size * layout.columns

    @device_function
    def add_square(sums: np.ndarray, first: int, job: Square) -> None:
        x, dz = tiles.origin() + size * job.x, tiles.origin() + size * job.dz
        for k in unroll(depth):
            upper = load_x(x + k * pitch)
            lower = load_x(x + k * pitch + size) if span > 1 else upper
            for j in unroll(span):
                gradient = load_dz(dz + k * pitch + j * size)
                for i in unroll(span):
                    n = first + i * span + j
                    put(sums, n, multiply(lower if i else upper, gradient, get(sums, n)))

    @device_function
    def accumulate(sums: Sums, jobs: Jobs) -> None:
        for turn in unroll(turns):
            if jobs.weights[turn].rows:
                add_square(sums.weights, turn * span * span, jobs.weights[turn])
        for turn in unroll(bias_turns):
            column = jobs.biases[turn].dz
            if column:
                for k in unroll(depth):
                    p = unpack(load_dz(tiles.origin() + size * column + k * pitch))
                    sums.biases[2 * turn] += (p[0] + p[1]) + (p[2] + p[3])
                    sums.biases[2 * turn + 1] += (p[4] + p[5]) + (p[6] + p[7])

    return accumulate


def clearing(layout: Layout) -> DeviceFunction:
    weights, biases = sum_counts(layout)

    @device_function
    def clear(sums: Sums) -> None:
        for n in unroll(weights // PATCH):
            put(sums.weights, n, NO_PATCH)
        for n in unroll(biases):
            sums.biases[n] = ZERO

    return clear


def storing(layout: Layout) -> DeviceFunction:
    """`store(sums, jobs, gradients)` writes the sums to a buffer laid out like the parameters."""
    turns, bias_turns, span = len(layout.jobs()), len(layout.bias_jobs()), layout.span

    @device_function
    def store(sums: Sums, jobs: Jobs, gradients: int) -> None:
        for n in unroll(turns * span * span):
            job, patch = jobs.weights[n // (span * span)], get(sums.weights, n)
            for r in unroll(2):
                offset = _offset(job, n // span % span, n % span, r)
                if offset >= 0:
                    learning.store_quad(gradients + 4 * offset, patch[4:] if r else patch[:4])
        for turn in unroll(bias_turns):
            quad, offset = _bias_gradient(sums.biases, turn), _bias_offset(jobs.biases[turn])
            if offset >= 0:
                learning.store_quad(gradients + 4 * offset, quad)

    return store


def updating(layout: Layout, learner: Learner) -> DeviceFunction:
    """`update(sums, jobs, flat, step)` sums the gradients, and applies them on and off the chip.

    Each job is a single tile.
    """
    turns, bias_turns = len(layout.jobs()), len(layout.bias_jobs())
    accumulate, place, (fetch, apply) = summing(layout), _placer(layout), learner

    def fetch_row(n: int, arguments: Any) -> Any:
        jobs, flat = arguments
        if n < 2 * turns:
            offset = _offset(jobs.weights[n // 2], 0, 0, n % 2)
        else:
            offset = _bias_offset(jobs.biases[n - 2 * turns])
        return offset, (fetch(flat, offset) if offset >= 0 else NO_STATE)

    fetch_rows = tabulated(2 * turns + bias_turns, fetch_row)

    @device_function
    def update(sums: Sums, jobs: Jobs, flat: Flat, step: StagedStep) -> None:
        rows, coefficients = fetch_rows((jobs, flat)), table.coefficients_of(step.batch, ZERO)
        accumulate(sums, jobs)
        for turn in unroll(turns):
            patch, upper, lower = get(sums.weights, turn), NO_QUAD, NO_QUAD
            offset, state = rows[2 * turn]
            if offset >= 0:
                upper = apply(flat, offset, state, patch[:4], True, coefficients, step.result)
            offset, state = rows[2 * turn + 1]
            if offset >= 0:
                lower = apply(flat, offset, state, patch[4:], True, coefficients, step.result)
            place(jobs.weights[turn], 0, 0, upper + lower)
        for turn in unroll(bias_turns):
            quad, (offset, state) = _bias_gradient(sums.biases, turn), rows[2 * turns + turn]
            if offset >= 0:
                quad = apply(flat, offset, state, quad, False, coefficients, step.result)
                _place_bias(jobs.biases[turn], quad)

    return update
