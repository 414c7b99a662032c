"""Picks the kernel for a matrix product, from its shape and layout and from where zeros may be.

Costs are in the time of a multiply-add on whole registers, of which a core does two a cycle.
"""

from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cpu import host
from fastnn.compiler.cpu.kernel import Kernel
from fastnn.compiler.cpu.microkernel import ROW_VECTORS
from fastnn.cpu.kernels.gemm import bfloat16, dense, sparse, thin
from fastnn.cpu.kernels.gemm.cells import Gemm
from fastnn.cpu.runtime.walker import BATCH_ROWS

_FEW_ROWS = 2  # a tile would mostly repeat these
_FEW_DOT_ROWS = 6  # and these would not pay for transposing B
PAIRS_PAY = host.BFLOAT16 and host.AMD  # Intel's cores multiply pairs at half float32's rate
_PAIRED_LEAST = 16  # of m, n and k: a thinner product takes longer to round than to multiply
_PAIRED_SHARE = 0.6  # of float32's time
_VISIT = 100  # starting a row of a sparse kernel, and guessing wrong where its mask ends
_TRANSPOSE = 5  # of one register's worth
_LANE_SUM = 5  # where a tile's results share the shuffles
_LONE_LANE_SUM = 8 if host.AMD else 18  # and where they do not
_CALL = 500  # of one more kernel
_SPLIT_GAIN = 1.4  # a second step must be this much cheaper, since it reads A again
_LEAST_DENSITY = 0.25  # a kernel that needs more zeros than this leaves is seldom worth compiling


KernelCall = tuple[Kernel, Any, int]  # the arguments of `Routine.add`


class _Shape(NamedTuple):
    """That of a cell, with its width and depth in registers."""

    m: int
    n: int
    k: int
    across: int
    deep: int


class Multiplier(NamedTuple):
    """For products in one precision, on batches of up to `rows` rows."""

    dtype: np.dtype
    precision: str
    rows: int = 0

    def steps(self, x: Gemm, zeros: bool = False, gaps: bool = False) -> list[KernelCall]:
        """One step, or two if a few columns lie past the last whole register, as 4 of 100 do.

        With `zeros`, A may have many, and they may be skipped even where B is not finite. With
        `gaps`, the factor may have many.
        """
        m, n, k, _, deep = self._shape(x)
        rest = n % self._lanes
        alone = _dots_cost(_Shape(m, rest, k, 1, deep), self._lanes, x.a.across != 1) + _CALL
        few = 0 < 4 * rest <= self._lanes < n and x.n_cuts == 1
        if not few or x.factor.data or 1 not in x.a[1:] or _SPLIT_GAIN * alone > m * k:
            return [self._step(x, zeros, gaps)]
        most, last = x._replace(n=n - rest), x._replace(left=n - rest)
        return [self._step(most, zeros, gaps), self._step(last, False, False)]

    @property
    def _lanes(self) -> int:
        return host.UNIT.size // self.dtype.itemsize

    def _shape(self, x: Gemm) -> _Shape:
        m, n, k = (
            max(1, -(-(self.rows if size == BATCH_ROWS else size) // cuts))
            for size, cuts in [(x.m, x.m_cuts), (x.n - x.left, x.n_cuts), (x.k, x.k_cuts)]
        )
        return _Shape(m, n, k, -(-n // self._lanes), -(-k // self._lanes))

    def _step(self, x: Gemm, zeros: bool, gaps: bool) -> KernelCall:
        lanes, cells = self._lanes, x.m_cuts * x.n_cuts * x.k_cuts
        m, n, k, _, _ = shape = self._shape(x)
        if x.a.across == 1 and not x.factor.data and _is_thin(shape, lanes, x.b.down == 1):
            return thin.multiply, x, cells
        lines = 1 in x.a[1:] and 1 in x.b[1:]
        paired = self.precision == "bfloat16" and PAIRS_PAY and lines
        paired = paired and min(m, n, k) >= _PAIRED_LEAST
        plain, budget = (bfloat16.multiply, _PAIRED_SHARE) if paired else (dense.multiply, 1.0)
        dots = x.a.across == x.b.down == 1 != x.b.across and not (x.bias and x.factor.data)
        options = []  # the density below which a kernel wins, the kernel, and whether it skips
        if x.a.across == x.b.across == 1 and m <= _FEW_ROWS and shape.across * k > lanes:
            options.append((1.0, sparse.by_rows, zeros))
        if dots and m <= _FEW_DOT_ROWS and shape.deep > 2:
            options.append((1.0, sparse.by_dots, bool(x.factor.data)))
        if lines and zeros:
            density = _rows_density(shape, lanes, x.a.across != 1, budget)
            options.append((density, sparse.by_rows, True))
        if dots and gaps:
            options.append((_dots_density(shape, budget), sparse.by_dots, True))
        density, kernel, skips = max(options, key=lambda option: option[0], default=(0, plain, 0))
        if density < _LEAST_DENSITY:
            return plain, x, cells
        return kernel, sparse.Sparse(x, plain[self.dtype], density, skips), cells


def _dots_cost(x: _Shape, lanes: int, in_place: bool) -> float:
    packing = 0 if in_place else _TRANSPOSE * lanes * x.deep
    return x.m * x.n * (1.1 * x.deep + _LANE_SUM) + packing


def _is_thin(x: _Shape, lanes: int, in_place: bool) -> bool:
    """Whether a row costs less with the lanes along k than in a tile one register wide."""
    dots = _dots_cost(x, lanes, in_place) / x.m
    return x.n <= lanes < 2 * x.k and dots < (1.1 if x.m > _FEW_ROWS else 2.2) * x.k


def _rows_density(x: _Shape, lanes: int, transposes: bool, budget: float) -> float:
    width = sparse.panel_vectors(x.across)
    fixed = _VISIT / (width * min(x.k, sparse.lines_of_panel(width, sparse.PANEL_BYTES)))
    fixed += _TRANSPOSE / (lanes * x.across) if transposes else 0
    return (budget - fixed) * width / max(width + 1, 5)  # it also loads A's value


def _dots_density(x: _Shape, budget: float) -> float:
    depth = x.deep / -(-x.deep // ROW_VECTORS)
    fixed = _VISIT / (2 * depth * min(x.n, sparse.lines_of_panel(ROW_VECTORS, sparse.PANEL_BYTES)))
    return (budget - fixed) * depth / (depth + _LONE_LANE_SUM)
