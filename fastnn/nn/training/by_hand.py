"""`forward`, `backward` and `step`, for a training loop that the user writes."""

from typing import Any, NamedTuple

import numpy as np

from fastnn import arguments, devices
from fastnn.formulas.optimizers import Optimizer
from fastnn.nn import tensors
from fastnn.nn.data import datasets
from fastnn.nn.inference import output
from fastnn.nn.training.trainer import Trainer, check_batch_rows, update_of
from fastnn.plan.backend import Feed, Program


class _Pending(NamedTuple):
    """A `forward` whose program still holds what its `backward` needs."""

    program: Program
    table: np.ndarray
    stamp: int


class ByHand:
    """The caller holds the model's training lock."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._state = trainer, trainer.state
        self._pending: _Pending | None = None
        self.gradient_rows = 0  # of the `backward` whose gradients the buffer holds, if any

    def take_over(self, old: "ByHand") -> None:
        """Keeps the gradients of a model that moves to another device."""
        if old.gradient_rows:
            self._state.reserve(0)
            self._state.write(old._state.buffers.gradients, self._state.buffers.gradients)
            self.gradient_rows = old.gradient_rows

    def forward(self, x: Any) -> Any:
        state, trainer = self._state, self._trainer
        x = datasets.matrix("x", x, state.network.inputs)
        home, rows, x = devices.backend_of(x), x.shape[0], datasets.staged(state, x)
        check_batch_rows(state, arguments.integer("the number of rows", rows))
        datasets.check_inputs("x", x, state)
        state.reserve(0)
        self._pending = None
        out = output(state, home, (rows, state.network.outputs))
        program, table = trainer.journal.run(trainer.forward, Feed(rows, x, out=out))
        self._pending = _Pending(program, table, state.stamp)
        return devices.move(out, home)

    def backward(self, dy: Any) -> Any:
        state = self._state
        if not self._pending:
            raise RuntimeError("backward needs a forward before it, and uses each one up")
        program, table, stamp = self._pending
        if stamp != state.stamp:
            raise RuntimeError("the model has changed since forward; call forward again")
        dy, rows = datasets.matrix("dy", dy, state.network.outputs), int(table["rows"][0])
        if dy.shape[0] != rows:
            raise ValueError(f"dy must have the {rows} rows that forward had, got {len(dy)}")
        home, dy = devices.backend_of(dy), datasets.staged(state, dy)
        datasets.check_values("dy", dy, state.result_dtype)
        out = output(state, home, (rows, state.network.inputs))
        self._pending, self.gradient_rows = None, 0
        program.run(Feed(rows, dy, out=out), table, 1)
        self.gradient_rows = rows
        return devices.move(out, home)

    def gradients(self) -> dict[str, np.ndarray]:
        self._expect_gradients()
        network, flat = self._state.network, devices.to_host(self._state.buffers.gradients)
        views = tensors.views(network, network.parameters, flat)
        return {key: view.copy() for key, view in views.items()}

    def step(self, optimizer: Optimizer) -> None:
        state, trainer, update = self._state, self._trainer, update_of(optimizer)
        self._expect_gradients()
        trainer.check_schedule(optimizer, 1)
        state.reserve(update.rule.moments)
        gradients = Feed(self.gradient_rows, state.buffers.gradients)
        trainer.journal.run(trainer.step, gradients, optimizer, update)

    def _expect_gradients(self) -> None:
        if not self.gradient_rows:
            raise RuntimeError("there are no gradients; call forward and backward first")
