"""The loop of `fit`: epochs of compiled steps, with validation, early stopping and callbacks."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastnn.formulas.optimizers import Optimizer
from fastnn.formulas.random import IN_ORDER
from fastnn.nn import calibration
from fastnn.nn.data import Dataset
from fastnn.nn.state import Snapshot, State
from fastnn.nn.trainer import Trainer, batch_table, check_batch_rows, update_of
from fastnn.plan import lowering

FEW_ROWS = 256  # too few to measure statistics that were trained on more
_CALL_SECONDS = 0.05  # Python sees Ctrl-C only between compiled calls
_CALL_STEPS = 4096


@dataclass
class History:
    """What one call of `fit` did, with a float for each epoch.

    `loss` is the mean over the epoch's rows, as each batch had it before its update. `val_loss` is
    empty with no validation data. `best_epoch` is the index of the least `val_loss`.
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None


def mean_loss(state: State, data: Dataset) -> float:
    with state.program(None, lowering.evaluation, data.objective) as program:
        return program.sweep(data.feed) / data.feed.rows


@dataclass
class Fit:
    """One call of `fit`, on checked arguments. Making it changes nothing in the model."""

    trainer: Trainer
    data: Dataset
    validation: Dataset | None
    optimizer: Optimizer
    epochs: int
    batch_size: int
    shuffle: bool
    patience: int | None
    callbacks: Sequence[Callable[[History], object]]
    recalibrate: bool
    freeze_statistics: bool | None

    def __post_init__(self) -> None:
        state = self.state = self.trainer.state
        rows = self.data.feed.rows
        if self.freeze_statistics is None:
            self.freeze_statistics = rows < min(FEW_ROWS, state.counters.fitted_rows)
        self.tracks = bool(state.network.norms) and not self.freeze_statistics
        self.batch_size = min(self.batch_size, rows)
        if self.tracks:
            check_batch_rows(state, self.batch_size)
        # A last batch of one row has no statistics, so that row joins the batch before it.
        joins = self.tracks and rows % self.batch_size == 1
        self.epoch_steps = -(-rows // self.batch_size) - joins
        self.update = update_of(self.optimizer)
        frozen = bool(state.network.norms) and not self.tracks
        self.kind = (
            self.batch_size + joins,
            lowering.training,
            self.data.objective,
            self.update,
            frozen,
        )
        if self.patience is None and not self.callbacks:
            self.trainer.rates(self.optimizer, np.array([self.epochs * self.epoch_steps - 1]))
        self.history = History()
        self._done, self._epoch_sum = 0, 0.0
        self._best: Snapshot | None = None
        self._calibrated = -1  # the state's version when it last was

    def run(self, progress: bool | None) -> History:
        state, total = self.state, self.epochs * self.epoch_steps
        watched = bool(self.validation or self.callbacks)
        state.reserve(self.update.rule.moments)
        self.trainer.settle()
        with _progress_bar(progress, total, self.history) as show:
            while self._done < total:
                # With nobody to look at each epoch, one compiled call may run many.
                goal = self._done + self.epoch_steps if watched else total
                while self._done < goal:
                    self._train(goal)
                    show(self._done)
                if watched and self._review():
                    break
        if self._best:
            state.restore(self._best)
        if self.tracks and self.recalibrate and self._done:
            self._calibrate()
        self.trainer.settle()
        return self.history

    def _train(self, goal: int) -> None:
        """One compiled call, of as many steps toward `goal` as take a short while."""
        trainer, rows = self.trainer, self.data.feed.rows
        affordable = int(_CALL_SECONDS / trainer.step_seconds.get(self.kind, _CALL_SECONDS))
        count = min(goal - self._done, max(1, affordable), _CALL_STEPS)
        epochs, positions = np.divmod(np.arange(self._done, self._done + count), self.epoch_steps)
        ahead, starts = epochs - epochs[0], positions * self.batch_size
        sizes = np.where(positions == self.epoch_steps - 1, rows - starts, self.batch_size)
        order = self.state.counters.order_key + ahead if self.shuffle else IN_ORDER
        table = batch_table(starts, sizes, order)
        with self.state.program(*self.kind) as program:
            start = time.perf_counter()
            results = trainer.run(
                program, self.data.feed, table, self.optimizer, self.tracks, epochs
            )
            trainer.step_seconds[self.kind] = (time.perf_counter() - start) / count
        self._done += count
        finished = self._done // self.epoch_steps - int(epochs[0])
        sums = np.zeros(finished + 1)
        sums[0] = self._epoch_sum
        np.add.at(sums, ahead, results)  # one by one, so that the bits do not depend on `count`
        self.history.loss += (sums[:-1] / rows).tolist()
        self._epoch_sum = sums[-1]
        self.state.counters.order_key += finished

    def _calibrate(self) -> None:
        if self._calibrated != self.state.buffers.version:
            calibration.recalibrate(self.state, self.data.feed)
            self._calibrated = self.state.buffers.version

    def _review(self) -> bool:
        """Validates, calls back, and says whether to stop. Both see the data's own statistics."""
        state, running = self.state, None
        if self.tracks and (self.recalibrate or calibration.remembers_start(state)):
            if not self.recalibrate:
                running = state.backend.to_host(state.buffers.statistics).copy()
            self._calibrate()
            state.counters.running = running  # so that a copy made now resumes from them too
        try:
            stalled = self._validate()
            answers = [callback(self.history) for callback in self.callbacks]
        finally:
            if running is not None:
                state.counters.running = None
            if running is not None and state.buffers.version == self._calibrated:
                state.write(running, state.buffers.statistics)
        return stalled or any(isinstance(answer, bool | np.bool_) and answer for answer in answers)

    def _validate(self) -> bool:
        """Whether patience has run out."""
        if not self.validation:
            return False
        history, loss = self.history, mean_loss(self.state, self.validation)
        best = -1 if history.best_epoch is None else history.best_epoch
        epoch = len(history.val_loss)
        history.val_loss.append(loss)
        if loss < (history.val_loss[best] if best >= 0 else math.inf):
            history.best_epoch = epoch
            if self.patience is not None:
                self._best = self.state.snapshot(self._best)
            return False
        return self.patience is not None and epoch - best >= self.patience


@contextlib.contextmanager
def _progress_bar(
    wanted: bool | None, total: int, history: History
) -> Iterator[Callable[[int], Any]]:
    """Gives a function that shows how many steps are done."""
    if wanted is None:
        wanted = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not wanted:
        yield lambda done: None
        return
    from tqdm import tqdm

    def show(done: int) -> None:
        latest = {
            name: values[-1] for name in ("loss", "val_loss") if (values := getattr(history, name))
        }
        bar.set_postfix({"epoch": len(history.loss), **latest}, refresh=False)
        bar.update(done - bar.n)

    with tqdm(total=total, unit="step") as bar:
        yield show
        show(bar.n)
