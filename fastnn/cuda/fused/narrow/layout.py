"""Whether a network fits on chip, where each of its tiles lies there, and which warp does what."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.chain import Block, Chain
from fastnn.cuda.fused.tiles import SIDE
from fastnn.cuda.kernels.within_block import power_of_two

MAX_BANDS = 8
_MAX_ROWS = 1 << 30  # rows are counted in 32 bits
_RESIDENT_TURNS = 3  # each takes registers for the optimizer's state
# A few blocks that each load many tiles for a layer are slower than many that share them out.
_FEW_ROWS, _MANY_TILES = 256, 32
_MAX_LAYERS = 12  # the kernel has code for each
_MAX_OUTPUT_TILES = 4  # one warp holds all of a row's outputs
# One block runs whole steps if its forward pass reads at most these bytes of weights. Past that,
# sharing the rows saves more than two launches for each step cost.
_RESIDENT_BYTES = 48 << 10
# For each count of warps, the tiles of gradients that one warp has the registers for.
_GRADIENT_TILES = {16: 4, 8: 20}


class Layer(NamedTuple):
    """A block's place. Widths are in tiles, and `x`, `y` and `dz` are columns of tiles."""

    block: Block
    inputs: int
    outputs: int
    x: int
    y: int
    dz: int  # the forward pass leaves the slopes here, and the backward pass multiplies them
    weights: int  # a byte offset in shared memory, to `inputs` rows of `outputs` tiles
    bias: int  # likewise, to float32 values


class Square(NamedTuple):
    """A square of `span` x `span` tiles of weights, which one warp loads and differentiates."""

    x: int
    dz: int
    rows: int  # of the weight matrix, from the square's corner on; 0 for no job
    columns: int
    offset: int  # of the corner, in the flat buffers
    pitch: int
    weights: int  # the corner's byte offset in shared memory


class BiasJob(NamedTuple):
    """The biases of one column of tiles."""

    dz: int  # 0 for no job
    offset: int
    bias: int  # the byte offset in shared memory


class Layout(NamedTuple):
    """A slab is `bands` bands of `height` tiles. Each band's `groups` warps share its columns."""

    precision: str
    layers: tuple[Layer, ...]
    columns: int  # of tiles in the slab, which starts shared memory
    bands: int
    height: int
    groups: int
    span: int
    losses: int  # a byte offset, to a float64 for each band
    resident: bool  # whether one block runs whole steps, update included

    @property
    def rows(self) -> int:
        return SIDE * self.height * self.bands

    @property
    def warps(self) -> int:
        return self.bands * self.groups

    @property
    def size(self) -> int:
        return self.losses + 8 * self.bands

    def jobs(self) -> np.ndarray:
        """The `Square` of each turn and warp."""
        size, jobs = tiles.FORMATS[self.precision].size, []
        for layer in self.layers:
            weight = layer.block.affine.weight
            corners = range(0, layer.inputs, self.span), range(0, layer.outputs, self.span)
            for i, j in itertools.product(*corners):
                job = Square(
                    x=layer.x + i,
                    dz=layer.dz + j,
                    rows=weight.rows - SIDE * i,
                    columns=weight.pitch - SIDE * j,
                    offset=weight.offset + SIDE * (i * weight.pitch + j),
                    pitch=weight.pitch,
                    weights=layer.weights + size * (i * layer.outputs + j),
                )
                jobs.append(job)
        return self._dealt(jobs, Square)

    def bias_jobs(self) -> np.ndarray:
        """The `BiasJob` of each turn and warp. They start at the last warp, which is least busy."""
        jobs = [
            BiasJob(layer.dz + j, affine.bias.offset + SIDE * j, layer.bias + 4 * SIDE * j)
            for layer in self.layers
            if (affine := layer.block.affine) and affine.bias
            for j in range(layer.outputs)
        ]
        return self._dealt(jobs, BiasJob)[:, ::-1]

    def _dealt(self, jobs: list[Any], kind: Any) -> np.ndarray:
        turns, fields = max(-(-len(jobs) // self.warps), 1), len(kind._fields)
        table = np.zeros((turns * self.warps, fields), np.int32)
        table[: len(jobs)] = np.reshape(jobs, (-1, fields))
        return table.reshape(turns, self.warps, fields)


def fit(chain: Chain, precision: str, rows: int, processors: int, limit: int) -> Layout | None:
    """The layout for batches of `rows` rows within `limit` bytes, or None if none is good."""
    blocks = chain.blocks
    if any(block.norm for block in blocks) or len(blocks) > _MAX_LAYERS:
        return None
    if tiles.count(blocks[-1].outputs) > _MAX_OUTPUT_TILES or rows > _MAX_ROWS:
        return None
    if rows <= _FEW_ROWS and _weight_tiles(blocks) > _MANY_TILES * len(blocks):
        return None
    slab, size = power_of_two(tiles.count(rows)), tiles.FORMATS[precision].size
    if slab <= MAX_BANDS and slab * _weight_tiles(blocks) * size <= _RESIDENT_BYTES:
        layout = arrange(blocks, precision, slab, max(_GRADIENT_TILES), resident=True)
        if (
            layout.size <= limit
            and len(layout.jobs()) <= _RESIDENT_TURNS
            and not chain.update.kind.clip
        ):
            return layout
    # Slabs as low as will still go round the multiprocessors once; failing that, as high as fit.
    needed = power_of_two(tiles.count(-(-rows // processors)))
    for slab in (s for s in (8, 4, 2, 1) if s <= needed):
        for warps, capacity in _GRADIENT_TILES.items():
            layout = arrange(blocks, precision, slab, warps, resident=False)
            if layout.size <= limit and len(layout.jobs()) * layout.span**2 <= capacity:
                return layout
    return None


def arrange(
    blocks: tuple[Block, ...], precision: str, slab: int, warps: int, resident: bool
) -> Layout:
    """The layout for a slab of `slab` tiles' height, on at most `warps` warps."""
    size = tiles.FORMATS[precision].size
    widths = [tiles.count(blocks[0].inputs), *(tiles.count(block.outputs) for block in blocks)]
    bands = min(slab, warps // 2)
    groups = min(warps // bands, max(widths))
    span = 1 if resident or _weight_tiles(blocks) <= 2 * bands * groups else 2

    # A square at the edge of a matrix reads a tile too many, so `dz` is followed by a spare one.
    starts = list(itertools.accumulate(widths[:-1] + widths[1:], initial=0))
    columns, layers = starts[-1], []
    free = size * (slab * columns + 1)
    for i, (block, inputs, outputs) in enumerate(zip(blocks, widths, widths[1:])):
        bias, dz = free + size * inputs * outputs, starts[len(blocks) + i]
        layers.append(Layer(block, inputs, outputs, starts[i], starts[i + 1], dz, free, bias))
        free = bias + 4 * SIDE * outputs
        free += -free % 128
    height = slab // bands
    return Layout(precision, tuple(layers), columns, bands, height, groups, span, free, resident)


def _weight_tiles(blocks: tuple[Block, ...]) -> int:
    return sum(tiles.count(block.inputs) * tiles.count(block.outputs) for block in blocks)
