"""Layers as JSON. A layer's class name and field names are thereby part of the file format."""

import dataclasses
import reprlib
import typing
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from fastnn import arguments
from fastnn.formulas import activations
from fastnn.formulas.custom import Activation
from fastnn.layers.fixed import FixedLayer
from fastnn.layers.linear import Layer, Residual
from fastnn.nn.files.contents import Contents, expect, fields_of
from fastnn.nn.fixed_layers import Standardize, Unstandardize, Whiten
from fastnn.plan.network import MAX_NESTING

MAX_LAYERS = 4096  # with those inside a Residual

_FIXED = Standardize, Unstandardize, Whiten
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*typing.get_args(Layer), *activations.ACTIVATIONS.values(), Activation, *_FIXED)
    if kind not in (activations.ActivationLayer, FixedLayer)
}


def encode(layers: tuple[Layer, ...]) -> tuple[list[Any], dict[str, np.ndarray]]:
    """The description of the layers, and the arrays of the fixed ones."""
    every = list(_flattened(layers))
    _check_count(len(every))
    own = {layer for layer in every if isinstance(layer, Activation)}
    for layer in own:
        _resolve(_encode(layer), list(own))  # else a file could not tell two of them apart
    arrays = {
        f"{position}.{name}": getattr(layer, name)
        for position, layer in enumerate(layers)
        for name in _array_fields(type(layer))
    }
    return [_encode(layer) for layer in layers], arrays


def _flattened(layers: tuple[Layer, ...]) -> Iterator[Layer]:
    for layer in layers:
        yield layer
        if isinstance(layer, Residual):
            yield from _flattened(layer.layers)


def _check_count(count: int) -> None:
    if count > MAX_LAYERS:
        raise ValueError(f"a file may hold at most {MAX_LAYERS} layers")


def _array_fields(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.type is np.ndarray]


def _option_fields(kind: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(kind) if field.type is not np.ndarray]


def _encode(layer: Layer) -> dict[str, Any]:
    name = type(layer).__name__
    if isinstance(layer, Activation):
        return {"type": name, "name": layer.name, "samples": layer.samples()}
    if _KINDS.get(name) is not type(layer):
        raise TypeError(f"a file cannot describe {layer}, which is not one of fastnn's own layers")
    if isinstance(layer, Residual):
        return {"type": name, "layers": [_encode(inner) for inner in layer.layers]}
    options = {f.name: _plain(getattr(layer, f.name), f.type) for f in _option_fields(layer)}
    width = {"features": layer.width} if isinstance(layer, FixedLayer) else {}
    return {"type": name} | width | options


def _plain(value: Any, annotation: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(each, None) for each in value]
    if annotation is bool:
        return bool(value)
    if value is None:
        return None
    return int(value) if isinstance(value, Integral) else float(value)


def decode(entries: Any, contents: Contents, custom: list[Activation]) -> tuple[Layer, ...]:
    return _Decoder(contents, custom).stack(entries, "")


@dataclasses.dataclass
class _Decoder:
    contents: Contents
    custom: list[Activation]
    count: int = 0  # of the layers so far

    def stack(self, entries: Any, prefix: str) -> tuple[Layer, ...]:
        self.count += len(expect("layers", entries, list))
        _check_count(self.count)
        if not entries:
            raise ValueError("a list of layers is empty")
        if prefix.count(".") > MAX_NESTING:
            raise ValueError(f"Residual layers may nest at most {MAX_NESTING} deep")
        return tuple(self.one(entry, f"{prefix}{i}") for i, entry in enumerate(entries))

    def one(self, entry: Any, key: str) -> Layer:
        title = f"layer {key}"
        name = expect(f"the type of {title}", expect(title, entry, dict).get("type"), str)
        if name not in _KINDS:
            raise ValueError(
                f"{title} has the unknown type {name[:40]!r}; it may need a newer fastnn"
            )
        if name == "Residual":
            inner = fields_of(title, entry, ["type", "layers"])["layers"]
            return Residual(*self.stack(inner, f"{key}."))
        if name == "Activation":
            return _resolve(fields_of(title, entry, ["type", "name", "samples"]), self.custom)
        try:
            return _built(_KINDS[name], entry, key, self.contents)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"{title}, a {name}: {error}") from None


def _built(kind: Any, entry: dict[str, Any], key: str, contents: Contents) -> Layer:
    fields, arrays = _option_fields(kind), _array_fields(kind)
    fields_of("it", entry, ["type", *["features"] * bool(arrays), *(f.name for f in fields)])
    options = {
        f.name: expect(f.name, entry[f.name], bool) if f.type is bool else entry[f.name]
        for f in fields
    }
    for name in arrays:
        shape = (arguments.integer("features", entry["features"]),) * (2 if name == "matrix" else 1)
        options[name] = contents.take(f"{key}.{name}", shape, np.dtype(np.float64))
    return kind(**options)


def _resolve(entry: dict[str, Any], custom: list[Activation]) -> Activation:
    """The one activation that has the entry's name, and gives its values."""
    name = entry["name"]
    named = {layer for layer in custom if layer.name == name}
    if not named:
        raise ValueError(
            f"it uses a custom activation named {name!r}, and a file holds no code; pass "
            f"custom=[fastnn.Activation(function, derivative, name={name!r})] to load"
        )
    samples = _samples(entry["samples"], f"the samples of the activation {name!r}")
    fitting = [layer for layer in named if not layer.mismatch(samples)]
    if not fitting:
        raise ValueError(named.pop().mismatch(samples))
    if len(fitting) > 1:
        raise ValueError(f"several activations are named {name!r}; give each its own with name=")
    return fitting[0]


def _samples(pairs: Any, title: str) -> list[float]:
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in expect(title, pairs, list)):
        raise ValueError(f"{title} must be pairs of numbers, got {reprlib.repr(pairs)}")
    return [arguments.number(f"each of {title}", value) for pair in pairs for value in pair]
