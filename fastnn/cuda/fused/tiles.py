"""16 x 16 tiles, each held by one warp, and their products on tensor cores.

Lane `4 g + t` holds a *patch* of a tile: rows `2 g` and `2 g + 1`, columns `4 t` to `4 t + 3`, as a
tuple of eight floats. That is the layout of `mma.sync` with rows and columns both renumbered, so
operands and results look alike and move in 16-byte pieces.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, instruction, int32, shared_memory
from fastnn.cuda.kernels.within_block import among_lanes, plus

SIDE = 16
PATCH = 8
Patch = tuple[Any, ...]

ZERO = np.float32(0)
NO_PAIR, NO_QUAD, NO_PATCH = (ZERO,) * 2, (ZERO,) * 4, (ZERO,) * PATCH

_load_pair, _load_quad = ptx.loader(np.float32, 2, hint="cg"), ptx.loader(np.float32, 4, hint="cg")
load_shared_quad = ptx.loader(np.float32, 4, "shared")
store_shared_quad = ptx.storer(np.float32, 4, "shared")
_load_shared_pair = ptx.loader(np.float32, 2, "shared")

# The compiler cannot see into these, so it adds constants to them last, within the accesses.
_settled = instruction("mov.b64 $0, $1;", "l", "l", pure=True)
_settled_shared = instruction("mov.b32 $0, $1;", "r", "r", pure=True)


# `lane_sum(x, lanes)` adds up `x` over each group of adjacent lanes.
lane_sum = among_lanes(plus)


def count(size: int) -> int:
    """How many tiles cover `size` rows or columns."""
    return -(-size // SIDE)


@device_function
def origin() -> int:
    """The start of the block's dynamic shared memory."""
    return _settled_shared(shared_memory())


@device_function
def corner() -> tuple[int, int]:
    """The first row and column of this lane's patch."""
    return cuda.threadIdx.x >> 1 & 14, cuda.threadIdx.x << 2 & 12


@device_function
def get(patches: np.ndarray, index: int) -> Patch:
    """One of the patches in a flat local array."""
    p, i = patches, PATCH * index
    return p[i], p[i + 1], p[i + 2], p[i + 3], p[i + 4], p[i + 5], p[i + 6], p[i + 7]


@device_function
def put(patches: np.ndarray, index: int, patch: Patch) -> None:
    p, i = patches, PATCH * index
    p[i], p[i + 1], p[i + 2], p[i + 3], p[i + 4], p[i + 5], p[i + 6], p[i + 7] = patch


@device_function
def add_quads(a: Patch, b: Patch) -> Patch:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]


class Matrix(NamedTuple):
    """Row-major float32 in global memory, which reads as zero outside `rows` x `columns`.

    Each row starts at a multiple of 16 bytes, and can be read up to a multiple of 4 columns.
    """

    address: int
    pitch: int  # in elements
    rows: int
    columns: int


@device_function
def _from(matrix: Matrix, row: int, column: int) -> Matrix:
    address = _settled(matrix.address + 4 * (row * matrix.pitch + column))
    rows, columns = int32(matrix.rows - row), int32(matrix.columns - column)
    return Matrix(address, matrix.pitch, ptx.opaque(rows), ptx.opaque(columns))


@device_function
def _quad_at(view: Matrix, row: int, column: int) -> Patch:
    inside = (row < view.rows) & (column < view.columns)
    return _load_quad(view.address + 4 * (row * view.pitch + column)) if inside else NO_QUAD


@device_function
def _pair_at(view: Matrix, row: int, column: int) -> Patch:
    inside = (row < view.rows) & (column < view.columns)
    return _load_pair(view.address + 4 * (row * view.pitch + column)) if inside else NO_PAIR


@device_function
def view(matrix: Matrix, top: int, left: int) -> Matrix:
    """This lane's view of `matrix` from row `top` and column `left` on."""
    row, column = corner()
    return _from(matrix, top + row, left + column)


@device_function
def fetch(view: Matrix, i: int, j: int) -> Patch:
    """Tile `i, j` of a view. If these and the pitch are constants, its address costs nothing."""
    return _quad_at(view, SIDE * i, SIDE * j) + _quad_at(view, SIDE * i + 1, SIDE * j)


@device_function
def view_transposed(matrix: Matrix, top: int, left: int) -> Matrix:
    """Likewise of `matrix.T`, for `fetch_transposed`."""
    row, column = corner()
    return _from(matrix, left + column, top + row)


@device_function
def fetch_transposed(view: Matrix, i: int, j: int) -> Patch:
    a, b = _pair_at(view, SIDE * j, SIDE * i), _pair_at(view, SIDE * j + 1, SIDE * i)
    c, d = _pair_at(view, SIDE * j + 2, SIDE * i), _pair_at(view, SIDE * j + 3, SIDE * i)
    return a[0], b[0], c[0], d[0], a[1], b[1], c[1], d[1]


class Format(NamedTuple):
    """How one precision keeps a tile in shared memory, and multiplies two tiles."""

    size: int  # bytes
    pack: DeviceFunction  # from a patch to its packed form
    unpack: DeviceFunction
    store: DeviceFunction  # (shared address, packed)
    loader: Callable[[bool, bool], DeviceFunction]  # see `_bfloat16_loader`
    multiply: DeviceFunction  # (a, b, c) gives c + a @ b.T, for packed a and b and a patch c


# Each `d = mma(a, b, c)` below makes half a tile: the even or the odd columns of the result.

# bfloat16. A packed patch is four words, one from each of the 8 x 8 matrices that `ldmatrix` moves.

_mma_bfloat16 = instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
    "ffff",
    "rrrrrrffff",
)
_store_word = ptx.storer(np.int32, 1, "shared")


@device_function
def _pack_bfloat16(p: Patch) -> Patch:
    even = ptx.pack_bfloat16(p[0], p[2]), ptx.pack_bfloat16(p[4], p[6])
    odd = ptx.pack_bfloat16(p[1], p[3]), ptx.pack_bfloat16(p[5], p[7])
    return even + odd


@device_function
def _unpack_bfloat16(words: Patch) -> Patch:
    p0, p2 = ptx.unpack_bfloat16(words[0])
    p4, p6 = ptx.unpack_bfloat16(words[1])
    p1, p3 = ptx.unpack_bfloat16(words[2])
    p5, p7 = ptx.unpack_bfloat16(words[3])
    return p0, p1, p2, p3, p4, p5, p6, p7


@device_function
def _store_bfloat16(tile: int, words: Patch) -> None:
    address = tile + _settled_shared(4 * (cuda.threadIdx.x & 31))
    _store_word(address, words[0])
    _store_word(address + 128, words[1])
    _store_word(address + 256, words[2])
    _store_word(address + 384, words[3])


@functools.cache
def _bfloat16_loader(transposed: bool, second: bool) -> DeviceFunction:
    """From a tile's shared address to a packed patch, best as the first or the `second` factor."""
    load_matrices, swaps = ptx.load_matrices(4, transposed), transposed != second

    # `mma` needs words 0 and 2 of its second factor in adjacent registers.
    @device_function
    def load(tile: int) -> Patch:
        lane = cuda.threadIdx.x & 31
        if swaps:
            lane = (lane & 7) | (lane >> 1 & 8) | (lane << 1 & 16)
        words = load_matrices(tile + _settled_shared(16 * lane))
        return (words[0], words[2], words[1], words[3]) if second else words

    return load


@device_function
def _multiply_bfloat16(a: Patch, b: Patch, c: Patch) -> Patch:
    even = _mma_bfloat16(a, b[0], b[2], c[0], c[2], c[4], c[6])
    odd = _mma_bfloat16(a, b[1], b[3], c[1], c[3], c[5], c[7])
    return even[0], odd[0], even[1], odd[1], even[2], odd[2], even[3], odd[3]


# float32. Each value is split into two TF32 numbers as it is used, and three products are summed.

_mma_tf32 = instruction(
    "{ .reg .b32 t<6>; "
    + "".join(f"mov.b32 t{i}, ${4 + i}; " for i in range(6))
    + "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
    "{$0, $1, $2, $3}, {t0, t1, t2, t3}, {t4, t5}, {$10, $11, $12, $13}; }",
    "ffff",
    "ffffffffff",
)
_round_to_tf32 = instruction(
    "{ .reg .b32 t; mov.b32 t, $1; add.s32 t, t, 0x1000; and.b32 $0, t, 0xffffe000; }",
    "f",
    "f",
    pure=True,
)


@device_function
def _same(patch: Patch) -> Patch:
    return patch


@device_function
def _place(row: int, column: int) -> int:
    """An element's byte offset. Neither rows nor columns of patches meet in a memory bank."""
    line, half = (row & 1) + 2 * (row >> 2), (row >> 1 ^ row >> 2) & 1
    return _settled_shared(4 * (32 * line + 16 * half + (column ^ row & 8)))


@device_function
def _store_float32(tile: int, p: Patch) -> None:
    row, column = corner()
    store_shared_quad(tile + _place(row, column), p[:4])
    store_shared_quad(tile + _place(row, column) + 128, p[4:])


@device_function
def _load_float32(tile: int) -> Patch:
    row, column = corner()
    address = tile + _place(row, column)
    return load_shared_quad(address) + load_shared_quad(address + 128)


@device_function
def _load_transposed_float32(tile: int) -> Patch:
    row, column = corner()
    upper, lower = tile + _place(column, row), tile + _place(column + 2, row)
    a, b = _load_shared_pair(upper), _load_shared_pair(upper + 128)
    c, d = _load_shared_pair(lower), _load_shared_pair(lower + 128)
    return a[0], b[0], c[0], d[0], a[1], b[1], c[1], d[1]


@device_function
def _split(p: Patch) -> tuple[Patch, Patch]:
    """The leading 11 bits of each value, and the rest. A NaN lives on in the rest."""
    h0, h1, h2 = _round_to_tf32(p[0]), _round_to_tf32(p[1]), _round_to_tf32(p[2])
    h3, h4, h5 = _round_to_tf32(p[3]), _round_to_tf32(p[4]), _round_to_tf32(p[5])
    h6, h7 = _round_to_tf32(p[6]), _round_to_tf32(p[7])
    low = p[0] - h0, p[1] - h1, p[2] - h2, p[3] - h3, p[4] - h4, p[5] - h5, p[6] - h6, p[7] - h7
    return (h0, h1, h2, h3, h4, h5, h6, h7), low


@device_function
def _multiply_tf32(a: Patch, b: Patch, sums: tuple[Patch, Patch]) -> tuple[Patch, Patch]:
    left, right = (a[0], a[4], a[1], a[5]), (a[2], a[6], a[3], a[7])
    even, odd = _mma_tf32(left, b[0], b[1], sums[0]), _mma_tf32(left, b[4], b[5], sums[1])
    return _mma_tf32(right, b[2], b[3], even), _mma_tf32(right, b[6], b[7], odd)


@device_function
def _multiply_float32(a: Patch, b: Patch, c: Patch) -> Patch:
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    # Tensor cores truncate as they add. So the small terms go first, and `c` is added outside.
    sums = _multiply_tf32(a_low, b_high, (NO_QUAD, NO_QUAD))
    even, odd = _multiply_tf32(a_high, b_high, _multiply_tf32(a_high, b_low, sums))
    upper = c[0] + even[0], c[1] + odd[0], c[2] + even[1], c[3] + odd[1]
    lower = c[4] + even[2], c[5] + odd[2], c[6] + even[3], c[7] + odd[3]
    return upper + lower


FORMATS = {
    "bfloat16": Format(
        512,
        _pack_bfloat16,
        _unpack_bfloat16,
        _store_bfloat16,
        _bfloat16_loader,
        _multiply_bfloat16,
    ),
    "float32": Format(
        1024,
        _same,
        _same,
        _store_float32,
        lambda transposed, _: _load_transposed_float32 if transposed else _load_float32,
        _multiply_float32,
    ),
}
