"""What a file holds, handed out only where it is what the reader expects."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fastnn.nn import tensors
from fastnn.plan.network import Network, Slot

_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false"}


def expect(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be {_JSON_NAMES[kind]}, got {reprlib.repr(value)}")
    return value


def fields_of(name: str, value: Any, keys: Collection[str]) -> dict[str, Any]:
    """A JSON object that has these keys and no others."""
    if set(expect(name, value, dict)) != set(keys):
        raise ValueError(f"{name} must have the keys {list(keys)}, got {reprlib.repr(list(value))}")
    return value


class Contents:
    """The tensors of an open safetensors file. Each is read only once its header entry fits."""

    def __init__(self, file: Any) -> None:
        self._file, self._left = file, set(file.keys())
        self.taken: dict[str, np.ndarray] = {}

    def take(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if key not in self._left:
            raise ValueError(f"the description needs a tensor {key}, which is missing")
        entry = self._file.get_slice(key)
        found = entry.get_dtype(), tuple(entry.get_shape())
        needed = f"{dtype.kind.upper()}{8 * dtype.itemsize}", shape
        if found != needed:
            raise ValueError(
                "the description needs {} as {} of shape {}, but it is {} of shape {}".format(
                    key, *needed, *found
                )
            )
        self._left.remove(key)
        self.taken[key] = self._file.get_tensor(key)
        return self.taken[key]

    def take_slots(
        self, prefix: str, network: Network, slots: Mapping[str, Slot], dtype: np.dtype
    ) -> dict[str, np.ndarray]:
        shapes = tensors.shapes(network, slots)
        return {key: self.take(prefix + key, shape, dtype) for key, shape in shapes.items()}

    def expect_no_more(self) -> None:
        if self._left:
            extra = reprlib.repr(sorted(self._left))
            raise ValueError(f"the description has no place for the tensors {extra}")
