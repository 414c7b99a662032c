"""`forward`, `backward` and `step`, for a training loop that the user writes."""

from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.formulas.optimizers import Optimizer
from fastnn.nn import tensors
from fastnn.nn.data import datasets
from fastnn.nn.data.batches import batch_table
from fastnn.nn.inference import output
from fastnn.nn.training.rates import EVEN, Rates, RatesLike
from fastnn.nn.training.trainer import Tracked, Trainer, check_batch_rows, update_of
from fastnn.plan import lowering
from fastnn.plan.backend import Array, Backend, Feed, Program


class _Pending(NamedTuple):
    """A `forward` whose program still holds what its `backward` needs."""

    program: Program
    table: np.ndarray
    stamp: int
    rates: Rates
    earlier: Tracked | None  # the statistics before it


def _copy(array: Array) -> Array:
    return array.copy() if isinstance(array, np.ndarray) else array.backend.packed(array, copy=True)


class ByHand:
    """The caller holds the model's training lock."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._state = trainer, trainer.state
        self._pending: _Pending | None = None
        self.gradient_rows = 0  # of the `backward` whose gradients the buffer holds, if any
        self._rates = EVEN  # of its `forward`. The buffer has no gradients for what they freeze
        self._earlier: Tracked | None = None  # the statistics, if that `forward` has moved them
        self._stamp = 0  # of the state that it left

    def take_over(self, old: "ByHand") -> None:
        """Keeps the gradients of a model that moves to another device."""
        if old.gradient_rows:
            self._state.reserve(0)
            self._state.write(old._state.buffers.gradients, self._state.buffers.gradients)
            self.gradient_rows, self._rates = old.gradient_rows, old._rates
            self._earlier = old._earlier
            self._stamp = self._state.stamp if old._stamp == old._state.stamp else 0

    def _inputs(self, x: Any) -> tuple[Backend, Array]:
        """Where they came from, and the checked inputs."""
        state = self._state
        x = datasets.matrix("x", x, state.network.inputs)
        arguments.integer("the number of rows", x.shape[0])
        home, x = devices.backend_of(x), datasets.staged(state, x)
        datasets.check_inputs("x", x, state)
        return home, x

    def _changes(self, dy: Any, rows: int, whose: str) -> tuple[Backend, Array]:
        """As `_inputs`, for the outputs' gradient."""
        state = self._state
        dy = datasets.matrix("dy", dy, state.network.outputs)
        if dy.shape[0] != rows:
            raise ValueError(f"dy must have the {rows} rows that {whose}, got {len(dy)}")
        home, dy = devices.backend_of(dy), datasets.staged(state, dy)
        datasets.check_values("dy", dy, state.result_dtype)
        return home, dy

    def forward(self, x: Any, given: RatesLike) -> Any:
        state, trainer, (home, x) = self._state, self._trainer, self._inputs(x)
        rates, rows = trainer.checked_rates(given), x.shape[0]
        check_batch_rows(state, rows, rates)
        state.reserve(0)
        self._pending = None
        out = output(state, home, (rows, state.network.outputs))
        tracked = state.counters.batches_tracked
        earlier = Tracked(_copy(state.buffers.statistics), tracked) if tracked else None
        program, table = trainer.journal.run(trainer.forward, Feed(rows, x, out=out), rates)
        self._pending = _Pending(program, table, state.stamp, rates, earlier)
        return devices.move(out, home)

    def backward(self, dy: Any) -> Any:
        state = self._state
        if not self._pending:
            raise RuntimeError("backward needs a forward before it, and uses each one up")
        program, table, stamp, rates, earlier = self._pending
        if stamp != state.stamp:
            raise RuntimeError("the model has changed since forward; call forward again")
        home, dy = self._changes(dy, rows := int(table["rows"][0]), "forward had")
        out = output(state, home, (rows, state.network.inputs))
        self._pending, self.gradient_rows = None, 0
        program.run(Feed(rows, dy, out=out), table, 1)
        self.gradient_rows, self._rates, self._earlier, self._stamp = rows, rates, earlier, stamp
        return devices.move(out, home)

    def vjp(self, x: Any, dy: Any, accumulate: bool) -> Any:
        state, backend, (home, x) = self._state, self._state.backend, self._inputs(x)
        _, dy = self._changes(dy, rows := x.shape[0], "x has")
        state.reserve(0)
        out, gradients = output(state, home, (rows, state.network.inputs)), state.buffers.gradients
        earlier = self.gradient_rows if accumulate else 0
        kept = _copy(gradients) if earlier else None
        self.gradient_rows = 0
        with state.program(rows, lowering.pullback) as program:
            program.run(Feed(rows, x, dy, out=out), batch_table(0, rows))
        if earlier:
            backend.blend(kept, gradients, 1.0, fades=False)
        else:
            self._rates, self._earlier = EVEN, None
        self.gradient_rows = earlier + rows
        return devices.move(out, home)

    def gradients(self) -> dict[str, np.ndarray]:
        self._expect_gradients()
        network, flat = self._state.network, devices.to_host(self._state.buffers.gradients)
        views = tensors.views(network, network.parameters, flat)
        return {key: view.copy() for key, view in views.items() if key not in self._rates.frozen}

    def step(self, optimizer: Optimizer, given: RatesLike) -> None:
        state, trainer, update = self._state, self._trainer, update_of(optimizer)
        self._expect_gradients()
        rates = self._rates if given is None else self._agreeing(trainer.checked_rates(given))
        trainer.check_schedule(optimizer, 1)
        state.reserve(update.rule.moments)
        gradients = Feed(self.gradient_rows if self._earlier else 0, state.buffers.gradients)
        is_late = rates.norms != self._rates.norms and self._stamp == state.stamp
        earlier = self._earlier if is_late else None
        trainer.journal.run(trainer.step, gradients, optimizer, update, rates, earlier)

    def _agreeing(self, rates: Rates) -> Rates:
        if lacking := [key for key in self._rates.frozen if key not in rates.frozen]:
            raise ValueError(f"forward froze {lacking[0]}, so it has no gradient for this step")
        return rates

    def _expect_gradients(self) -> None:
        if not self.gradient_rows:
            raise RuntimeError("there are no gradients; call forward and backward, or vjp, first")
