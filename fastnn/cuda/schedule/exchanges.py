"""Turns one process's sums into those of all ranks, on the host, between two kernels."""

import numpy as np

from fastnn.cuda.kernels.gemm import Operand
from fastnn.cuda.kernels.norms.whitening.groups import Work
from fastnn.cuda.kernels.norms.whitening.passes import Shape
from fastnn.cuda.runtime.device import Device
from fastnn.plan.ranks import Ranks


def merge(device: Device, ranks: Ranks, shape: Shape, work: Work, z: Operand) -> None:
    """Leaves the common mean in `work.mean`, and the covariances as the sums of a single row."""
    (rows, width, size, _), sums = shape, _download(device, shape, work)
    groups = -(-width // size)
    first, whole = np.zeros(width, z.form.real), np.zeros((size + 2, groups * size))
    if rows:
        device.download(first, z.stored.address)
        whole[:, :width] = np.vstack([sums[:, :width] / rows, first])
    by_group = whole.reshape(size + 2, groups, size).transpose(1, 0, 2)
    products, offsets, shifts = by_group[:, :size], by_group[:, size], by_group[:, size + 1]
    mean = np.ascontiguousarray(shifts + offsets)
    covariance = np.ascontiguousarray(products - offsets[:, :, None] * offsets[:, None, :])
    ranks.merge(rows, mean, covariance)
    sums[:size, :width], sums[size] = np.hstack(list(covariance))[:, :width], 0
    device.upload(work.sums, sums)
    device.upload(work.mean, mean.ravel()[:width])


def add(device: Device, ranks: Ranks, shape: Shape, work: Work) -> None:
    """Leaves all processes' sums as a single chunk."""
    sums = _download(device, shape, work)
    ranks.add(sums)
    device.upload(work.sums, sums)


def _download(device: Device, shape: Shape, work: Work) -> np.ndarray:
    """The total of the chunks that `cross_kernel` wrote, with zeros where it writes nothing."""
    _, width, size, pitch = shape
    chunks = np.empty((work.chunks, size + 1, pitch))
    device.download(chunks, work.sums)
    last = (width - 1) // size * size
    chunks[:, :, width:] = chunks[:, width - last : size, last:] = 0
    return chunks.sum(0)
