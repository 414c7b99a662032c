"""Launches a narrow network's steps: two kernels for each, or one kernel for many."""

from fastnn.cuda.fused.base import FusedSchedule
from fastnn.cuda.fused.chain import Chain
from fastnn.cuda.fused.narrow import kernels
from fastnn.cuda.fused.narrow.layout import Layout
from fastnn.cuda.fused.staging import Staged
from fastnn.cuda.runtime.array import Card
from fastnn.plan.backend import Buffers


class NarrowSchedule(FusedSchedule):
    def __init__(
        self, card: Card, chain: Chain, buffers: Buffers, rows: int, layout: Layout
    ) -> None:
        super().__init__(card, chain, buffers, rows)
        self.layout = layout
        update = chain.update.kind if layout.resident else None
        self._train = kernels.train_kernel(layout, chain.objective, update)
        self._jobs = [card.from_host(jobs) for jobs in (layout.jobs(), layout.bias_jobs())]
        blocks = 0 if layout.resident else self._blocks(rows)
        self._parts = card.empty((blocks, chain.network.size), buffers.parameters.dtype)

    def _blocks(self, rows: int) -> int:
        return min(-(-rows // self.layout.rows), self.device.processors)

    def launch(self, staged: Staged) -> None:
        network, window, blocks = self.chain.network, staged.window, self._blocks(staged.x.rows)
        tables = tuple(jobs.address for jobs in self._jobs)
        model = tables, self.flat, self._parts.address, network.size
        if self.layout.resident:
            self.device.launch(self._train, 1, staged, 0, window.count - 1, *model)
            return
        merge = kernels.merge_kernel(self.chain.update.kind)
        parts = self._parts.address, blocks, network.size, self.chain.decayed, self.flat
        for step in range(window.count):
            self.device.launch(self._train, blocks, staged, step, step, *model)
            grid = -(-network.size // kernels.MERGED)
            self.device.launch(merge, grid, *parts, window.batch(step), window.result(step))
            self.clip(window, step)
