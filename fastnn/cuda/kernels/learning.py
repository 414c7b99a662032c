"""The optimizer's update of four adjacent parameters, by the thread that has their gradients."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, tabulated
from fastnn.compiler.cuda.toolchain import DeviceFunction
from fastnn.cuda.kernels import table
from fastnn.formulas.optimizers import Coefficients, Rule
from fastnn.plan.backend import Buffers

Quad = tuple[Any, ...]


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


@functools.cache
def learner(rule: Rule, real: Any) -> Learner:
    (apply_rule, moments, _), size, zero = rule, np.dtype(real).itemsize, real(0)
    # Past the L1 cache, which may hold an earlier step's values if the kernel has started early.
    load, store = ptx.loader(real, 4, hint="cg"), ptx.storer(real, 4)

    def apply_one(j: int, args: Any) -> Any:
        (parameter, first, second), gradient, decays, coefficients = args
        return apply_rule(parameter[j], gradient[j], first[j], second[j], decays, coefficients)

    apply_all, field = tabulated(4, apply_one), tabulated(4, lambda j, args: args[0][j][args[1]])
    # 0 for values that are all finite, and otherwise NaN.
    taint = device_function(lambda new: new[0] * zero + new[1] * zero + new[2] * zero)

    @device_function
    def fetch(flat: Flat, offset: int) -> tuple[Quad, Quad, Quad]:
        first = load(flat.first + size * offset) if moments > 0 else (zero, zero, zero, zero)
        second = load(flat.second + size * offset) if moments > 1 else (zero, zero, zero, zero)
        return load(flat.parameters + size * offset), first, second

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
        new = apply_all((state, gradient, real(decays), coefficients))
        store(flat.parameters + size * offset, field((new, 0)))
        if moments > 0:
            store(flat.first + size * offset, field((new, 1)))
        if moments > 1:
            store(flat.second + size * offset, field((new, 2)))
        if math.isnan(taint(new[0]) + taint(new[1]) + taint(new[2]) + taint(new[3])):
            table.flag_not_finite(result)
        return field((new, 0))

    return Learner(fetch, apply)
