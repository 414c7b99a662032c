"""Kernels for `fastnn.sklearn`: a table's numbers as features, and features times a first layer.

Both work in float64, and a row's result does not depend on the other rows.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fastnn.cache import memoized
from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.kernel import Kernel, Ref, encoder
from fastnn.compiler.cpu.pointers import Doubles, Reals, Words, address, advance, prefetch
from fastnn.compiler.cpu.simd import fourfold, lanes, lanewise, load, load_like, splat, store, widen
from fastnn.formulas.elementary import formula

RAMP_HEIGHT = 0.25  # low, so that a network starts from the smooth fit and then refines it
_REACH = 3.0  # soft clipping keeps a scaled value within this
FAR = 1e100  # beyond which its square could overflow
_STREAMS = 8  # rows of a weight that are read side by side, while the next ones are on their way


@formula
def _scaled(x: float, center: float, factor: float) -> float:
    y = (x - center) * factor
    y = FAR if y > FAR else y
    y = -FAR if y < -FAR else y
    return y if y == y else 0.0


@formula
def _clipped(x: float, center: float, factor: float) -> float:
    y = _scaled(x, center, factor)
    return y / math.sqrt(1.0 + y * y * (1.0 / _REACH**2))


@formula
def _ramp(scaled: float, start: float, slope: float, mean: float) -> float:
    y = (scaled - start) * slope
    y = RAMP_HEIGHT if y > RAMP_HEIGHT else y
    return (0.0 if y < 0.0 else y) - mean


class Coding(NamedTuple):
    """A center and a factor for each column, and then a start, a slope and a mean for each ramp.

    Column `j` has ramps `[edges[j], edges[j + 1])`. With no ramps, the last four may be None.
    """

    centers: Doubles
    factors: Doubles
    edges: Words = None
    starts: Doubles = None
    slopes: Doubles = None
    means: Doubles = None


class _Rows(NamedTuple):
    x: Doubles
    out: Reals
    pitch: int
    rows: int
    width: int
    ramped: int  # the columns that may have ramps: all or none


def _encode(rows: Ref, coding: Ref) -> None:
    s, c = rows[0], coding[0]
    for i in range(s.rows):
        x, out = advance(s.x, i * s.width), advance(s.out, i * s.pitch)
        for j in range(0, s.width, lanes(x)):
            n = s.width - j
            terms = load(x, j, n), load(c.centers, j, n), load(c.factors, j, n)
            store(out, j, n, lanewise(_clipped, terms[0], terms[1], terms[2]))
        for j in range(s.ramped):
            scaled, end = _scaled(x[j], c.centers[j], c.factors[j]), c.edges[j + 1]
            for k in range(c.edges[j], end, lanes(x)):
                n = end - k
                terms = load(c.starts, k, n), load(c.slopes, k, n), load(c.means, k, n)
                store(out, s.width + k, n, lanewise(_ramp, scaled, terms[0], terms[1], terms[2]))


class _Sparse(NamedTuple):
    values: Doubles
    columns: Words
    edges: Words
    rows: int


class _Layer(NamedTuple):
    weight: Reals
    out: Doubles
    width: int


def _add_products(sparse: Ref, layer: Ref) -> None:
    s, w = sparse[0], layer[0]
    end = s.edges[s.rows]
    for i in range(s.rows):
        out = advance(w.out, i * w.width)
        four = fourfold(splat(out, 0))  # so that a multiply-add need not wait for the last one
        for first in range(s.edges[i], s.edges[i + 1], _STREAMS):
            for j in range(0, w.width, 4 * lanes(out)):
                n = w.width - j
                total = load_like(four, out, j, n)
                for k in range(first, min(first + _STREAMS, s.edges[i + 1])):
                    weights = advance(w.weight, s.columns[k] * w.width)
                    total += widen(load_like(four, weights, j, n)) * s.values[k]
                    coming = s.columns[min(k + _STREAMS, end - 1)] * w.width + j
                    prefetch(w.weight, coming)
                    prefetch(w.weight, coming + 2 * lanes(out))
                store(out, j, n, total)


_ENCODE = Kernel(_encode, (_Rows, Coding), ())
_ADD_PRODUCTS = Kernel(_add_products, (_Sparse, _Layer), ())


_function = memoized(native.without_gil)


def _call(kernel: Kernel, dtype: np.dtype, first: Any, second: Any) -> None:
    _function(kernel[dtype])(encoder(type(first))(first), encoder(type(second))(second))


def encode(x: np.ndarray, coding: Coding, out: np.ndarray) -> None:
    """Starts each contiguous row of `out` with `x` scaled and softly clipped, and then its ramps.

    NaN counts as the center. The arrays of `coding` are contiguous.
    """
    x, (rows, width) = np.require(x, np.float64, ["C", "A"]), x.shape
    ramped, pitch = 0 if coding.edges is None else width, out.strides[0] // out.itemsize
    sizes = _Rows(address(x), address(out), pitch, rows, width, ramped)
    _call(_ENCODE, out.dtype, sizes, Coding._make(map(address, coding)))


def add_products(
    values: np.ndarray, columns: np.ndarray, edges: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> None:
    """`out += csr_array((values, columns, edges)) @ weight`.

    It reads just the rows of `weight` that it needs, and in their own dtype.
    That, `values` and `out` are contiguous, and the last two are float64.
    """
    columns, edges = np.ascontiguousarray(columns, np.int64), np.ascontiguousarray(edges, np.int64)
    if columns.view(np.uint64).max(initial=0) >= len(weight):  # SciPy does not check this
        raise ValueError(f"a sparse matrix of {len(weight)} columns has an index outside them")
    sparse = _Sparse(address(values), address(columns), address(edges), len(out))
    _call(_ADD_PRODUCTS, weight.dtype, sparse, _Layer(address(weight), address(out), out.shape[1]))
