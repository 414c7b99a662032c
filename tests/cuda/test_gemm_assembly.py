"""Every product kernel assembles for each target that it serves, and stays in its registers."""

import re

import numpy as np
import pytest

from fastnn.cuda.kernels import gemm
from fastnn.cuda.kernels.gemm import (
    ampere,
    conversion,
    epilogues,
    hopper,
    plain,
    products,
    splitting,
    tiling,
)
from fastnn.cuda.kernels.gemm.tiling import Orientation
from tests.cuda.harness import AMPERE, HOPPER, TARGETS, TURING, assemble

ROUNDED, SPLIT = gemm.Form(np.float32, 1), gemm.Form(np.float32, 3)
SINGLE, DOUBLE = gemm.Form(np.float32, 0), gemm.Form(np.float64, 0)
FORMS = {
    TURING: [SINGLE, DOUBLE],
    AMPERE: [ROUNDED, SPLIT, DOUBLE],
    HOPPER: [ROUNDED, SPLIT, SINGLE, DOUBLE],
}
FORWARD, BACKWARD, LEARNING = (
    Orientation(True, False),
    Orientation(True, True),
    Orientation(False, False),
)


def uses(form):
    """The layouts of training, each with one of the epilogues that follow it."""
    sums = gemm.Form(form.real, 0)
    return [
        (FORWARD, gemm.store(form)),
        (BACKWARD, epilogues.store_ragged(form.real)),
        (LEARNING, gemm.store(sums)),
    ]


@pytest.mark.parametrize(
    ("target", "form", "tile"),
    [(t, form, tile) for t in TARGETS for form in FORMS[t] for tile in tiling.candidates(t, form)],
    ids=str,
)
def test_products_neither_spill_nor_serialise(target, form, tile):
    # The tiles of a plain form differ only in sizes, so they share out the uses.
    position = tiling.candidates(target, form).index(tile) % 3
    for layout, epilogue in uses(form) if form.planes else [uses(form)[position]]:
        if tile in tiling.SPLITTING and not form.planes:
            kernel, instruction = splitting.product_kernel(tile, layout, epilogue), "wgmma"
        elif not form.planes:
            kernel, instruction = plain.product_kernel(tile, form.real, layout, epilogue), "fma."
        elif target == HOPPER:
            kernel, instruction = (
                hopper.product_kernel(tile, form.planes, layout, epilogue),
                "wgmma",
            )
        else:
            kernel, instruction = ampere.product_kernel(tile, form.planes, layout, epilogue), "mma."
        built = assemble(kernel, target)
        assert instruction in built.ptx
        assert (built.stack, built.serialised) == (0, False), built.report
        assert form is DOUBLE or not re.search(r"\.f64\b", built.ptx)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_the_kernels_around_a_product_assemble(target):
    for form in FORMS[target]:
        adding = products.slices_kernel(form.real, gemm.store(form))
        for kernel in (conversion.conversion_kernel(form), adding):
            assert assemble(kernel, target).stack == 0
