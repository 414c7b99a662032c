"""The optimizer's update of four adjacent parameters, by the thread that has their gradients."""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import ptx, table
from fastnn.cuda.fused.tiles import NO_QUAD, ZERO
from fastnn.cuda.toolchain import DeviceFunction, device_function
from fastnn.formulas.optimizers import Coefficients
from fastnn.plan.backend import Buffers
from fastnn.plan.steps import Update

Quad = tuple[Any, ...]

# Past the L1 cache, which may hold an earlier step's values if the kernel has started early.
load_quad, store_quad = ptx.loader(np.float32, 4, hint="cg"), ptx.storer(np.float32, 4)
NO_STATE = NO_QUAD, NO_QUAD, NO_QUAD


class Flat(NamedTuple):
    """The addresses of a model's flat buffers; 0 for a moment that it lacks."""

    parameters: int
    gradients: int
    first: int
    second: int

    @classmethod
    def of(cls, buffers: Buffers) -> "Flat":
        assert buffers.gradients is not None
        first, second, *_ = *(moment.address for moment in buffers.moments), 0, 0
        return cls(buffers.parameters.address, buffers.gradients.address, first, second)


class Learner(NamedTuple):
    """Two device functions, apart so that the loads can start long before the gradients are known.

    `fetch(flat, offset)` gives the state at an element offset. `apply(flat, offset, state,
    gradient, decays, coefficients, result)` stores the new state and returns the new parameters.
    """

    fetch: DeviceFunction
    apply: DeviceFunction


def learner(update: Update) -> Learner:
    """Clipping needs all gradients first. With it, they are only stored, for `update.Updater`."""
    rule, moments = update.rule

    @device_function
    def fetch(flat: Flat, offset: int) -> tuple[Quad, Quad, Quad]:
        first = load_quad(flat.first + 4 * offset) if moments > 0 else NO_QUAD
        second = load_quad(flat.second + 4 * offset) if moments > 1 else NO_QUAD
        return load_quad(flat.parameters + 4 * offset), first, second

    @device_function
    def apply(
        flat: Flat,
        offset: int,
        state: tuple[Quad, Quad, Quad],
        gradient: Quad,
        decays: bool,
        coefficients: Coefficients,
        result: int,
    ) -> Quad:
        (p, first, second), decay = state, np.float32(decays)
        a = rule(p[0], gradient[0], first[0], second[0], decay, coefficients)
        b = rule(p[1], gradient[1], first[1], second[1], decay, coefficients)
        c = rule(p[2], gradient[2], first[2], second[2], decay, coefficients)
        d = rule(p[3], gradient[3], first[3], second[3], decay, coefficients)
        p = a[0], b[0], c[0], d[0]
        store_quad(flat.parameters + 4 * offset, p)
        if moments > 0:
            store_quad(flat.first + 4 * offset, a[1], b[1], c[1], d[1])
        if moments > 1:
            store_quad(flat.second + 4 * offset, a[2], b[2], c[2], d[2])
        if math.isnan(_taint(a) + _taint(b) + _taint(c) + _taint(d)):
            table.flag_not_finite(result)
        return p

    return Learner(_fetch_nothing, _store_gradient) if update.clip else Learner(fetch, apply)


@device_function
def _taint(values: Quad) -> float:
    """0 if the three values are finite, and otherwise NaN."""
    return values[0] * ZERO + values[1] * ZERO + values[2] * ZERO


@device_function
def _fetch_nothing(flat: Flat, offset: int) -> tuple[Quad, Quad, Quad]:
    return NO_STATE


@device_function
def _store_gradient(
    flat: Flat,
    offset: int,
    state: Any,
    gradient: Quad,
    decays: bool,
    coefficients: Any,
    result: int,
) -> Quad:
    store_quad(flat.gradients + 4 * offset, gradient)
    return gradient
