"""The batches of several steps, gathered in one launch so that no step waits for its rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastnn.cuda import gather, losses, table
from fastnn.cuda.fused.chain import Chain
from fastnn.cuda.fused.tiles import Matrix
from fastnn.cuda.gemm import Form, Operand, Stored
from fastnn.cuda.table import Window
from fastnn.cuda.toolchain import device_function

if TYPE_CHECKING:
    from fastnn.cuda.backend import CudaBackend

_BUDGET = 16 << 20  # bytes: what stays in the L2 cache until its step comes


class Staged(NamedTuple):
    """Consecutive steps. `x` is the first one's input; those of the others lie below it."""

    window: Window
    x: Matrix
    y: int
    y_pitch: int
    weight: int
    constants: int
    share: np.float32


class Step(NamedTuple):
    """One step's data. The integers but `rows` are addresses."""

    rows: int
    x: Matrix
    y: int
    weight: int
    constants: int  # the loss's, one for each output
    share: np.float32  # one over `rows`
    batch: int
    result: int


def pitch_of(width: int) -> int:
    """The elements between the rows of a staged matrix."""
    return -(-width // 4) * 4


_WEIGHT_PITCH = pitch_of(1)


@device_function
def step_of(staged: Staged, index: int) -> Step:
    x, window = staged.x, staged.window
    skipped = 4 * index * x.rows
    return Step(
        x.rows,
        Matrix(x.address + skipped * x.pitch, x.pitch, x.rows, x.columns),
        staged.y + skipped * staged.y_pitch,
        staged.weight + skipped * _WEIGHT_PITCH,
        staged.constants,
        staged.share,
        table.batch_of(window, index),
        table.result_of(window, index),
    )


class Stage:
    """Room for some steps of up to `rows` rows."""

    def __init__(self, backend: "CudaBackend", chain: Chain, rows: int) -> None:
        (loss, labels, weighted), outputs = chain.objective, chain.blocks[-1].outputs
        self._device = device = backend.device
        self._widths = {"x": chain.blocks[0].inputs, "y": 1 if labels else outputs}
        if weighted:
            self._widths["weight"] = 1
        sizes = {name: 4 * rows * pitch_of(width) for name, width in self._widths.items()}
        self._steps = min(max(_BUDGET // sum(sizes.values()), 1), table.WINDOW)
        self._memory = {name: device.allocate(self._steps * size) for name, size in sizes.items()}
        self._constants = losses.constants(backend, loss, outputs, np.float32)

    def fill(self, window: Window, rows: int) -> Iterator[Staged]:
        """Gathers the window's steps, as many at a time as fit."""
        at = {name: memory.address for name, memory in self._memory.items()}
        x = Matrix(at["x"], pitch_of(self._widths["x"]), rows, self._widths["x"])
        others = at["y"], pitch_of(self._widths["y"]), at.get("weight", 0), self._constants.address
        for first in range(0, window.count, self._steps):
            part = window.part(first, min(self._steps, window.count - first))
            for name, width in self._widths.items():
                stored = Stored(at[name], 4 * pitch_of(width), 0)
                out = Operand(Form(np.float32, 0), stored, part.count * rows, width)
                gather.gather(self._device, part, name, rows, out)
            yield Staged(part, x, *others, np.float32(1 / rows))
