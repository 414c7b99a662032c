"""A user's own functions compile for the GPU, in the general kernels and in the fused ones."""

import math
import re

import numpy as np
import pytest

import fastnn
from fastnn.cuda.kernels import losses
from fastnn.cuda.kernels.gemm import Form
from fastnn.cuda.kernels.norms.batch_norm import forward_kernel
from fastnn.cuda.kernels.norms.neurons import Variant
from tests.cuda.harness import AMPERE, HOPPER, assemble
from tests.cuda.test_fused import Case, kernels_of, stack
from tests.formulas.test_custom import huber, huber_slope, swish, swish_slope, with_numpy

POWERS, TABLE = (0.1, 0.2, 0.3), np.array([0.5, 2.0])


def polynomial(x, gain=2):
    total = 0
    for coefficient in POWERS:
        total = total * x + coefficient
    return gain * total + x**3 / 7


def varied(x):
    return TABLE[int(x > 0)] * np.arctan(x) + math.erf(x / math.pi) + max(x, 0) + np.log(2 + x * x)


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_general_kernels(real):
    form = Form(real, 0)
    layer, loss = (
        fastnn.Activation(varied, with_numpy, check=False),
        fastnn.Loss(huber, huber_slope),
    )
    assert assemble(forward_kernel(Variant(layer.evaluate, False, form), form), AMPERE).cubin
    assert assemble(losses.score_kernel(loss.evaluate, False, form), AMPERE).cubin


@pytest.mark.parametrize(("path", "norm"), [("resident", None), ("small", "batch")])
def test_the_fused_kernels(path, norm, monkeypatch):
    layers = stack([3, 8, 1], fastnn.Activation(swish, swish_slope), norm)
    case = Case(path, layers, 16, 16, fastnn.Loss(huber, huber_slope))
    assert all(assemble(kernel, HOPPER).cubin for kernel in kernels_of(case, HOPPER, monkeypatch))


def test_a_users_division_and_functions_are_not_approximated():
    def steps(x):
        return math.floor(x / 0.3) + math.sqrt(abs(x)) + math.sin(x) + math.tanh(x)

    form = Form(np.float32, 0)
    layer = fastnn.Activation(steps, steps, check=False)
    code = forward_kernel(Variant(layer.evaluate, False, form, 1), form).ptx(HOPPER)
    assert "div.rn.f32" in code
    assert not re.search(r"(div|sqrt|sin|tanh)\.(approx|full)", code)


def test_float32_stays_float32_and_an_edit_gives_new_code(monkeypatch):
    def kernel():
        layer, form = fastnn.Activation(polynomial, polynomial, check=False), Form(np.float32, 0)
        return forward_kernel(Variant(layer.evaluate, False, form), form)

    first = kernel()
    code = assemble(first, AMPERE).ptx
    assert not any(f"{operation}.f64" in code for operation in ("mul", "add", "fma.rn", "div.rn"))
    monkeypatch.setitem(globals(), "POWERS", (0.1, 0.2, 0.4))
    assert kernel().cubin(AMPERE) != first.cubin(AMPERE)
