"""The kernels that train a narrow network."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, device_function, kernel, tabulated
from fastnn.compiler.cuda.toolchain import cuda, int32, pointer, shared_pointer, uint32, unroll
from fastnn.cuda.fused import learning, scoring, tiles
from fastnn.cuda.fused.learning import NO_STATE
from fastnn.cuda.fused.narrow import passes, weights
from fastnn.cuda.fused.narrow.layout import Layout
from fastnn.cuda.fused.narrow.passes import Band
from fastnn.cuda.fused.narrow.weights import Sums
from fastnn.cuda.fused.staging import Staged, step_of
from fastnn.cuda.fused.tiles import NO_QUAD, SIDE, ZERO
from fastnn.cuda.kernels import table
from fastnn.cuda.kernels.learning import Flat
from fastnn.plan.lowering import Objective
from fastnn.plan.operations import UpdateKind


@functools.cache
def train_kernel(layout: Layout, objective: Objective, update: UpdateKind | None) -> Kernel:
    """Takes slabs of rows forward and back. With `update`, one block runs a window of whole steps.

    Without it, the grid runs one step, and each block writes its part of the gradients.
    """
    layers = layout.layers
    resident = update is not None
    scorer = scoring.scorer(objective, layout.layers[-1].block.outputs, lanes=4)
    forward = passes.in_turn([passes.forward(layout, layer) for layer in layers[:-1]])
    pairs = reversed(list(zip(layers[1:], layers)))
    backward = passes.in_turn([passes.backward(layout, *pair) for pair in pairs])
    output = passes.output(layout, scorer)
    input_values, fetch_input, place_input = passes.inputs(layout)
    read_jobs, load_weights = weights.job_reader(layout), weights.loading(layout)
    clear = weights.clearing(layout)
    accumulate = weights.summing(layout)
    store = weights.storing(layout)
    learn = weights.updating(layout, learning.learner(update)) if update else _no_learning

    fetch_targets = scorer.fetch
    lane_rows = 2 * layout.height
    wanted_shape = 2 * layout.height, scorer.wanted
    bands, groups, slab, losses = layout.bands, layout.groups, layout.rows, layout.losses
    band_rows = SIDE * layout.height
    band_bytes = tiles.FORMATS[layout.precision].size * layout.height * layout.columns
    weight_sums, bias_sums = weights.sum_counts(layout)

    @kernel(
        threads=32 * layout.warps, blocks=1, shared=layout.size, overlaps=True, quick_division=True
    )
    def train_narrow(
        staged: Staged,
        first: int,
        last: int,
        tables: tuple[int, int],
        flat: Flat,
        parts: int,
        size: int,
    ) -> None:
        sums = Sums(
            cuda.local.array(weight_sums, np.float32), cuda.local.array(bias_sums, np.float32)
        )
        x = cuda.local.array(input_values, np.float32)
        wanted = cuda.local.array(wanted_shape, np.float32)
        warp = uint32(cuda.threadIdx.x >> 5)
        index = int32(warp // uint32(groups))
        # Rotated, so that the bands' first warps, which do more, use different warp schedulers.
        group = int32(uint32(warp + index * groups // 4) % uint32(groups))
        start, stride = cuda.blockIdx.x * slab, cuda.gridDim.x * slab
        jobs, band_tiles = read_jobs(tables), tiles.origin() + index * band_bytes

        ptx.await_predecessor()
        fetch_input(x, group, step_of(staged, first).x, start + index * band_rows)
        load_weights(jobs, flat.parameters)
        cuda.syncthreads()
        for number in range(first, (last if resident else first) + 1):
            step, loss = step_of(staged, number), 0.0
            noise = table.noise_of(step.batch)
            clear(sums)
            top = start
            while True:
                band = Band(index, group, band_tiles, top + index * band_rows, noise)
                place_input(x, band)
                if resident:
                    fetch_input(x, group, step_of(staged, min(number + 1, last)).x, band.top)
                else:
                    fetch_input(x, group, step.x, band.top + stride)
                if group == 0:
                    for r in unroll(lane_rows):
                        fetch_targets(wanted[r], step, passes.row_of(band, r))
                forward(band)
                if group == 0:
                    loss += output(band, step, wanted)
                backward(band)
                cuda.syncthreads()
                if resident:
                    break
                accumulate(sums, jobs)
                cuda.syncthreads()
                top += stride
                if top >= step.rows:
                    break

            if group == 0:
                loss = tiles.lane_sum(loss, 32)
                if cuda.threadIdx.x & 31 == 0:
                    shared_pointer(tiles.origin() + losses, np.float64)[index] = loss
            if resident:
                learn(sums, jobs, flat, step)
            else:
                # Reading the jobs again spares the loop above some registers.
                store(sums, read_jobs(tables), parts + 4 * size * cuda.blockIdx.x)
            cuda.syncthreads()
            if cuda.threadIdx.x == 0:
                loss = 0.0
                for i in unroll(bands):
                    loss += shared_pointer(tiles.origin() + losses, np.float64)[i]
                pointer(step.result, np.float64)[cuda.blockIdx.x] = loss

    return train_narrow


@device_function
def _no_learning(sums: Sums, jobs: Any, flat: Flat, step: Any) -> None:
    pass


# A warp adds up a slice of the parts of 32 quads. It loads those of 144 multiprocessors at once.
_QUADS, _SLICES, _IN_FLIGHT = 32, 16, 9
MERGED = 4 * _QUADS  # the parameters of one block of `merge_kernel`


@functools.cache
def merge_kernel(update: UpdateKind) -> Kernel:
    """Adds up the blocks' parts of the gradients in a fixed order, and applies them."""
    fetch, apply = learning.learner(update)

    def load_part(i: int, arguments: Any) -> Any:
        address, size, left = arguments
        skipped = i * _SLICES
        return learning.load_quad(address + 4 * skipped * size) if skipped < left else NO_QUAD

    load_parts = tabulated(_IN_FLIGHT, load_part)

    @kernel(
        threads=_QUADS * _SLICES, shared=16 * _QUADS * _SLICES, overlaps=True, quick_division=True
    )
    def merge_gradients(
        parts: int, count: int, size: int, decayed: int, flat: Flat, batch: int, result: int
    ) -> None:
        thread = cuda.threadIdx.x
        offset, first = 4 * (cuda.blockIdx.x * _QUADS + (thread & _QUADS - 1)), thread >> 5
        learns = (first == 0) & (offset < size)
        state = fetch(flat, offset) if learns else NO_STATE
        coefficients = table.coefficients_of(batch, ZERO)
        ptx.await_predecessor()

        total = NO_QUAD
        while (first < count) & (offset < size):
            quads = load_parts((parts + 4 * (first * size + offset), size, count - first))
            for i in unroll(_IN_FLIGHT):
                total = tiles.add_quads(total, quads[i])
            first += _IN_FLIGHT * _SLICES
        tiles.store_shared_quad(tiles.origin() + 16 * thread, total)
        cuda.syncthreads()
        if learns:
            for i in unroll(_SLICES - 1):
                quad = tiles.load_shared_quad(tiles.origin() + 16 * (thread + (i + 1) * _QUADS))
                total = tiles.add_quads(total, quad)
            apply(flat, offset, state, total, offset < decayed, coefficients, result)

    return merge_gradients
