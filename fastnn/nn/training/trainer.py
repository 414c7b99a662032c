"""Takes optimizer steps, and keeps the counters in step with them."""

import bisect
import functools
import itertools
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from fastnn import devices
from fastnn.errors import DivergenceError
from fastnn.formulas.optimizers import Optimizer, QuasiNewton
from fastnn.nn.data import datasets
from fastnn.nn.data.batches import batch_table
from fastnn.nn.data.group import ALONE, RANK_STRIDE, Group
from fastnn.nn.data.terms import TERM_STRIDE
from fastnn.nn.state import State
from fastnn.nn.training import statistics
from fastnn.nn.training.journal import Journal
from fastnn.nn.training.landscape import Probe
from fastnn.nn.training.rates import EVEN, Rates, RatesChecker
from fastnn.plan import lowering
from fastnn.plan.backend import Array, Feed, Program
from fastnn.plan.lowering import Objective
from fastnn.plan.operations import Statistics, UpdateKind
from fastnn.plan.parameters import stretches
from fastnn.schedules import Schedule

_update = functools.cache(UpdateKind)
_UNDONE = "The model is as it was before this call"


def _numbers(table: np.ndarray) -> Any:
    """0, 1, 2... for its batches. For one it is a plain 0, since arrays take long to work on."""
    return np.arange(len(table)) if len(table) > 1 else 0


def update_of(optimizer: object) -> UpdateKind:
    if not isinstance(optimizer, Optimizer):
        if isinstance(optimizer, QuasiNewton):
            name = type(optimizer).__name__
            raise TypeError(f"{name} looks at the loss several times in a step, so it needs fit")
        raise TypeError(f"optimizer must be one such as fastnn.Adam(), got {optimizer!r}")
    return _update(optimizer.rule, optimizer.clip_norm is not None)


def check_batch_rows(state: State, rows: int, rates: Rates = EVEN) -> None:
    if rows < 2 and rates.moving(state.network):
        raise ValueError(
            f"batch norm needs at least 2 rows in a batch to measure their spread, got {rows}; "
            "use larger batches, or fit(..., freeze_statistics=True)"
        )


def diverged(what: str, step: int, outcome: str, epoch: int | None = None) -> DivergenceError:
    where = "" if epoch is None else f" in epoch {epoch + 1}"
    return DivergenceError(
        f"training diverged{where}: {what} was not finite at step {step}. {outcome}. Lower the "
        "learning rate, set clip_norm on the optimizer, or scale the inputs and targets."
    )


class Tracked(NamedTuple):
    """A copy of the statistics buffer, and the batches that each norm has seen."""

    statistics: Array
    batches: tuple[int, ...]


class Trainer:
    """`train_step`, `forward` and `step` are actions for its `journal`."""

    def __init__(self, state: State) -> None:
        self.state, self.journal = state, Journal(state)
        self._batch = batch_table(0, 1)  # for one step at a time
        self.step_seconds: dict[object, float] = {}  # how long a step took last time, by its kind
        self.checked_rates = RatesChecker(state.network)
        self.probe = functools.lru_cache(2)(functools.partial(Probe, state))  # for some `Rates`

    def change_optimizer(self, name: str, waiting: tuple[str, ...] = ()) -> None:
        counters = self.state.counters
        if counters.optimizer:
            self.state.clear_moments()
        counters.optimizer, counters.optimizer_steps, counters.curvature = name, 0, None
        counters.waiting = waiting

    def _thaw(self, optimizer: Optimizer, rates: Rates) -> None:
        """Adam starts afresh, for all that is not frozen, when a parameter first joins in.

        Its bias corrections count one number of steps for all. On moments that are still 0, those
        of a late step would make the next hundreds of steps several times too long.
        """
        state, counters = self.state, self.state.counters
        waiting = tuple(key for key in counters.waiting if key in rates.frozen)
        if waiting != counters.waiting and optimizer.rule.moments > 1:
            slots = (s for key, s in state.network.parameters.items() if key not in rates.frozen)
            for start, _, size in stretches(slots):
                zeros = state.backend.zeros(size, state.dtype)
                for moment in state.buffers.moments:
                    state.backend.copy(zeros, moment[start : start + size])
            counters.optimizer_steps = 0
        counters.waiting = waiting

    def learning_rates(self, optimizer: Optimizer, ahead: int | np.ndarray) -> float | np.ndarray:
        """The learning rates that many steps from now."""
        if not isinstance(optimizer.lr, Schedule):
            return optimizer.lr
        steps = np.asarray(self._position(optimizer.lr) + ahead)
        rates = np.broadcast_to(optimizer.lr(steps), steps.shape)
        if not (valid := (rates >= 0) & (rates < math.inf)).all():
            bad = np.argmin(valid)
            raise ValueError(
                f"a learning rate must be finite and not negative, but {optimizer.lr} gives "
                f"{rates.flat[bad]} at its step {steps.flat[bad] + 1}"
            )
        return rates

    def _position(self, schedule: Schedule) -> int:
        counters = self.state.counters
        return counters.steps - counters.schedules.get(schedule.identity, counters.steps)

    def is_spent(self, optimizer: Optimizer, ahead: int = 0) -> bool:
        """Whether its schedule has decayed to zero that many steps from now."""
        return isinstance(optimizer.lr, Schedule) and not self.learning_rates(optimizer, ahead)

    def check_schedule(self, optimizer: Optimizer, steps: int) -> None:
        """Raises unless its schedule lasts for so many more steps."""
        if isinstance(optimizer.lr, Schedule) and self.is_spent(optimizer, steps - 1):
            left = bisect.bisect(range(steps), False, key=lambda i: self.is_spent(optimizer, i))
            position = self._position(optimizer.lr)
            raise ValueError(
                f"{optimizer.lr} has decayed to zero after {position + left} steps, and this "
                f"training would take it to {position + steps}; use a longer schedule or another "
                "one, or restart it with model.reset_optimizer()"
            )

    def count_passes(self, table: np.ndarray, tracks: bool, rates: Rates = EVEN) -> None:
        """Gives each batch its dropout key, and counts those that move the stored statistics."""
        counters, count, ahead = self.state.counters, len(table), _numbers(table)
        table["noise"] = counters.noise_key + ahead
        counters.noise_key += count
        if tracks and (tracked := counters.batches_tracked):
            if counters.running is not None:
                self._store_statistics(counters.running, self.state.buffers.statistics, rates)
                counters.running = None
            if rates.norms:
                moves = [norm not in rates.norms for norm in self.state.network.norms]
                table["tracked"] = max(itertools.compress(tracked, moves), default=0) + ahead
                counters.batches_tracked = tuple(n + count * m for n, m in zip(tracked, moves))
            else:
                table["tracked"] = max(tracked) + ahead
                counters.batches_tracked = tuple([n + count for n in tracked])

    def _store_statistics(self, moving: Array, frozen: Array, rates: Rates) -> None:
        """Each norm gets those of one of the two buffers."""
        state, joined, frozen = self.state, devices.to_host(moving).copy(), devices.to_host(frozen)
        for key, slot in state.network.statistics.items():
            if any(key.startswith(f"{norm.key}.") for norm in rates.norms):
                slot.view(joined)[:] = slot.view(frozen)
        state.write(joined, state.buffers.statistics)

    def run(
        self,
        program: Any,
        feed: Any,
        tables: np.ndarray,
        optimizer: Optimizer,
        tracks: bool,
        group: Group = ALONE,
        rates: Rates = EVEN,
    ) -> np.ndarray:
        """Within a change, one update for each batch. Returns their summed losses.

        A `SumProgram` has `Feeds` and a table for each term, and a `Program` one of each.
        """
        table = tables if tables.ndim == 1 else tables[0]
        state, count, ahead = self.state, len(table), _numbers(table)
        lr, counters = self.learning_rates(optimizer, ahead), state.counters
        if counters.optimizer != type(optimizer).__name__:
            self.change_optimizer(type(optimizer).__name__, rates.frozen)
        elif counters.waiting:
            self._thaw(optimizer, rates)
        if isinstance(optimizer.lr, Schedule):
            counters.schedules.setdefault(optimizer.lr.identity, counters.steps)
        coefficients = optimizer.coefficients(lr, ahead + (counters.optimizer_steps + 1))
        if count == 1:
            table["coefficients"][0, : len(coefficients)] = coefficients
        else:
            for column, values in zip(table["coefficients"].T, coefficients):
                column[:] = values
        if optimizer.clip_norm:
            table["clip_norm"] = optimizer.clip_norm
        if table is not tables or feed.x is not None:
            self.count_passes(table, tracks, rates)
        if group.rank:
            table["noise"] += group.rank * RANK_STRIDE
        if table is not tables:
            tables["noise"] = table["noise"] + TERM_STRIDE * np.arange(len(tables))[:, None]
        counters.steps += count
        counters.optimizer_steps += count
        return group.total(program.run(feed, tables))

    def train_step(
        self,
        feed: Feed,
        objective: Objective,
        optimizer: Optimizer,
        update: UpdateKind,
        rates: Rates = EVEN,
    ) -> float:
        state = self.state
        if rates is EVEN:
            loan = state.program(feed.rows, lowering.training, objective, update, Statistics.TRACK)
        else:
            stays = rates.norms and not rates.moving(state.network)
            used = Statistics.STORED if stays else Statistics.TRACK
            kind = datasets.current(objective, state), update, used, None, *rates[:2]
            loan = state.program(feed.rows, lowering.training, *kind)
        with loan as program:
            return self._one_update(program, feed, optimizer, feed.rows, rates) / feed.rows

    def step(
        self,
        feed: Feed,
        optimizer: Optimizer,
        update: UpdateKind,
        rates: Rates,
        earlier: Tracked | None,
    ) -> None:
        """`feed.x` holds the gradients, and `feed.rows` rows have moved the statistics for them.

        The frozen norms go back to their `earlier` statistics.
        """
        if earlier:
            counters, norms = self.state.counters, self.state.network.norms
            self._store_statistics(self.state.buffers.statistics, earlier.statistics, rates)
            counts = zip(norms, earlier.batches, counters.batches_tracked)
            counters.batches_tracked = tuple(a if n in rates.norms else b for n, a, b in counts)
        if feed.x is not self.state.buffers.gradients:
            self.state.write(feed.x, self.state.buffers.gradients)
        with self.state.program(1, lowering.updating, update, rates.segments) as program:
            self._one_update(program, Feed(1, None), optimizer, feed.rows, rates)

    def _one_update(
        self, program: Program, feed: Feed, optimizer: Optimizer, rows: int, rates: Rates
    ) -> float:
        state = self.state
        self._batch["rows"] = feed.rows
        total = self.run(program, feed, self._batch, optimizer, True, ALONE, rates).item()
        if not math.isfinite(total):
            raise diverged("the loss or a weight", state.counters.steps, _UNDONE)
        if state.counters.batches_tracked:
            statistics.count_rows(state, state.counters.fitted_rows + rows)
        return total

    def forward(self, feed: Feed, rates: Rates) -> tuple[Program, np.ndarray]:
        """Gives the program that now holds what `backward` needs, and its batch."""
        state, table = self.state, batch_table(0, feed.rows)
        if feed.out is None:
            shape = feed.rows, state.network.outputs
            feed = feed._replace(out=state.backend.empty(shape, state.result_dtype))
        with state.program(feed.rows, lowering.differentiation, *rates[:2]) as program:
            self.count_passes(table, True, rates)
            program.run(feed, table)
        if state.network.norms and not self._is_finite(state.buffers.statistics):
            raise diverged("a stored statistic", state.counters.steps, _UNDONE)
        return program, table

    def _is_finite(self, array: Array) -> bool:
        row, limit = array.reshape((1, array.size)), sys.float_info.max
        return self.state.backend.find_invalid(row, -limit, limit, False) < 0
