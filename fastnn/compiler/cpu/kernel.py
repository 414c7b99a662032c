"""Compiles kernels to plain functions of two pointers, and keeps them on disk.

Numba's own cache watches one file, ignores options and raises in a read-only install, so the
object code is stored here instead, under a name that covers all that went into it.
"""

import contextlib
import contextvars
import os
import struct
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from fastnn import cache
from fastnn.compiler.cpu import host, machine_code
from fastnn.compiler.jit import OPTIONS

Ref = Any  # a pointer to a NamedTuple; `ref[0]` reads it


def numba_type(annotation: Any, dtype: np.dtype) -> Any:
    """The type of a field: a number, a pointer, or a NamedTuple of such. Each takes 8 bytes."""
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if typing.get_origin(annotation) is typing.Annotated:
        (target,) = annotation.__metadata__
        if hasattr(target, "_fields"):
            return types.CPointer(numba_type(target, dtype))
        return types.CPointer(numba.from_dtype(dtype if target == "real" else np.dtype(target)))
    if typing.get_origin(annotation) is tuple:
        return types.Tuple([numba_type(item, dtype) for item in typing.get_args(annotation)])
    fields = [numba_type(field, dtype) for field in annotation.__annotations__.values()]
    return types.NamedTuple(fields, annotation)


@cache.memoized
def encoder(record: type) -> Callable[[Any], bytes]:
    """A function from an instance of the NamedTuple `record` to its bytes, as kernels read them."""
    pack = struct.Struct(_format(record)).pack
    return lambda values: pack(*leaves(values))


def _format(field: Any) -> str:
    if hasattr(field, "_fields"):
        return "".join(map(_format, field.__annotations__.values()))
    return "d" if field is float else "q"


def leaves(values: tuple[Any, ...]) -> list[Any]:
    flat = []
    for value in values:
        flat += leaves(value) if isinstance(value, tuple) else [value]
    return flat


class Kernel(dict[np.dtype, int]):
    """`function(first, second)`, on pointers to two records. `kernel[dtype]` is its address.

    `variant` names what the function's closure holds.
    """

    elsewhere: ClassVar[Any] = staticmethod(lambda job: None)  # gives another process's code for it

    def __init__(self, function: Any, records: tuple[type, ...], variant: tuple[Any, ...]) -> None:
        self.function, self.records = function, records
        self.name = "-".join(map(_name, (function, *variant)))

    @global_compiler_lock
    def __missing__(self, dtype: np.dtype) -> int:
        if dtype not in self:
            code, wanted = self.cached(dtype), _postponed.get()
            if code is None and wanted is not None:
                wanted.append((self, dtype))
                return _NOT_YET
            self.load(dtype, code or self.elsewhere((self, dtype)) or self.compile(dtype))
        return self[dtype]

    def cached(self, dtype: np.dtype) -> bytes | None:
        return cache.read(self.path(dtype))

    def load(self, dtype: np.dtype, code: bytes) -> None:
        self[dtype] = machine_code.loaded(code, self.symbol(dtype))

    def path(self, dtype: np.dtype) -> Path:
        return folder() / f"{self.name}-{dtype}"

    def symbol(self, dtype: np.dtype) -> str:
        return f"fastnn.{self.name}-{dtype}"

    def optimized(self, dtype: np.dtype) -> Any:
        """Its LLVM module."""
        # Numba names symbols after __qualname__, and two kernels that share one get mixed up.
        self.function.__qualname__ = f"{self.name}-{dtype}".replace("-", "_")
        signature = self.signature(dtype)
        return machine_code.optimized(self.function, signature, self.symbol(dtype), **OPTIONS)

    def compile(self, dtype: np.dtype) -> bytes:
        """Its object code, which the disk cache gets too."""
        cache.announce()
        code = machine_code.assembled(self.optimized(dtype))
        cache.write(self.path(dtype), code)
        return code

    def signature(self, dtype: np.dtype) -> Any:
        return types.void(*(types.CPointer(numba_type(record, dtype)) for record in self.records))


Job = tuple[Kernel, np.dtype]
_postponed = contextvars.ContextVar[list[Job] | None]("kernels to compile later", default=None)
_NOT_YET = 1


@contextlib.contextmanager
def postponed() -> Iterator[list[Job]]:
    """Lists the kernels that would have to be compiled. Their addresses mean nothing so far."""
    token = _postponed.set(wanted := list[Job]())
    try:
        yield wanted
    finally:
        _postponed.reset(token)


def _name(thing: Any) -> str:
    if not hasattr(thing, "__qualname__"):
        return str(thing)
    return f"{thing.__module__.rpartition('.')[2]}.{thing.__qualname__.replace('.<locals>', '')}"


def folder() -> Path:
    versions = numba.__version__, llvmlite.__version__, sys.version_info[:2]
    return cache.folder("cpu", host.TRIPLE, host.UNIT, *versions)


if sys.platform != "win32":  # a child that was forked in mid-compilation could never compile
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
