"""What a file holds, handed out only where it is what the reader expects."""

import functools
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

import numpy as np

from fastnn.nn import tensors
from fastnn.plan.network import Network
from fastnn.plan.parameters import Slot

Entry = tuple[str, tuple[int, ...]]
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


def _entry(dtype: np.dtype, shape: tuple[int, ...]) -> Entry:
    return f"{dtype.kind.upper()}{8 * dtype.itemsize}", shape


class Contents:
    """Tensors by name. Each is `read` only once its entry, a dtype's code and a shape, fits."""

    def __init__(self, entries: Mapping[str, Entry], read: Callable[[str], np.ndarray]) -> None:
        self._entries, self._read, self._left = entries, read, set(entries)
        self.taken: dict[str, np.ndarray] = {}

    @classmethod
    def of_file(cls, file: Any) -> Self:
        """Of an open safetensors file."""
        slices = {key: file.get_slice(key) for key in file.keys()}
        entries = {k: (each.get_dtype(), tuple(each.get_shape())) for k, each in slices.items()}
        return cls(entries, file.get_tensor)

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls({k: _entry(a.dtype, a.shape) for k, a in arrays.items()}, arrays.__getitem__)

    def take(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if key not in self._left:
            raise ValueError(f"the description needs a tensor {key}, which is missing")
        found, needed = self._entries[key], _entry(dtype, shape)
        if found != needed:
            raise ValueError(
                "the description needs {} as {} of shape {}, but it is {} of shape {}".format(
                    key, *needed, *found
                )
            )
        return self._taken(key)

    def take_slots(
        self, prefix: str, network: Network, slots: Mapping[str, Slot], dtype: np.dtype
    ) -> dict[str, np.ndarray]:
        shapes = tensors.shapes(network, slots)
        return {key: self.take(prefix + key, shape, dtype) for key, shape in shapes.items()}

    def take_all(self, prefix: str) -> dict[str, np.ndarray]:
        """Those whose names start so, whatever their types."""
        return {key: self._taken(key) for key in sorted(self._left) if key.startswith(prefix)}

    def parts(self, title: str, count: int) -> list["Contents"]:
        """For each `i` below `count`, the tensors `title.i.*`, by the rest of their names."""
        entries: dict[str, dict[str, Entry]] = {f"{title}.{i}.": {} for i in range(count)}
        for key, entry in self._entries.items():
            name = key.split(".", 2)[-1]
            entries.get(key.removesuffix(name), {})[name] = entry
        return [
            Contents(own, functools.partial(self._taken, prefix=prefix))
            for prefix, own in entries.items()
        ]

    def _taken(self, key: str, prefix: str = "") -> np.ndarray:
        self._left.remove(key := prefix + key)
        self.taken[key] = self._read(key)
        return self.taken[key]

    def expect_no_more(self) -> None:
        if self._left:
            extra = reprlib.repr(sorted(self._left))
            raise ValueError(f"the description has no place for the tensors {extra}")
