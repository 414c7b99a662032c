"""The float64 reference behind a model's own methods, so that a test can call both alike."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

import fastnn
from fastnn.formulas.losses import LOSSES
from tests import reference, reference_random

ADAM = fastnn.Adam()


class Twin:
    """Follows a model from its present state. It always keeps the statistics of its last step."""

    in_user_units = False  # whether a loss gets what `Unstandardize` gives

    def __init__(self, model):
        self._model = reference.Model(model)
        counters = model._state.counters
        self._order, self._noise = counters.order_key, counters.noise_key
        self.predict, self.jacobian = self._model.predict, self._model.jacobian

    def state_dict(self):
        return {key: value.copy() for key, value in self._model.state.items()}

    def forward(self, x, tracks=True):
        y, self._backward = self._model.forward(x, tracks, noise=self._noise)
        self._noise += 1
        return y

    def backward(self, dy):
        self._gradients = {}
        return self._backward(np.asarray(dy, np.float64), self._gradients)

    def gradients(self):
        return self._gradients

    def step(self, optimizer=ADAM):
        self._model.step(self._gradients, optimizer)

    def _score(self, z, y, loss):
        """Each row's loss, its gradient, and the weight of its class."""
        loss, last = LOSSES[loss]() if isinstance(loss, str) else loss, self._model.layers[-1]
        if self.in_user_units or not isinstance(last, fastnn.Unstandardize):
            return reference.row_losses(loss, z, y)
        values, slopes, _ = reference.row_losses(loss, (z - y) / last.std, np.zeros(z.shape))
        return values, slopes / last.std, 1

    def _weights(self, x, y, loss, sample_weight):
        weight = np.ones(len(x)) if sample_weight is None else sample_weight
        mean = np.mean((weight * self._score(self.predict(x), y, loss)[2])[weight > 0])
        return weight / mean

    def _learn(self, x, y, weight, loss, optimizer, tracks=True):
        values, slopes, _ = self._score(self.forward(x, tracks), y, loss)
        self.backward(slopes * weight[:, None] / len(x))
        self.step(optimizer)
        return values @ weight

    def evaluate(self, x, y, *, loss, sample_weight=None):
        weight = self._weights(x, y, loss, sample_weight)
        return np.mean((weight * self._score(self.predict(x), y, loss)[0])[weight > 0])

    def train_step(self, x, y, **options):
        return self.fit(x, y, epochs=1, batch_size=len(x), shuffle=False, **options).loss[0]

    def fit(
        self, x, y, *, loss, epochs, optimizer=ADAM, batch_size=128, shuffle=True,
        sample_weight=None, recalibrate=False, freeze_statistics=False,
    ):  # fmt: skip
        assert not recalibrate, "see `measure`"
        weight, losses = self._weights(x, y, loss, sample_weight), []
        rows, tracks = np.flatnonzero(weight), not freeze_statistics
        has_norms = any("running" in key for key in self._model.state)
        edges = range(batch_size, len(rows) - (has_norms and tracks), batch_size)
        for _ in range(epochs):
            order = rows[reference_random.shuffle(len(rows), self._order)] if shuffle else rows
            self._order += 1
            batches = [(x[b], y[b], weight[b]) for b in np.split(order, edges)]
            losses.append(sum(self._learn(*b, loss, optimizer, tracks) for b in batches))
        return SimpleNamespace(loss=np.array(losses) / len(rows))

    def measure(self, x):
        """Replaces the statistics of the model's own batch norms with those of one batch."""
        model, counts = self._model, self.state_dict()
        plain = {"momentum": 1.0, "ghost_size": None}
        layers = [replace(n, **plain) if type(n) is fastnn.BatchNorm else n for n in model.layers]
        model.forward(x, layers=layers)
        model.state |= {key: n for key, n in counts.items() if key.endswith("tracked")}

    def share_rows(self, edges):
        """Each batch is in shards that end at these rows, and no ghost batch spans two."""
        self._model.shard_edges = edges
