"""A callback that watches what goes into a model's layers as it trains."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fastnn import arguments
from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.losses import LossFunction
from fastnn.nn.data import datasets
from fastnn.nn.data.batches import batch_table
from fastnn.nn.model import Sequential
from fastnn.nn.state import Snapshot, State
from fastnn.nn.training.fitting import Callback
from fastnn.nn.training.history import History
from fastnn.nn.training.trainer import check_batch_rows
from fastnn.plan import lowering
from fastnn.plan.backend import Feed
from fastnn.plan.lowering import Objective
from fastnn.plan.network import LayerInfo


def _many(values: Any) -> list[Any]:
    return [values] if np.isscalar(values) else list(values)


class Recorder(Callback):
    """After each epoch, records some layers' inputs and gradients for `X` of `(rows, inputs)`.

    The rows go through a copy of the model as one training batch with dropout off, so the training
    is not changed. `layers` are positions in `model.layers` or keys such as "2.0"; the default is
    every activation. Gradients need `y` and `loss`, which are as for `fit`. `steps` has the
    model's step count at each record.
    """

    def __init__(
        self,
        X: Any,
        y: Any = None,
        *,
        loss: str | LossFunction | None = None,
        layers: Iterable[int | str] | int | None = None,
        q: Iterable[float] | float = (15, 50, 85),
    ) -> None:
        if (y is None) != (loss is None):
            raise ValueError("gradients need both y and loss; give both or neither")
        self.q = tuple(arguments.number("each of q", each, "[0, 100]") for each in _many(q))
        self._x, self._y, self._loss = X, y, None if loss is None else datasets.loss_function(loss)
        self._layers = None if layers is None else _many(layers)
        self.steps: list[int] = []
        self._percentiles: dict[str, list[np.ndarray]] = {}
        self._gradient_norms: dict[str, list[float]] = {}

    @property
    def percentiles(self) -> dict[str, np.ndarray]:
        """For each layer's key, `(records, len(q), width)`: each input's over the rows."""
        return {key: np.array(records) for key, records in self._percentiles.items()}

    @property
    def gradient_norms(self) -> dict[str, np.ndarray]:
        """For each layer's key, `(records,)`: the root mean square length of a row's gradient.

        That is the gradient of the row's loss with respect to the layer's input.
        """
        return {key: np.array(records) for key, records in self._gradient_norms.items()}

    def _check(self, model: Sequential, validated: bool, rank: int) -> None:
        self._chosen(model._state.network.layers, len(model.layers))
        self._rows(model._state)

    def _rows(self, state: State) -> tuple[Feed, Objective | None]:
        objective: Objective | None
        if self._loss:
            data = datasets.dataset(state, self._loss, self._x, self._y)
            feed, objective = data.feed, datasets.current(data.objective, state)
        else:
            x = datasets.staged(state, datasets.matrix("X", self._x, state.network.inputs))
            feed, objective = Feed(arguments.integer("the number of rows", x.shape[0]), x), None
        check_batch_rows(state, feed.rows)
        return feed, objective

    def __call__(self, model: Sequential, history: History | None = None) -> None:
        """Makes one record. Call it before `fit` to have the untrained model as the first."""
        source = model._state
        chosen = self._chosen(source.network.layers, len(model.layers))
        keys = tuple(info.key for info in chosen)

        def copy() -> State:
            start = Snapshot(source.counters, source.view().arrays[:2])
            return State(source.network, source.backend, model.precision, start, source.locks)

        state = source.hold(copy)
        feed, objective = self._rows(state)
        edges = np.cumsum([info.inputs for info in chosen] * (2 if objective else 1))
        out, table = np.empty((feed.rows, edges[-1]), state.dtype), batch_table(0, feed.rows)
        table["tracked"] = max(state.counters.batches_tracked, default=0)
        with state.program(feed.rows, lowering.probing, objective, keys) as program:
            program.run(feed._replace(out=out), table)
        found = np.split(out.astype(np.float64), edges[:-1], axis=1)
        self.steps.append(state.counters.steps)
        for key, inputs in zip(keys, found):
            self._percentiles.setdefault(key, []).append(np.percentile(inputs, self.q, axis=0))
        for key, gradient in zip(keys, found[len(keys) :]):  # they are those of the mean loss
            norm = float(np.linalg.norm(gradient) * feed.rows**0.5)
            self._gradient_norms.setdefault(key, []).append(norm)

    def _chosen(self, layers: list[LayerInfo], count: int) -> list[LayerInfo]:
        known = {info.key: info for info in layers if info.node}
        if self._layers is None:
            keys = [key for key, info in known.items() if isinstance(info.layer, ActivationLayer)]
        else:
            keys = [k if isinstance(k, str) else str(k + count * (k < 0)) for k in self._layers]
        if not keys:
            raise ValueError("there is nothing to record; name some layers with layers=")
        checked = (arguments.choice("each of layers", key, known) for key in dict.fromkeys(keys))
        return [known[key] for key in checked]
