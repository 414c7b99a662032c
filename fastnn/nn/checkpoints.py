"""Opens saved models, and saves them during `fit`."""

import functools
import math
import os
import pkgutil
from collections.abc import Iterable
from typing import Any

from fastnn import arguments, atomic, devices
from fastnn.formulas.custom import Activation
from fastnn.nn import files
from fastnn.nn.ensemble import Ensemble
from fastnn.nn.files import architecture
from fastnn.nn.files.contents import expect
from fastnn.nn.model import Sequential
from fastnn.nn.training.fitting import Callback
from fastnn.nn.training.history import History
from fastnn.plan.backend import Backend


def load(
    path: atomic.PathLike, device: str = "cpu", *, custom: Iterable[Activation] | Activation = ()
) -> Any:
    """The model, ensemble or estimator that `save` wrote, ready to predict or to train on.

    It runs no code from the file. `custom` must have each `Activation` that the model uses.
    A file that is damaged, foreign or too new raises ValueError.
    """
    backend = devices.backend_named(device)
    activations = list(custom) if isinstance(custom, Iterable) else [custom]
    if not all(isinstance(each, Activation) for each in activations):
        raise TypeError(f"custom must be a list of fastnn.Activation, got {custom!r}")
    return files.read(path, activations, functools.partial(_built, backend=backend))


def _built(found: files.Stored | files.Group, backend: Backend) -> Any:
    if not isinstance(found, files.Group):
        layers, precision, snapshot = found
        return Sequential._of(layers, backend, precision, snapshot)
    ensemble = Ensemble(_built(member, backend) for member in found.members)
    if found.kind == "estimator":  # which needs scikit-learn
        restore = pkgutil.resolve_name("fastnn.sklearn.shipping.files:restore")
        return restore(found.about, found.arrays, list(ensemble))
    for entry in expect("diverged", found.about, list):
        position, text = expect("each of diverged", entry, list)
        ensemble.diverged[arguments.integer("a position", position, 0)] = expect(
            "a text", text, str
        )
    return ensemble


class Checkpoint(Callback):
    """A callback that saves the model after every `every` epochs.

    In the file's name, `{epoch}` and `{step}` stand for all the epochs and steps that the model has
    had; `{epoch:03d}` pads. With `best_only`, it saves only when the validation loss is less than
    `best`, the least that it has saved, and less than that of the model it would replace. With
    `comm`, only rank 0 saves.
    """

    _compared: str | None = None  # the path of a file whose loss is known to be no less than `best`

    def __init__(self, path: atomic.PathLike, *, every: int = 1, best_only: bool = False) -> None:
        self._folder, self._name = os.path.split(path)
        self.every = arguments.integer("every", every)
        self.best_only, self.best = arguments.flag("best_only", best_only), math.inf
        try:
            atomic.destination(self._path(1, 0))
        except (KeyError, IndexError):
            raise ValueError(f"a name may hold {{epoch}} and {{step}} only, got {path}") from None

    def _path(self, epoch: int, step: int) -> str:
        return os.path.join(self._folder, self._name.format(epoch=epoch, step=step))

    def _check(self, model: Sequential, validated: bool, rank: int) -> None:
        if self.best_only and not validated:
            raise ValueError("best_only needs validation_data, to tell which epoch is best")
        architecture.encode(model.layers)
        if not rank:
            atomic.check_writable(self._path(1, 0))
        self._compared = None

    def __call__(self, model: Sequential, history: History) -> None:
        if self.best_only and not history.val_loss:  # it was called by another callback
            self._check(model, False, history.rank)
        epoch = model._state.counters.epochs or len(history.loss)
        if history.rank or epoch % self.every:
            return
        path = self._path(epoch, model.steps)
        if self.best_only and not self._improves(model, history.val_loss[-1], path):
            return
        model.save(path)
        self.best, self._compared = min([self.best, *history.val_loss[-1:]]), path

    def _improves(self, model: Sequential, loss: float, path: str) -> bool:
        if loss < self.best and path != self._compared and atomic.destination(path).exists():
            self.best, self._compared = min(self.best, loss + _handicap(path, model)), path
        return loss < self.best


def _handicap(path: str, model: Sequential) -> float:
    """How much more validation loss than `model` the one in a file has, on this process's rows.

    It is infinite for a file that holds no model for these rows.
    """
    if not model._validation:
        return math.inf
    loss, (x, y, *weight) = model._validation
    options = {"loss": loss, "sample_weight": weight[0] if weight else None}
    own = model.evaluate(x, y, **options)
    layers = (info.layer for info in model._state.network.layers)
    custom = [layer for layer in layers if isinstance(layer, Activation)]
    try:
        other = load(path, model.device, custom=custom)
        return other.evaluate(x, y, **options) - own if isinstance(other, Sequential) else math.inf
    except ValueError:
        return math.inf
