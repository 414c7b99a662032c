"""How a product is cut into tiles, and into slices of K."""

import functools
from typing import NamedTuple

from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction, int32, uint32
from fastnn.cuda.kernels.gemm.operands import Form
from fastnn.cuda.runtime.device import Device

ROWS = 128  # of a tile, unless it says otherwise
LONGEST_AXIS = 2**31 - 1024  # tensor-core kernels count rows, columns and K in 32 bits
STRIP = 64  # rows of A or columns of B: one copy's worth, and 128 bytes of bfloat16
_BAND = 16  # row tiles; those that run together then cover about a square, and share its operands
_SPLITTING_STEP = 1750  # cycles
_WAVES = (0, 0.25, 0.5, 1, 2, 3)  # how many times over the slices may fill the card

# The pairs of planes whose products make up a float32 product; the other three are below its
# rounding. The small ones come first, since tensor cores cut off low bits as they accumulate.
SPLIT_PRODUCTS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))


class Tile(NamedTuple):
    """`rows` x `columns` of the result, summed in steps of `depth`."""

    columns: int
    depth: int
    rows: int = ROWS

    @property
    def strip_bytes(self) -> int:
        return 2 * STRIP * self.depth

    @property
    def plane_bytes(self) -> int:
        """Of one plane in one step: A's strips, and then B's."""
        return (self.rows + self.columns) // STRIP * self.strip_bytes


# Of the kernel that splits float32 itself.
SPLITTING = (Tile(64, 32), Tile(128, 32, rows=STRIP))
# Of the plain kernel. The slim ones only stream a matrix past a few vectors.
_SLIM = (Tile(8, 16, rows=256), Tile(256, 16, rows=8))
_PLAIN = (Tile(64, 16), Tile(16, 32), Tile(128, 32, rows=16), *_SLIM)


class Orientation(NamedTuple):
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
    emitted: int  # the columns that go to the epilogue: `n`, or a few more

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
    quotient = int32(uint32(a) // uint32(b))
    return quotient, int32(a - quotient * b)


def placer(tile: Tile, along_k: bool) -> DeviceFunction:
    """`place(across, k)`: where an element of an operand lies in a step's plane, as by TMA."""
    depth, mask = tile.depth, (tile.depth if along_k else STRIP) // 8 - 1

    @device_function
    def place(across: int, k: int) -> int:
        if along_k:
            plain = 2 * (across * depth + k)
        else:
            plain = 2 * ((across // STRIP * depth + k) * STRIP + across % STRIP)
        return int32(plain ^ (plain >> 7 & mask) << 4)  # eight rows at one column hit all banks

    return place


def _ceiling(a: int, b: int) -> int:
    return -(-a // b)


def candidates(capability: tuple[int, int], form: Form) -> list[Tile]:
    """The tiles of the kernel that serves this card and form."""
    if not form.planes:
        return list(SPLITTING + _SLIM if capability == (9, 0) and form.itemsize == 4 else _PLAIN)
    depth = 64 if form.planes == 1 else 32
    if capability != (9, 0):
        return [Tile(128, depth)]
    # Split float32 needs a second set of sums, so half as many columns fill the registers.
    widest = 256 if form.planes == 1 else 128
    return [Tile(columns, depth) for columns in (64, 128, 256) if columns <= widest]


def divide(tile: Tile, m: int, n: int, k: int, slices: int) -> Work:
    span = _ceiling(_ceiling(k, slices), tile.depth) * tile.depth
    row_tiles, column_tiles = _ceiling(m, tile.rows), _ceiling(n, tile.columns)
    units = row_tiles * column_tiles * _ceiling(k, span)
    return Work(m, n, k, span, row_tiles, column_tiles, units, n)


class Choice(NamedTuple):
    cycles: float  # about how long it takes
    tile: Tile
    work: Work


@functools.lru_cache(4096)
def choose(device: Device, form: Form, m: int, n: int, k: int, launch: int = 3500) -> Choice:
    """The tile and the slices that should take least time, if a second kernel adds `launch`."""
    # Float32 sums drift, so long ones are cut and the slices added in float64. The bound rises
    # with the result's size, so that the slices never take more memory than the operands.
    longest = max(4096, 4 * min(m, n)) * (8 if form.planes == 1 else 1)
    fewest, options = _ceiling(k, longest), []
    for tile in candidates(device.capability, form) if max(m, n, k) <= LONGEST_AXIS else _PLAIN:
        tiles = divide(tile, m, n, k, 1).units
        for slices in {max(int(waves * device.processors / tiles), fewest) for waves in _WAVES}:
            work = divide(tile, m, n, k, slices)
            adding = launch + work.slices * m * n / 350 if work.slices > 1 else 0
            # A block of the plain kernel needs a second beside it to hide its waits.
            waves = _ceiling(work.units, device.processors) + (0.5 if tile in _PLAIN else 0)
            options.append(Choice(waves * _cycles(form, tile, work) + adding, tile, work))
    return min(options)


def _cycles(form: Form, tile: Tile, work: Work) -> float:
    """A rough model of one unit's time, with constants from an H100."""
    if form.planes:
        products = len(SPLIT_PRODUCTS) if form.planes == 3 else 1
        computing = products * tile.depth / 16 * (tile.columns + 16)
        step = max(computing, form.planes * tile.plane_bytes / 56)
    elif tile in SPLITTING:
        step = _SPLITTING_STEP
    else:
        computing = tile.rows * tile.columns * form.itemsize / 220
        step = tile.depth * max(computing, (tile.rows + tile.columns) * form.itemsize / 13)
    return step * work.span / tile.depth + 14 * tile.columns * tile.rows / ROWS + 300
