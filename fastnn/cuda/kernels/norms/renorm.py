"""Batch Renormalization's corrections, which make it a batch norm with other weights and biases."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import Kernel, kernel
from fastnn.compiler.cuda.toolchain import cuda, pointer
from fastnn.cuda.kernels import table
from fastnn.cuda.kernels.norms.batch_norm import Tracked
from fastnn.cuda.kernels.norms.neurons import Norm
from fastnn.formulas import norms
from fastnn.plan.network import Renorm

THREADS = 128


class Corrections(NamedTuple):
    """The addresses of a vector each: float64 `r` and `d`, and the weight and bias with them."""

    channels: int
    r: int
    d: int
    weight: int
    bias: int


@functools.cache
def forward_kernel(real: type) -> Kernel:
    @kernel(threads=THREADS, overlaps=True)
    def renormalize(
        out: Corrections, norm: Norm, tracked: Tracked, limits: Renorm, rows: int, batch: int
    ) -> None:
        """From the batch's statistics in `norm`, which then move the stored ones."""
        i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        ptx.await_predecessor()
        if i >= out.channels:
            return
        seen, count = table.tracked_of(batch), np.float64(rows)
        opening, momentum = norms.renorm_schedule(seen, limits.warmup, tracked.momentum)
        mean, var = pointer(norm.mean, np.float64)[i], pointer(norm.var, np.float64)[i]
        means, variances = pointer(tracked.mean, np.float64), pointer(tracked.var, np.float64)
        r, d = norms.renorm_terms(
            mean, var, means[i], variances[i], norm.eps, opening, limits.r_max, limits.d_max
        )
        means[i], variances[i] = norms.track(
            means[i], variances[i], count, mean, var * count, momentum
        )
        weight = np.float64(pointer(norm.weight, real)[i]) if norm.weight else 1.0
        bias = np.float64(pointer(norm.bias, real)[i]) if norm.bias else 0.0
        pointer(out.r, np.float64)[i], pointer(out.d, np.float64)[i] = r, d
        pointer(out.weight, real)[i] = real(weight * r)
        pointer(out.bias, real)[i] = real(bias + weight * d)

    return renormalize


@functools.cache
def backward_kernel(real: type) -> Kernel:
    @kernel(threads=THREADS, overlaps=True)
    def renormalize_backward(terms: Corrections, dweight: int, dbias: int) -> None:
        i = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        ptx.await_predecessor()
        if i < terms.channels:
            r, d = pointer(terms.r, np.float64)[i], pointer(terms.d, np.float64)[i]
            gradient = r * pointer(dweight, real)[i] + d * pointer(dbias, real)[i]
            pointer(dweight, real)[i] = real(gradient)

    return renormalize_backward
