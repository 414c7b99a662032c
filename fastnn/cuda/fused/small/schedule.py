"""Decides whether a step is small, lays out its workspace, and launches its kernels."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.base import FusedSchedule
from fastnn.cuda.fused.chain import Block, Chain
from fastnn.cuda.fused.neurons import NeuronOptions, activator
from fastnn.cuda.fused.small import layers
from fastnn.cuda.fused.small.exchange import most_members
from fastnn.cuda.fused.small.layers import Layer, Norm, Variant
from fastnn.cuda.fused.small.weights import SQUARE, Piece, weights_kernel
from fastnn.cuda.fused.staging import Staged
from fastnn.cuda.fused.tiles import SIDE
from fastnn.cuda.kernels.matrices import address_of
from fastnn.cuda.runtime.array import Card
from fastnn.cuda.runtime.device import Device
from fastnn.cuda.runtime.pool import Memory
from fastnn.plan.backend import Buffers
from fastnn.plan.parameters import Slot, padded

_MAX_HEIGHT = 8
_MAX_BANDS = 64
_MAX_OUTPUTS = 128
_MAX_OUTPUT_TILES = 14  # for a block's rows: each warp keeps a part of all of them in registers
# Products of two tiles in the forward pass, for each hidden layer and multiprocessor. Past this,
# the general schedule's large tiles save more traffic than its extra launches cost.
_MAX_WORK = {"float32": 100, "bfloat16": 72}


class Split(NamedTuple):
    """A batch's rows, as `bands` bands of `height` tiles. A block takes 16 features of one band."""

    bands: int
    height: int

    @property
    def rows(self) -> int:
        return SIDE * self.bands * self.height


def divide(chain: Chain, precision: str, rows: int, device: Device) -> Split | None:
    """The split for batches of `rows` rows, or None if the step is not small."""
    (*hidden, last), row_tiles = chain.blocks, tiles.count(rows)
    work = row_tiles * sum(tiles.count(b.inputs) * tiles.count(b.outputs) for b in chain.blocks)
    if (
        not hidden
        or last.outputs > _MAX_OUTPUTS
        or work > _MAX_WORK[precision] * len(hidden) * device.processors
    ):
        return None
    most = most_members(device) if any(block.norm for block in hidden) else _MAX_BANDS
    tallest = min(_MAX_HEIGHT, _MAX_OUTPUT_TILES // tiles.count(last.outputs))
    # As many bands as there are multiprocessors for.
    wanted = max(device.processors // max(tiles.count(block.outputs) for block in hidden), 1)
    height = max(min(-(-row_tiles // wanted), tallest), -(-row_tiles // most))
    if height > tallest or layers.last_layer_bytes(height, last.outputs) > device.shared_limit:
        return None
    return Split(-(-row_tiles // height), height)


class SmallSchedule(FusedSchedule):
    def __init__(self, card: Card, chain: Chain, buffers: Buffers, rows: int, split: Split) -> None:
        super().__init__(card, chain, buffers, rows)
        self.split, self._buffers = split, buffers
        self._memory: list[Memory] = []
        *hidden, last = chain.blocks
        self._layers = [self._lay_out(block) for block in chain.blocks]
        self._ones = card.from_host(np.ones(split.rows, np.float32))
        # Blocks start in this order, and the late ones would only take up room while they wait.
        jobs = sorted(self._all_jobs(), key=lambda job: job.late)
        self._jobs = card.from_host(np.array(jobs, np.int64))

        self._forward = [
            layers.forward_kernel(
                self._variant(block), activator(block), block.inputs, first=i == 0
            )
            for i, block in enumerate(hidden)
        ]
        self._backward = [
            layers.backward_kernel(self._variant(block), above.outputs)
            for block, above in itertools.pairwise(hidden)
        ]
        top = self._variant(hidden[-1])
        self._last_layer = layers.last_layer_kernel(
            top, activator(last), chain.objective, last.outputs
        )
        self._learn = weights_kernel(buffers.precision, chain.update.kind, split.rows)

    def launch(self, staged: Staged) -> None:
        (*hidden, last), window, rows = self._layers, staged.window, staged.x.rows
        grids = [(self.split.bands, tiles.count(block.outputs)) for block in self.chain.blocks[:-1]]
        launch, jobs, decayed = self.device.launch, self._jobs, self.chain.decayed
        for step in range(window.count):
            x = staged.x._replace(address=staged.x.address + 4 * step * rows * staged.x.pitch)
            batch, result = window.batch(step), window.result(step)
            inputs = [x.address, *(layer.y for layer in hidden)]
            for kernel, grid, layer, source in zip(self._forward, grids, hidden, inputs):
                launch(kernel, grid, layer, source, rows, batch)
            launch(self._last_layer, grids[-1], hidden[-1], last, staged, step)
            for i in reversed(range(len(self._backward))):
                above = hidden[i + 1]
                launch(self._backward[i], grids[i], hidden[i], above.weight, above.dz, rows)
            launch(self._learn, jobs.shape[0], jobs.address, x, self.flat, decayed, batch, result)
            self.clip(window, step)

    def _variant(self, block: Block) -> Variant:
        (bands, height), statistics = self.split, self.chain.statistics if block.norm else None
        return Variant(self._buffers.precision, height, bands, block.outputs, statistics)

    def _allocate(self, size: int) -> int:
        self._memory.append(self.device.allocate(size))
        return self._memory[-1].address

    def _lay_out(self, block: Block) -> Layer:
        weight, bias, buffers = block.affine.weight, block.affine.bias, self._buffers
        features, pitch = padded(block.outputs), self.split.rows
        y, z, slopes, dz = (self._allocate(4 * features * pitch) for _ in range(4))
        norm = Norm(0, 0, 0, 0, 0, 0, 0, 0, 0.0, 0.0)
        if placed := block.norm:
            gain, offset = placed.weight, placed.bias
            norm = Norm(
                weight=address_of(buffers.parameters, gain),
                bias=address_of(buffers.parameters, offset),
                dweight=address_of(buffers.gradients, gain),
                dbias=address_of(buffers.gradients, offset),
                stored_mean=address_of(buffers.statistics, placed.mean),
                stored_var=address_of(buffers.statistics, placed.var),
                mean=self._allocate(8 * features),
                rstd=self._allocate(8 * features),
                eps=placed.eps,
                momentum=placed.momentum,
            )
        return Layer(
            weight=address_of(buffers.parameters, weight),
            bias=address_of(buffers.parameters, bias),
            norm=norm,
            neuron=NeuronOptions.of(block),
            y=y,
            z=z,
            slopes=slopes,
            dz=dz,
        )

    def _all_jobs(self) -> Iterator[Piece]:
        inputs = [0, *(layer.y for layer in self._layers)]
        for block, layer, x in zip(self.chain.blocks, self._layers, inputs):
            late = block is self.chain.blocks[0] or len(self._layers) == 2
            yield from self._squares(block.affine.weight, x, layer.dz, late)
            if block.affine.bias:  # the weights of an input that is always 1
                yield from self._squares(block.affine.bias, self._ones.address, layer.dz, late)
            for slot in filter(None, (block.norm.weight, block.norm.bias) if block.norm else ()):
                for start in range(0, slot.size, SIDE * SQUARE):
                    rows = min((slot.size - start) // SIDE, SQUARE)
                    yield Piece(
                        slot.offset + start, SIDE, rows, SIDE, x=0, first_input=0, dz=0, late=True
                    )

    def _squares(self, slot: Slot, x: int, dz: int, late: bool) -> Iterator[Piece]:
        feature_bytes = 4 * self.split.rows
        for i, j in itertools.product(range(0, slot.rows, SQUARE), range(0, slot.pitch, SQUARE)):
            yield Piece(
                offset=slot.offset + i * slot.pitch + j,
                pitch=slot.pitch,
                rows=slot.rows - i,
                columns=slot.pitch - j,
                x=x and x + i * feature_bytes,
                first_input=i,
                dz=dz + j * feature_bytes,
                late=late,
            )
