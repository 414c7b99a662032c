"""Each kernel of a matrix product against float64, whichever one the shape would have picked."""

import numpy as np
import pytest

from fastnn.compiler.cpu import host
from fastnn.compiler.cpu.pointers import Matrix, Strided, address
from fastnn.cpu.kernels.gemm import bfloat16, dense, sparse, thin
from fastnn.cpu.kernels.gemm.cells import Gemm
from fastnn.cpu.kernels.gemm.choice import Multiplier
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.workspace import Workspace

SIZES = [1, 2, 5, 16, 31, 33, 64, 100, 129, 257, 300, 530]


def strided(x):
    return Strided(address(x), *(stride // x.itemsize for stride in x.strides))


def rounded(x):
    """To the nearest bfloat16, with ties to even."""
    bits = np.ascontiguousarray(x).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


class Case:
    def __init__(self, rng, dtype, orders="CF", b_orders="CF", bias=True, factor=True, shape=None):
        def values(*shape, order="C", zeros=0.0):
            x = rng.standard_normal(shape) * (rng.random(shape) >= zeros)
            return x.astype(dtype, order=order)

        m, n, k = self.shape = shape or rng.choice(SIZES, 3).tolist()
        zeros = rng.choice([0, 0.5, 0.95, 1], 2)
        self.a = values(m, k, order=rng.choice(list(orders)), zeros=zeros[0])
        self.b = values(k, n, order=rng.choice(list(b_orders)))
        self.bias = values(n) if bias and rng.random() < 0.5 else None
        self.factor = values(m, n, zeros=zeros[1]) if factor and rng.random() < 0.7 else None
        self.gate = rng.choice([0, 1, 1.25])
        self.c = np.full((m, n), np.nan, dtype)
        self.cuts = [(1, 1), (3, 1), (1, 3)][rng.integers(3)]

    @property
    def product(self):
        n = self.shape[1]
        operands = strided(self.a), strided(self.b), Matrix(address(self.c), n)
        factor = Matrix(address(self.factor), n)
        options = {"bias": address(self.bias), "factor": factor, "gate": self.gate}
        return Gemm(*operands, *self.shape, **options).cut(*self.cuts)

    def run(self, kernel, record):
        routine = Routine(Workspace(self.c.dtype, 1))
        routine.add(kernel, record, self.cuts[0] * self.cuts[1])
        routine.finish().sweep(0, 1, 1)

    def check(self, kernel, record, convert=lambda x: x):
        self.run(kernel, record)
        a, b = convert(self.a).astype(float), convert(self.b).astype(float)
        bias, factor = 0 if self.bias is None else self.bias, self.factor
        if factor is None or self.gate:
            factor = 1 if factor is None else self.gate * (factor != 0)
        bound = 8 * np.finfo(self.c.dtype).eps * (abs(a) @ abs(b) + abs(bias)) * abs(factor)
        assert (abs(self.c - (a @ b + bias) * factor) <= bound).all()


def test_dense(seeds, dtype):
    for rng in seeds(40):
        case = Case(rng, dtype)
        case.check(dense.multiply, case.product)


@pytest.mark.skipif(not host.BFLOAT16, reason="needs AVX512-BF16")
def test_bfloat16_is_the_product_of_rounded_operands(seeds):
    for rng in seeds(40):
        case = Case(rng, "float32")
        case.check(bfloat16.multiply, case.product, rounded)


def test_by_rows(seeds, dtype):
    for rng in seeds(60):
        case, options = Case(rng, dtype), (rng.choice([0.6, 1]), rng.integers(2))
        record = sparse.Sparse(case.product, dense.multiply[case.c.dtype], *options)
        case.check(sparse.by_rows, record)


def test_by_dots(seeds, dtype):
    for rng in seeds(60):
        gaps = rng.random() < 0.7
        case = Case(rng, dtype, "C", "F", bias=not gaps, factor=gaps)
        skips = case.factor is not None
        options = rng.choice([0.6, 1]) if skips else 1, skips
        record = sparse.Sparse(case.product, dense.multiply[case.c.dtype], *options)
        case.check(sparse.by_dots, record)


def test_thin(seeds, dtype):
    for rng in seeds(40):
        n = rng.integers(host.UNIT.size // np.dtype(dtype).itemsize) + 1
        case = Case(
            rng, dtype, "C", factor=False, shape=(rng.choice(SIZES), n, 3 * rng.choice(SIZES))
        )
        case.check(thin.multiply, case.product)


def test_any_choice_of_kernel_is_right(seeds, dtype):
    for rng in seeds(100):
        case, hints = Case(rng, dtype), rng.integers(2, size=2)
        hints[1] &= case.factor is not None
        *earlier, last = Multiplier(case.c.dtype, dtype).steps(case.product, *hints)
        for step in earlier:
            case.run(*step[:2])
        case.check(*last[:2])


def test_nan_is_not_skipped_as_a_zero(seeds):
    for rng in seeds(10):
        case = Case(rng, "float32", factor=False)
        case.a[-1, -1] = np.nan
        case.run(sparse.by_rows, sparse.Sparse(case.product, dense.multiply[case.c.dtype], 1, True))
        assert np.isnan(case.c[-1]).all()
        assert np.isfinite(case.c[:-1]).all()
