"""Models from 0.2.0: their files, of version 1, and their pickles."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_NEW_COUNTERS = {"epochs": None, "fitted_data": None, "keeps_statistics": False, "curvature": None}
_OLD_COUNTERS = "order_key noise_key fitted_rows steps optimizer optimizer_steps schedules".split()
_BANDWIDTH = 30.0  # which every `Sine` had


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """A file's description in today's version. Malformed parts stay, for the reader to name."""
    if description["version"] > 1:
        return description
    training = description["training"]
    training = _NEW_COUNTERS | training if isinstance(training, dict) else training
    return description | {"layers": _with_bandwidth(description["layers"]), "training": training}


def _with_bandwidth(entry: Any) -> Any:
    if isinstance(entry, list):
        return [_with_bandwidth(each) for each in entry]
    if isinstance(entry, dict) and "layers" in entry:
        return entry | {"layers": _with_bandwidth(entry["layers"])}
    is_sine = isinstance(entry, dict) and entry.get("type") == "Sine"
    return {"bandwidth": _BANDWIDTH} | entry if is_sine else entry


class _Tensor(NamedTuple):
    """A flat buffer held `(rows, width)` of it, with each row padded to 16 values."""

    key: str
    buffer: str  # "weights", which the "vectors" followed in one buffer; or "statistics"
    width: int
    rows: int | None = None  # for a matrix, of which the tensor is the transpose


def _tensors(layers: tuple[Any, ...], prefix: str = "") -> Iterator[_Tensor]:
    """In the order that they had in their buffers."""
    for position, layer in enumerate(layers):
        key, options = f"{prefix}{position}.", vars(layer)
        if "layers" in options:
            yield from _tensors(layer.layers, key)
        elif "in_features" in options:
            width, normed = layer.out_features, f"{key}parametrizations.weight.original"
            name = f"{normed}1" if layer.weight_norm else f"{key}weight"
            yield _Tensor(name, "weights", width, layer.in_features)
            yield from [_Tensor(f"{key}bias", "vectors", width)] * layer.bias
            yield from [_Tensor(f"{normed}0", "vectors", width, 1)] * layer.weight_norm
        elif "eps" in options:
            width = options.get("channels", layer.width)
            if options.get("affine") or options.get("elementwise_affine"):
                shifts = options.get("affine") or options.get("bias", False)
                yield _Tensor(f"{key}weight", "vectors", width)
                yield from [_Tensor(f"{key}bias", "vectors", width)] * shifts
            if "momentum" in options:
                yield _Tensor(f"{key}running_mean", "statistics", width)
                size = min(layer.group_size, width) if "group_size" in options else None
                name = "running_projection" if size else "running_var"
                yield _Tensor(key + name, "statistics", width, size)


def _named(flat: np.ndarray, tensors: list[_Tensor], prefix: str = "") -> dict[str, np.ndarray]:
    named, start = {}, 0
    for key, _, width, rows in tensors:
        stop = start + (rows or 1) * (width + -width % 16)
        matrix, start = flat[start:stop].reshape(rows or 1, -1)[:, :width], stop
        named[prefix + key] = matrix.T if rows else matrix[0]
    return named


def _model(saved: tuple[Any, ...]) -> dict[str, Any]:
    layers, device, precision, (counters, (parameters, statistics, *moments)) = saved
    old, every = vars(counters), list(_tensors(layers))
    learned = [t for buffer in ("weights", "vectors") for t in every if t.buffer == buffer]
    stored = [t for t in every if t.buffer == "statistics"]
    tensors = _named(parameters, learned) | _named(statistics, stored)
    for mean, count in zip(stored[::2], old["batches_tracked"]):
        tensors[mean.key.replace("running_mean", "num_batches_tracked")] = np.array(count, np.int64)
    moments, running = moments if old["optimizer"] else [], old["running"]
    for i, moment in enumerate(moments):
        tensors |= _named(moment, learned, f"training.moment{i}.")
    if running is not None:
        tensors |= _named(running, stored, "training.running.")
    training = {name: old[name] for name in _OLD_COUNTERS} | _NEW_COUNTERS
    training |= {"moments": len(moments), "running": running is not None}
    description = {"layers": layers, "device": device, "precision": precision}
    return description | {"training": training, "tensors": tensors, "own": {}}


CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {"Sequential": _model}
