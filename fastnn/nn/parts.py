"""Carries state from model to model: into a slice or a longer stack, or a part of the way."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnn import devices
from fastnn.layers.linear import Layer
from fastnn.nn import tensors
from fastnn.nn.state import Counters, State
from fastnn.plan.backend import Array


class Part(NamedTuple):
    """Some `positions` of a model's layers, which lie from `start` on in another model."""

    source: State
    positions: range
    start: int


def positions(chosen: object, count: int) -> range:
    if not isinstance(chosen, slice):
        raise TypeError(
            f"a model takes a slice of its layers, such as model[:-1], got {chosen!r}; "
            "for a layer's description, index model.layers"
        )
    found = range(count)[chosen]
    if found.step != 1:
        raise ValueError(f"a slice of a model must have a step of 1, got {found.step}")
    if not found:
        raise ValueError(f"this slice has none of the model's {count} layers")
    return found


def common(name: str, values: Sequence[str], default: str) -> str:
    """The device or precision that some models share."""
    if len(different := sorted(set(values))) > 1:
        raise ValueError(f"these models differ in {name}, {different}; choose one with {name}=")
    return values[0] if values else default


def carry(parts: Sequence[Part], state: State) -> None:
    """Gives the layers of a new state the parameters and statistics that they have in the parts."""
    values, worth = tensors.export(state), {norm.key: 0 for norm in state.network.norms}
    for source, own, start in parts:

        def read(source: State = source) -> tuple[dict[str, np.ndarray], int]:
            return tensors.export(source), source.counters.fitted_rows

        found, rows = source.read(read)
        for old, value in found.items():
            position, _, name = old.partition(".")
            if int(position) in own:
                key = f"{int(position) - own.start + start}.{name}"
                values[key] = value
                if (layer := key.rpartition(".")[0]) in worth:
                    worth[layer] = rows
    tensors.load(state, values)
    # `fit` may keep statistics that rest on enough rows, and those of a new norm rest on none.
    state.counters.fitted_rows = min(worth.values(), default=0)


def check_alike(layers: tuple[Layer, ...], others: tuple[Layer, ...]) -> None:
    for key, (ours, theirs) in enumerate(zip(layers, others)):
        if ours != theirs:
            what = "other numbers" if repr(ours) == repr(theirs) else theirs
            raise ValueError(
                f"blend needs a model of the same layers, but layer {key} is {ours} here, and "
                f"has {what} there"
            )
    if len(layers) != len(others):
        raise ValueError(
            f"blend needs a model of the same layers, but this has {len(layers)} and the other "
            f"{len(others)}"
        )


def blend(state: State, source: State, fraction: float) -> None:
    """As one change. It never waits for one model while it holds the other, as a fork may."""
    alike = source.backend is state.backend and source.dtype is state.dtype
    if not (alike and state.change(_blend_unless_busy, state, source, fraction)):
        counters, copies = source.hold(_copied, source, state.dtype)
        if not np.isfinite(copies[0]).all():
            raise ValueError(f"the other model has parameters beyond the range of {state.dtype}")
        arrays = [state.backend.from_host(copy) for copy in copies]
        state.change(_blend, state, (counters, arrays), fraction)


@np.errstate(over="ignore")
def _copied(source: State, dtype: np.dtype) -> tuple[Counters, list[np.ndarray]]:
    parameters, statistics = map(devices.to_host, source.view().arrays[:2])
    return source.counters.copy(), [parameters.astype(dtype), statistics.copy()]


def _blend_unless_busy(state: State, source: State, fraction: float) -> bool:
    lock, buffers = source.locks.changing, source.buffers
    if not lock.acquire(False):
        return False
    try:
        _blend(state, (source.counters, [buffers.parameters, buffers.statistics]), fraction)
    finally:
        lock.release()
    return True


def _blend(state: State, source: tuple[Counters, list[Array]], fraction: float) -> None:
    theirs, (parameters, statistics) = source
    _move(state, parameters, state.buffers.parameters, fraction)
    if theirs.batches_tracked:
        ours = state.counters
        _move(state, statistics, state.buffers.statistics, fraction)
        kept = theirs if fraction == 1 else ours
        ours.batches_tracked = tuple(map(max, kept.batches_tracked, theirs.batches_tracked))
        ours.fitted_rows = max(kept.fitted_rows, theirs.fitted_rows)
        ours.fitted_data = ours.running = None


def _move(state: State, source: Array, out: Array, fraction: float) -> None:
    if fraction == 1:  # exactly
        state.backend.copy(source, out)
    else:
        state.backend.blend(source, out, fraction)
