"""Opens saved models, and saves them during `fit`."""

import math
import os
from collections.abc import Iterable

from fastnn import arguments, atomic, devices
from fastnn.formulas.custom import Activation
from fastnn.nn import files
from fastnn.nn.fitting import History
from fastnn.nn.model import Sequential


def load(
    path: atomic.PathLike, device: str = "cpu", *, custom: Iterable[Activation] | Activation = ()
) -> Sequential:
    """The model that `Sequential.save` wrote, on any device, ready to predict or to train on.

    It runs no code from the file. `custom` must have each `Activation` that the model uses.
    A file that is damaged, foreign or too new raises ValueError.
    """
    backend = devices.backend_named(device)
    activations = list(custom) if isinstance(custom, Iterable) else [custom]
    if not all(isinstance(each, Activation) for each in activations):
        raise TypeError(f"custom must be a list of fastnn.Activation, got {custom!r}")
    layers, precision, snapshot = files.read(path, activations)
    model = Sequential.__new__(Sequential)
    model.__setstate__((layers, backend.name, precision, snapshot))
    return model


class Checkpoint:
    """A callback that saves the model after every `every` epochs of a call of `fit`.

    In the file's name, `{epoch}` stands for the epoch of this call, from 1, and `{step}` for all
    the steps that the model has taken; `{epoch:03d}` pads. With `best_only`, it saves only when the
    validation loss is the least that this callback has saved, which is kept as `best`. With `comm`,
    only rank 0 saves.
    """

    def __init__(self, path: atomic.PathLike, *, every: int = 1, best_only: bool = False) -> None:
        self._folder, self._name = os.path.split(path)
        self.every, self.best_only = arguments.integer("every", every), best_only
        self.best = math.inf
        try:
            atomic.destination(self._path(1, 0))
        except (KeyError, IndexError):
            raise ValueError(f"a name may hold {{epoch}} and {{step}} only, got {path}") from None

    def _path(self, epoch: int, step: int) -> str:
        return os.path.join(self._folder, self._name.format(epoch=epoch, step=step))

    def __call__(self, model: Sequential, history: History) -> None:
        if self.best_only and not history.val_loss:
            raise ValueError("best_only needs validation_data, to tell which epoch is best")
        epoch = len(history.loss)
        if history.rank or epoch % self.every:
            return
        if self.best_only and not history.val_loss[-1] < self.best:
            return
        model.save(self._path(epoch, model.steps))
        self.best = min([self.best, *history.val_loss[-1:]])
