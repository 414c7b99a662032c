"""The loss on all rows and its gradient, as a function of the parameters, and a search along it."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fastnn.cache import lazy
from fastnn.nn import tensors
from fastnn.nn.data import datasets, streams
from fastnn.nn.data.batches import Batches
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.data.group import ALONE
from fastnn.nn.data.terms import TermBatches
from fastnn.nn.initial import blank
from fastnn.nn.state import State
from fastnn.nn.training.curvature import dot
from fastnn.nn.training.rates import Rates
from fastnn.plan import lowering, passes
from fastnn.plan.backend import Feeds
from fastnn.plan.lowering import Objective
from fastnn.plan.parameters import decay_end

_CALL_VALUES = 1 << 24  # that one call's rows hold; it bounds a GPU's memory and Ctrl-C's wait
_LEAST_ROWS = 256
_FOREVER = 2**62
_TRIALS = 40
_DECREASE, _FLATTENING = 1e-4, 0.9  # Wolfe's two constants


class Probe:
    """A second state to try parameters on, so that a model's readers see only those it accepts."""

    def __init__(self, source: State, rates: Rates) -> None:
        network = source.network
        self.source, self.segments, trained = source, rates.segments, np.ones(network.size, bool)
        for slot in rates.frozen_slots(network):
            slot.view(trained)[:] = False
        self.positions = (every := tensors.positions(network))[trained[every]]
        self._flat, self._is_partial = np.zeros(network.size, source.dtype), bool(rates.frozen)
        self.row_values = functools.lru_cache(16)(self._row_values)

    @lazy
    def state(self) -> State:
        source, network = self.source, self.source.network
        start = blank(network, source.dtype)
        state = State(network, source.backend, source.buffers.precision, start)
        state.reserve(0)
        return state

    def _row_values(self, objective: Objective) -> int:
        (plan,) = lowering.summing(self.source.network, (objective,), (1,)).terms
        return passes.peak_width(passes.release(plan))

    def vector(self) -> np.ndarray:
        """The model's parameters. Those that are frozen are left out, and kept for `write`."""
        flat = self.source.backend.to_host(self.source.buffers.parameters)
        if self._is_partial:
            self._flat[:] = flat
        return flat[self.positions].astype(np.float64)

    def write(self, x: np.ndarray, state: State) -> np.ndarray:
        """Makes them one of the two states' parameters, and returns them as they were rounded."""
        self._flat[self.positions] = rounded = x.astype(state.dtype, copy=False)
        state.write(self._flat, state.buffers.parameters)
        return rounded.astype(np.float64, copy=False)


class Point(NamedTuple):
    """`value` and `gradient` have the weights and the penalty, and each of `losses` neither."""

    x: np.ndarray
    value: float
    gradient: np.ndarray
    losses: np.ndarray


class Landscape:
    """Each rank goes through its own rows, in order and in pieces, and all add up their results.

    With a `weight_decay`, even of 0, it serves an optimizer, and so has any L1 penalties too.
    """

    def __init__(
        self, probe: Probe, data: list[Dataset], weight_decay: float | None = None
    ) -> None:
        self._probe, self._data, self._group = probe, data, data[0].group
        self.weights = np.array([each.factor for each in data])
        self._rows = np.array([[each.all_rows] for each in data])
        decays = probe.positions < decay_end(probe.state.network.segments)
        self._penalty = weight_decay * decays if weight_decay else None
        self._l1 = None
        if weight_decay is not None and (network := probe.source.network).penalties:
            factors = np.zeros(network.size)
            for slot, l1 in network.penalties.items():
                slot.view(factors)[:] = l1
            self._l1 = factors[probe.positions]
        self.follow()
        values = sum(e.feed.rows * probe.row_values(o) for e, o in zip(data, self._objectives))
        most = max(each.feed.rows for each in data)
        steps = max(1, min(-(-values // _CALL_VALUES), most // _LEAST_ROWS))
        own = (each._replace(counts=[each.feed.rows], group=ALONE) for each in data)
        terms = [Batches(each, 1, False, False, probe.state.backend, steps) for each in own]
        self._batches, self._done = TermBatches(terms, self.weights.tolist()), 0
        streamed = any(streams.is_streamed(each.feed) for each in data)
        self._pieces = None if streamed else list(self._next_pieces())

    def follow(self) -> None:
        """Takes over the model's statistics."""
        source, state = self._probe.source, self._probe.state
        if source.network.norms:
            state.write(source.buffers.statistics, state.buffers.statistics)
        self._objectives = tuple(datasets.current(each.objective, state) for each in self._data)

    def _next_pieces(self) -> Iterable[tuple[Feeds, np.ndarray]]:
        for _ in range(self._batches.epoch_steps):
            feeds, table = self._batches.take(self._done, 1, 0, _FOREVER)
            table["all_rows"], self._done = self._rows, self._done + 1
            yield feeds, table

    def __call__(self, x: np.ndarray) -> Point:
        probe, terms = self._probe, len(self._data)
        state, sums = probe.state, np.zeros(terms + len(x))
        x, rows = probe.write(x, state), self._batches.most_rows
        with (
            self._group.together(),
            state.sum_program(rows, self._objectives, None, None, probe.segments) as program,
        ):
            for feeds, table in self._pieces or self._next_pieces():
                sums[:terms] += program.run(feeds, table)[:, 0]
                sums[terms:] += state.backend.to_host(state.buffers.gradients)[probe.positions]
        self._group.total(sums)
        losses, gradient = sums[:terms] / self._rows[:, 0], sums[terms:]
        value = dot(losses, self.weights)
        if self._penalty is not None:
            gradient += (pull := self._penalty * x)
            value += dot(pull, x) / 2
        if self._l1 is not None:
            gradient += (pull := self._l1 * np.sign(x))
            value += dot(pull, x)
        return Point(x, value, gradient, losses)

    def close(self) -> None:
        self._batches.close()

    def search(self, start: Point, direction: np.ndarray) -> tuple[Point, float] | None:
        """A lower point and its step's length, which meet the weak Wolfe conditions if any do.

        Those suit losses with kinks too (Lewis and Overton, 2013).
        """
        first_slope = slope = dot(start.gradient, direction)
        low, lowest, high, highest, length = 0.0, start, math.inf, math.inf, 1.0
        for _ in range(_TRIALS if -math.inf < slope < 0 else 0):
            point = self(start.x + length * direction)
            its_slope = dot(point.gradient, direction)
            enough = point.value <= start.value + _DECREASE * length * first_slope
            if enough and point.value < lowest.value and math.isfinite(its_slope + point.value):
                low, lowest, slope = length, point, its_slope
                if slope >= _FLATTENING * first_slope:
                    break
            elif not np.array_equal(point.x, lowest.x):
                high, highest = length, point.value
            elif high < math.inf:  # rounding leaves no room between the two ends
                break
            span = high - low
            # The least of a parabola, kept well within the ends.
            rise = highest - lowest.value - slope * span
            share = -slope * span / (2 * rise) if 0 < rise < math.inf else 0.0
            length = low + min(max(share, 0.1), 0.5) * span if high < math.inf else 3 * length
        return (lowest, low) if low else None
