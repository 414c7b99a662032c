"""Runs `predict`, `jacobian`, `hessian` and `apply`, on data from any device or from disk."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn import devices
from fastnn.export import folding
from fastnn.formulas.rows import FunctionLoss, LeastSquares
from fastnn.layers.linear import Dropout, Layer
from fastnn.nn import tensors
from fastnn.nn.data import datasets, streams
from fastnn.nn.data.batches import batch_table
from fastnn.nn.initial import blank
from fastnn.nn.state import State
from fastnn.plan import lowering
from fastnn.plan.backend import Array, Backend, Feed, Program
from fastnn.plan.network import Network
from fastnn.plan.passes import Plan

_DRAWN_VALUES, _LEAST_DRAWN_ROWS = 1 << 18, 256  # in one layer of a batch with dropout


class Inference:
    """One of the two, on the model's own state or on a folded copy that follows it."""

    def __init__(self, layers: tuple[Layer, ...], source: State, jacobian: bool) -> None:
        network, self._layers, self._source = source.network, layers, source
        self._width = network.outputs * (network.inputs if jacobian else 1)
        self._lower = lowering.jacobian if jacobian else lowering.prediction
        self._separates = jacobian and folding.needs_separating(network)
        self._follows = self._separates or folding.gains(network)
        self._stamp = 0  # of the source, when the copy was made
        self._copied: tuple[Layer, ...] = ()
        self._current: tuple[State, list[Program]] = source, []  # with its idle programs

    def run(self, X: Any) -> Any:
        """`(rows, width)` on the device of `X`."""
        source, (_, idle) = self._source, self._current
        stamp = source.stamp
        # The checks depend on the form of `X` alone, so one like the last needs none.
        if stamp and idle and (stamp == self._stamp or not self._follows):
            try:
                program = idle.pop()
            except IndexError:  # another thread took it
                pass
            else:
                out = program.again(X)
                idle.append(program)
                if out is not None and source.stamp == stamp:
                    return out
        return source.read(self._checked, datasets.matrix("X", X, source.network.inputs, True))

    def _checked(self, x: Any) -> Any:
        if self._follows and self._stamp != self._source.stamp:
            self._source.hold(self._refresh)
        state, idle = self._current
        if isinstance(x, streams.Sliced):
            out, done = devices.CPU.empty((len(x), self._width), state.result_dtype), 0
            for window in streams.in_order(Feed(len(x), x), devices.CPU):
                out[done : done + window.rows] = self._checked(window.x)
                done += window.rows
            return out
        home, rows = devices.backend_of(x), x.shape[0]
        at_home = home is state.backend
        out = output(state, home, (rows, self._width))
        if rows:
            program = state.take(idle, None, self._lower)
            program.sweep(Feed(rows, x if at_home else datasets.staged(state, x), out=out))
            idle.append(program)
        return out if at_home else devices.move(out, home)

    def _refresh(self) -> None:
        source, precision = self._source, self._source.buffers.precision
        if self._stamp == source.stamp:
            return
        layers, values = self._layers, tensors.export(source)
        with np.errstate(all="ignore"):
            folded = folding.fold(layers, values, precision)
        if all(abs(value).max() <= np.finfo(source.dtype).max for value in folded[1].values()):
            layers, values = folded
        if self._separates:
            layers, values = folding.separate(layers, values)
        if layers != self._copied:
            network = Network(layers, source.dtype)
            start = blank(network, source.dtype)
            state = State(network, source.backend, precision, start, source.locks)
            self._copied, self._current = layers, (state, [])
        tensors.load(self._current[0], values)
        self._stamp = source.stamp


def output(state: State, home: Backend, shape: tuple[int, int]) -> Array:
    """Room for a result that is to end up on `home`. Any program can write to the host."""
    return (home if home is state.backend else devices.CPU).empty(shape, state.result_dtype)


def draw(state: State, X: Any, seed: int) -> Any:
    """`predict` with dropout on. A row's masks depend on the seed and on its position alone."""
    network = state.network
    if not any(isinstance(info.layer, Dropout) for info in network.layers):
        raise ValueError("dropout= needs a Dropout layer; without one, all draws would be the same")
    key = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]) >> 2
    return state.read(_drawn, state, datasets.matrix("X", X, network.inputs, True), key)


def _drawn(state: State, x: Any, key: int) -> Any:
    home = devices.CPU if isinstance(x, streams.Sliced) else devices.backend_of(x)
    rows, size = len(x), max(_LEAST_DRAWN_ROWS, _DRAWN_VALUES // state.network.widest)
    out = output(state, home, (rows, state.network.outputs))
    for i, start in enumerate(range(0, rows, size)):
        piece = datasets.staged(state, x[start : start + size])
        table, feed = batch_table(0, len(piece)), Feed(len(piece), piece)
        table["noise"] = key + i
        with state.program(min(rows, size), lowering.prediction, True) as program:
            program.run(feed._replace(out=out[start : start + size]), table)
    return devices.move(out, home)


def hessian(state: State, X: Any) -> Any:
    network = state.network
    x = datasets.matrix("X", X, network.inputs, streamed=True)
    return state.read(_swept, state, x, None, network.outputs * network.inputs**2, lowering.hessian)


def apply(state: State, function: Any, X: Any, y: Any) -> Any:
    network = state.network
    x, y = datasets.matrix("X", X, network.inputs, True), datasets.any_targets("y", y, True)
    loss = function if isinstance(function, FunctionLoss) else LeastSquares(function)
    formula = loss.formula(
        network.inputs, network.outputs, 0 if y is None else y.shape[1], "values"
    )
    return state.read(_swept, state, x, y, len(formula.values), lowering.application, formula)


def _swept(state: State, x: Any, y: Any, width: int, lower: Callable[..., Plan], *args: Any) -> Any:
    """`(rows, width)` on the device of `x`, from a plan that holds the stored statistics."""
    home = devices.CPU if isinstance(x, streams.Sliced) else devices.backend_of(x)
    feed, done = Feed(len(x), *datasets.staged_together(state, x, y)), 0
    with state.program(None, lower, *args, state.stored_statistics()) as program:
        out = output(state, home, (feed.rows, width))
        for window in streams.in_order(feed, state.backend):
            program.sweep(window._replace(out=out[done : done + window.rows]))
            done += window.rows
    return devices.move(out, home)
