"""What every op does around its kernel: agree on device and dtype, check shapes, deliver `out`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from fastnn import devices, replay
from fastnn.compiler.cpu import native
from fastnn.cpu.eager.replay import record
from fastnn.cpu.runtime import team
from fastnn.plan.backend import DTYPES, Array

_SINGLE, _DOUBLE = DTYPES["float32"], DTYPES["float64"]
F = TypeVar("F", bound=Callable[..., Any])


def replayed(op: F) -> F:
    """See `fastnn.replay`. It is for a function that takes any `out` by keyword."""

    @functools.wraps(op)
    def replaying(*args: Any, **options: Any) -> Any:
        given: Any = (args, *options.items()) if options else args
        form: Any = native.describe(given, not options)
        out, on_gpu = options.get("out"), False
        if form is None and args and out is None and getattr(args[0], "is_cuda", None) is True:
            on_gpu, values, given = True, given, []
            form = devices.cuda().replay.describe(values, given)
        if form is None:
            return op(*args, **options)
        kept = replay.idle(op, form, team.get_num_threads())
        try:
            recording = kept.pop()
        except IndexError:
            if on_gpu:
                cuda = devices.cuda()
                result, recording = cuda.replay.record(op, args, options, cuda.adopt)
            else:
                result, recording = record(op, given, args, options)
        else:
            result = recording(given, out) if recording else op(*args, **options)
        kept.append(recording)
        return result

    return cast(F, replaying)


class Call:
    """One call of an op. Its main `inputs` set the device and the dtype."""

    def __init__(self, **inputs: Any) -> None:
        self.inputs = [devices.as_array(name, data) for name, data in inputs.items()]
        self.backend, self.dtype = devices.CPU, _SINGLE
        self._read: list[Array] = []
        for array in self.inputs:
            if type(array) is not np.ndarray:
                self._settle(array)
            if array.dtype != _SINGLE:
                dtype = np.result_type(*(array.dtype for array in self.inputs))
                self.dtype = _SINGLE if dtype == _SINGLE else _DOUBLE

    def _settle(self, array: Array) -> None:
        if self.backend not in (devices.CPU, array.backend):
            raise ValueError(
                f"arrays must be on one GPU, got {self.backend.name} and {array.backend.name}"
            )
        self.backend = array.backend

    def operand(self, array: Array, dtype: np.dtype | None = None, strided: bool = False) -> Array:
        """`array` on the call's device and in its dtype; contiguous too, unless `strided`."""
        dtype = dtype or self.dtype
        array = devices.move(array, self.backend)
        if array.dtype != dtype or not (strided or _contiguous(array)):
            source, array = array, self.backend.empty(array.shape, dtype)
            self.backend.copy(source, array)
        self._read.append(array)
        return array

    def vector(
        self, name: str, data: Any, shape: tuple[int, ...], dtype: np.dtype | None = None
    ) -> Array | None:
        """An optional argument of this shape, as a flat operand."""
        if data is None:
            return None
        array = devices.as_array(name, data)
        expect_shape(name, array, shape)
        array = self.operand(array, dtype)
        return array if len(shape) == 1 else array.reshape((array.size,))

    def new(self, *shape: int) -> Array:
        return self.backend.empty(shape, self.dtype)

    def fill(self, value: float, *arrays: Array) -> None:
        for array in arrays:
            self.backend.copy(self.backend.from_host(np.full(array.shape, value)), array)

    def result(self, shape: tuple[int, ...], out: Any) -> Array:
        """Where the kernel writes the main result: `out` itself if that is safe.

        Call it after every `operand`, and pass the array to `deliver` at the end.
        """
        if out is None:
            return self.new(*shape)
        if not (isinstance(out, np.ndarray) or devices.on_gpu(out)):
            raise TypeError(f"out must be a NumPy or device array, got {type(out).__name__}")
        target = self._target = out if isinstance(out, np.ndarray) else devices.as_array("out", out)
        expect_shape("out", target, shape)
        if target.dtype != self.dtype:
            raise TypeError(f"out must have the result's dtype, {self.dtype}, got {target.dtype}")
        if devices.backend_of(target) is not self.backend:
            raise ValueError(f"out must be on the inputs' device, {self.backend.name}")
        if not target.flags.writeable if isinstance(target, np.ndarray) else target.readonly:
            raise ValueError("out must be writable")
        if (
            any(stride == 0 and size > 1 for stride, size in zip(target.strides, shape))
            and target.size
        ):
            raise ValueError("out must not be a broadcast array, whose elements share memory")
        plain = type(target) is not np.ndarray or target.flags.aligned
        if (
            plain
            and _contiguous(target)
            and not any(self.backend.overlap(target, a) for a in self._read)
        ):
            return target
        return self.new(*shape)

    def deliver(self, result: Array, out: Any) -> Any:
        if out is None:
            return result
        if result is not self._target:
            self.backend.copy(result, self._target)
        return out


def _contiguous(array: Array) -> bool:
    return array.flags.c_contiguous if isinstance(array, np.ndarray) else array.contiguous


def expect_shape(name: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
