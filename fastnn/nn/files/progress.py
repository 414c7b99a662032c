"""What a file holds beyond the model itself, so that training resumes to the same bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn import arguments, devices
from fastnn.nn import tensors
from fastnn.nn.files.contents import Contents, expect, fields_of
from fastnn.nn.state import Counters, Snapshot, State
from fastnn.nn.training import curvature
from fastnn.plan.network import Network
from fastnn.plan.parameters import Slot

_NUMBERS = ("order_key", "noise_key", "fitted_rows", "steps", "optimizer_steps")
_NUMBERS_OR_NULL = ("epochs", "fitted_data")
_OPTIONAL = ("waiting", "place")
_LARGEST = 2**62 + 2**61  # keys start below 2**62, and must have room to count on in 64 bits
_MOST_MOMENTS = 2
_MOMENT, _RUNNING, _CURVATURE = "training.moment{}.", "training.running.", "training.curvature."


def encode(state: State) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    network, counters = state.network, state.counters
    moments = state.buffers.moments if counters.optimizer else ()
    buffers = [(_MOMENT.format(i), network.parameters, flat) for i, flat in enumerate(moments)]
    if counters.running is not None:
        buffers.append((_RUNNING, network.statistics, counters.running))
    entry: dict[str, Any] = {name: int(getattr(counters, name)) for name in _NUMBERS} | {
        "epochs": counters.epochs,
        "fitted_data": counters.fitted_data,
        "keeps_statistics": counters.keeps_statistics,
        "optimizer": counters.optimizer,
        "moments": len(moments),
        "schedules": dict(counters.schedules),
        "running": counters.running is not None,
        "curvature": counters.curvature and curvature.pairs_of(counters.curvature),
    }
    entry |= {name: list(value) for name in _OPTIONAL if (value := getattr(counters, name))}
    learned = {_CURVATURE + name: array for name, array in (counters.curvature or {}).items()}
    return entry, learned | {
        prefix + key: view
        for prefix, slots, flat in buffers
        for key, view in tensors.views(network, slots, devices.to_host(flat)).items()
    }


def decode(entry: Any, contents: Contents, network: Network, dtype: np.dtype) -> Snapshot:
    """The counters but for `batches_tracked`, and the moments."""

    def flat(prefix: str, slots: Mapping[str, Slot], size: int, dtype: np.dtype) -> np.ndarray:
        values, buffer = contents.take_slots(prefix, network, slots, dtype), np.zeros(size, dtype)
        for key, view in tensors.views(network, slots, buffer).items():
            if np.isnan(values[key]).any():
                raise ValueError(f"{prefix}{key} holds NaN")
            of_squares = prefix == _MOMENT.format(1) or key.endswith("running_var")
            if of_squares and (values[key] < 0).any():
                raise ValueError(f"{prefix}{key} is a mean of squares, but holds a negative number")
            view[...] = values[key]
        return buffer

    others = "keeps_statistics", "optimizer", "moments", "schedules", "running", "curvature"
    optional = [name for name in _OPTIONAL if name in expect("training", entry, dict)]
    fields_of("training", entry, [*_NUMBERS, *_NUMBERS_OR_NULL, *others, *optional])
    numbers: dict[str, Any] = {name: count(name, entry[name]) for name in _NUMBERS}
    numbers |= {k: None if entry[k] is None else count(k, entry[k]) for k in _NUMBERS_OR_NULL}
    counters = Counters(**numbers, batches_tracked=())
    counters.keeps_statistics = expect("keeps_statistics", entry["keeps_statistics"], bool)
    if entry["optimizer"] is not None:
        counters.optimizer = expect("optimizer", entry["optimizer"], str)
    waiting, place = (expect(name, entry.get(name, []), list) for name in _OPTIONAL)
    counters.waiting = tuple(arguments.choice("waiting", k, network.parameters) for k in waiting)
    counters.place = tuple(count("place", each) for each in place)
    for identity, start in expect("schedules", entry["schedules"], dict).items():
        counters.schedules[identity] = count("a schedule's start", start, counters.steps)
    if expect("running", entry["running"], bool):
        double = np.dtype(np.float64)
        counters.running = flat(_RUNNING, network.statistics, network.statistics_size, double)
    if entry["curvature"] is not None:
        slots = (slot for key, slot in network.parameters.items() if key not in counters.waiting)
        size = sum(slot.rows * slot.width for slot in slots)
        counters.curvature = _curvature(count("curvature", entry["curvature"]), contents, size)
    kept = count("moments", entry["moments"], _MOST_MOMENTS if counters.optimizer else 0)
    prefixes = map(_MOMENT.format, range(kept))
    moments = [flat(prefix, network.parameters, network.size, dtype) for prefix in prefixes]
    return Snapshot(counters, moments)


def _curvature(pairs: int, contents: Contents, size: int) -> dict[str, np.ndarray]:
    shapes, double = curvature.shapes(size, pairs), np.dtype(np.float64)
    arrays = {name: contents.take(_CURVATURE + name, s, double) for name, s in shapes.items()}
    if pairs and not 0 <= arrays["count"][0] < 2**53:
        raise ValueError(f"{_CURVATURE}count must be a count, got {arrays['count'][0]}")
    return curvature.copied(arrays)


def count(name: str, value: Any, most: int = _LARGEST) -> int:
    return arguments.integer(name, value, 0, most)
