"""Sums over all rows of a batch, which the blocks of a cluster have divided among themselves."""

import functools
from typing import NamedTuple

import numpy as np

from fastnn.compiler.cuda import ptx
from fastnn.compiler.cuda.kernel import device_function, kernel
from fastnn.compiler.cuda.toolchain import DeviceFunction, cuda, instruction, unroll
from fastnn.cuda.fused.tiles import SIDE, lane_sum
from fastnn.cuda.runtime.device import Device

MOST_MEMBERS = 8  # that a mailbox has room for
_PAIR = 16
_BARRIER = _PAIR * SIDE * MOST_MEMBERS
MAILBOX_BYTES = _BARRIER + 16

# Writes to another block's shared memory, and counts the bytes on that block's mbarrier. Unlike a
# cluster barrier, this needs no memory fence.
_send = instruction(
    "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f64 [$0], {$1, $2}, [$3];",
    operands="rddr",
)
_receive = ptx.loader(np.float64, 2, "shared")


@kernel(256)
def _probe(unused: int) -> None:
    """Never runs: the driver answers questions on clusters only for a given kernel."""


@functools.cache
def most_members(device: Device) -> int:
    """A slice of a card, as MIG makes, may have smaller clusters than the whole."""
    if device.capability < (9, 0):
        return 1
    with device:
        return min(device.driver.largest_cluster(_probe), MOST_MEMBERS)


class Exchange(NamedTuple):
    """`open(mailbox)` readies some shared memory, for one call of `add_up(mailbox, a, b)`.

    That gives the sums of `a` and of `b` over the same half warp of every block.
    """

    open: DeviceFunction
    add_up: DeviceFunction


@functools.cache
def exchange(members: int) -> Exchange:
    @device_function
    def open_mailbox(mailbox: int) -> None:
        if members > 1:
            if cuda.threadIdx.x == 0:
                ptx.mbarrier_init(mailbox + _BARRIER, 1)
                ptx.mbarrier_init_fence()
            ptx.cluster_sync()
            if cuda.threadIdx.x == 0:
                ptx.mbarrier_expect(mailbox + _BARRIER, _PAIR * SIDE * members)

    @device_function
    def add_up(mailbox: int, a: float, b: float) -> tuple[float, float]:
        a, b = lane_sum(a, SIDE), lane_sum(b, SIDE)
        if members > 1:
            slots = mailbox + _PAIR * members * (cuda.threadIdx.x >> 4)
            member = cuda.threadIdx.x & 15
            if member < members:
                slot = ptx.member_address(slots + _PAIR * ptx.cluster_rank(), member)
                _send(slot, a, b, ptx.member_address(mailbox + _BARRIER, member))
            ptx.mbarrier_wait_for_members(mailbox + _BARRIER, 0)
            a, b = _receive(slots)
            for i in unroll(members - 1):
                more = _receive(slots + _PAIR * (i + 1))
                a, b = a + more[0], b + more[1]
        return a, b

    return Exchange(open_mailbox, add_up)
