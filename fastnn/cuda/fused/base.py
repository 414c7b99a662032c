"""What the fused schedules have in common."""

import abc

from fastnn.cuda.fused.chain import Chain
from fastnn.cuda.fused.staging import Stage, Staged
from fastnn.cuda.kernels.learning import Flat
from fastnn.cuda.kernels.table import Window
from fastnn.cuda.kernels.update import Updater
from fastnn.cuda.runtime.array import Card
from fastnn.plan.backend import Buffers


class FusedSchedule(abc.ABC):
    """A `table.Schedule` for a chain, on batches of up to `rows` rows."""

    def __init__(self, card: Card, chain: Chain, buffers: Buffers, rows: int) -> None:
        self.device, self.chain, self.flat = card.device, chain, Flat.of(buffers)
        self._stage = Stage(card, chain, rows)
        update = chain.update
        self._updater = Updater(card.device, buffers, update) if update.kind.clip else None

    def refresh(self) -> None:  # noqa: B027
        """There is nothing to derive: the kernels read the model's own buffers."""

    def enqueue(self, stage: int, rows: int, window: Window) -> None:
        for staged in self._stage.fill(window, rows):
            self.launch(staged)

    @abc.abstractmethod
    def launch(self, staged: Staged) -> None:
        """Launches each of the staged steps."""

    def clip(self, window: Window, step: int) -> None:
        """Ends a step whose kernels have only stored the gradients, to be clipped."""
        if self._updater:
            self._updater.enqueue(window.batch(step), window.result(step))
