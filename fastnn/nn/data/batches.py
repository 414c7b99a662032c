"""Cuts epochs into batches, each batch among the ranks, and streamed data into windows."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastnn.formulas.random import IN_ORDER
from fastnn.nn.data import streams
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.data.group import RANK_STRIDE
from fastnn.plan.backend import BATCH, Backend, Feed

_WINDOW_STRIDE = 1 << 24  # as `RANK_STRIDE`, for the shuffle within a window


def batch_table(
    start: int | np.ndarray, rows: int | np.ndarray, order: int | np.ndarray = IN_ORDER
) -> np.ndarray:
    """Batches with no optimizer's coefficients yet."""
    table = np.zeros(getattr(start, "size", 1), BATCH)
    table["start"], table["rows"], table["order"] = start, rows, order
    return table


def share(data: Dataset, edges: np.ndarray) -> np.ndarray:
    """How many of the first `edges` positions of an epoch of all ranks are this rank's.

    Position `j` of a rank with `n` rows comes at time `j / n`, and lower ranks go first in a tie.
    So each batch has the ranks in proportion, and the shards `X[rank::size]` keep the order of `X`.
    """
    counts, rank = np.array(data.counts), data.group.rank
    if len(counts) == 1:
        return edges
    shares = []
    for wanted in np.array_split(edges[:, None], 1 + len(edges) * len(counts) // 2**18):
        early, late = np.zeros(wanted.shape), np.ones(wanted.shape)
        for _ in range(2 * int(counts.max()).bit_length() + 1):  # until only ties lie between them
            middle = (early + late) / 2
            enough = np.ceil(middle * counts).sum(1, keepdims=True) >= wanted
            early, late = np.where(enough, early, middle), np.where(enough, middle, late)
        before = np.ceil(early * counts)
        tied = np.ceil(late * counts) - before
        left = wanted[:, 0] - before.sum(1) - tied[:, :rank].sum(1)
        shares.append(before[:, rank] + np.clip(left, 0, tied[:, rank]))
    return np.concatenate(shares).astype(np.int64)


class Batches:
    """With `joins`, the one row left after an epoch's whole batches goes into the last of them.

    With `steps`, an epoch is that many batches of about one size instead.
    """

    def __init__(
        self, data: Dataset, size: int, joins: bool, shuffle: bool, backend: Backend, steps: int = 0
    ) -> None:
        self._data, self._size, self._shuffle, self._even = data, size, shuffle, bool(steps)
        self.epoch_steps = steps or -(-data.all_rows // size) - joins
        self.most_rows = max(1, -(-data.all_rows // steps)) if steps else size + joins
        self._shares = None
        if data.group.ranks:
            self._shares = share(data, self._all_edges(np.arange(self.epoch_steps + 1)))
            self.most_rows = max(1, int(np.diff(self._shares).max()))
        streamed = streams.is_streamed(data.feed)
        self._windows = streams.Windows(data.feed, backend) if streamed else None
        if self._windows:  # even ones: a short last window would end each epoch on a few blocks
            windows = -(-self.epoch_steps // max(1, self._windows.rows // self.most_rows))
            self._window_steps = -(-self.epoch_steps // windows)
        self._stream: Any = None
        self._feed = data.feed

    def _all_edges(self, steps: np.ndarray) -> np.ndarray:
        rows = self._data.all_rows
        edges = steps * rows // self.epoch_steps if self._even else steps * self._size
        return np.where(steps >= self.epoch_steps, rows, edges)

    def _edges(self, steps: Any) -> np.ndarray:
        if self._shares is None:
            return self._all_edges(steps)
        return self._shares[np.minimum(steps, self.epoch_steps)]

    def _key(self, order_key: Any) -> Any:
        return order_key + self._data.group.rank * RANK_STRIDE if self._shuffle else IN_ORDER

    def available(self, done: int, wanted: int) -> int:
        """How many of the `wanted` steps after `done` can share one feed."""
        if not self._windows:
            return wanted
        step = done % self.epoch_steps
        return min(wanted, self.epoch_steps - step, self._window_steps - step % self._window_steps)

    def take(self, done: int, count: int, order_key: int, epochs: int) -> tuple[Feed, np.ndarray]:
        """The next steps, of `epochs` epochs in all. `order_key` is the first step's."""
        epoch, steps = np.divmod(np.arange(done, done + count), self.epoch_steps)
        starts, keys = self._edges(steps), self._key(order_key + epoch - epoch[0])
        table = batch_table(starts, self._edges(steps + 1) - starts, keys)
        table["all_rows"] = self._all_edges(steps + 1) - self._all_edges(steps)
        if self._windows:
            window, within = divmod(int(steps[0]), self._window_steps)
            if starts_now := self._stream is None:
                requests = itertools.islice(self._requests(order_key, epochs), window, None)
                self._stream = self._windows.stream(requests)
            if starts_now or not within:
                self._feed = next(self._stream)
            table["start"] -= self._edges(window * self._window_steps)
            table["order"] += window * _WINDOW_STRIDE * self._shuffle
        return self._feed, table

    def _requests(self, order_key: int, epochs: int) -> Iterator[tuple[int, int, int]]:
        for epoch in range(epochs):
            steps = np.arange(0, self.epoch_steps + self._window_steps, self._window_steps)
            for start, stop in itertools.pairwise(self._edges(steps).tolist()):
                yield self._key(order_key + epoch), start, stop

    def close(self) -> None:
        """Stops reading ahead."""
        if self._stream:
            self._stream.close()
