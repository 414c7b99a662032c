"""Lets a small op skip its Python, which takes longer than its kernels do.

An op's checks and choices depend on its arguments' forms, and never on their data. So the first
call of each form is taped. A later one allocates the same sizes, and queues the same work with the
new addresses in place of the old.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastnn.cuda import interop
from fastnn.cuda.runtime.array import DEFAULT_STREAMS, DeviceArray, mirage, torch_stream
from fastnn.cuda.runtime.device import Device, Tape

_ALIGNMENT = 16  # the most that a choice of kernel asks of an address
_CONSTANTS = frozenset({type(None), bool, int, float, str})


class _UnrepeatableError(Exception):
    """The call depends on more than its arguments' forms and addresses."""


class _Recording(NamedTuple):
    device: Device
    sizes: list[int]  # to allocate
    work: Callable[..., Any]  # from the arguments' addresses and the new blocks, to the calls
    result: Callable[..., Any]  # from the new blocks


def call(op: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`op(*args)`, where the first argument is on a GPU."""
    addresses: list[int] = []
    try:
        form = _form(args, addresses)
    except _UnrepeatableError:
        return op(*args)
    kept = _kept(op, form, len(set(addresses)))
    if not kept:
        return _record(op, args, kept)
    if kept[0] is None:
        return op(*args)
    device, sizes, work, result = kept[0]
    with device:
        blocks = [device.pool.take(size) for size in sizes]
        stream = device.driver.default_stream
        for function, arguments in work(addresses, blocks):
            function(stream, *arguments)
    return result(blocks)


@functools.lru_cache(8192)
def _kept(*key: object) -> list[_Recording | None]:
    """Empty until a call was taped, and then its recording if it can be repeated."""
    return []


def _form(values: tuple[Any, ...], addresses: list[int]) -> tuple[Any, ...]:
    """All that an op may look at. The arrays' addresses go to `addresses`."""
    form: list[Any] = []
    torch = sys.modules.get("torch")
    for value in values:
        kind = type(value)
        if torch and isinstance(value, torch.Tensor) and value.is_cuda:
            address, index = value.data_ptr(), value.get_device()
            if torch_stream(index) not in DEFAULT_STREAMS:
                raise _UnrepeatableError
            form += value.shape, value.stride(), value.dtype, index, address % _ALIGNMENT
            addresses.append(address)
        elif kind is DeviceArray:
            address = value.address
            form += value.shape, value.strides, value.dtype, value.backend, address % _ALIGNMENT
            addresses.append(address)
        elif kind in _CONSTANTS:
            form += kind, value
        elif hasattr(kind, "_fields"):
            form += kind, _form(value, addresses)
        else:
            raise _UnrepeatableError
    return tuple(form)


def _arrays(values: tuple[Any, ...]) -> list[DeviceArray]:
    """Those whose addresses `_form` gives."""
    found = []
    for value in values:
        if isinstance(value, tuple):
            found += _arrays(value)
        elif type(value) not in _CONSTANTS:
            found.append(interop.adopt(value))
    return found


def _record(op: Callable[..., Any], args: tuple[Any, ...], kept: list[_Recording | None]) -> Any:
    device = interop.adopt(args[0]).backend.device
    with device.taping() as tape:
        result = op(*args)
    try:
        kept.append(_recording(device, tape, _arrays(args), result))
    except _UnrepeatableError:
        kept.append(None)
    return result


def _recording(device: Device, tape: Tape, inputs: list[DeviceArray], result: Any) -> _Recording:
    """Its functions are generated, since a walk through the tuples costs more than a launch."""
    places = [
        (*np.lib.array_utils.byte_bounds(mirage(array)), f"given[{i}]", array.address)
        for i, array in enumerate(inputs)
    ] + [
        (block.address, block.address + block.size, f"new[{i}].address", block.address)
        for i, block in enumerate(tape.memory)
    ]
    if not tape.whole or any(a[1] > b[0] for a, b in itertools.pairwise(sorted(places))):
        raise _UnrepeatableError
    known: list[Any] = []

    def constant(value: Any) -> str:
        known.append(value)
        return f"known[{len(known) - 1}]"

    def argument(value: Any) -> str:
        if isinstance(value, tuple):
            return f"({''.join(f'{argument(item)}, ' for item in value)})"
        if not isinstance(value, int | float | np.number) and not callable(value):
            raise _UnrepeatableError  # a tensor map, in which the address cannot be found
        for start, end, name, base in places if isinstance(value, int | np.integer) else ():
            if start <= value < end:
                return f"{name} + {value - base}"
        return repr(value) if type(value) is int else constant(value)

    def returned(value: Any) -> str:
        if isinstance(value, tuple):
            items = "".join(f"{returned(item)}, " for item in value)
            return f"tuple.__new__({constant(type(value))}, ({items}))"
        if type(value) in _CONSTANTS:
            return constant(value)
        if value.owner not in tape.memory:
            raise _UnrepeatableError
        block = f"new[{tape.memory.index(value.owner)}]"
        offset = value.address - value.owner.address
        layout = ", ".join(map(constant, (value.shape, value.dtype, value.strides)))
        return f"Array({constant(value.backend)}, {block}, {block}.address + {offset}, {layout})"

    sources = f"lambda given, new: {argument(tuple(tape.calls))}", f"lambda new: {returned(result)}"
    work, results = (eval(source, {"known": known, "Array": DeviceArray}) for source in sources)
    return _Recording(device, [block.size for block in tape.memory], work, results)
