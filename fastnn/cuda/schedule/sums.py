"""Runs a `Sum`. One graph has each term's schedule, the sum of their gradients, and the ending."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from fastnn.cuda.kernels import polynomials
from fastnn.cuda.kernels.matrices import flat
from fastnn.cuda.kernels.table import CAPACITY, Table
from fastnn.cuda.runtime.array import Card, DeviceArray
from fastnn.cuda.schedule.general import GeneralSchedule
from fastnn.cuda.schedule.graphs import Graphs
from fastnn.cuda.schedule.streaming import Piece, Streamer
from fastnn.plan.backend import Buffers, Feed, Feeds
from fastnn.plan.operations import Polynomial, Tensor
from fastnn.plan.passes import Sum

_NO_FEED = Feed(1, None)


class SumProgram:
    """Each term, and last the ending, has a schedule and a table of its own."""

    def __init__(self, card: Card, plans: Sum, buffers: Buffers) -> None:
        self._card, self._device, self._ending = card, card.device, plans.ending
        like = buffers.parameters
        flats: list[Any] = [card.zeros(like.size, like.dtype) for _ in plans.terms]
        own = [replace(buffers, gradients=each) for each in flats]
        flats.append(buffers.gradients)
        self._gradients = {Tensor(like.size): flat(each) for each in flats}
        described = [*zip(plans.terms, own, plans.rows), (plans.ending, buffers, 1)]
        self._schedules = [GeneralSchedule(card, *each, longest_window=1) for each in described]
        self._tables = [Table(card.device, 1) for _ in described]
        self._streamers = [Streamer(card) for _ in plans.terms]
        self._weights: tuple[float, ...] = ()
        self._graphs = Graphs(card.device)

    def run(self, feeds: Feeds, batches: np.ndarray) -> np.ndarray:
        self._weigh(feeds.weights)
        on_host = any(isinstance(array, np.ndarray) for feed in feeds.feeds for array in feed)
        count, results = 1 if on_host else CAPACITY, np.zeros(batches.shape)
        for first in range(0, batches.shape[1], count):
            steps = batches[:, first : first + count]
            pieces = [
                next(streamer.pieces(feed, own)) if own["rows"].any() else Piece(0, _NO_FEED, own)
                for streamer, feed, own in zip(self._streamers, feeds.feeds, steps)
            ]
            for table, piece in zip(self._tables, [*pieces, Piece(0, _NO_FEED, steps[0])]):
                table.load(piece.feed, piece.batches, piece.packed)
            for sizes in steps[["rows", "all_rows"]].T.tolist():
                if self._ending.ranks:  # it waits for them, and lets other threads use the device
                    self._enqueue(sizes)
                else:
                    with self._device:
                        self._graphs.replay(tuple(sizes), functools.partial(self._enqueue, sizes))
            self._device.synchronize()
            *terms, ending = (table.results[: steps.shape[1]] for table in self._tables)
            results[:, first : first + count] = terms
            results[0, first : first + count] += ending
        return results

    def _weigh(self, weights: tuple[float, ...]) -> None:
        """Writes them to the table that the graphs read."""
        if weights != self._weights:
            *terms, total = self._gradients
            weighted = Polynomial(tuple((w, (x,)) for w, x in zip(weights, terms)), total)
            words = polynomials.table(self._card, [weighted], self._gradients)
            if self._weights:
                self._device.copy(self._words.address, words.address, words.nbytes)
            else:
                self._words: DeviceArray = words
            self._weights = weights

    def _enqueue(self, sizes: list[tuple[int, int]]) -> None:
        *_, total = self._gradients.values()
        for schedule, table, size in zip(self._schedules, self._tables, [*sizes, (1, 1)]):
            if schedule is self._schedules[-1]:
                polynomials.add_up(self._device, total.form, self._words, total)
            else:
                schedule.refresh()  # the ending has changed the weights
            schedule.enqueue(0, size[0], window := table.window(1), size[1])
            table.slide(window)
