"""Runs a plan that maps rows to rows, on data from any device or from disk."""

from collections.abc import Callable
from typing import Any

from fastnn import devices
from fastnn.nn import data, streams
from fastnn.nn.state import State
from fastnn.plan.backend import Array, Backend, Feed, Program
from fastnn.plan.steps import Plan


def infer(state: State, idle: list[Program], lower: Callable[..., Plan], X: Any, width: int) -> Any:
    """`(rows, width)` on the device of `X`, by one of the `idle` programs of `lower`."""
    if (out := _again(idle, X)) is not None:
        return out
    x = data.matrix("X", X, state.network.inputs, True)
    if isinstance(x, streams.Sliced):
        out, done = devices.CPU.empty((len(x), width), state.result_dtype), 0
        for window in streams.in_order(Feed(len(x), x), devices.CPU):
            out[done : done + window.rows] = infer(state, idle, lower, window.x, width)
            done += window.rows
        return out
    home, rows = devices.backend_of(x), x.shape[0]
    at_home = home is state.backend
    out = output(state, home, (rows, width))
    if rows:
        program = state.take(idle, None, lower)
        program.sweep(Feed(rows, x if at_home else data.staged(state, x), None, None, None, out))
        idle.append(program)
    return out if at_home else devices.move(out, home)


def _again(idle: list[Program], X: Any) -> Any:
    """The checks depend on the form of `X` alone, so one like the last needs none."""
    try:
        program = idle.pop()
    except IndexError:
        return None
    out = program.again(X)
    idle.append(program)
    return out


def output(state: State, home: Backend, shape: tuple[int, int]) -> Array:
    """Room for a result that is to end up on `home`. Any program can write to the host."""
    return (home if home is state.backend else devices.CPU).empty(shape, state.result_dtype)
