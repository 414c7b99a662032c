"""The members' calls of `fit`, side by side under one progress bar."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from fastnn.cpu.runtime import team
from fastnn.errors import DivergenceError
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import QuasiNewton
from fastnn.nn.data import streams
from fastnn.nn.data.terms import term_data
from fastnn.nn.ensemble.crew import Crew
from fastnn.nn.ensemble.data import SharedData
from fastnn.nn.model import Sequential
from fastnn.nn.training.fitting import Callback, Fit, check_validation
from fastnn.nn.training.full_batch import FullBatchFit
from fastnn.nn.training.history import History, progress_bar
from fastnn.nn.training.options import checked_options

_MOST_OPEN = 64  # members that have a thread and a workspace, unless there are more cores
_MOST_STREAMS = 4  # members that read data from disk, each into windows of its own
_GPU_WIDTH = 32  # a card has no more queues of work than this


class _Pausing(Fit):
    pause: Callable[[], object]

    def _train(self, goal: int) -> None:
        self.pause()
        super()._train(goal)


class _PausingFullBatch(_Pausing, FullBatchFit):
    pass


class Member:
    """One model's training, on arguments as for `fit`. Making it only checks them."""

    def __init__(
        self,
        model: Sequential,
        shared: SharedData,
        loss: LossFunction,
        X: Any,
        y: Any,
        **given: Any,
    ) -> None:
        validation_data, callbacks = given.pop("validation_data"), given.pop("callbacks")
        weight, terms = given.pop("sample_weight"), given.pop("terms")
        check_validation(validation_data, given["patience"])
        rates = model._trainer.checked_rates(given.pop("rates"))
        options: dict[str, Any] = {"rates": rates, **checked_options(**given)}
        self._model, self._validation = model, validation_data and (loss, validation_data)
        with model._locks.training:
            state = model._state
            training = shared.dataset(state, X, y, weight)
            validation = None
            if validation_data:
                validation = shared.dataset(state, *validation_data, role="validation ")
            for callback in callbacks:
                if isinstance(callback, Callback):
                    callback._check(model, validation is not None, 0)
            calls = [functools.partial(self._unlocked, callback, model) for callback in callbacks]
            options |= {"terms": term_data(state, terms), "callbacks": calls}
            kind = _PausingFullBatch if isinstance(given["optimizer"], QuasiNewton) else _Pausing
            self.fit = kind(model._trainer, training, validation, **options)
        self.steps = self.fit._total - self.fit._first
        self.divergence: DivergenceError | None = None
        self.ended = False

    @property
    def done(self) -> int:
        """Of its `steps`. Those that early stopping has saved count as done."""
        return self.steps if self.ended else self.fit._done - self.fit._first

    def _unlocked(self, action: Callable[..., object], *arguments: Any) -> object:
        """Waits or calls back with the model's lock free, so that any callback can save all."""
        lock = self._model._locks.training
        lock.release()
        try:
            answer = action(*arguments)
        finally:
            lock.acquire()
        self._expect_in_place()
        return answer

    def _expect_in_place(self) -> None:
        if self._model._state is not self.fit.state:
            raise RuntimeError("a member must not move to another device during fit")

    def run(self, crew: Crew) -> None:
        model, self.fit.pause = self._model, functools.partial(self._unlocked, crew.pause)
        with model._locks.training:
            self._expect_in_place()
            model._by_hand.gradient_rows, model._validation = 0, self._validation
            try:
                self.fit.run(False)
            except DivergenceError as error:
                self.divergence = error
            finally:
                model._validation, self.ended = None, True


def train(members: Sequence[Member], progress: bool | None) -> list[History]:
    """Whatever exception ends it has the histories so far as its attribute `history`."""
    histories, crew, summary = [each.fit.history for each in members], _crew(members), History()
    try:
        with progress_bar(progress, sum(each.steps for each in members), summary) as bar:

            def show() -> None:
                summary.loss = _latest([history.loss for history in histories])
                summary.val_loss = _latest([history.val_loss for history in histories])
                bar(sum(each.done for each in members))

            crew.run([functools.partial(each.run, crew) for each in members], show)
            show()
    except BaseException as error:
        vars(error)["history"] = histories
        raise
    return histories


def _latest(curves: list[list[float]]) -> list[float]:
    """The mean of their last values, once for each epoch of the longest."""
    last = [value for curve in curves for value in curve[-1:]]
    return [statistics.mean(last)] * max(map(len, curves)) if last else []


def _crew(members: Sequence[Member]) -> Crew:
    cores = team.get_num_threads()
    on_cpu = any(each.fit.state.backend.name == "cpu" for each in members)
    width = min(cores if on_cpu else _GPU_WIDTH, len(members))
    most = max(width, _MOST_OPEN)
    if any(streams.is_streamed(each.fit.data.feed) for each in members):
        most = width = min(width, _MOST_STREAMS)
    return Crew(width, max(cores // width, 1), most)
