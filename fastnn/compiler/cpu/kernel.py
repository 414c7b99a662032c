"""Compiles kernels to plain functions of two pointers, and keeps them on disk.

Numba's own cache watches one file, ignores options and raises in a read-only install, so the
object code is stored here instead, under a name that covers all that went into it.
"""

import contextlib
import os
import pickle
import struct
import sys
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numba
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from fastnn import cache
from fastnn.compiler.cpu import host
from fastnn.compiler.jit import OPTIONS, compiling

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

    def __init__(self, function: Any, records: tuple[type, ...], variant: tuple[Any, ...]) -> None:
        self.function, self.records = function, records
        self.name = "-".join(map(_name, (function, *variant)))
        self._libraries: list[Any] = []

    @global_compiler_lock
    def __missing__(self, dtype: np.dtype) -> int:
        if dtype not in self:
            path = folder() / f"{self.name}-{dtype}"
            if entry := cache.read(path):
                symbol, code = pickle.loads(entry)
                library = host.CODEGEN.unserialize_library(code)
            else:
                symbol, library = self.compile(dtype)
                cache.write(path, pickle.dumps((symbol, library.serialize_using_object_code())))
            self._libraries.append(library)
            self[dtype] = library.get_pointer_to_function(symbol)
        return self[dtype]

    def compile(self, dtype: np.dtype) -> tuple[str, Any]:
        """The kernel's symbol, and the Numba library that holds it."""
        # Symbols are named after __qualname__, and two kernels that share one get mixed up.
        self.function.__qualname__ = f"{self.name}-{dtype}".replace("-", "_")
        with _loops_as_written():
            compiled = numba.cfunc(self.signature(dtype), **OPTIONS)(self.function)
        return compiled.native_name, compiled._library

    def signature(self, dtype: np.dtype) -> Any:
        return types.void(*(types.CPointer(numba_type(record, dtype)) for record in self.records))


@contextlib.contextmanager
def _loops_as_written() -> Iterator[None]:
    """Keeps LLVM from unrolling loops of unknown length. That slows small steps by up to a fifth.

    Its option for that is global and final, but it does so only for cores with a loop buffer. So
    the optimizer gets the host's instructions on a core with none. The host's own model still
    picks the machine code.
    """
    with compiling():
        machine = host.CODEGEN._tm
        if host.X86:
            target = llvm.Target.from_triple(host.TRIPLE)
            host.CODEGEN._tm = target.create_target_machine("k8", host.FEATURES)
        try:
            yield
        finally:
            host.CODEGEN._tm = machine


def _name(thing: Any) -> str:
    if not hasattr(thing, "__qualname__"):
        return str(thing)
    return f"{thing.__module__.rpartition('.')[2]}.{thing.__qualname__.replace('.<locals>', '')}"


def folder() -> Path:
    versions = (numba.__version__, llvmlite.__version__, sys.version, int(numba.config.OPT))
    return cache.folder("cpu", host.TRIPLE, host.MODEL, host.FEATURES, *versions)


if sys.platform != "win32":  # a child that was forked in mid-compilation could never compile
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
