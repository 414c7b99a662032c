"""Takes optimizer steps, keeps the counters in step with them, and rolls back when they diverge."""

import math
import sys
from typing import Any

import numpy as np

from fastnn.errors import DivergenceError
from fastnn.formulas.optimizers import Optimizer
from fastnn.formulas.random import IN_ORDER
from fastnn.nn.group import ALONE, RANK_STRIDE, Group
from fastnn.nn.state import Snapshot, State
from fastnn.plan.backend import BATCH, Array, Feed, Program
from fastnn.plan.steps import Update
from fastnn.schedules import Schedule

FEW_ROWS = 256  # too few to measure statistics that were trained on more
_SNAPSHOT_STEPS = 128  # a snapshot costs about one update, so this keeps it under 1%


def batch_table(
    start: int | np.ndarray, rows: int | np.ndarray, order: int | np.ndarray = IN_ORDER
) -> np.ndarray:
    """Batches with no optimizer's coefficients yet."""
    table = np.zeros(getattr(start, "size", 1), BATCH)
    table["start"], table["rows"], table["order"] = start, rows, order
    return table


def _numbers(table: np.ndarray) -> Any:
    """0, 1, 2... for its batches. For one it is a plain 0, since arrays take long to work on."""
    return np.arange(len(table)) if len(table) > 1 else 0


def rows_so_far(state: State, rows: int) -> int:
    """The size of the data after one more batch of a loop of the user's own, if it may matter."""
    return max(rows, min(state.counters.fitted_rows + rows, FEW_ROWS))


def update_of(optimizer: object) -> Update:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be one such as fastnn.Adam(), got {optimizer!r}")
    return Update(optimizer.rule, optimizer.clip_norm is not None)


def check_batch_rows(state: State, rows: int) -> None:
    if rows < 2 and state.network.norms:
        raise ValueError(
            f"batch norm needs at least 2 rows in a batch to measure their spread, got {rows}; "
            "use larger batches, or fit(..., freeze_statistics=True)"
        )


class Trainer:
    def __init__(self, state: State) -> None:
        self.state = state
        self.step_seconds: dict[object, float] = {}  # how long a step took last time, by its kind
        self._snapshot: Snapshot | None = None
        self._age = _SNAPSHOT_STEPS

    def settle(self) -> None:
        """No rollback goes back past the state as it is when the next step starts."""
        self._age = _SNAPSHOT_STEPS

    def rates(self, optimizer: Optimizer, ahead: int | np.ndarray) -> float | np.ndarray:
        """The learning rates that many steps from now."""
        if not isinstance(optimizer.lr, Schedule):
            return optimizer.lr
        counters = self.state.counters
        start = counters.schedules.get(optimizer.lr.identity, counters.steps)
        steps = np.asarray(counters.steps - start + ahead)
        rates = np.broadcast_to(optimizer.lr(steps), steps.shape)
        if not (rates > 0).all():
            spent = steps.flat[np.argmin(rates > 0)] + 1
            raise ValueError(
                f"{optimizer.lr} has decayed to zero by its step {spent}, "
                "which this training reaches; use a longer schedule or another one, or restart it "
                "with model.reset_optimizer()"
            )
        return rates

    def count_passes(self, table: np.ndarray, tracked_rows: int) -> None:
        """Gives each batch its dropout key. `tracked_rows` is the data's size, or 0 if frozen."""
        counters, count, ahead = self.state.counters, len(table), _numbers(table)
        table["noise"] = counters.noise_key + ahead
        counters.noise_key += count
        if tracked_rows and counters.batches_tracked:
            if counters.running is not None:
                self.state.write(counters.running, self.state.buffers.statistics)
                counters.running = None
            table["tracked"] = max(counters.batches_tracked) + ahead
            counters.batches_tracked = tuple([n + count for n in counters.batches_tracked])
            counters.fitted_rows = max(counters.fitted_rows, tracked_rows)

    def run(
        self,
        program: Program,
        feed: Feed,
        table: np.ndarray,
        optimizer: Optimizer,
        tracked_rows: int = 0,
        epochs: np.ndarray | None = None,
        group: Group = ALONE,
    ) -> np.ndarray:
        """One update for each batch; returns their summed losses. `epochs` is for errors."""
        state, count, ahead = self.state, len(table), _numbers(table)
        rates = self.rates(optimizer, ahead)
        self.keep_snapshot()
        counters = state.counters
        if counters.optimizer != type(optimizer).__name__:
            if counters.optimizer:
                state.clear_moments()
            counters.optimizer, counters.optimizer_steps = type(optimizer).__name__, 0
        if isinstance(optimizer.lr, Schedule):
            counters.schedules.setdefault(optimizer.lr.identity, counters.steps)
        columns = table["coefficients"].T if count > 1 else table["coefficients"][0]
        coefficients = optimizer.coefficients(rates, ahead + (counters.optimizer_steps + 1))
        for i, value in enumerate(coefficients):
            columns[i] = value
        if optimizer.clip_norm:
            table["clip_norm"] = optimizer.clip_norm
        # The counters move first: Ctrl-C is raised only once the compiled steps are done.
        if feed.x is not None:
            self.count_passes(table, tracked_rows)
        if group.rank:
            table["noise"] += group.rank * RANK_STRIDE
        counters.steps += count
        counters.optimizer_steps += count
        self._age += count
        try:
            results = group.total(program.run(feed, table))
        except BaseException:
            # The first run of a program compiles it, so there the steps may not have been taken.
            if self._age == count or not self._finite(state.view().arrays):
                self._roll_back()
            self.settle()
            raise
        finally:
            state.changed()
        if not math.isfinite(np.add.reduce(results) if count > 1 else results[0]):
            failed = int(np.argmin(np.isfinite(results)))
            epoch = None if epochs is None else int(epochs[failed])
            raise self._diverged("the loss or a weight", counters.steps - count + failed + 1, epoch)
        return results

    def keep_snapshot(self) -> None:
        """Makes sure that there is a recent state to go back to."""
        if self._age >= _SNAPSHOT_STEPS:
            self._snapshot, self._age = self.state.snapshot(self._snapshot), 0

    def check_statistics(self, epoch: int | None = None) -> None:
        """For a pass that has written the statistics, and has no loss that would show a fault."""
        if self.state.network.norms and not self._finite([self.state.buffers.statistics]):
            raise self._diverged("a stored statistic", self.state.counters.steps, epoch)

    def _diverged(self, what: str, step: int, epoch: int | None) -> DivergenceError:
        where = "" if epoch is None else f" in epoch {epoch + 1}"
        return DivergenceError(
            f"training diverged{where}: {what} was not finite at step {step}. "
            f"The model is back where it was after step {self._roll_back()}. Lower the "
            "learning rate, set clip_norm on the optimizer, or scale the inputs and targets."
        )

    def _finite(self, arrays: list[Array]) -> bool:
        find, limit = self.state.backend.find_invalid, sys.float_info.max
        return all(
            find(array.reshape((1, array.size)), -limit, limit, False) < 0 for array in arrays
        )

    def _roll_back(self) -> int:
        assert self._snapshot
        self.state.restore(self._snapshot)
        self._age = 0
        return self.state.counters.steps
