"""Plain state as JSON and tensors, and back. Reading builds only the types that are listed here.

JSON has None, booleans, text, finite numbers and lists. Any other value is an object with one key,
which names its type.
"""

import datetime
import decimal
import math
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fastnn import Activation, Sequential, arguments
from fastnn.formulas.activations import ActivationLayer
from fastnn.formulas.losses import LossFunction
from fastnn.pickles import Picklable

_ESTIMATORS = "MLPClassifier", "MLPRegressor", "TableEncoder"
_TENSOR_KINDS = "biuf"

# A type, the plain values that it is stored as, and what makes it from those. Subclasses go first.
_SIMPLE: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "tuple": (tuple, list, lambda *items: items),
    "float": (float, lambda x: [repr(x)], float),
    "bytes": (bytes, lambda x: [x.hex()], bytes.fromhex),
    "range": (range, lambda x: [x.start, x.stop, x.step], range),
    "decimal": (decimal.Decimal, lambda x: [str(x)], decimal.Decimal),
    "timestamp": (pd.Timestamp, lambda x: [x.isoformat()], pd.Timestamp),
    "span": (pd.Timedelta, lambda x: [x.isoformat()], pd.Timedelta),
    "period": (pd.Period, lambda x: [str(x.start_time), x.freqstr], pd.Period),
    "interval": (pd.Interval, lambda x: [x.left, x.right, x.closed], pd.Interval),
    "datetime": (datetime.datetime, lambda x: [x.isoformat()], datetime.datetime.fromisoformat),
    "date": (datetime.date, lambda x: [x.isoformat()], datetime.date.fromisoformat),
    "time": (datetime.time, lambda x: [x.isoformat()], datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda x: [x.days, x.seconds, x.microseconds],
        datetime.timedelta,
    ),
    "random": (np.random.RandomState, lambda x: [*x.get_state()], lambda *state: _generator(state)),
}


def _generator(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState(0)
    generator.set_state(state)
    return generator


class Writer:
    """Networks go by their positions. `arrays` collects the tensors."""

    def __init__(self, networks: list[Sequential]) -> None:
        self._positions = {id(network): i for i, network in enumerate(networks)}
        self.arrays: list[np.ndarray] = []

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if isinstance(value, list):
            return [*map(self, value)]
        if isinstance(value, dict):
            return {"dict": self([[*value], [*value.values()]])}
        if isinstance(value, np.ndarray):
            return self._array(value)
        if isinstance(value, np.generic):
            exact = value.dtype.kind in "mM"
            return {"scalar": [self(np.array([value]))]} if exact else self(value.item())
        if isinstance(value, Picklable):
            return self._own(value)
        for name, (kind, parts, _) in _SIMPLE.items():
            if isinstance(value, kind):
                return {name: self(parts(value))}
        raise _refusal(value)

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.kind in _TENSOR_KINDS:
            flipped = array.ndim > 1 and array.flags.f_contiguous  # a product's bits depend on it
            self.arrays.append(
                np.array(array.T if flipped else array, array.dtype.newbyteorder("="))
            )
            return {"transposed" if flipped else "tensor": [len(self.arrays) - 1]}
        if array.dtype.kind in "mM":
            return {"times": [array.dtype.str, self(array.astype(np.int64))]}
        return {"cells": self([array.dtype.kind, [*array.shape], array.ravel().tolist()])}

    def _own(self, value: Picklable) -> Any:
        if id(value) in self._positions:
            return {"network": [self._positions[id(value)]]}
        if isinstance(value, Activation):
            return {"activation": [value.name]}
        for kind in type(value).__mro__:
            if kind.__name__ in _ESTIMATORS and kind.__module__.startswith("fastnn."):
                return {"object": [kind.__name__, self(value._plain())]}
        name, own = type(value).__name__, type(value).__module__.startswith("fastnn.formulas")
        if own and isinstance(value, LossFunction | ActivationLayer):
            return {"object": [name, self(value._plain())]}
        raise _refusal(value)


def _refusal(value: Any) -> TypeError:
    return TypeError(
        f"a file cannot hold {value!r:.80}, a {type(value).__name__}; labels, levels and "
        "attributes must be text, numbers or dates. A pickle holds anything"
    )


class Reader:
    def __init__(self, arrays: Callable[[int], np.ndarray], networks: list[Sequential]) -> None:
        layers = (layer for network in networks for layer in network.layers)
        custom = {layer.name: layer for layer in layers if isinstance(layer, Activation)}
        self._makers: dict[str, Callable[..., Any]] = {
            **{name: make for name, (_, _, make) in _SIMPLE.items()},
            "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
            "tensor": arrays,
            "transposed": lambda number: arrays(number).T,
            "times": _times,
            "cells": _cells,
            "scalar": lambda array: array[0],
            "network": networks.__getitem__,
            "activation": custom.__getitem__,
            "object": _object,
        }

    def __call__(self, entry: Any) -> Any:
        if isinstance(entry, list):
            return [*map(self, entry)]
        if not isinstance(entry, dict):
            return entry
        ((name, parts),) = entry.items()
        if name not in self._makers:
            raise ValueError(f"it has a value of the unknown type {name!r}")
        return self._makers[name](*self(parts))


def _times(code: str, counts: np.ndarray) -> np.ndarray:
    if np.dtype(code).kind not in "mM":
        raise ValueError(f"{code!r} is no type of times")
    return counts.astype(code)


def _cells(kind: str, shape: list[int], cells: list[Any]) -> np.ndarray:
    array = np.fromiter(cells, object, len(cells)).reshape(shape)
    return array.astype(arguments.choice("the kind of an array", kind, [*"OUST"]))


def _object(name: str, state: dict[str, Any]) -> Any:
    if name in _ESTIMATORS:
        return pkgutil.resolve_name(f"fastnn.sklearn:{name}")._from_plain(state)
    kind = vars(pkgutil.resolve_name("fastnn")).get(name)
    if not (isinstance(kind, type) and issubclass(kind, LossFunction | ActivationLayer)):
        raise ValueError(f"it has an object of the unknown type {name!r}")
    return kind(**state)
