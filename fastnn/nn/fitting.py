"""The loop of `fit`: epochs of compiled steps, with validation, early stopping and callbacks."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastnn.errors import DivergenceError
from fastnn.formulas.optimizers import Optimizer
from fastnn.nn import calibration, streams
from fastnn.nn.batches import Batches
from fastnn.nn.data import Dataset
from fastnn.nn.state import Snapshot, State
from fastnn.nn.trainer import FEW_ROWS, Trainer, check_batch_rows, update_of
from fastnn.pickles import Picklable
from fastnn.plan import lowering
from fastnn.plan.backend import Feed

_CALL_SECONDS = 0.05  # Python sees Ctrl-C only between compiled calls
_CALL_STEPS = 4096


@dataclass
class History(Picklable):
    """What one call of `fit` did, with a float for each epoch.

    `loss` is the mean over the epoch's rows, as each batch had it before its update. `val_loss` is
    empty with no validation data. `best_epoch` is the index of the least `val_loss`. `rank` is this
    process's in `comm`, so that a callback can act on one rank only.
    """

    loss: list[float] = field(default_factory=list)
    val_loss: list[float] = field(default_factory=list)
    best_epoch: int | None = None
    rank: int = field(default=0, compare=False, repr=False)


def checked_callbacks(callbacks: Any) -> list[Callable[..., object]]:
    callbacks = [callbacks] if callable(callbacks) else list(callbacks or ())
    if not all(map(callable, callbacks)):
        raise TypeError(f"callbacks must be functions of (model, history), got {callbacks!r}")
    return callbacks


def check_validation(validation_data: object, patience: object) -> None:
    if validation_data is None:
        if patience is not None:
            raise ValueError("patience needs validation_data, to tell which epoch is best")
    elif not isinstance(validation_data, tuple | list) or len(validation_data) not in (2, 3):
        raise TypeError("validation_data must be a tuple (X, y) or (X, y, sample_weight)")


def mean_loss(state: State, data: Dataset) -> float:
    with data.group.together(), state.program(None, lowering.evaluation, data.objective) as program:
        total = sum(map(program.sweep, streams.in_order(data.feed, state.backend)))
    return sum(data.group.gather(total)) / data.all_rows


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
        rows, self.group = self.data.all_rows, self.data.group
        if self.freeze_statistics is None:
            fitted_rows = self.group.gather(state.counters.fitted_rows)[0]
            self.freeze_statistics = rows < min(FEW_ROWS, fitted_rows)
        self.tracks = bool(state.network.norms) and not self.freeze_statistics
        size = min(self.batch_size, rows)
        if self.tracks:
            check_batch_rows(state, size)
        # A last batch of one row has no statistics, so that row joins the batch before it.
        joins = self.tracks and rows % size == 1
        self.batches = Batches(self.data, size, joins, self.shuffle, state.backend)
        self.epoch_steps, self.update = self.batches.epoch_steps, update_of(self.optimizer)
        frozen = bool(state.network.norms) and not self.tracks
        plan = lowering.training, self.data.objective, self.update, frozen, self.group.peers
        self.kind = self.batches.most_rows, *plan
        self._has_callbacks = any(self.group.gather(bool(self.callbacks)))
        with self.group.together():
            if (
                self.patience is None
                and not self._has_callbacks
                and self.epochs
                and not self.group.rank
            ):
                self.trainer.rates(self.optimizer, np.array([self.epochs * self.epoch_steps - 1]))
        self.history = History(rank=self.group.rank)
        self._done, self._epoch_sum = 0, 0.0
        self._sample: tuple[Feed, np.ndarray] | None = None
        self._best: Snapshot | None = None
        self._calibrated = -1  # the state's version when it last was

    def run(self, progress: bool | None) -> History:
        state, total = self.state, self.epochs * self.epoch_steps
        watched = bool(self.validation) or self._has_callbacks
        self.group.broadcast(state)
        state.reserve(self.update.rule.moments)
        self.trainer.settle()
        bar = _progress_bar(False if self.group.rank else progress, total, self.history)
        try:
            with bar as show, contextlib.closing(self.batches):
                while self._done < total:
                    # With nobody to look at each epoch, one compiled call may run many.
                    goal = self._done + self.epoch_steps if watched else total
                    while self._done < goal:
                        self._train(goal)
                        show(self._done)
                    if watched and self._review():
                        break
        except DivergenceError:
            self._best = None  # the error says where the model is
            raise
        finally:
            if self._best:
                state.restore(self._best)
                self.trainer.settle()
        if self.tracks and self.recalibrate and self._done:
            self._calibrate()
        self.trainer.settle()
        return self.history

    def _train(self, goal: int) -> None:
        """One compiled call, of as many steps toward `goal` as take a short while."""
        trainer, group, rows = self.trainer, self.group, self.data.all_rows
        affordable = int(_CALL_SECONDS / trainer.step_seconds.get(self.kind, _CALL_SECONDS))
        wanted = min(goal - self._done, max(1, affordable), _CALL_STEPS)
        count = min(group.gather(self.batches.available(self._done, wanted)))
        with group.together():
            feed, table = self.batches.take(
                self._done, count, self.state.counters.order_key, self.epochs
            )
        epochs = np.arange(self._done, self._done + count) // self.epoch_steps
        with self.state.program(*self.kind) as program:
            start = time.perf_counter()
            results = trainer.run(
                program, feed, table, self.optimizer, rows * self.tracks, epochs, group
            )
            whole_steps = table["all_rows"].sum() / min(self.batch_size, rows)
            trainer.step_seconds[self.kind] = (time.perf_counter() - start) / whole_steps
        self._done += count
        finished = self._done // self.epoch_steps - int(epochs[0])
        sums = np.zeros(finished + 1)
        sums[0] = self._epoch_sum
        np.add.at(sums, epochs - epochs[0], results)  # one by one, so that `count` changes no bits
        self.history.loss += (sums[:-1] / rows).tolist()
        self._epoch_sum = sums[-1]
        self.state.counters.order_key += finished

    def _calibrate(self) -> None:
        if any(self.group.gather(self._calibrated != self.state.buffers.version)):
            with self.group.together():
                self._sample = self._sample or calibration.sample_of(self.data, self.state.backend)
            calibration.recalibrate(self.state, *self._sample, self.group.peers)
            self.trainer.check_statistics(len(self.history.loss) - 1)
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
            with self.group.together():
                answers = [callback(self.history) for callback in self.callbacks]
        finally:
            if running is not None:
                state.counters.running = None
            if running is not None and state.buffers.version == self._calibrated:
                state.write(running, state.buffers.statistics)
        stops = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        return any(self.group.gather(stalled or stops))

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
        show(int(bar.n))
