"""`fit` with `BFGS` or `LBFGS`, for which an epoch is one step on all rows."""

import math
from typing import Any

import numpy as np

from fastnn.errors import DivergenceError
from fastnn.formulas.optimizers import BFGS, LBFGS
from fastnn.nn.state import Counters
from fastnn.nn.training import curvature
from fastnn.nn.training.curvature import Broyden, Limited, Step, dot
from fastnn.nn.training.fitting import Fit
from fastnn.nn.training.landscape import Landscape, Point


class FullBatchFit(Fit):
    """Only a step that has lowered the loss changes the model, so there is nothing to undo."""

    optimizer: Any

    def _prepare(self) -> None:
        network, name = self.state.network, type(self.optimizer).__name__
        if dropped := [i for i in network.layers if getattr(i.node, "dropout", 0)]:
            raise ValueError(
                f"{name} needs the same loss at each look, and the Dropout of layer "
                f"{dropped[0].key} makes it random; remove that layer, or use Adam"
            )
        self._require_stored_statistics(name)
        if any(segment.rate != 1 for segment in self.rates.segments or ()):
            raise ValueError(f"{name} has no learning rate, so each of rates must be 0 or 1")
        frozen = self.rates.frozen_slots(network)
        self._count = network.parameter_count - sum(slot.rows * slot.width for slot in frozen)
        if isinstance(self.optimizer, BFGS) and self._count > BFGS.most_parameters:
            raise ValueError(
                f"BFGS keeps a matrix of the parameters squared, and takes up to "
                f"{BFGS.most_parameters:,} of them; this model has {self._count:,}, so use LBFGS"
            )
        self.epoch_steps, self._probe = 1, self.trainer.probe(self.rates)
        with self.group.together():
            data = [self.data, *self.terms]
            self.batches: Any = Landscape(self._probe, data, self.optimizer.weight_decay)
        self._stamp = 0  # of the state that `_point` and `_method` belong to

    def _mark(self) -> None:
        pass

    def _is_spent(self) -> bool:
        return False

    def _start(self) -> None:
        """At first, and after a callback has changed the model."""
        counters, landscape = self.state.counters, self.batches
        landscape.follow()
        self._point: Point = landscape(self._probe.vector())
        if not math.isfinite(self._point.value + dot(self._point.gradient, self._point.gradient)):
            raise DivergenceError(
                f"the loss or its gradient was not finite at step {counters.steps + 1}, before "
                "any search. Keep each log, root and quotient of the loss within its domain, and "
                "scale the inputs and targets."
            )
        pairs = self.optimizer.history_size if isinstance(self.optimizer, LBFGS) else 0
        arrays = counters.curvature
        others = counters.waiting != self.rates.frozen  # the parameters that it was learned for
        if arrays is None or others or curvature.pairs_of(arrays) != pairs:
            arrays = curvature.blank(curvature.shapes(self._count, pairs))
        self._arrays, self._method = arrays, (Limited if pairs else Broyden)(arrays, self._count)

    def _go_back(self) -> None:
        pass

    @np.errstate(all="ignore")  # a trial may go too far
    def _train(self, goal: int) -> None:
        changed = self._stamp != self.state.stamp
        if any(self.group.gather(changed)):
            self._start()
        found = None if self._method.is_blank else self._search()
        if not found:  # a callback may have changed the rows, or H may have gone stale
            self._point = self.batches(self._point.x)
            size = math.sqrt(dot(self._point.gradient, self._point.gradient))
            with self._interrupts:
                self._method.restart(1 / size if size > 1e-150 else 1.0)
            found = self._search()
        with self._interrupts:
            self.state.change(self._accept, found)
            self._stamp = self.state.stamp

    def _search(self) -> tuple[Point, float] | None:
        with self._interrupts:
            direction = self._method.direction(self._point.gradient)
        # Ranks with other counts of threads would round it otherwise.
        direction = self.group.total(direction * 0 if self.group.rank else direction)
        return self.batches.search(self._point, direction)

    def _accept(self, found: tuple[Point, float] | None) -> None:
        state, before = self.state, self._point
        self._report(before.losses[None])
        self._done += 1
        if not found:
            self.history.converged = True
            return
        self._point, length = found
        move = self._point.x - before.x
        self._method.learn(Step(move, length, before.gradient, self._point.gradient))
        self._probe.write(self._point.x, state)
        self._count_step(state.counters)

    def _count_step(self, counters: Counters) -> None:
        if counters.curvature is not self._arrays:
            self.trainer.change_optimizer(type(self.optimizer).__name__, self.rates.frozen)
            counters.curvature = self._arrays
        self._begin()
        self._count_epochs(1)
        counters.steps += 1
        counters.optimizer_steps += 1
