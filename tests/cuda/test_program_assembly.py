"""The kernels of programs and ops assemble for every target, and the busy ones do not spill."""

import numpy as np
import pytest

import fastnn
from fastnn.cuda.kernels import addition, gather, losses, rescale, table, update
from fastnn.cuda.kernels.gemm import Form, hopper, splitting, tiling
from fastnn.cuda.kernels.gemm.tiling import Orientation
from fastnn.cuda.kernels.norms import neurons, renorm, weight_norm
from fastnn.cuda.kernels.norms.batch_norm import backward_kernel, forward_kernel
from fastnn.cuda.kernels.norms.neurons import Variant, identity
from fastnn.cuda.schedule import streaming
from fastnn.formulas.activations import ACTIVATIONS
from fastnn.formulas.losses import LOSSES
from tests.cuda.harness import AMPERE, HOPPER, TURING, assemble

PLAIN, ROUNDED, SPLIT = (Form(np.float32, planes) for planes in (0, 1, 3))
DOUBLE = Form(np.float64, 0)


def step_kernels(inner, product):
    """Those of a training step, with these forms for the products' results and operands."""
    block = Variant(fastnn.ReLU.evaluate, True, inner)
    return [
        gather.gather_kernel(product),
        forward_kernel(block, product),
        backward_kernel(block, inner, product),
        addition.add_kernel(product, inner, product),
        addition.column_sums_kernel(product, 4),
        losses.score_kernel(None, True, product),
        update.squares_kernel(product.real),
        update.update_kernel(fastnn.Adam().rule, product),
        gather.scatter_kernel(product),
        table._slide,
        streaming._number_rows,
    ]


@pytest.mark.parametrize(
    ("target", "inner", "product"),
    [(TURING, PLAIN, PLAIN), (AMPERE, PLAIN, SPLIT), (HOPPER, ROUNDED, ROUNDED)],
)
def test_a_step_keeps_to_registers(target, inner, product):
    stacks = {
        kernel.name: assemble(kernel, target).stack for kernel in step_kernels(inner, product)
    }
    assert not any(stacks.values()), stacks


def test_float64_fits_in_shared_memory():
    assert assemble(backward_kernel(Variant(identity, True, DOUBLE), DOUBLE, DOUBLE), AMPERE).cubin


@pytest.mark.parametrize(("target", "form"), [(TURING, PLAIN), (HOPPER, SPLIT)])
def test_fixed_layers_and_other_norms(target, form):
    kernels = [
        rescale.scale_kernel(DOUBLE, form),
        weight_norm.weight_norm_kernel(form),
        renorm.forward_kernel(form.real),
        renorm.backward_kernel(form.real),
    ]
    assert all(assemble(kernel, target).cubin for kernel in kernels)


def test_narrow_accesses_dropout_and_ghosts():
    variant = Variant(identity, True, PLAIN, vector=1, drops=True, ghosted=True)
    for kernel in forward_kernel(variant, PLAIN), backward_kernel(variant, PLAIN, PLAIN):
        assert assemble(kernel, HOPPER).stack == 0


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_activation(name):
    variant = Variant(ACTIVATIONS[name].evaluate, False, PLAIN, vector=1)
    assert assemble(backward_kernel(variant, PLAIN, PLAIN), HOPPER).cubin


@pytest.mark.parametrize("loss", [*LOSSES.values(), fastnn.Quantile])
def test_every_loss(loss):
    assert (
        assemble(losses.score_kernel(getattr(loss, "evaluate", None), False, PLAIN), HOPPER).stack
        == 0
    )


@pytest.mark.parametrize(
    ("use", "product"),
    [
        *((use, ROUNDED) for use in ("forward", "backward", "update")),
        ("forward", SPLIT),
        ("update", PLAIN),
    ],
)
def test_epilogues_fit_beside_the_widest_product(use, product):
    inner = ROUNDED if product is ROUNDED else PLAIN
    variant = Variant(fastnn.GELU.evaluate, False, inner, drops=True)
    layout, epilogue = {
        "forward": (Orientation(True, False), neurons.forward_epilogue(variant, product)),
        "backward": (Orientation(True, True), neurons.backward_epilogue(variant, product)),
        "update": (Orientation(False, False), update.update_epilogue(fastnn.Adam().rule, product)),
    }[use]
    if product.planes:
        tile = max(tiling.candidates(HOPPER, product))
        kernel = hopper.product_kernel(tile, product.planes, layout, epilogue)
    else:
        kernel = splitting.product_kernel(tiling.SPLITTING[0], layout, epilogue)
    assembly = assemble(kernel, HOPPER)
    assert (assembly.stack, assembly.serialised) == (0, False), assembly.report
    # With fewer at the start, the consumers would wait for ever for those that they borrow.
    assert assembly.registers == 65536 // kernel.threads // 8 * 8
