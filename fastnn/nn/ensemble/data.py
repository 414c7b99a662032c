"""Deals arguments out to the members, and checks and holds once the data that they share."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn.formulas.losses import CrossEntropy, LossFunction
from fastnn.nn.data import datasets, streams
from fastnn.nn.data.datasets import Dataset
from fastnn.nn.state import State
from fastnn.nn.training.fitting import Callback, checked_callbacks


def dealt(name: str, value: Any, members: int, is_list: bool | None = None) -> list[Any]:
    """One value for each member, from a list of those or from one for all."""
    if not (isinstance(value, list | tuple) if is_list is None else is_list):
        return [value] * members
    if len(value) != members:
        raise ValueError(
            f"{name} must be one for all {members} members, or a list of {members}, "
            f"got a list of {len(value)}"
        )
    return list(value)


def dealt_weights(value: Any, members: int) -> list[Any]:
    """A list or a matrix has a row for each member, unless it is just one column of numbers."""
    if isinstance(value, list | tuple):
        is_list = any(map(_is_for_a_member, value[:members]))
    else:
        shape: Any = getattr(value, "shape", ())
        is_list = len(shape) == 2 and shape[1] > 1
        value = [value[i : i + 1].T for i in range(shape[0])] if is_list else value
    return dealt("sample_weight", value, members, is_list)


def _is_for_a_member(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 1
    return value is None or bool(getattr(value, "shape", ()))


def _is_pair_of_arrays(value: Any) -> bool:
    return isinstance(value, tuple) and bool(value) and len(getattr(value[0], "shape", ())) == 2


def dealt_validation(value: Any, members: int) -> list[Any]:
    if isinstance(value, tuple) and value and all(map(_is_pair_of_arrays, value)):
        raise TypeError("validation_data for each member goes in a list, as in [(X, y), (X, y)]")
    is_list = isinstance(value, list) and all(isinstance(each, tuple | None) for each in value)
    return dealt("validation_data", value, members, is_list)


def dealt_callbacks(value: Any, members: int) -> list[list[Callable[..., object]]]:
    """Members take turns at a callback that they share."""
    is_list = isinstance(value, list | tuple) and any(isinstance(v, list | tuple) for v in value)
    lists = dealt("callbacks", value if is_list else checked_callbacks(value), members, is_list)
    lists = [checked_callbacks(each) for each in lists]
    locks: dict[int, threading.Lock] = {}
    seen: set[int] = set()
    for callbacks in lists:
        for callback in callbacks:
            if id(callback) in seen and isinstance(callback, Callback):
                raise ValueError(
                    f"members cannot share a {type(callback).__name__}; give each a list of its "
                    "own, as in callbacks=[[first], [second]]"
                )
            if id(callback) in seen:
                locks.setdefault(id(callback), threading.Lock())
        seen.update(map(id, callbacks))
    return [
        [functools.partial(_in_turn, locks[id(c)], c) if id(c) in locks else c for c in callbacks]
        for callbacks in lists
    ]


def _in_turn(lock: threading.Lock, callback: Callable[..., object], *arguments: Any) -> object:
    with lock:
        return callback(*arguments)


class SharedData:
    """Makes datasets for one loss. Members that read an array alike share it, and its check."""

    def __init__(self, loss: LossFunction) -> None:
        self._loss = loss
        self._checked: dict[tuple[Any, ...], Dataset] = {}
        self._staged: dict[tuple[int, int, str], tuple[Any, Any]] = {}
        self._given: list[Any] = []  # so that no id is used again

    def dataset(
        self, state: State, x: Any, y: Any, weight: Any = None, *, role: str = ""
    ) -> Dataset:
        """As `datasets.dataset`."""
        self._given.append((x, y))
        place = id(x), id(y), state.backend.name
        key = *place, *_demands(state)
        if key not in self._checked:
            arrays = self._staged.get(place, (x, y))
            data = datasets.dataset(state, self._loss, *arrays, role=role, streamed=True)
            self._checked[key], self._staged[place] = data, (data.feed.x, data.feed.y)
        data = self._checked[key]
        return data if weight is None else self._weighted(state, data, weight, role)

    def _weighted(self, state: State, data: Dataset, given: Any, role: str) -> Dataset:
        feed, loss = data.feed, self._loss
        assert feed.x is not None
        rows = feed.x.shape[0]
        weight = effective = datasets._weights(f"{role}sample_weight", given, rows, state.dtype)[0]
        if isinstance(loss, CrossEntropy) and loss.class_weight is not None:
            effective = datasets._with_classes(weight, feed.y, loss.constants(state.network.scored))
        if not (count := int(np.count_nonzero(effective))):
            raise ValueError("every row has a weight of 0")
        index = None if count == rows else np.flatnonzero(effective)
        weight *= count / effective.sum(dtype=np.float64)
        column = weight[:, None]
        if not streams.is_streamed(feed):
            column = datasets.staged(state, column)
            index = None if index is None else datasets.staged(state, index)
        feed = feed._replace(rows=count, weight=column, index=index)
        objective = data.objective._replace(weighted=True)
        return data._replace(feed=feed, objective=objective, counts=[count])


def _demands(state: State) -> tuple[Any, ...]:
    """All that decides which data a model takes."""
    network = state.network
    lookups = network.table and network.layers[0].layer
    return state.dtype, network.scored, bool(network.first), bool(network.last), lookups
