"""Stand-ins for TMA and `wgmma`.

A copy lands at once and a product is taken only when it is waited for. That is the worst order for
a kernel that reuses a stage too early.
"""

import numpy as np

from tests.cuda.simulator import KernelError, current, memory
from tests.cuda.stand_ins import MBarrier, from_bfloat16, plain_stand_in, stand_in

_SWIZZLES = {1: 128, 2: 64}  # a descriptor's mode, and the bytes in a row


def _swizzled(addresses, row_bytes):
    return addresses ^ (addresses >> 7 & row_bytes // 16 - 1) << 4


@plain_stand_in(r"^cp\.async\.bulk\.tensor\.3d")
def _copy_box(target, tensor, x, y, plane, barrier):
    width, height, _ = tensor.box
    if target % 1024 or not 0 <= plane < tensor.shape[2]:
        raise KernelError(f"a box of plane {plane} cannot go to {target:#x}")
    box = np.zeros((height, width), np.uint16)
    inside = max(min(width, tensor.shape[0] - x), 0)
    for row in range(min(height, tensor.shape[1] - y) if inside else 0):
        address = tensor.address + np.dot((x, y + row, plane), tensor.strides)
        box[row, :inside] = memory.span(address, 2 * inside).view(np.uint16)
    places = _swizzled(np.arange(0, box.nbytes, 2), 2 * width) // 2
    current().block.shared.span(target, box.nbytes).view(np.uint16)[places] = box.ravel()
    MBarrier.at(barrier).update(landed=box.nbytes)


def _operand(descriptor, across, transposed):
    """The `(across, 16)` matrix in shared memory that a descriptor names."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    row_bytes = _SWIZZLES[descriptor >> 62 & 3]
    i, k = np.ogrid[:across, :16]
    if transposed:
        strip, within = divmod(2 * i, row_bytes)
        offsets = strip * leading + within + k // 8 * stride + k % 8 * row_bytes
    else:
        offsets = i // 8 * stride + i % 8 * row_bytes + 2 * k
    halves = current().block.shared.bytes.view(np.uint16)
    return from_bfloat16(halves[_swizzled(start + offsets, row_bytes) // 2]).astype(np.float64)


def _groups():
    """The thread's groups of products; the last is still open."""
    return current().state.setdefault("products", [[]])


@stand_in(r"wgmma\.mma_async\S*m64n(\d+)k16.* 1, 1, (\d), (\d);")
def _wgmma(match):
    shape = tuple(map(int, match.groups()))
    return lambda sums, _, a, b, adds: _groups()[-1].append((sums, (a, b, bool(adds), *shape)))


def _group_product(products):
    """For each thread of a warpgroup, what a group of products adds to its accumulators."""
    if len(set(products.values())) > 1:
        raise KernelError("the threads of a warpgroup disagree on a wgmma")
    total = sum(
        _operand(a, 64, a_transposed) @ _operand(b, columns, b_transposed).T
        for a, b, _, columns, a_transposed, b_transposed in next(iter(products.values()))
    )
    # From (warp, row // 8, row % 8, column // 8, pair, half) to the order of threads and registers.
    return total.reshape(4, 2, 8, -1, 4, 2).transpose(0, 2, 4, 3, 1, 5).reshape(128, -1)


@stand_in(r"^wgmma\.wait_group\S* (\d+)")
def _wgmma_wait(match):
    def wait(*_):
        thread, groups = current(), _groups()
        while len(groups) > int(match[1]) + 1:
            (sums, *_), products = zip(*groups.pop(0))
            first_adds, *others_add = (product[2] for product in products)
            assert all(others_add)
            warpgroup = thread.block.group(("warpgroup", thread.x // 128), 128)
            product = warpgroup.meet(None, products, _group_product)[thread.x % 128]
            sums[:] = sums + product if first_adds else product

    return wait


plain_stand_in(r"^wgmma\.commit_group")(lambda: _groups().append([]))
plain_stand_in(r"^wgmma\.fence")(lambda: None)


@plain_stand_in(r"^setmaxnreg")
def _set_registers():
    """All four warps of a warpgroup must take part."""
    thread = current()
    thread.block.group(("warpgroup", thread.x // 128), 128).meet(combine=len)


@plain_stand_in(r"elect\.sync")
def _elect():
    current().warp.meet()
    return current().lane == 0
