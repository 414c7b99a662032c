"""The forward and backward passes over one band of rows, from shared memory to shared memory.

Only the band's own warps wait for each other, so one band's products overlap another's activations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, unroll
from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.narrow.layout import Layer, Layout
from fastnn.cuda.fused.neurons import NeuronOptions, activator
from fastnn.cuda.fused.scoring import Scorer
from fastnn.cuda.fused.staging import StagedStep
from fastnn.cuda.fused.tiles import NO_PATCH, PATCH, SIDE, Matrix, Patch, get, put


class Band(NamedTuple):
    """A warp's place."""

    number: int
    group: int
    tiles: int  # the shared address of the band's first tile
    top: int  # the row of the batch at which the band starts
    noise: int


def band_barrier(layout: Layout) -> DeviceFunction:
    threads = 32 * layout.groups
    return device_function(lambda band: ptx.barrier(1 + band.number, threads))


def in_turn(stages: Sequence[DeviceFunction]) -> DeviceFunction:
    """The device function that calls each of `stages` with its one argument."""
    if not stages:
        return device_function(lambda band: None)
    if len(stages) == 1:
        return stages[0]
    head, last = in_turn(stages[:-1]), stages[-1]

    @device_function
    def run(band: Band) -> None:
        head(band)
        last(band)

    return run


def _product(layout: Layout, layer: Layer, width: int, backward: bool) -> DeviceFunction:
    """`product(sums, band, first)`: `width` tiles of `x @ weight + bias`, or of `dz @ weight.T`."""
    form, height, columns = tiles.FORMATS[layout.precision], layout.height, layout.columns
    size, multiply = form.size, form.multiply
    load, load_weights = form.loader(False, False), form.loader(not backward, True)
    weights, bias = layer.weights, layer.bias
    biased = layer.block.affine.bias is not None and not backward
    source, depth = (layer.dz, layer.outputs) if backward else (layer.x, layer.inputs)
    k_step, j_step = (1, layer.outputs) if backward else (layer.outputs, 1)

    @device_function
    def product(sums: np.ndarray, band: Band, first: int) -> None:
        for j in unroll(width):
            start = NO_PATCH
            if biased:
                column = SIDE * (first + j) + tiles.corner()[1]
                quad = tiles.load_shared_quad(tiles.origin() + bias + 4 * column)
                start = quad + quad
            for i in unroll(height):
                put(sums, i * width + j, start)
        corner = tiles.origin() + weights + size * first * j_step
        for k in unroll(depth):
            a = load(band.tiles + size * (source + k))
            b = load(band.tiles + size * (columns + source + k)) if height > 1 else a
            for j in unroll(width):
                weight = load_weights(corner + size * (k * k_step + j * j_step))
                for i in unroll(height):
                    at = i * width + j
                    put(sums, at, multiply(b if i else a, weight, get(sums, at)))

    return product


def _stride(layout: Layout, count: int) -> int:
    """How many of a row of `count` tiles a warp takes at a time."""
    return next(n for n in (4, 2, 1) if n == 1 or (count % n == 0 and count >= n * layout.groups))


def _activation(layer: Layer, height: int, width: int) -> DeviceFunction:
    """`activate((sums, band, first))` works in place, and returns a tuple of patches of slopes."""
    activate, neuron = activator(layer.block), NeuronOptions.of(layer.block)

    def activate_patch(n: int, arguments: tuple[np.ndarray, Band, int]) -> Patch:
        (sums, band, first), slopes = arguments, cuda.local.array(PATCH, np.float32)
        top, left = tiles.corner()
        top, left = top + band.top + SIDE * (n // width), left + SIDE * (first + n % width)
        for e in unroll(PATCH):
            at, row, column = PATCH * n + e, top + e // 4, left + e % 4
            sums[at], slopes[e] = activate(sums[at], neuron, band.noise, row, column)
        return get(slopes, 0)

    # Too long a loop for `unroll`, with some formulas.
    return tabulated(height * width, activate_patch)


@device_function
def _scale(patches: np.ndarray, n: int, factors: Patch) -> None:
    for e in unroll(PATCH):
        patches[PATCH * n + e] *= factors[e]


def forward(layout: Layout, layer: Layer) -> DeviceFunction:
    """`run(band)` writes a hidden layer's outputs and slopes."""
    form, height, columns = tiles.FORMATS[layout.precision], layout.height, layout.columns
    size, pack, store = form.size, form.pack, form.store
    outputs, y, dz, width = layer.outputs, layer.y, layer.dz, _stride(layout, layer.outputs)
    product = _product(layout, layer, width, backward=False)
    activate = _activation(layer, height, width)
    sync, stride, values = band_barrier(layout), width * layout.groups, PATCH * height * width
    rounds = -(-outputs // stride)

    @device_function
    def run(band: Band) -> None:
        sums = cuda.local.array(values, np.float32)
        for turn in range(rounds):
            first = width * band.group + turn * stride
            if first < outputs:
                product(sums, band, first)
                slopes = activate((sums, band, first))
                for n in unroll(height * width):
                    tile = band.tiles + size * (n // width * columns + first + n % width)
                    store(tile + size * y, pack(get(sums, n)))
                    store(tile + size * dz, pack(slopes[n]))
        sync(band)

    return run


def backward(layout: Layout, layer: Layer, below: Layer) -> DeviceFunction:
    """`run(band)` turns the slopes of the layer `below` into its `dz`."""
    form, height, columns = tiles.FORMATS[layout.precision], layout.height, layout.columns
    size, pack, unpack, store = form.size, form.pack, form.unpack, form.store
    load = form.loader(False, False)
    inputs, dz, width = layer.inputs, below.dz, _stride(layout, layer.inputs)
    product = _product(layout, layer, width, backward=True)
    sync, stride, values = band_barrier(layout), width * layout.groups, PATCH * height * width
    rounds = -(-inputs // stride)

    @device_function
    def run(band: Band) -> None:
        sums = cuda.local.array(values, np.float32)
        sync(band)
        for turn in range(rounds):
            first = width * band.group + turn * stride
            if first < inputs:
                product(sums, band, first)
                for n in unroll(height * width):
                    tile = band.tiles + size * (n // width * columns + dz + first + n % width)
                    _scale(sums, n, unpack(load(tile)))
                    cuda.syncwarp()  # `ldmatrix` reads what other lanes store
                    store(tile, pack(get(sums, n)))

    return run


def output(layout: Layout, scorer: Scorer) -> DeviceFunction:
    """`run(band, step, wanted)`, for one warp of the band: the last layer, the loss and its `dz`.

    `wanted` has a row for each of the lane's rows. It returns the lane's part of the loss.
    """
    form, height, columns = tiles.FORMATS[layout.precision], layout.height, layout.columns
    size, pack, store, layer = form.size, form.pack, form.store, layout.layers[-1]
    width, dz, score, per_row = layer.outputs, layer.dz, scorer.score, scorer.values
    product = _product(layout, layer, width, backward=False)
    activate = _activation(layer, height, width)
    values = PATCH * height * width

    @device_function
    def in_row(first: int, e: int) -> int:
        """Where a lane's value `e` of a row is among its sums: each patch has four of them."""
        patch, column = e // 4, e % 4
        return first + patch * PATCH + column

    @device_function
    def run(band: Band, step: StagedStep, wanted: np.ndarray) -> float:
        sums = cuda.local.array(values, np.float32)
        row, loss = cuda.local.array(per_row, np.float32), 0.0
        product(sums, band, 0)
        slopes = activate((sums, band, 0))
        for r in unroll(2 * height):
            first = PATCH * (r // 2 * width) + 4 * (r % 2)
            for e in unroll(per_row):
                row[e] = sums[in_row(first, e)]
            loss += score(row, wanted[r], step, row_of(band, r))
            for e in unroll(per_row):
                sums[in_row(first, e)] = row[e]
        for n in unroll(height * width):
            _scale(sums, n, slopes[n])
            store(band.tiles + size * (n // width * columns + dz + n % width), pack(get(sums, n)))
        return loss

    return run


@device_function
def row_of(band: Band, index: int) -> int:
    """The row of the batch for each of the rows that a lane holds, two in each tile."""
    return band.top + index // 2 * SIDE + tiles.corner()[0] + index % 2


class Input(NamedTuple):
    """A band's rows come to shared memory by way of a local array of `values` floats.

    `fetch(patches, group, x, top)` starts to load them, and `place(patches, band)` stores them.
    """

    values: int
    fetch: DeviceFunction
    place: DeviceFunction


def inputs(layout: Layout) -> Input:
    form, columns, groups = tiles.FORMATS[layout.precision], layout.columns, layout.groups
    size, pack, store, width = form.size, form.pack, form.store, layout.layers[0].inputs
    count, sync = layout.height * width, band_barrier(layout)
    rounds = -(-count // groups)

    # The last warps go first, since the band's first one has the loss to compute.
    @device_function
    def fetch(patches: np.ndarray, group: int, x: Matrix, top: int) -> None:
        for turn in unroll(rounds):
            n = (turn + 1) * groups - 1 - group
            if n < count:
                view = tiles.view(x, top + n // width * SIDE, n % width * SIDE)
                put(patches, turn, tiles.fetch(view, 0, 0))

    @device_function
    def place(patches: np.ndarray, band: Band) -> None:
        for turn in unroll(rounds):
            n = (turn + 1) * groups - 1 - band.group
            if n < count:
                store(
                    band.tiles + size * (n // width * columns + n % width), pack(get(patches, turn))
                )
        sync(band)

    return Input(PATCH * rounds, fetch, place)
