"""What the fused kernels do with the gradients of four adjacent parameters."""

from typing import Any

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function
from fastnn.cuda.fused.tiles import NO_QUAD
from fastnn.cuda.kernels import learning
from fastnn.cuda.kernels.learning import Flat, Learner, Quad
from fastnn.plan.operations import UpdateKind

load_quad, store_quad = ptx.loader(np.float32, 4, hint="cg"), ptx.storer(np.float32, 4)
NO_STATE = NO_QUAD, NO_QUAD, NO_QUAD


def learner(update: UpdateKind) -> Learner:
    """Clipping needs all gradients first. With it, they are only stored, for `update.Updater`."""
    if update.clip:
        return Learner(_fetch_nothing, _store_gradient)
    return learning.learner(update.rule, np.float32)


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
