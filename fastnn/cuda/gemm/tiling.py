"""How a product is cut into tiles, and into slices of K."""

import functools
from typing import NamedTuple

from fastnn.cuda import ptx
from fastnn.cuda.gemm.operands import Form
from fastnn.cuda.toolchain import device_function

ROWS = 128  # of every tile
STRIP = 64  # rows of A or columns of B: one copy's worth, and 128 bytes of bfloat16
_BAND = 16  # row tiles; those that run together then cover about a square, and share its operands
_WAVES = (0, 0.25, 0.5, 1, 2, 3)  # how many times over the slices may fill the card

# The pairs of planes whose products make up a float32 product; the other three are below its
# rounding. The small ones come first, since tensor cores cut off low bits as they accumulate.
SPLIT_PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


class Tile(NamedTuple):
    """`ROWS` x `columns` of the result, summed in steps of `depth`."""

    columns: int
    depth: int

    @property
    def strip_bytes(self) -> int:
        return 2 * STRIP * self.depth

    @property
    def plane_bytes(self) -> int:
        """Of one plane in one step: A's strips, and then B's."""
        return (ROWS + self.columns) // STRIP * self.strip_bytes


class Layout(NamedTuple):
    """For each operand, whether K runs along its stored rows."""

    a_along_k: bool
    b_along_k: bool


class Work(NamedTuple):
    """A product in `units`: one for each slice of K and each tile.

    The slices' results go one below the other, as the rows of a `(slices * m, n)` matrix.
    """

    m: int
    n: int
    k: int
    span: int  # of a slice; whole steps
    row_tiles: int
    column_tiles: int
    units: int

    @property
    def slices(self) -> int:
        return _ceiling(self.k, self.span)


@device_function
def locate(work: Work, unit: int) -> tuple[int, int, int]:
    """A unit's row tile, column tile and slice. Units fill one band after another, by columns."""
    part, tile = _divided(unit, work.row_tiles * work.column_tiles)
    band, within = _divided(tile, _BAND * work.column_tiles)
    column, row = _divided(within, min(_BAND, work.row_tiles - _BAND * band))
    return _BAND * band + row, column, part


@device_function
def _divided(a: int, b: int) -> tuple[int, int]:
    quotient = ptx.int32(ptx.uint32(a) // ptx.uint32(b))
    return quotient, ptx.int32(a - quotient * b)


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def candidates(capability: tuple[int, int], form: Form) -> list[Tile]:
    """The tiles of the kernel that serves this card and form."""
    if not form.planes:
        return [Tile(64, 16)]
    depth = 64 if form.planes == 1 else 32
    if capability != (9, 0):
        return [Tile(128, depth)]
    # Split float32 needs a second set of sums, so half as many columns fill the registers.
    widest = 256 if form.planes == 1 else 128
    return [Tile(columns, depth) for columns in (64, 128, 256) if columns <= widest]


def divide(tile: Tile, m: int, n: int, k: int, slices: int) -> Work:
    span = _ceiling(_ceiling(k, slices), tile.depth) * tile.depth
    row_tiles, column_tiles = _ceiling(m, ROWS), _ceiling(n, tile.columns)
    units = row_tiles * column_tiles * _ceiling(k, span)
    return Work(m, n, k, span, row_tiles, column_tiles, units)


@functools.lru_cache(4096)
def choose(
    capability: tuple[int, int], processors: int, form: Form, m: int, n: int, k: int
) -> tuple[Tile, Work]:
    """The tile and the slices that should take least time."""
    # Float32 sums drift, so long ones are cut and the slices added in float64. The bound rises
    # with the result's size, so that the slices never take more memory than the operands.
    longest = max(4096, 4 * min(m, n)) * (8 if form.planes == 1 else 1)
    fewest, options = _ceiling(k, longest), []
    for tile in candidates(capability, form):
        tiles = divide(tile, m, n, k, 1).units
        counts = {max(int(waves * processors / tiles), fewest) for waves in _WAVES}
        options += [(tile, divide(tile, m, n, k, slices)) for slices in sorted(counts)]
    return min(options, key=lambda option: _cycles(processors, form, *option))


def _cycles(processors: int, form: Form, tile: Tile, work: Work) -> float:
    """A rough model of the time, with constants from an H100."""
    if form.planes:
        products = len(SPLIT_PRODUCTS) if form.planes == 3 else 1
        computing = products * tile.depth / 16 * (tile.columns + 16)
        step = max(computing, form.planes * tile.plane_bytes / 56)
    else:
        step = ROWS * tile.columns * tile.depth / 64
    unit = step * work.span / tile.depth + 14 * tile.columns + 300
    adding = 3500 + work.slices * work.m * work.n / 350 if work.slices > 1 else 0
    return _ceiling(work.units, processors) * unit + adding
