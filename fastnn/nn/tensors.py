"""A model's flat buffers as named tensors, with the keys and shapes of `torch.nn.Sequential`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastnn import devices
from fastnn.layers.fixed import FixedLayer
from fastnn.layers.inputs import Embedding
from fastnn.layers.linear import Layer, Residual
from fastnn.nn.state import SAMPLE_ROWS, Snapshot, State, worth
from fastnn.plan.network import Network, Whitening
from fastnn.plan.parameters import MAGNITUDE, PROJECTION, Slot

_COUNT = "num_batches_tracked"


def _matrices(network: Network, slots: Mapping[str, Slot]) -> set[str]:
    """The keys of those slots that are matrices. Their tensors are their transposes."""
    weights = {affine.weight for affine in network.affines}
    return {
        key
        for key, slot in slots.items()
        if key.endswith((MAGNITUDE, PROJECTION))
        or (slots is network.parameters and slot in weights)
    }


def _table_shape(network: Network, slots: Mapping[str, Slot]) -> dict[str, tuple[int, ...]]:
    """A table's tensor has a row for each entry."""
    if not (table := network.table) or (key := f"{table.key}.weight") not in slots:
        return {}
    return {key: (table.weight.width // table.width, table.width)}


def views(network: Network, slots: Mapping[str, Slot], flat: np.ndarray) -> dict[str, np.ndarray]:
    """Each slot of a host buffer, under its key."""
    matrices, table = _matrices(network, slots), _table_shape(network, slots)
    found = {k: s.view(flat).T if k in matrices else s.view(flat)[0] for k, s in slots.items()}
    return found | {key: found[key].reshape(shape) for key, shape in table.items()}


def shapes(network: Network, slots: Mapping[str, Slot]) -> dict[str, tuple[int, ...]]:
    """The shapes of `views`, with no buffer."""
    matrices = _matrices(network, slots)
    found = {k: (s.width, s.rows) if k in matrices else (s.width,) for k, s in slots.items()}
    return found | _table_shape(network, slots)


def positions(network: Network) -> np.ndarray:
    """Where each parameter lies in a flat buffer, in the order of a flattened state dict."""
    places = views(network, network.parameters, np.arange(network.size))
    return np.concatenate([each.ravel() for each in places.values()])


def count_keys(network: Network) -> list[str]:
    return [f"{norm.key}.{_COUNT}" for norm in network.norms]


def _layer_of(key: str) -> str:
    return ".".join(itertools.takewhile(str.isdigit, key.split(".")))


def _named(
    network: Network, parameters: np.ndarray, statistics: np.ndarray, counts: np.ndarray
) -> dict[str, np.ndarray]:
    tensors = views(network, network.parameters, parameters)
    tensors |= views(network, network.statistics, statistics)
    tensors |= {key: counts[i, ...] for i, key in enumerate(count_keys(network))}
    order = {info.key: position for position, info in enumerate(network.layers)}
    return {key: tensors[key] for key in sorted(tensors, key=lambda key: order[_layer_of(key)])}


def export(state: State) -> dict[str, np.ndarray]:
    buffers, counts = state.buffers, np.array(state.counters.batches_tracked, np.int64)
    host = (state.backend.to_host(flat) for flat in (buffers.parameters, buffers.statistics))
    named = _named(state.network, next(host), next(host), counts)
    return {key: view.copy() for key, view in named.items()}


def load(state: State, tensors: Mapping[str, Any]) -> None:
    """Checks every tensor, and only then changes the state."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"a state dict must map names to arrays, got {type(tensors).__name__}")
    network, counters = state.network, state.counters.copy()
    parameters, statistics = np.zeros(network.size, state.dtype), np.zeros(network.statistics_size)
    counts = np.array(counters.batches_tracked, np.int64)
    targets = _named(network, parameters, statistics, counts)
    missing = [key for key in targets if key not in tensors and not key.endswith(_COUNT)]
    unexpected = [key for key in tensors if key not in targets]
    if missing or unexpected:
        raise ValueError(f"the state dict does not fit: missing {missing}, unexpected {unexpected}")
    for key, data in tensors.items():
        value, target = devices.as_host_array(key, data), targets[key]
        if value.shape != target.shape:
            raise ValueError(f"{key} must have shape {target.shape}, got {value.shape}")
        largest = np.iinfo(np.int64).max if key.endswith(_COUNT) else np.finfo(target.dtype).max
        least = 0 if key.endswith((_COUNT, "running_var")) else -largest
        valid = (value >= least) & (value <= largest)
        if not valid.all():
            where = tuple(np.argwhere(~valid)[0].tolist())
            rule = f"finite in {target.dtype}" + (" and not negative" if least == 0 else "")
            raise ValueError(f"{key} must be {rule}, got {value[where]} at index {where}")
        target[...] = value
    for norm in (norm for norm in network.norms if isinstance(norm, Whitening)):
        if rest := norm.mean.width % norm.size:  # kernels count on zeros past a smaller last group
            norm.projection.view(statistics)[rest:, -rest:] = 0
    counters.batches_tracked = tuple(counts.tolist())
    counters.fitted_rows, counters.fitted_data, counters.running = 0, None, None
    if any(norm.mean.view(statistics).any() for norm in network.norms):  # they have been trained
        counted = all(counters.batches_tracked)
        counters.fitted_rows = worth(network, counters.batches_tracked) if counted else SAMPLE_ROWS
    state.restore(Snapshot(counters, [parameters, statistics]), keep_moments=True)


def _brief(layer: Layer) -> str:
    """The layer as it would be written, without the options that are at their defaults."""
    if isinstance(layer, Residual | FixedLayer):
        return type(layer).__name__
    values = ((field, getattr(layer, field.name)) for field in dataclasses.fields(layer))
    if isinstance(layer, Embedding):
        values = ((f, dict(v) if f.name == "columns" else v) for f, v in list(values))
    shown = (
        repr(value) if field.default is dataclasses.MISSING else f"{field.name}={value!r}"
        for field, value in values
        if value != field.default
    )
    return f"{type(layer).__name__}({', '.join(shown)})"


def summary(network: Network, title: str) -> str:
    """A table of the layers, with their output shapes and parameter counts."""
    counts = dict.fromkeys((info.key for info in network.layers), 0)
    for key, slot in network.parameters.items():
        counts[_layer_of(key)] += slot.rows * slot.width
    rows = [("", "layer", "output", "parameters")]
    for key, layer, _, width, _ in network.layers:
        name = _brief(layer)
        rows.append((key, "  " * key.count(".") + name, f"(rows, {width})", f"{counts[key]:,}"))
    rows.append(("", "total", "", f"{sum(counts.values()):,}"))
    a, b, c, d = (max(map(len, column)) for column in zip(*rows))
    lines = (f"{r[0]:<{a}}  {r[1]:<{b}}  {r[2]:<{c}}  {r[3]:>{d}}" for r in rows)
    return "\n".join([title, *lines])
