"""The batches of several steps, gathered in one launch so that no step waits for its rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda.kernel import device_function
from fastnn.cuda.fused.chain import Chain
from fastnn.cuda.fused.tiles import Matrix
from fastnn.cuda.kernels import gather, losses, rescale, table
from fastnn.cuda.kernels.gemm import Form, Operand, Stored
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.runtime.array import Card
from fastnn.formulas.losses import LossFunction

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


class StagedStep(NamedTuple):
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
def step_of(staged: Staged, index: int) -> StagedStep:
    x, window = staged.x, staged.window
    skipped = 4 * index * x.rows
    return StagedStep(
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

    def __init__(self, card: Card, chain: Chain, rows: int) -> None:
        (loss, labels, weighted, _), outputs = chain.objective, chain.blocks[-1].outputs
        assert isinstance(loss, LossFunction)
        self._device = device = card.device
        widths = {"x": chain.blocks[0].inputs, "y": 1 if labels else outputs}
        widths |= {"weight": 1} if weighted else {}
        step_bytes = 4 * rows * sum(map(pitch_of, widths.values()))
        self._steps = min(max(_BUDGET // step_bytes, 1), table.WINDOW)

        def allocate(form: Form, width: int) -> Operand:
            pitch, height = form.itemsize * pitch_of(width), self._steps * rows
            memory = device.allocate(height * pitch)
            return Operand(form, Stored(memory.address, pitch, 0), height, width, owner=memory)

        self._staged = {name: allocate(Form(np.float32, 0), n) for name, n in widths.items()}
        self._unmapped = {name: allocate(rescale.DOUBLE, widths[name]) for name in chain.rescales}
        self._terms = {
            name: rescale.table(card, step.constants) for name, step in chain.rescales.items()
        }
        self._constants = losses.constants(card, loss, outputs, np.float32)

    def fill(self, window: Window, rows: int) -> Iterator[Staged]:
        """Gathers the window's steps, as many at a time as fit."""
        at = {name: matrix.stored.address for name, matrix in self._staged.items()}
        inputs, targets = self._staged["x"].columns, self._staged["y"].columns
        x = Matrix(at["x"], pitch_of(inputs), rows, inputs)
        others = at["y"], pitch_of(targets), at.get("weight", 0), self._constants.address
        for first in range(0, window.count, self._steps):
            part = window.part(first, min(self._steps, window.count - first))
            for name, matrix in self._staged.items():
                out = matrix.head(part.count * rows)
                loaded = self._unmapped.get(name, out).head(out.rows)
                gather.gather(self._device, part, name, rows, loaded)
                if name in self._terms:
                    rescale.scale(self._device, loaded, self._terms[name], out)
            yield Staged(part, x, *others, np.float32(1 / rows))
