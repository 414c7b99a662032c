"""Picks the kernel for a matrix product, from its shape and layout and from where zeros may be."""

from typing import Any, NamedTuple

import numpy as np

from fastnn.cpu import bfloat16, gemm, host, sparse
from fastnn.cpu.cells import Product
from fastnn.cpu.kernel import Kernel
from fastnn.cpu.microkernel import DOT_VECTORS, ROW_VECTORS
from fastnn.cpu.walker import BATCH_ROWS

_FEW_ROWS = 2  # a tile would mostly repeat these
_FEW_DOT_ROWS = 6  # and these would not pay for transposing B
_PAIRED_LEAST = 16  # of m, n and k: a thinner product takes longer to round than to multiply
_PAIRED_COST = 0.6  # against the time of a dense product in float32, as are all costs here


class Multiplier(NamedTuple):
    """For products in one precision, on batches of up to `rows` rows."""

    dtype: np.dtype
    precision: str
    rows: int = 0

    def step(self, x: Product, zeros: bool = False, gaps: bool = False) -> tuple[Kernel, Any, int]:
        """The arguments of `Routine.add`.

        With `zeros`, A may have many, and they may be skipped even where B is not finite. With
        `gaps`, the factor may have many.
        """
        m, n, k = (
            -(-(self.rows if size == BATCH_ROWS else size) // cuts)
            for size, cuts in [(x.m, x.m_cuts), (x.n, x.n_cuts), (x.k, x.k_cuts)]
        )
        cells, lanes = x.m_cuts * x.n_cuts * x.k_cuts, host.UNIT.size // self.dtype.itemsize
        across, deep = -(-n // lanes), -(-k // lanes)
        lines = 1 in x.a[1:] and 1 in x.b[1:]
        paired = self.precision == "bfloat16" and host.BFLOAT16 and lines
        paired = paired and min(m, n, k) >= _PAIRED_LEAST
        dense, budget = (bfloat16.multiply, _PAIRED_COST) if paired else (gemm.multiply, 1.0)
        dots = x.a.across == 1 and x.b.down == 1 and x.b.across != 1
        dots = dots and not (x.bias and x.factor.data)
        options = []  # the density below which each kernel wins
        if lines and x.b.across == 1 and m <= _FEW_ROWS and across > 2:
            options.append((1.0, sparse.by_rows, zeros))
        if dots and m <= _FEW_DOT_ROWS and deep > 2:
            options.append((1.0, sparse.by_dots, bool(x.factor.data)))
        if lines and zeros and across >= 4:
            width = across / -(-across // ROW_VECTORS)
            fixed = 6 / min(max(k, 1), 64) + (4 / m if x.b.across != 1 else 0)
            options.append(((budget - fixed) / (1 + 1.6 / width), sparse.by_rows, True))
        if dots and gaps:
            depth = deep / max(1, -(-deep // DOT_VECTORS))
            options.append((budget / max(1.45, 16 / max(depth, 1)), sparse.by_dots, True))
        density, kernel, skips = max(options, key=lambda option: option[0], default=(0, dense, 0))
        if density < 0.25:
            return dense, x, cells
        return kernel, sparse.Sparse(x, dense[self.dtype], density, skips), cells
