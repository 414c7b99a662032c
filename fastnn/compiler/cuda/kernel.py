"""Kernels, which are compiled once and kept on disk, and the functions that they inline."""

import dataclasses
import functools
import hashlib
import sys
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastnn import cache
from fastnn.compiler.cuda import toolchain
from fastnn.compiler.cuda.toolchain import Capability, DeviceFunction, TensorMap, cuda


def device_function(function: Callable[..., Any]) -> DeviceFunction:
    """A function for kernels to inline."""
    return cuda.jit(device=True, forceinline=True)(function)


def tabulated(count: int, body: Callable[..., Any]) -> DeviceFunction:
    """The device function from `args` to `(body(0, args), ..., body(count - 1, args))`."""
    inlined = body if hasattr(body, "py_func") else device_function(body)
    last = count - 1
    if not last:
        return device_function(lambda args: (inlined(0, args),))
    head = tabulated(last, inlined)
    return device_function(lambda args: head(args) + (inlined(last, args),))  # noqa: RUF005


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function that each thread of a grid runs. Its annotations give the parameters' types.

    They may be `int` (64 bits; also addresses), `float`, NumPy's scalar types, `TensorMap`, and
    tuples or named tuples of these.
    """

    function: Callable[..., None]
    threads: int  # in a block
    blocks: int | None = None  # that must fit on a multiprocessor; this caps the registers
    shared: int = 0  # bytes of dynamic shared memory
    cluster: int = 1  # blocks that are scheduled together, along x (sm_90 and later)
    cooperative: bool = False  # whether all blocks must run at once
    overlaps: bool = False  # whether it may start early, and so calls `ptx.await_predecessor`
    quick_division: bool = False  # whether float32 `/` and `sqrt` may be 2 ulp off; never a user's

    @property
    def name(self) -> str:
        return toolchain.entry_name(self.function)

    @functools.cached_property
    def parameters(self) -> list[Any]:
        hints = typing.get_type_hints(self.function)
        return [annotation for name, annotation in hints.items() if name != "return"]

    @functools.cached_property
    def scalars(self) -> list[Any]:
        """The annotations of what the driver gets: the parameters, with tuples spread out."""
        return [scalar for _, scalar in _scalars("", self.parameters)]

    @functools.cached_property
    def flatten(self) -> Callable[..., tuple[Any, ...]]:
        """From its arguments to their scalars.

        It is generated, as `namedtuple` is, as a walk through the tuples costs more than a launch.
        """
        return eval(
            f"lambda *a: ({''.join(f'{at}, ' for at, _ in _scalars('a', self.parameters))})"
        )

    def ptx(self, capability: Capability) -> str:
        bounds = (self.threads, self.blocks) if self.blocks else (self.threads,)
        code = toolchain.to_ptx(self.function, self.parameters, bounds, capability)
        for position, scalar in enumerate(self.scalars):
            if scalar is TensorMap:
                code = toolchain.with_tensor_map(code, position)
        quick = self.quick_division and all(map(_is_ours, _reached(self.function)))
        return toolchain.with_quick_division(code) if quick else code

    def path(self, capability: Capability) -> Path:
        """Its place in the disk cache. Of a card, only the capability counts."""
        settings = self.function, self.threads, self.blocks, self.quick_division
        identity = _describe((settings, self.parameters, capability), {})
        name = f"{self.function.__name__}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"
        return cache.folder("cuda", *toolchain.versions()) / name

    def cubin(self, capability: Capability) -> bytes:
        """The machine code, from the disk cache if it is there."""
        path = self.path(capability)
        code = cache.read(path)
        if code is None:
            cache.announce()
            code, _ = toolchain.assemble(self.ptx(capability), capability)
            cache.write(path, code)
        return code


def kernel(threads: int, **settings: Any) -> Callable[[Callable[..., None]], Kernel]:
    """Makes a `Kernel` of a function. Nothing is compiled until it is launched."""
    return lambda function: Kernel(function, threads, **settings)


def _scalars(name: str, annotations: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """The index expression and the annotation of each scalar in a tuple."""
    for i, annotation in enumerate(annotations):
        at, inner = f"{name}[{i}]", toolchain.members(annotation)
        yield from [(at, annotation)] if inner is None else _scalars(at, inner)


def _describe(value: Any, seen: dict[types.FunctionType, int]) -> str:
    """A text that is the same in every process, and changes with all that compiles into a kernel.

    It follows closures, and the globals of a user's functions. The package's own globals are
    covered by the name of the cache folder.
    """

    def each(*values: Any) -> str:
        return f"({', '.join(_describe(member, seen) for member in values)})"

    value = getattr(value, "py_func", value)
    if isinstance(value, types.FunctionType):
        if value in seen:
            return f"function {seen[value]}"
        seen[value] = len(seen)
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        used = [*cells, *_user_globals(value)]
        names = _names(value.__code__)
        used = [_attributes(v, names) if isinstance(v, types.ModuleType) else v for v in used]
        return each(value.__module__, value.__code__, value.__defaults__, used)
    if isinstance(value, types.CodeType):
        return each(value.co_qualname, value.co_code, value.co_names, value.co_consts)
    if isinstance(value, frozenset):
        return str(sorted(map(each, value)))
    if isinstance(value, tuple | list):
        return str(getattr(value, "_fields", "")) + each(*value)
    if isinstance(value, type) and toolchain.members(value):
        return each(repr(value), toolchain.members(value))
    if isinstance(getattr(value, "ptx", None), toolchain.Statement):
        return repr(value.ptx)
    return repr((value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value)


def _reached(function: Callable[..., None]) -> list[types.FunctionType]:
    """The functions that `_describe` follows."""
    seen: dict[types.FunctionType, int] = {}
    _describe(function, seen)
    return list(seen)


def _names(code: types.CodeType) -> list[str]:
    """The global names and attributes that some code reads, in its inner functions too."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return sorted({*code.co_names, *(name for nested in inner for name in _names(nested))})


def _user_globals(function: types.FunctionType) -> list[Any]:
    if _is_ours(function):
        return []
    known = function.__globals__
    return [known[name] for name in _names(function.__code__) if name in known]


def _attributes(module: types.ModuleType, names: list[str], depth: int = 3) -> list[Any]:
    """What `module.name`, or `module.inner.name`, may stand for."""
    found: list[Any] = [module.__name__]
    if depth and not _is_library(module.__name__):
        for value in (vars(module)[name] for name in names if name in vars(module)):
            is_module = isinstance(value, types.ModuleType)
            found.append(_attributes(value, names, depth - 1) if is_module else value)
    return found


def _is_ours(function: types.FunctionType) -> bool:
    return _is_library(function.__globals__.get("__name__", ""))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("fastnn", "numba", "numpy", *sys.stdlib_module_names)
