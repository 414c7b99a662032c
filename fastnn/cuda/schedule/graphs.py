"""Replays as a graph whatever is launched a second time."""

import collections
from collections.abc import Callable, Hashable

from fastnn.cuda.runtime.device import Device, Graph, SideStream

_KEPT = 128  # as many as the sizes that share a program, up to batches of 512 rows


class Graphs:
    """A capture costs more than it saves on launches that never return, as in `predict`."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._graphs = collections.OrderedDict[Hashable, Graph | None]()

    def replay(
        self, key: Hashable, enqueue: Callable[[], None], side: SideStream | None = None
    ) -> None:
        """`enqueue` must launch the same for the same `key`."""
        if key in self._graphs:
            graph = self._graphs[key] = self._graphs[key] or self._device.capture(enqueue)
            self._graphs.move_to_end(key)
            (side.launch if side else Graph.launch)(graph)
            return
        if side:
            side.rejoin()
        enqueue()
        self._graphs[key] = None
        if len(self._graphs) > _KEPT:
            self._graphs.popitem(last=False)
