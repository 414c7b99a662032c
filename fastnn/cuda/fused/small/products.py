"""A few tiles of a product, by a whole block. Its warps share the depth, and so the loads."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, shared_pointer, unroll
from fastnn.cuda.fused import tiles
from fastnn.cuda.fused.tiles import NO_PATCH, PATCH, SIDE, Matrix, get, put

WARPS = 8
THREADS = 32 * WARPS  # one for each element of a tile
TILE_BYTES = 4 * SIDE * SIDE
_PATCHES = {1: 24, 2: 15}  # that a warp has the registers for, by `residents`


class Side(NamedTuple):
    """One factor: how many of its tiles the block takes, and whether it is stored transposed."""

    tiles: int
    transposed: bool


def residents(count: int) -> int:
    """The blocks on a multiprocessor, for a product of `count` tiles.

    Where the registers allow it there are two, so that the next kernel can start beside this one.
    """
    return 2 if count <= 4 else 1


def scratch_bytes(count: int) -> int:
    """The room at the start of shared memory that a product of `count` tiles needs."""
    return WARPS * count * TILE_BYTES


@functools.cache
def product(precision: str, a: Side, b: Side, depth: int, awaits: bool) -> DeviceFunction:
    """`multiply(a, a_first, b, b_first)` leaves the warps' parts of `a @ b.T` for `total`.

    With `awaits`, it starts to load `a`, and only then waits for the kernel that writes `b`.
    """
    form, down, across = tiles.FORMATS[precision], a.tiles, b.tiles
    pack, multiply_tiles = form.pack, form.multiply
    needed = -(-tiles.count(depth) // WARPS)
    spare = _PATCHES[residents(down * across)] - down * across
    rounds = -(-needed // max(spare // (down + across), 1))
    turns = -(-needed // rounds)
    (view_a, fetch_a), (view_b, fetch_b) = _fetcher(a, turns), _fetcher(b, turns)
    a_values, b_values, values = PATCH * down * turns, PATCH * across * turns, PATCH * down * across

    @device_function
    def multiply(a: Matrix, a_first: int, b: Matrix, b_first: int) -> None:
        left, right = cuda.local.array(a_values, np.float32), cuda.local.array(b_values, np.float32)
        sums, warp = cuda.local.array(values, np.float32), cuda.threadIdx.x >> 5
        for n in unroll(down * across):
            put(sums, n, NO_PATCH)
        for part in range(rounds):
            k = SIDE * (warp + WARPS * turns * part)
            fetch_a(left, view_a(a, a_first, k))
            view = view_b(b, b_first, k)
            if awaits:
                ptx.await_predecessor()
            fetch_b(right, view)
            for turn in unroll(turns):
                for n in unroll(down * across):
                    x = get(left, turn * down + n // across)
                    y = get(right, turn * across + n % across)
                    put(sums, n, multiply_tiles(pack(x), pack(y), get(sums, n)))
        for n in unroll(down * across):
            address = (
                tiles.origin() + TILE_BYTES * (n * WARPS + warp) + 16 * (cuda.threadIdx.x & 31)
            )
            tiles.store_shared_quad(address, get(sums, n)[:4])
            tiles.store_shared_quad(address + TILE_BYTES // 2, get(sums, n)[4:])
        cuda.syncthreads()

    return multiply


@functools.cache
def _fetcher(side: Side, turns: int) -> tuple[DeviceFunction, DeviceFunction]:
    count, fetch_tile = side.tiles, tiles.fetch_transposed if side.transposed else tiles.fetch

    @device_function
    def fetch(patches: np.ndarray, view: Matrix) -> None:
        for n in unroll(turns * count):
            put(patches, n, fetch_tile(view, n % count, n // count * WARPS))

    return tiles.view_transposed if side.transposed else tiles.view, fetch


@device_function
def position(element: int) -> tuple[int, int]:
    """The row and column of one of a tile's elements, in the order that they are stored in."""
    return (element >> 3 & 14) + (element >> 7 & 1), element & 15


@device_function
def total(tile: int) -> float:
    """The element `threadIdx.x` of one of the product's tiles."""
    parts = shared_pointer(tiles.origin() + TILE_BYTES * WARPS * tile, np.float32)
    value = parts[cuda.threadIdx.x]
    for warp in unroll(WARPS - 1):
        value += parts[cuda.threadIdx.x + THREADS * (warp + 1)]
    return value


@device_function
def total_quad(tile: int, element: int) -> tuple[float, ...]:
    """Four adjacent elements of one of the product's tiles."""
    address = tiles.origin() + TILE_BYTES * WARPS * tile + 4 * element
    quad = tiles.load_shared_quad(address)
    for warp in unroll(WARPS - 1):
        quad = tiles.add_quads(quad, tiles.load_shared_quad(address + TILE_BYTES * (warp + 1)))
    return quad
