"""What BFGS and L-BFGS learn of the inverse Hessian H, and the directions that they take from it.

All is in float64 and on the host, whatever the model's precision and device. A method works in
place on its named arrays, which are the model's `Counters.curvature`.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cpu.pointers import DoubleMatrix, address, aligned_zeros
from fastnn.cpu.kernels import curvature as kernels
from fastnn.cpu.kernels.curvature import BAND
from fastnn.cpu.runtime import sharing
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import DOUBLE, Workspace

Arrays = dict[str, np.ndarray]
_VALUE_WORK = 24  # of one value of the triangle, which comes from beyond a core's own cache
_REACH_RATE = 1 / 6  # at which its logarithm follows that of the latest step's best length


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Not through BLAS, whose threads would go on spinning beside the kernels'."""
    return float(np.einsum("i,i", a, b))


def shapes(count: int, pairs: int) -> dict[str, tuple[int, ...]]:
    """Of the arrays for `count` parameters: L-BFGS's with so many `pairs`, or BFGS's with 0."""
    bands = -(-count // BAND)
    if pairs:
        ring = pairs, bands * BAND
        return {"steps": ring, "changes": ring, "products": (pairs,), "count": (1,), "scale": (1,)}
    return {
        "matrix": (BAND * BAND * bands * (bands + 1) // 2,),
        "factor": (1,),
        "reach": (1,),
        "update": (4, bands * BAND),
        "gradient": (count,),
        "direction": (count,),
    }


def blank(sizes: Mapping[str, tuple[int, ...]]) -> Arrays:
    return {name: aligned_zeros(math.prod(s), DOUBLE).reshape(s) for name, s in sizes.items()}


def copied(arrays: Mapping[str, np.ndarray]) -> Arrays:
    copies = blank({name: array.shape for name, array in arrays.items()})
    for name, copy in copies.items():
        copy[...] = arrays[name]
    return copies


def pairs_of(arrays: Arrays) -> int:
    return len(arrays.get("products", ()))


class Step(NamedTuple):
    """One that was `length` times the direction, with the gradients at its two ends."""

    move: np.ndarray
    length: float
    before: np.ndarray
    after: np.ndarray


class Broyden:
    """The self-scaled Broyden method, with the scales of Al-Baali (1998) and Urbán et al. (2025).

    An update of H waits in `factor` and `update` for the next product, which applies it on its way
    through the matrix. A step thus reads and writes the triangle once.

    The scales keep H on the large side, so that the least loss tends to lie about half way along
    `-H @ gradient`. A direction is shortened to `reach`, where that least has lately been, and then
    nine searches in ten end at their first trial.
    """

    def __init__(self, arrays: Arrays, count: int) -> None:
        self._arrays, self._count, length = arrays, count, arrays["update"].shape[1]
        parts = sharing.parts_for(arrays["matrix"].size * _VALUE_WORK)
        space, self._x = Workspace(DOUBLE, parts), aligned_zeros(length, DOUBLE)
        (shares,) = space.doubles_per_part(length, 1)
        self._shares, self._routine = space.view(shares, parts, count), Routine(space)
        bands, vectors = length // BAND, map(address, (*arrays["update"], self._x))
        head = address(arrays["matrix"]), bands, address(arrays["factor"])
        record = kernels.Triangle._make([*head, *vectors, shares])
        self._routine.add(kernels.update_and_multiply, record, -(-bands // 2))
        self._routine.finish()

    @property
    def is_blank(self) -> bool:
        return not self._arrays["factor"][0]

    def restart(self, scale: float) -> None:
        """`H = scale * I`."""
        arrays = self._arrays
        for array in arrays.values():
            array.fill(0)
        band, i = np.divmod(np.arange(self._count), BAND)
        arrays["matrix"][BAND * (band + 1) * (BAND * band // 2 + i) + BAND * band + i] = scale
        arrays["factor"][0] = arrays["reach"][0] = 1

    def _times(self, x: np.ndarray) -> np.ndarray:
        self._x[: self._count] = x
        self._routine.sweep(0, 1, 1)
        self._arrays["factor"][0], self._arrays["update"][::2] = 1, 0
        return np.add.reduce(self._shares)

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """After a step on the same rows, it is known already."""
        arrays = self._arrays
        if not np.array_equal(gradient, arrays["gradient"]):
            arrays["direction"][:], arrays["gradient"][:] = -self._times(gradient), gradient
        return arrays["direction"] * arrays["reach"]

    def learn(self, step: Step) -> None:
        arrays, (s, length, before, gradient), n = self._arrays, step, self._count
        y, turned = gradient - before, self._times(gradient)
        hy = turned + arrays["direction"]
        reach = arrays["reach"].item()
        ys, yhy, sbs = dot(y, s), dot(y, hy), -length * reach * dot(s, before)
        if min(ys, yhy, sbs) > 0 and (scales := _scales(sbs / ys, yhy / ys, n)):
            # H = (H - hy hy' / yhy + phi yhy v v') / tau + s s' / ys, with s = ys (v + hy / yhy)
            (phi, tau), v = scales, s / ys - hy / yhy
            on_v = (phi * yhy / tau + ys) * v + ys / yhy * hy
            on_hy = ys / yhy * v + (ys / yhy - 1 / tau) / yhy * hy
            arrays["update"][:, :n], arrays["factor"][0] = (on_v, v, on_hy, hy), 1 / tau
            arrays["reach"][0] = min(reach * (sbs / ys / reach) ** _REACH_RATE, 1)
            turned = turned / tau + on_v * dot(v, gradient) + on_hy * dot(hy, gradient)
        arrays["direction"][:], arrays["gradient"][:] = -turned, gradient


def _scales(b: float, h: float, count: int) -> tuple[float, float] | None:
    """The family's phi and the scale tau, from `b = s'Bs / y's` and `h = y'Hy / y's`."""
    a = max(b * h - 1, 1e-12)
    rho = min(1, h * (1 - math.sqrt(a / (1 + a))))
    if not (1e-100 < rho and 1e-100 < b < 1e100 and h < 1e100):
        return None
    theta = max((rho - 1) / a, min(1 / rho, (1 - b) / b))
    sigma, most = max(1 + theta * a, rho), min(1, 1 / b)
    root = sigma ** (-1 / max(count - 1, 1))
    tau = min(most * root, sigma) if theta <= 0 else most * min(root, 1 / theta)
    return (1 - theta) / sigma, tau


class Limited:
    """L-BFGS. H is a multiple of the identity, updated by the latest pairs of step and change."""

    def __init__(self, arrays: Arrays, count: int) -> None:
        self._arrays, self._count, (size, length) = arrays, count, arrays["steps"].shape
        space, self._x = Workspace(DOUBLE, 1), aligned_zeros(length, DOUBLE)
        record = kernels.Pairs(
            steps=DoubleMatrix(address(arrays["steps"]), length),
            changes=DoubleMatrix(address(arrays["changes"]), length),
            products=address(arrays["products"]),
            weights=space.allocate(size, DOUBLE),
            size=size,
            count=address(arrays["count"]),
            scale=address(arrays["scale"]),
            x=address(self._x),
        )
        self._routine = Routine(space)
        self._routine.add(kernels.two_loops, record)
        self._routine.finish()

    @property
    def is_blank(self) -> bool:
        return not self._arrays["scale"][0]

    def restart(self, scale: float) -> None:
        self._arrays["count"][0], self._arrays["scale"][0] = 0, scale

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        self._x.fill(0)
        self._x[: self._count] = gradient
        self._routine.sweep(0, 1, 1)
        return -self._x[: self._count]

    def learn(self, step: Step) -> None:
        arrays, s, y = self._arrays, step.move, step.after - step.before
        if (ys := dot(y, s)) > 0 and 0 < (yy := dot(y, y)) < math.inf:
            i = int(arrays["count"][0]) % len(arrays["products"])
            arrays["steps"][i, : self._count], arrays["changes"][i, : self._count] = s, y
            arrays["products"][i], arrays["scale"][0] = ys, ys / yy
            arrays["count"][0] += 1
