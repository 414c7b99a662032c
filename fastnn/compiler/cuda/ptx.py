"""The PTX instructions that Numba lacks, as device functions. Addresses are plain integers."""

import functools
from typing import Any

import numpy as np

from fastnn.compiler.cuda.toolchain import DeviceFunction, instruction

# The PTX type of each dtype in memory, and the kind of register that holds it.
_TYPES = {
    "int8": ("s8", "r"),
    "uint8": ("u8", "r"),
    "int16": ("s16", "r"),
    "uint16": ("u16", "r"),
    "int32": ("b32", "r"),
    "uint32": ("b32", "r"),
    "int64": ("b64", "l"),
    "float32": ("f32", "f"),
    "float64": ("f64", "d"),
}
_ADDRESSES = {"global": "l", "shared": "r"}
_VECTOR_BYTES = 16


def registers(first: int, count: int) -> str:
    """`{$first, ...}` for a template."""
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _accesses(
    verb: str, dtype: Any, count: int, space: str, hint: str
) -> list[tuple[str, int, int, int]]:
    """The opcode, first element, element count and byte offset of each part of a wide access."""
    size = np.dtype(dtype).itemsize
    width = min(count, _VECTOR_BYTES // size, 4)
    qualifiers = [hint, space] if hint == "volatile" else [space, hint]
    parts = [verb, *qualifiers, f"v{width}" * (width > 1), _TYPES[np.dtype(dtype).name][0]]
    return [(".".join(filter(None, parts)), i, width, i * size) for i in range(0, count, width)]


@functools.cache
def loader(dtype: Any, count: int = 1, space: str = "global", hint: str = "") -> DeviceFunction:
    """`load(address)` gives `count` elements: a tuple, or one scalar.

    The address is a multiple of their size, or of 16. Narrow integers come as int32. The `hint`
    "nc" is for memory that does not change while the kernel runs; "cg" goes past the L1 cache.
    """
    template = " ".join(
        f"{opcode} {registers(first, width)}, [${count}+{offset}];"
        for opcode, first, width, offset in _accesses("ld", dtype, count, space, hint)
    )
    return instruction(template, _TYPES[np.dtype(dtype).name][1] * count, _ADDRESSES[space])


@functools.cache
def storer(dtype: Any, count: int = 1, space: str = "global", hint: str = "") -> DeviceFunction:
    """`store(address, values)`, the inverse of `loader`'s function."""
    template = " ".join(
        f"{opcode} [$0+{offset}], {registers(1 + first, width)};"
        for opcode, first, width, offset in _accesses("st", dtype, count, space, hint)
    )
    return instruction(template, "", _ADDRESSES[space] + _TYPES[np.dtype(dtype).name][1] * count)


prefetch = instruction("prefetch.global.L2 [$0];", "", "l")

# Two bfloat16 numbers share an int32, with the first in its low half. Packing needs sm_80.
pack_bfloat16 = instruction("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "ff", pure=True)
unpack_bfloat16 = instruction(
    "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;", "ff", "r", pure=True
)

# `mma(accumulators, offset, a, b)`: the warp adds a 16 x 16 by 16 x 8 bfloat16 product to four
# float32 accumulators in each lane. `a` is four words and `b` is two.
mma = instruction(
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
    f"{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(0, 4)};",
    operands="rrrrrr",
    accumulators=4,
)


@functools.cache
def load_matrices(count: int, transposed: bool = False) -> DeviceFunction:
    """`load(address)`: 8 x 8 matrices of 16-bit numbers from shared memory, as `mma` takes them.

    Lanes `8 i` to `8 i + 7` give the addresses of matrix `i`'s rows.
    """
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    return instruction(f"{opcode} {registers(0, count)}, [${count}];", "r" * count, "r")


# `copy_async(shared, source, size)` starts to copy `size` of 16 bytes, and fills up with zeros.
copy_async = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "rlr")
copy_commit = instruction("cp.async.commit_group;")


@functools.cache
def copy_wait(pending: int) -> DeviceFunction:
    """`wait()` until all but the thread's latest `pending` groups of copies have landed."""
    return instruction(f"cp.async.wait_group {pending};")


# `barrier(name, threads)` joins some of the block's warps. Name 0 belongs to `cuda.syncthreads`.
barrier = instruction("bar.sync $0, $1;", "", "rr")

cluster_rank = instruction("mov.u32 $0, %cluster_ctarank;", "r", pure=True)
cluster_sync = instruction("barrier.cluster.arrive; barrier.cluster.wait;")

# An mbarrier is 8 bytes of shared memory. A phase ends when its arrivals and its bytes are all in.
mbarrier_init = instruction("mbarrier.init.shared::cta.b64 [$0], $1;", "", "rr")
mbarrier_init_fence = instruction("fence.mbarrier_init.release.cluster;")
mbarrier_arrive = instruction("mbarrier.arrive.shared::cta.b64 _, [$0];", "", "r")
# `mbarrier_expect(barrier, bytes)` arrives too. `mbarrier_wait(barrier, parity)` awaits a phase.
mbarrier_expect = instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "", "rr")
# Only `mbarrier_wait_for_members` also shows what other blocks of the cluster have sent.
mbarrier_wait, mbarrier_wait_for_members = (
    instruction(
        f"{{ .reg .pred p; again: mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 "
        "p, [$0], $1; @!p bra again; }",
        operands="rr",
    )
    for scope in ("cta", "cluster")
)
# `member_address(address, rank)`: the same place in the shared memory of a block of the cluster.
member_address = instruction("mapa.shared::cluster.u32 $0, $1, $2;", "r", "rr", pure=True)

# Waits until the kernel before this one has ended, and then lets the next one start its prologue.
await_predecessor = instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")

# The same int32, but the compiler no longer knows its value.
opaque = instruction("mov.b32 $0, $1;", "r", "r")
