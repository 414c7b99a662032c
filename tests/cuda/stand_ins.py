"""Python stand-ins for Numba's CUDA built-ins and for PTX instructions, for the simulator.

An instruction is matched by its template, so that the simulator runs what the kernel declared.
"""

import functools
import operator
import re
from types import SimpleNamespace

import numpy as np

from fastnn.compiler.cuda import toolchain
from fastnn.compiler.cuda.kernel import device_function
from fastnn.compiler.cuda.toolchain import cuda
from tests.cuda import simulator
from tests.cuda.simulator import PEER_SHIFT, KernelError, current, memory

_FACTORIES = []
_DTYPES = {
    "s8": np.int8, "u8": np.uint8, "s16": np.int16, "u16": np.uint16, "b16": np.int16,
    "b32": np.int32, "s32": np.int32, "u32": np.int32, "b64": np.int64, "s64": np.int64,
    "f32": np.float32, "f64": np.float64,
}  # fmt: skip
_FULL_WARP = 0xFFFFFFFF


def stand_in(pattern):
    """Registers `factory(match)`, which gives the function for each template that has `pattern`.

    Later registrations win. The function gets the call's arguments as they are, tuples unspread.
    """

    def register(factory):
        _FACTORIES.insert(0, (re.compile(pattern), factory))
        return factory

    return register


def plain_stand_in(pattern):
    """Registers a function that is the same for every template that has `pattern`."""
    return lambda function: stand_in(pattern)(lambda match: function) and function


def int32(value):
    return (int(value) + 0x80000000 & 0xFFFFFFFF) - 0x80000000


def bits(value):
    return int(np.float32(value).view(np.uint32))


def from_bits(word):
    return np.uint32(word & 0xFFFFFFFF).view(np.float32)


def from_bfloat16(halves):
    return (halves.astype(np.uint32) << 16).view(np.float32)


def space(name):
    return memory if name == "global" else current().block.shared


class _Pointer:
    def __init__(self, where, address, dtype):
        self.where, self.address, self.dtype = where, int(address), dtype
        self.itemsize = np.dtype(dtype).itemsize

    def __getitem__(self, i):
        value = self.where.view(self.address + int(i) * self.itemsize, self.dtype, 1)[0]
        return int(value) if isinstance(value, np.integer) else value

    def __setitem__(self, i, value):
        element = self.where.view(self.address + int(i) * self.itemsize, self.dtype, 1)
        element[:] = np.asarray(value).astype(self.dtype)


_INTRINSICS = {
    toolchain.pointer: lambda address, dtype: _Pointer(memory, address, dtype),
    toolchain.shared_pointer: lambda address, dtype: _Pointer(space("shared"), address, dtype),
    toolchain.shared_memory: lambda: 0,
    toolchain.int32: int32,
    toolchain.uint32: lambda value: int(value) & 0xFFFFFFFF,
    toolchain.unroll: range,
}


def _python_for(intrinsic):
    if intrinsic in _INTRINSICS:
        return _INTRINSICS[intrinsic]
    for pattern, factory in _FACTORIES:
        if match := pattern.search(intrinsic.ptx.template):
            return factory(match)
    raise KernelError(f"no stand-in for {intrinsic.ptx.template}")


def _poisoned(shape, dtype, alignment=None):
    array = np.empty(shape, str(dtype) if hasattr(dtype, "bitwidth") else dtype)
    array.view(np.uint8).fill(0xFF)
    return array


def _shared_array(shape, dtype, alignment=None):
    state, key = current().block.state, (simulator.call_site(), shape, dtype)
    if key not in state:
        state[key] = _poisoned(shape, dtype)
    return state[key]


def lanes(mask=_FULL_WARP):
    """The group of the current warp's lanes in `mask`."""
    thread, mask = current(), mask & _FULL_WARP
    if mask == _FULL_WARP:
        return thread.warp
    return thread.block.group((thread.warp, mask), mask.bit_count())


def _shuffle(source_lane):
    def shuffle(mask, value, operand):
        lane = current().lane
        source = source_lane(lane, operand)
        return lanes(mask).meet(lane, value)[source if 0 <= source < 32 else lane]

    return shuffle


class _ThreadIndex:
    x, y, z = property(lambda _: current().x), 0, 0


class _BlockIndex:
    x, y, z = (property(lambda _, a=axis: getattr(current().block, a)) for axis in "xyz")


class _BlockShape:
    x, y, z = property(lambda _: current().block.launch.kernel.threads), 1, 1


class _GridShape:
    x, y, z = (property(lambda _, i=i: current().block.launch.grid[i]) for i in range(3))


_BUILT_INS = {
    "threadIdx": _ThreadIndex(),
    "blockIdx": _BlockIndex(),
    "blockDim": _BlockShape(),
    "gridDim": _GridShape(),
    "shared": SimpleNamespace(array=_shared_array),
    "local": SimpleNamespace(array=_poisoned),
    "syncthreads": lambda: current().block.everyone.meet(),
    "syncwarp": lambda mask=_FULL_WARP: lanes(mask).meet(),
    "shfl_sync": _shuffle(lambda lane, source: source % 32),
    "shfl_xor_sync": _shuffle(operator.xor),
    "shfl_down_sync": _shuffle(operator.add),
    "shfl_up_sync": _shuffle(operator.sub),
}
_python = functools.cached_property(_python_for)
_python.attrname = "python"


def built_ins():
    """While this is entered, device functions and instructions can be called from Python."""
    intrinsic, dispatcher = type(toolchain.pointer), type(device_function(lambda: None))
    return simulator.replaced(
        (intrinsic, "python", _python),
        (intrinsic, "__call__", property(operator.attrgetter("python"))),
        (dispatcher, "__call__", property(operator.attrgetter("py_func"))),
        *((cuda, name, value) for name, value in _BUILT_INS.items()),
    )


def _access(match):
    """The space, dtype and element count of all the loads or stores in a template."""
    qualifiers = match[1].split(".")
    count = match.string.count("$") - match.string.count("[")
    return "shared" if "shared" in match[1] else "global", _DTYPES[qualifiers[-1]], count


@stand_in(r"^ld\.(\S+) ")
def _load(match):
    name, dtype, count = _access(match)
    spins = re.search("volatile|acquire|relaxed", match[1])
    listed = tuple if issubclass(dtype, np.floating) else lambda view: tuple(view.tolist())

    def load(address):
        if spins:
            simulator.pause()
        values = listed(space(name).view(address, dtype, count))
        return values if count > 1 else values[0]

    return load


@stand_in(r"^st\.((?!async)\S+) ")
def _store(match):
    name, dtype, count = _access(match)

    def store(address, *values):
        values = np.hstack(values) if len(values) > 1 else np.array(values[0], ndmin=1)
        if len(values) != count:
            raise KernelError(f"{match.string} got {len(values)} values")
        space(name).view(address, dtype, count)[:] = values

    return store


@stand_in(r"^(?:atom|red)\.\S*(add|min|max)\.(\w+) ")
def _atomic(match):
    combine = {"add": operator.add, "min": min, "max": max}[match[1]]

    def update(address, value):
        element = memory.view(address, _DTYPES[match[2]], 1)
        old = element.item()
        element[0] = combine(old, value)
        return old

    return update


@plain_stand_in(r"^cvt\.rn\.bf16x2\.f32 \$0, \$2, \$1")
def _pack_bfloat16(first, second):
    def rounded(value):
        word = bits(value)
        return 0x7FFF if value != value else word + 0x7FFF + (word >> 16 & 1) >> 16

    return int32(rounded(first) | rounded(second) << 16)


plain_stand_in(r"^shl\.b32 \$0, \$2, 16; and")(
    lambda w: (from_bits(w << 16), from_bits(w & ~0xFFFF))
)
plain_stand_in(r"^and\.b32 \$0, \$1, 0xffff0000")(lambda x: from_bits(bits(x) & ~0xFFFF))
plain_stand_in(r"^prmt\.b32 .* 0x7632")(lambda a, b: int32(bits(a) >> 16 | bits(b) & ~0xFFFF))
plain_stand_in(r"^mov\.b32 \$0, \$1;")(int32)
plain_stand_in(r"^(griddepcontrol|fence|prefetch)\b")(lambda *_: None)
plain_stand_in(r"%cluster_ctarank")(lambda: current().block.rank)
plain_stand_in(r"^barrier\.cluster\.arrive.*wait")(lambda: current().block.cluster.everyone.meet())
plain_stand_in(r"^mapa\.")(lambda address, rank: address + (rank + 1 << PEER_SHIFT))


@plain_stand_in(r"^bar\.sync")
def _named_barrier(name, threads):
    current().block.group(("barrier", name, threads), threads).meet()


@stand_in(r"^ldmatrix\S*\.x(\d)(\.trans)?")
def _load_matrices(match):
    count = int(match[1])

    def fragments(addresses):
        shared = space("shared")
        rows = [shared.view(addresses[lane], np.uint16, 8) for lane in range(8 * count)]
        matrices = np.array(rows).reshape(count, 8, 8)
        matrices = matrices.transpose(0, 2, 1).copy() if match[2] else matrices
        return matrices.view(np.int32).reshape(count, 32).T.tolist()

    def load(address):
        thread = current()
        words = thread.warp.meet(thread.lane, address, fragments)[thread.lane]
        return tuple(words) if count > 1 else words[0]

    return load


def _mma_product(fragments):
    words = np.array([fragments[lane] for lane in range(32)]).astype(np.uint32)
    # By word, lane // 4, and then lane % 4 with the half of the word.
    values = from_bfloat16(words.T.copy().view(np.uint16)).reshape(6, 8, 8).astype(np.float64)
    a = np.block([[values[0], values[2]], [values[1], values[3]]])
    product = a @ np.hstack(values[4:]).T
    return np.hstack([product[:8].reshape(32, 2), product[8:].reshape(32, 2)])


@plain_stand_in(r"^mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16")
def _mma(accumulators, offset, *operands):
    thread = current()
    words = [w for part in operands for w in (part if type(part) is tuple else (part,))]
    product = thread.warp.meet(thread.lane, words, _mma_product)
    accumulators[offset : offset + 4] += product[thread.lane]


def _copies():
    """The thread's groups of asynchronous copies; the last is still open."""
    return current().state.setdefault("copies", [[]])


@plain_stand_in(r"^cp\.async\.cg\.shared\.global")
def _copy_async(target, source, size=16):
    data = np.zeros(16, np.uint8)
    if size:
        data[:size] = memory.span(source, size, 16)
    place = space("shared").view(target, np.uint8, 16)
    place.fill(0xFF)  # until the thread has waited for it
    _copies()[-1].append((place, data))


plain_stand_in(r"^cp\.async\.commit_group")(lambda: _copies().append([]))


@stand_in(r"^cp\.async\.wait_group (\d+)")
def _copy_wait(match):
    def wait():
        groups = _copies()
        while len(groups) > int(match[1]) + 1:
            for place, data in groups.pop(0):
                place[:] = data

    return wait


class MBarrier:
    def __init__(self, arrivals):
        self.arrivals, self.pending, self.bytes, self.phase = arrivals, arrivals, 0, 0
        self.waiting = []

    @staticmethod
    def at(address):
        block, local = current().block.resolve(address)
        return block.state["mbarrier", local]

    def update(self, arrivals=0, expected=0, landed=0):
        self.pending -= arrivals
        self.bytes += expected - landed
        if self.pending < 0:
            raise KernelError("an mbarrier got more arrivals than it was set up for")
        if not self.pending and not self.bytes:
            self.pending, self.phase = self.arrivals, self.phase + 1
            simulator.wake(self.waiting)
            self.waiting = []

    def wait(self, parity):
        while self.phase % 2 == parity & 1:
            self.waiting.append(current())
            simulator.sleep()


@plain_stand_in(r"^mbarrier\.init")
def _mbarrier_init(address, arrivals):
    space("shared").locate(address, 8, 8)
    current().block.state["mbarrier", address] = MBarrier(arrivals)


plain_stand_in(r"^mbarrier\.arrive")(lambda at, size=0: MBarrier.at(at).update(1, expected=size))
plain_stand_in(r"mbarrier\.try_wait\.parity")(lambda at, parity: MBarrier.at(at).wait(parity))
