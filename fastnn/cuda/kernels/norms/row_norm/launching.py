"""Queues the row norm's kernels, for the back end's ops and for a plan's steps."""

from typing import Any

import numpy as np

from fastnn.cuda.kernels.down_columns import Summer
from fastnn.cuda.kernels.norms.row_norm import kernels, teams
from fastnn.cuda.kernels.norms.row_norm.kernels import Pass
from fastnn.cuda.kernels.norms.row_norm.teams import Groups
from fastnn.cuda.kernels.walk import Shape
from fastnn.cuda.runtime.device import Device


def _vector(groups: Groups, arrays: Pass) -> int:
    """Four values at a time, where no access then straddles two groups or two weights."""
    x, out, norm, dy, _ = arrays
    aligned = not (x.address | out.address | dy.address | norm.weight | norm.bias) % 16
    return 4 if aligned and (groups.length if groups.length > 1 else groups.size) % 4 == 0 else 1


def forward(device: Device, real: Any, groups: Groups, arrays: Pass) -> None:
    vector = _vector(groups, arrays)
    teams.launch(device, kernels.forward_kernel(real, vector), groups, vector, arrays)


def backward(
    device: Device, real: Any, groups: Groups, arrays: Pass, dweight: int, dbias: int
) -> None:
    """The parameters get their gradients unless `dweight` is 0."""
    vector, itemsize = _vector(groups, arrays), np.dtype(real).itemsize
    teams.launch(device, kernels.backward_kernel(real, vector), groups, vector, arrays)
    if dweight:
        rows, width = groups.total // groups.per_row, groups.per_row * groups.size
        shape = Shape(rows, width // groups.length, groups.length, vector, itemsize)
        kernel = kernels.parameters_kernel(real, vector)
        Summer(device).launch(kernel, shape, groups, arrays, dweight, dbias, for_all=False)
