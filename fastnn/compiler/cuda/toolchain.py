"""Everything that touches the insides of numba-cuda: inline PTX, raw pointers, and compiling."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import tempfile
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, NewType
from unittest import mock

import numba
import numpy as np
from llvmlite import ir

from fastnn.compiler.jit import compiling
from fastnn.errors import DeviceError

INSTALL = (
    'pip install "fastnn-numba[cu13]", or "fastnn-numba[cu12]" if nvidia-smi shows a CUDA version '
    "below 13"
)

try:
    # numba-cuda uses a form of timedelta64 that NumPy 2.5 deprecates.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import numba_cuda  # type: ignore[import-untyped]
        from numba import cuda
        from numba.cuda import cgutils, cuda_paths, dispatcher, types
        from numba.cuda.compiler import _compile_pyfunc_with_fixup, global_compiler_lock
        from numba.cuda.core import compiler
        from numba.cuda.core.imputils import RefType, iternext_impl
        from numba.cuda.extending import intrinsic, lower_builtin, models, register_model
except ImportError as error:
    raise DeviceError(f"running on a GPU needs numba-cuda ({error}): {INSTALL}") from error

__all__ = ["cuda"]

Capability = tuple[int, int]
DeviceFunction = Callable[..., Any]

# A kernel parameter that is passed as the 128 bytes of a TMA descriptor, and read as their address.
TensorMap = NewType("TensorMap", int)

_GLOBAL, _SHARED = 1, 3  # NVVM's address spaces
_QUICK = {"div": "div.full", "sqrt": "sqrt.approx", "rcp": "rcp.approx.ftz"}
_KINDS = {
    "h": types.int16,
    "r": types.int32,
    "l": types.int64,
    "f": types.float32,
    "d": types.float64,
}


def instruction(
    template: str, results: str = "", operands: str = "", accumulators: int = 0, pure: bool = False
) -> DeviceFunction:
    """One PTX statement as a device function. Several results come as a tuple.

    `results` and `operands` have a letter for each register: h, r and l are integers of 16, 32 and
    64 bits, f and d are float32 and float64. `$0`, `$1`, ... name the results and then the
    operands, over which a tuple argument is spread. The compiler may move, merge or drop a `pure`
    statement.

    With `accumulators`, a call starts with a float32 local array and an offset, and that many
    elements are both read and written as `$0`, `$1`, .... The offset must become a constant, or the
    array leaves the registers.
    """
    outputs = "f" * accumulators or results
    # "&" keeps a result out of the register of an operand that a later instruction still reads.
    written = "=&" if results and template.count(";") > 1 else "="
    constraints = [*(written + kind for kind in outputs), *operands, *map(str, range(accumulators))]
    constraints += [] if pure else ["~{memory}"]

    def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
        arguments = list(_spread(builder, packed[0], signature.args[0]))
        slots = []
        if accumulators:
            (array, array_type), (offset, _), *arguments = arguments
            first = builder.gep(
                context.make_array(array_type)(context, builder, array).data, [offset]
            )
            slots = [builder.gep(first, [offset.type(i)]) for i in range(accumulators)]
        values = [
            context.cast(builder, value, given, _KINDS[kind])
            for (value, given), kind in zip(arguments, operands, strict=True)
        ]
        values += [builder.load(slot) for slot in slots]
        kinds = [context.get_value_type(_KINDS[kind]) for kind in outputs] or [ir.VoidType()]
        returned = ir.LiteralStructType(kinds) if len(kinds) > 1 else kinds[0]
        prototype = ir.FunctionType(returned, [value.type for value in values])
        out = builder.asm(prototype, template, ",".join(constraints), values, not pure)
        for i, slot in enumerate(slots):
            builder.store(builder.extract_value(out, i), slot)
        if len(results) > 1:
            parts = [builder.extract_value(out, i) for i in range(len(results))]
            return context.make_tuple(builder, signature.return_type, parts)
        return out if results else context.get_dummy_value()

    @intrinsic
    def statement(_: Any, *arguments: Any) -> Any:
        kinds = [_KINDS[kind] for kind in results] or [types.void]
        returned = types.Tuple(kinds) if len(kinds) > 1 else kinds[0]
        return returned(types.StarArgTuple.from_types(arguments)), generate

    statement.ptx = Statement(template, results, operands, accumulators)
    return statement


class Statement(NamedTuple):
    """What an `instruction` was declared with; it keeps this as its attribute `ptx`."""

    template: str
    results: str
    operands: str
    accumulators: int


def _spread(builder: Any, value: Any, kind: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(kind, types.BaseTuple):
        for member in zip(cgutils.unpack_tuple(builder, value, len(kind)), kind):
            yield from _spread(builder, *member)
    else:
        yield value, kind


def _pointer_into(space: int, address: Any, dtype: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        generic = context.get_value_type(signature.return_type)
        specific = builder.inttoptr(arguments[0], generic.pointee.as_pointer(space))
        return builder.addrspacecast(specific, generic)

    return types.CPointer(dtype.instance_type)(address, dtype), generate


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.float32)[i]` is an element of global memory."""
    return _pointer_into(_GLOBAL, address, dtype)


@intrinsic
def shared_pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`shared_pointer(address, np.float32)[i]` is an element of shared memory."""
    return _pointer_into(_SHARED, address, dtype)


@intrinsic
def shared_memory(_: Any) -> Any:
    """The address of the block's dynamic shared memory, a multiple of 1024."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module, name = builder.module, "dynamic_shared"
        if name not in module.globals:
            ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), 0), name, _SHARED).align = 1024
        return builder.ptrtoint(module.globals[name], ir.IntType(32))

    return types.int32(), generate


def _cast_to(target: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, target)

    return target(value), generate


@intrinsic
def int32(_: Any, value: Any) -> Any:
    """The low 32 bits, signed. Numba widens all integer arithmetic, which this undoes."""
    return _cast_to(types.int32, value)


@intrinsic
def uint32(_: Any, value: Any) -> Any:
    """The low 32 bits, unsigned."""
    return _cast_to(types.uint32, value)


class _Counter(types.SimpleIteratorType):
    def __init__(self) -> None:
        super().__init__("unrolled_counter", types.int64)


@register_model(_Counter)
class _CounterModel(models.StructModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        fields = [("next", types.EphemeralPointer(types.int64)), ("count", types.int64)]
        super().__init__(manager, kind, fields)


@intrinsic
def unroll(_: Any, count: Any) -> Any:
    """`range(count)` for a constant `count`, in a loop that is unrolled however long it is."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = context.make_helper(builder, signature.return_type)
        counter.next = cgutils.alloca_once_value(builder, ir.IntType(64)(0))
        counter.count = context.cast(builder, arguments[0], count, types.int64)
        return counter._getvalue()

    return _Counter()(count), generate


@lower_builtin("iternext", _Counter)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    counter = context.make_helper(builder, signature.args[0], arguments[0])
    index = builder.load(counter.next)
    builder.store(builder.add(index, index.type(1)), counter.next)
    result.set_valid(builder.icmp_signed("<", index, counter.count))
    result.yield_(index)

    # The hint belongs on the jumps back to this block, which Numba has yet to emit.
    module, header, jump = builder.module, builder.block, builder.branch
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.full")])
    loop = ir.values.MDValue(module, [hint], name=str(len(module.metadata)))
    loop.operands = (loop, hint)

    def branch(target: Any) -> Any:
        emitted = jump(target)
        if target is header:
            emitted.set_metadata("llvm.loop", loop)
        return emitted

    builder.branch = branch


def members(annotation: Any) -> Sequence[Any] | None:
    """The annotations inside a tuple or a named tuple; None for a scalar."""
    if typing.get_origin(annotation) is tuple:
        return typing.get_args(annotation)
    if hasattr(annotation, "_fields"):
        return list(typing.get_type_hints(annotation).values())
    return None


def _numba_type(annotation: Any) -> Any:
    inner = members(annotation)
    if inner is None:
        scalar = np.int64 if annotation in (int, TensorMap) else annotation
        return getattr(types, np.dtype(scalar).name.replace("bool", "boolean"))
    named = annotation if hasattr(annotation, "_fields") else None
    return types.BaseTuple.from_types([_numba_type(member) for member in inner], named)


@functools.cache
def versions() -> tuple[str, ...]:
    """What, beside the sources, decides the machine code."""
    return numba.__version__, numba_cuda.__version__, _ptxas("--version")


def _exact_functions() -> contextlib.AbstractContextManager[Any]:
    """numba-cuda takes any fast-math flag, even `contract`, as leave to approximate `/` or sin."""
    original = compiler._make_subtarget

    def exact_context(*arguments: Any) -> Any:
        return original(*arguments).subtarget(fastmath=False)

    return mock.patch.object(compiler, "_make_subtarget", exact_context)


def to_ptx(
    function: Callable[..., None],
    parameters: Sequence[Any],
    bounds: tuple[int, ...],
    capability: Capability,
) -> str:
    """The PTX of a kernel whose parameters have these annotations, under the function's name."""
    signature = types.void(*map(_numba_type, parameters))
    target = (*capability, "a") if capability == (9, 0) else capability
    with (
        compiling(),
        global_compiler_lock,
        _compiler_libraries(),
        _row_stack(),
        _targeting(capability),
        _exact_functions(),
    ):
        library, _ = _compile_pyfunc_with_fixup(
            function, signature, device=False, cc=target, abi="numba", launch_bounds=bounds
        )
        # `cuda.compile_ptx` would link a device function once for each path of calls to it, which
        # is slow, and fails if the function declares a shared array.
        modules = {id(module): module for module in library.modules}
        library._llvm_strs = [str(module) for module in modules.values()]
        code = library.get_asm_str(cc=target)
    (mangled,) = re.findall(r"\.entry (\w+)", code)
    code = re.sub(r"\.common \.global .*NumbaEnv.*\n", "", code)  # unused, one for each function
    code = code.replace(mangled, entry_name(function))
    # Numba compiles a device function once for all targets, so it cannot leave these out itself.
    return code if capability >= (9, 0) else re.sub(r"griddepcontrol\.\w+;", "", code)


def entry_name(function: Callable[..., None]) -> str:
    return f"fastnn_{function.__name__}"


def with_tensor_map(code: str, position: int) -> str:
    """Turns a 64-bit parameter into what CUDA C++ calls a `__grid_constant__` tensor map."""
    name = rf"(\w+_param_{position})\b"
    code = re.sub(rf"\.param \.[ub]64 {name}", r".param .align 64 .b8 \1[128]", code)
    address = r"mov.b64 \1, \2; cvta.param.u64 \1, \1;"
    return re.sub(rf"ld\.param\.[ub]64\s+(%\w+), \[{name}\];", address, code)


def with_quick_division(code: str) -> str:
    """Lets float32 quotients and roots be 2 ulp off, which spares a branch to a slow path.

    `1 / x` becomes one instruction, for which `x` and its result must be normal numbers.
    """
    for exact, quick in _QUICK.items():
        code = code.replace(f"{exact}.rn.f32", f"{quick}.f32")
    return code


def assemble(code: str, capability: Capability) -> tuple[bytes, str]:
    """The machine code for some PTX, and the assembler's report on registers and spills.

    nvJitLink would do without a process, but it makes relocatable code. There `setmaxnreg` is
    ignored, and any call, as to the slow path of a division, serialises every `wgmma`.
    """
    architecture = "sm_{}{}{}".format(*capability, "a" if capability == (9, 0) else "")
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(code)
        report = _ptxas("--verbose", f"--gpu-name={architecture}", "-o", cubin, source)
        return cubin.read_bytes(), report


def _ptxas(*arguments: str | Path) -> str:
    """Runs the assembler that came with NVVM, since an older one would refuse its PTX."""
    with _compiler_libraries():
        nvvm = Path(cuda_paths._get_nvvm().abs_path)
    program = shutil.which("ptxas", path=os.pathsep.join(str(p / "bin") for p in nvvm.parents))
    if program is None:
        raise DeviceError(f"the CUDA assembler, ptxas, is missing beside {nvvm}: {INSTALL}")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode:
        raise DeviceError(f"a kernel did not assemble: {done.stderr}")
    return done.stdout + done.stderr


@contextlib.contextmanager
def _compiler_libraries() -> Iterator[None]:
    from cuda.pathfinder import DynamicLibNotFoundError
    from numba.cuda.cudadrv.error import NvvmSupportError

    try:
        yield
    except (DynamicLibNotFoundError, NvvmSupportError) as error:
        raise DeviceError(
            f"the CUDA compiler is missing or too old ({error}): {INSTALL}"
        ) from error


def _targeting(capability: Capability) -> contextlib.AbstractContextManager[Any]:
    """Device functions ask for the current GPU as they compile, though there may be none."""
    device = SimpleNamespace(compute_capability=capability)
    return mock.patch.object(dispatcher, "get_current_device", lambda: device)


def _row_stack() -> contextlib.AbstractContextManager[Any]:
    """numba-cuda 0.30 looks up `np.row_stack` as it first compiles, and NumPy 2.5 removed it."""
    if hasattr(np, "row_stack"):
        return contextlib.nullcontext()
    return mock.patch.object(np, "row_stack", lambda arrays: np.vstack(arrays), create=True)
