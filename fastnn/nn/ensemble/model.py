"""The ensemble that users hold."""

import copy
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, Self, overload

import numpy as np

from fastnn import atomic, devices
from fastnn.errors import DivergenceError
from fastnn.formulas.losses import LossFunction
from fastnn.formulas.optimizers import Adam
from fastnn.nn import files
from fastnn.nn.data import datasets, streams
from fastnn.nn.data.terms import Term, checked_terms
from fastnn.nn.ensemble import data, training
from fastnn.nn.model import Sequential
from fastnn.nn.training.history import History
from fastnn.pickles import Picklable

_DEFAULT_OPTIMIZER = Adam()


class Ensemble(Picklable):
    """Models with equal inputs and outputs, which train at once. It holds them, and no copies.

    Attributes:
        diverged: the position of each member whose latest `fit` diverged, and the error's text.
    """

    def __init__(self, models: Iterable[Sequential]) -> None:
        if isinstance(models, Sequential) or not isinstance(models, Iterable):
            raise TypeError(f"models must be a list of Sequential, got a {type(models).__name__}")
        self.members = tuple(models)
        self.diverged: dict[int, str] = {}
        if not self.members:
            raise ValueError("an ensemble needs at least 1 model")
        if wrong := [type(m).__name__ for m in self.members if not isinstance(m, Sequential)]:
            raise TypeError(f"models must be a list of Sequential, got one with a {wrong[0]}")
        if len(set(map(id, self.members))) < len(self.members):
            raise ValueError("a model is in the list twice; make each member with its own seed")
        first, *others = [(m._state.network.inputs, m._state.network.outputs) for m in self.members]
        for position, widths in enumerate(others, 1):
            if widths != first:
                raise ValueError(
                    f"members must have equal (inputs, outputs), but member 0 has {first} and "
                    f"member {position} has {widths}"
                )

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        loss: str | LossFunction,
        epochs: Any = None,
        steps: Any = None,
        optimizer: Any = _DEFAULT_OPTIMIZER,
        rates: Any = None,
        batch_size: Any = 128,
        shuffle: bool = True,
        sample_weight: Any = None,
        terms: Iterable[Term] = (),
        validation_data: Any = None,
        patience: Any = None,
        callbacks: Any = (),
        recalibrate: bool = True,
        freeze_statistics: bool | None = None,
        progress: bool | None = None,
    ) -> list[History]:
        """Trains each member as its own `Sequential.fit` would, and gives a history for each.

        `optimizer`, `rates`, `epochs`, `steps`, `batch_size`, `patience`, `sample_weight`,
        `validation_data` and `callbacks` are one for all members, or a list with one for each.
        `sample_weight` may also be `(members, rows)`. A callback gets a member, in its thread.

        A member that diverges goes back to a finite state, with a warning, and is listed in
        `diverged`. If all do, this raises `DivergenceError`.
        """
        count, loss = len(self), datasets.loss_function(loss)
        own = {
            "epochs": data.dealt("epochs", epochs, count),
            "steps": data.dealt("steps", steps, count),
            "rates": data.dealt("rates", rates, count),
            "optimizer": data.dealt("optimizer", optimizer, count),
            "batch_size": data.dealt("batch_size", batch_size, count),
            "patience": data.dealt("patience", patience, count),
            "sample_weight": data.dealt_weights(sample_weight, count),
            "validation_data": data.dealt_validation(validation_data, count),
            "callbacks": data.dealt_callbacks(callbacks, count),
        }
        common = {
            "shuffle": shuffle,
            "terms": checked_terms(terms),
            "recalibrate": recalibrate,
            "freeze_statistics": freeze_statistics,
        }
        shared, members = data.SharedData(loss), []
        for position, model in enumerate(self.members):
            options = common | {name: values[position] for name, values in own.items()}
            try:
                members.append(training.Member(model, shared, loss, X, y, **options))
            except (TypeError, ValueError) as error:
                error.add_note(f"This error is from member {position}.")
                raise
        self.diverged = {}
        histories = training.train(members, progress)
        self.diverged = {
            i: str(each.divergence) for i, each in enumerate(members) if each.divergence
        }
        self._report_divergence(histories)
        return histories

    def _report_divergence(self, histories: list[History]) -> None:
        if len(self.diverged) == len(self):
            error = DivergenceError(f"every member failed. For member 0, {self.diverged[0]}")
            vars(error)["history"] = histories
            raise error
        for position, text in self.diverged.items():
            message = f"for member {position}, {text} It is listed in the ensemble's `diverged`."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def predict(self, X: Any) -> Any:
        """Each member's prediction for `X` of `(rows, inputs)`: `(members, rows, outputs)`."""
        state = self.members[0]._state
        x = datasets.matrix("X", X, state.network.inputs, streamed=True)
        home = devices.CPU if isinstance(x, streams.Sliced) else devices.backend_of(x)
        x = x if isinstance(x, streams.Sliced) else datasets.staged(state, x)
        rows, width = x.shape[0], state.network.outputs
        dtype = np.result_type(*(model._state.result_dtype for model in self.members))
        out = home.empty((len(self) * rows, width), dtype)
        for position, model in enumerate(self.members):
            found = devices.move(model.predict(x), home)
            home.copy(found, out[position * rows : (position + 1) * rows])
        return out.reshape((len(self), rows, width))

    def evaluate(
        self, X: Any, y: Any = None, *, terms: Iterable[Term] = (), **options: Any
    ) -> list[float]:
        """Each member's `Sequential.evaluate`."""
        terms = checked_terms(terms)
        return [model.evaluate(X, y, terms=terms, **options) for model in self.members]

    def to(self, device: str) -> Self:
        """Moves every member to `device`, and returns the ensemble."""
        for model in self.members:
            model.to(device)
        return self

    def save(self, path: atomic.PathLike) -> None:
        """Writes one safetensors file with all members, as `Sequential.save` does with one."""
        files.save_members(path, self.members, {"diverged": [*map(list, self.diverged.items())]})

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Sequential]:
        return iter(self.members)

    @overload
    def __getitem__(self, index: int) -> Sequential: ...

    @overload
    def __getitem__(self, index: slice | list[int] | np.ndarray) -> "Ensemble": ...

    def __getitem__(self, index: Any) -> Any:
        """A member; or for a slice, a list of positions or a mask, an ensemble of those."""
        if not isinstance(index, slice) and not np.ndim(index):
            return self.members[index]
        positions = np.arange(len(self))[index].tolist()
        part = Ensemble([self.members[i] for i in positions])
        part.diverged = {
            new: self.diverged[i] for new, i in enumerate(positions) if i in self.diverged
        }
        return part

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        first, places = self.members[0]._state.network, {model.device for model in self.members}
        count = sum(model._state.network.parameter_count for model in self.members)
        return (
            f"Ensemble of {len(self)} on {', '.join(sorted(places))}: "
            f"{first.inputs} inputs, {first.outputs} outputs, {count:,} parameters"
        )
