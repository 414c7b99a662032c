"""The loop of `fit`: epochs of compiled steps, with validation, early stopping and callbacks."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fastnn.errors import DivergenceError
from fastnn.formulas.optimizers import Optimizer
from fastnn.nn.data import datasets, streams
from fastnn.nn.data.batches import Batches
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.data.terms import TermBatches
from fastnn.nn.state import Counters, Snapshot, State
from fastnn.nn.training import statistics
from fastnn.nn.training.history import History, progress_bar
from fastnn.nn.training.interrupts import Interrupts
from fastnn.nn.training.rates import EVEN, Rates
from fastnn.nn.training.trainer import Trainer, check_batch_rows, diverged, update_of
from fastnn.pickles import Picklable
from fastnn.plan import lowering
from fastnn.plan.operations import Statistics

_CALL_SECONDS = 0.05  # Python sees Ctrl-C only between compiled calls
_CALL_STEPS = 4096


class Callback(Picklable):
    """One of fastnn's own callbacks."""

    def _check(self, model: Any, validated: bool, rank: int) -> None:
        """Raises before the first step whatever error the first call would."""
        raise NotImplementedError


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


def mean_loss(state: State, *terms: Dataset) -> float:
    """The sum of each one's mean loss times its factor."""

    def total(data: Dataset) -> float:
        objective = datasets.current(data.objective, state)
        with state.program(None, lowering.evaluation, objective) as program:
            return sum(map(program.sweep, streams.in_order(data.feed, state.backend)))

    group = terms[0].group
    with group.together():
        own = state.read(lambda: [total(data) for data in terms])
    sums = map(sum, zip(*group.gather(own)))
    return sum(data.factor * each / data.all_rows for data, each in zip(terms, sums))


@dataclass
class Fit:
    """One call of `fit`, on checked arguments. Making it only gives a model rank 0's state."""

    trainer: Trainer
    data: Dataset
    validation: Dataset | None
    terms: list[Dataset]
    optimizer: Optimizer
    epochs: int
    batch_size: int
    shuffle: bool
    patience: int | None
    callbacks: Sequence[Callable[[History], object]]
    recalibrate: bool
    freeze_statistics: bool | None
    rates: Rates = EVEN
    by_steps: bool = False  # whether `epochs` counts steps instead

    def __post_init__(self) -> None:
        self.state, self.group = self.trainer.state, self.data.group
        self.history = History(rank=self.group.rank, terms=[[] for _ in self.terms])
        self._weights = np.array([each.factor for each in (self.data, *self.terms)])
        self._sample: statistics.Sample | None = None
        self._checksum: int | None = None  # of the data, if that decides about the statistics
        self._first_statistics: np.ndarray | None = None
        self._has_callbacks = any(self.group.gather(bool(self.callbacks)))
        self._norms = self.rates.moving(self.state.network)
        self.tracks, self._done = False, 0
        self._first = 0  # `_done` at the start: the steps that an earlier call took in this epoch
        self._marked = 0  # the steps that a divergence cannot undo
        self._best: Snapshot | None = None
        self._calibrated = 0  # the state's stamp when it last was
        self._interrupts = Interrupts()
        self.group.broadcast(self.state)
        self._prepare()

    def _prepare(self) -> None:
        state, rows, backend = self.state, self.data.all_rows, self.state.backend
        if self.terms or self.data.objective.order:
            self._require_stored_statistics("terms=" if self.terms else "a loss on derivatives")
        self.size = min(self.batch_size, rows)
        self.tracks = bool(self._norms) and not self._keeps_statistics()
        if self.tracks:
            check_batch_rows(state, self.size)
        # A last batch of one row has no statistics, so that row joins the batch before it.
        joins = self.tracks and rows % self.size == 1
        self.batches: Any = Batches(self.data, self.size, joins, self.shuffle, backend)
        self.epoch_steps, self.update = self.batches.epoch_steps, update_of(self.optimizer)
        terms, (*shape, taken) = [self.batches], state.counters.place or (0,)
        if self.by_steps and shape == [rows, self.size] and taken < self.epoch_steps:
            self._done = self._first = taken
        for data in self.terms:
            whole = data.all_rows < self.epoch_steps
            steps = 1 if whole else self.epoch_steps
            terms.append(Batches(data, 1, False, self.shuffle and not whole, backend, steps))
        if self.terms:
            self.batches = TermBatches(terms, self._weights.tolist())
        self._epoch_sums = np.zeros(2 * len(terms))  # of the losses, and then of the rows
        objectives = (each.objective for each in (self.data, *self.terms))
        options = self.update, self.tracks, self.group.ranks, self.rates
        self._kind = self.batches.most_rows, *options, *objectives
        if self.epochs:  # a training that may stop early also stops where its schedule ends
            open_ended = self.patience is not None or self._has_callbacks
            steps = 1 if open_ended else self._total - self._first
            self.trainer.check_schedule(self.optimizer, steps)
            state.reserve(self.update.rule.moments)

    @property
    def _total(self) -> int:
        """What `_done` is to reach."""
        return self._first + self.epochs if self.by_steps else self.epochs * self.epoch_steps

    def _require_stored_statistics(self, what: str) -> None:
        if self._norms and not self.freeze_statistics:
            raise lowering.mixes_rows(self.state.network, what)

    def _program(self) -> contextlib.AbstractContextManager[Any]:
        state, rows, ranks = self.state, self.batches.most_rows, self.group.ranks
        objectives = [datasets.current(each.objective, state) for each in (self.data, *self.terms)]
        segments, frozen, _ = self.rates
        if self.terms:
            return state.sum_program(rows, tuple(objectives), self.update, ranks, segments)
        used = Statistics.STORED if state.network.norms and not self.tracks else Statistics.TRACK
        kind = *objectives, self.update, used, ranks, segments, frozen
        return state.program(rows, lowering.training, *kind)

    def _keeps_statistics(self) -> bool:
        """The same data gets the same answer as before, so that two calls are one long run."""
        state, counters = self.state, self.state.counters
        if self.freeze_statistics is not None or not self.epochs:
            return bool(self.freeze_statistics)
        if self.size == 1:
            return counters.fitted_rows > 1
        self._checksum = statistics.checksum(self.data)
        if self._checksum == counters.fitted_data:
            return counters.keeps_statistics
        if counters.fitted_rows <= 1:
            return False
        measured = statistics.measure(state, self._sampled(), tuple(self._norms))
        choice = statistics.choose(state, self._sampled(), measured)
        if choice is statistics.Choice.REPLACE and self.recalibrate:
            self._first_statistics = measured
        return choice is statistics.Choice.KEEP

    def _sampled(self) -> statistics.Sample:
        if self._sample is None:
            with self.group.together():
                self._sample = statistics.sample_of(self.data, self.state.backend)
        return self._sample

    def run(self, progress: bool | None) -> History:
        if not self.epochs:
            return self.history
        total = self._total
        self._mark()
        wanted = False if self.group.rank else progress
        bar = progress_bar(wanted, total - self._first, self.history)
        try:
            with bar as show, contextlib.closing(self.batches), self._interrupts.installed():
                self._loop(total, show)
        except BaseException as error:
            vars(error)["history"] = self.history
            raise
        return self.history

    def _loop(self, total: int, show: Callable[[int], object]) -> None:
        watched = bool(self.validation) or self._has_callbacks
        try:
            while self._done < total and not self.history.converged:
                # With nobody to look at each epoch, one compiled call may run many.
                left = self.epoch_steps - self._done % self.epoch_steps
                goal = min(self._done + left, total) if watched else total
                while self._done < goal and not self.history.converged:
                    self._train(goal)
                    show(self._done - self._first)
                if watched and (self._review() or self._is_spent()):
                    break
                if watched and self._done < total:
                    self._mark()  # this epoch has been reported
        finally:
            if self._best:
                self.state.restore(self._best)
        if self.tracks and self.recalibrate and not self._best:  # that one has its statistics
            self._calibrate()

    def _is_spent(self) -> bool:
        return self.trainer.is_spent(self.optimizer)

    def _mark(self) -> None:
        self.trainer.journal.mark()
        self._marked = self._done

    def _go_back(self) -> None:
        self.trainer.journal.undo()
        for losses in self.history.loss, *self.history.terms:
            del losses[self._marked // self.epoch_steps :]

    def _diverged(self, what: str, step: int, epoch: int) -> DivergenceError:
        self._go_back()
        outcome = f"The model is back where it was after step {self.state.counters.steps}"
        if self._best and (best := self.history.best_epoch) is not None:
            outcome = f"The model is back where it was after its best epoch, {best + 1}"
        return diverged(what, step, outcome, epoch)

    def _train(self, goal: int) -> None:
        """One compiled call, of as many steps toward `goal` as take a short while."""
        group, seconds = self.group, self.trainer.step_seconds.get(self._kind)
        affordable = int(_CALL_SECONDS / (seconds or _CALL_SECONDS))
        wanted = min(goal - self._done, max(1, affordable), _CALL_STEPS)
        count = min(group.gather(self.batches.available(self._done, wanted)))
        with group.together():
            order_key = self.state.counters.order_key - (self._done == self._first > 0)
            epochs = -(-self._total // self.epoch_steps)
            feed, table = self.batches.take(self._done, count, order_key, epochs)
        if self.trainer.journal.is_due(self._done - self._marked, self.size):
            self._mark()
        # The first call compiles, which is too long to wait for; it has no steps to lose.
        with self._interrupts if seconds else contextlib.nullcontext():
            self.state.change(self._take_steps, feed, table)

    def _take_steps(self, feed: Any, tables: np.ndarray) -> None:
        state, trainer, count = self.state, self.trainer, tables.shape[-1]
        epochs = np.arange(self._done, self._done + count) // self.epoch_steps
        try:
            if self._done == self._first:
                self._begin()
            with self._program() as program:
                start = time.perf_counter()
                options = self.optimizer, self.tracks, self.group, self.rates
                found = trainer.run(program, feed, tables, *options)
                seconds = time.perf_counter() - start
        except BaseException:
            self._go_back()
            raise
        results = found.reshape(-1, count).T  # with a column for each term
        if not math.isfinite(np.add.reduce(found, None)):
            failed = int(np.argmin(np.isfinite(results).all(1)))
            step = state.counters.steps - count + failed + 1
            raise self._diverged("the loss or a weight", step, int(epochs[failed]))
        trainer.step_seconds[self._kind] = (
            seconds * self.size / tables["all_rows"].flat[:count].sum()
        )
        self._done += count
        finished, taken = divmod(self._done - int(epochs[0]) * self.epoch_steps, self.epoch_steps)
        if taken and self._done == self._total:  # it counts as an epoch, until a call goes on in it
            finished, state.counters.place = finished + 1, (self.data.all_rows, self.size, taken)
        sums, terms = np.zeros((finished + 1, len(self._epoch_sums))), len(self._weights)
        sums[0], rows = self._epoch_sums, tables["all_rows"].reshape(-1, count).T
        # One by one, so that `count` changes no bits.
        np.add.at(sums, epochs - epochs[0], np.concatenate([results, rows], 1))
        self._report(sums[:-1, :terms] / sums[:-1, terms:])
        self._epoch_sums = sums[-1]
        state.counters.order_key += finished
        self._count_epochs(finished)

    def _report(self, losses: np.ndarray) -> None:
        """Adds some epochs to the history. `losses` has a column for each term."""
        self.history.loss += np.add.reduce(losses * self._weights, 1).tolist()
        for i, listed in enumerate(self.history.terms, 1):
            listed += losses[:, i].tolist()

    def _count_epochs(self, finished: int) -> None:
        state, counters, rows = self.state, self.state.counters, self.data.all_rows
        counters.epochs = (counters.epochs or 0) + finished
        if self.tracks:
            statistics.count_rows(state, rows)
        elif state.network.norms:  # the weights now rest on these statistics, whatever they are
            counters.fitted_rows = max(counters.fitted_rows, rows)

    def _begin(self) -> None:
        state, counters = self.state, self.state.counters
        counters.fitted_data, counters.keeps_statistics = self._checksum, not self.tracks
        if counters.epochs is None:
            counters.epochs = counters.steps // self.epoch_steps
        counters.place = ()
        if self._first:
            counters.order_key -= 1
            counters.epochs = max(counters.epochs - 1, 0)
        if self._first_statistics is not None:  # Batch Renorm would take long to follow the data
            state.write(self._first_statistics, state.buffers.statistics)
            counters.running = None

    def _calibrate(self) -> None:
        """Stores measured statistics. Without `recalibrate`, they only stand in for a while."""
        state = self.state
        if not any(self.group.gather(self._calibrated != state.stamp)):
            return
        # Batch Renorm has trained with its stored statistics, so those stay.
        layers = tuple(norm for norm in self._norms if not getattr(norm, "renorm", None))
        found = statistics.measure(state, self._sampled(), layers)
        if not np.isfinite(found).all():
            epoch = len(self.history.loss) - 1
            raise self._diverged("a stored statistic", state.counters.steps, epoch)
        counters = state.counters.copy()
        if self.recalibrate:
            counters.fitted_rows = self.data.all_rows
        else:  # in the counters, so that a copy made now resumes from them too
            counters.running = state.backend.to_host(state.buffers.statistics).copy()
        state.change(self._store, found, counters)
        self._calibrated = state.stamp

    def _store(self, found: np.ndarray, counters: Counters) -> None:
        self.state.write(found, self.state.buffers.statistics)
        self.state.counters = counters

    def _review(self) -> bool:
        """Validates, calls back, and says whether to stop. Both see the data's own statistics."""
        state = self.state
        if self.tracks and (self.recalibrate or statistics.remembers_start(state)):
            self._calibrate()
        try:
            stalled = self._validate()
            with self.group.together():
                answers = [callback(self.history) for callback in self.callbacks]
        finally:
            if self.tracks and (running := state.counters.running) is not None:
                state.change(self._store, running, replace(state.counters, running=None))
        stops = any(isinstance(answer, bool | np.bool_) and answer for answer in answers)
        return any(self.group.gather(stalled or stops))

    def _validate(self) -> bool:
        """Whether patience has run out."""
        if not self.validation:
            return False
        history, loss = self.history, mean_loss(self.state, self.validation)
        best = -1 if history.best_epoch is None else history.best_epoch
        epoch = len(history.val_loss)
        with self._interrupts:
            history.val_loss.append(loss)
            if loss < (history.val_loss[best] if best >= 0 else math.inf):
                history.best_epoch = epoch
                if self.patience is not None:
                    self._best = self.state.snapshot(self._best)
                return False
        return self.patience is not None and epoch - best >= self.patience
