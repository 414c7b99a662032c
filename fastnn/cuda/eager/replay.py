"""Records the launches of a small op, whose Python takes longer; see `fastnn.replay`."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastnn import replay
from fastnn.cuda.runtime.array import DEFAULT_STREAMS, DeviceArray, host_view, torch_stream
from fastnn.cuda.runtime.device import Device, Tape
from fastnn.replay import Address

_ALIGNMENT = 16  # the most that a choice of kernel asks of an address
_CONSTANTS = frozenset({type(None), bool, int, float, str})


def describe(values: tuple[Any, ...], addresses: list[int]) -> tuple[Any, ...] | None:
    """All that an op may look at, or None if there is more. Arrays' addresses go to `addresses`."""
    form: list[Any] = []
    torch = sys.modules.get("torch")
    for value in values:
        kind = type(value)
        if torch and isinstance(value, torch.Tensor) and value.is_cuda:
            address, index = value.data_ptr(), value.get_device()
            if torch_stream(index) not in DEFAULT_STREAMS:
                return None
            form += value.shape, value.stride(), value.dtype, index, address % _ALIGNMENT
            addresses.append(address)
        elif kind is DeviceArray:
            address = value.address
            form += value.shape, value.strides, value.dtype, value.backend, address % _ALIGNMENT
            addresses.append(address)
        elif kind in _CONSTANTS:
            form += kind, value
        elif isinstance(value, tuple) and (inner := describe(value, addresses)) is not None:
            form += kind, inner
        else:
            return None
    return tuple(form)


def record(
    op: Callable[..., Any], args: tuple, options: dict, adopt: Callable[[Any], DeviceArray]
) -> tuple[Any, replay.Recording | None]:
    """The call's result, and if possible its recording, which takes the arrays' `addresses`."""
    inputs: list[DeviceArray] = []

    def typed(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple.__new__(type(value), map(typed, value))
        if type(value) in _CONSTANTS:
            return value
        inputs.append(array := adopt(value))
        address = Address(array.address, len(inputs) - 1)
        return DeviceArray(array.backend, array.owner, address, *array.form)

    args, options = typed(args), {name: typed(value) for name, value in options.items()}
    device = inputs[0].backend.device
    with device.taping(first_owner=len(inputs)) as tape:
        result = op(*args, **options)
    recording = _recording(device, tape, inputs, result)
    for array in _arrays_in(result):
        array.address = int(array.address)
    return result, recording


def _arrays_in(value: Any) -> list[DeviceArray]:
    if isinstance(value, tuple):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, DeviceArray) else []


def _recording(
    device: Device, tape: Tape, inputs: list[DeviceArray], result: Any
) -> replay.Recording | None:
    calls = [(function, list(values), replay.places(values)) for function, values in tape.calls]
    if not tape.whole or any(array.owner not in tape.memory for array in _arrays_in(result)):
        return None
    # Only `+` keeps an address typed. One that has lost its type would go stale in silence.
    spans = [range(*np.lib.array_utils.byte_bounds(host_view(array))) for array in inputs]
    spans += [range(block.address, block.address + block.size) for block in tape.memory]
    plain = {int(v) for _, values, _ in calls for v in values if type(v) in (int, np.int64)}
    if any(value in span for value in plain for span in spans):
        return None

    def allocator(array: DeviceArray) -> replay.Builder:
        number, card = tape.memory.index(array.owner), array.backend  # type: ignore[arg-type]
        offset, form = array.address - tape.memory[number].address, array.form
        return lambda new: DeviceArray(card, new[number], new[number].address + offset, *form)

    sizes, new_result = [block.size for block in tape.memory], replay.builder(result, allocator)

    def run(addresses: list[int], _: None) -> Any:
        with device:
            blocks = [device.pool.take(size) for size in sizes]
            addresses += [block.address for block in blocks]
            stream = device.driver.default_stream
            for function, values, places in calls:
                for position, owner, offset in places:
                    values[position] = addresses[owner] + offset
                function(stream, *values)
        return new_result(blocks)

    return run
