"""From a Python function to object code for a vector unit, and from that to an address.

Numba optimizes each function that it meets, and makes machine code of it, and then does both again
within each caller. Here it only writes the IR. LLVM then sees a whole kernel once, which takes a
third of the time. Nothing runs on the way, so the unit need not be this processor's.
"""

import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary

from fastnn.compiler.cpu import host
from fastnn.compiler.jit import compiling


class _Unoptimized(JITCodeLibrary):
    """Only IR, for a caller to link. One that Python itself can call is finished as usual."""

    _callable = False

    def add_ir_module(self, module: Any) -> None:
        self._callable |= any(name.startswith("_ZN7cpython") for name in module.globals)
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        if self._callable:
            super().finalize()
            return
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        self._finalized = True


@contextlib.contextmanager
def _writing_ir() -> Iterator[None]:
    codegen, collects = host.CODEGEN, gc.isenabled()

    def set_env(name: str, environment: object) -> None:
        if codegen._engine.is_symbol_defined(name):
            type(codegen).set_env(codegen, name, environment)

    with compiling():
        vars(codegen).update(_library_class=_Unoptimized, set_env=set_env)
        gc.disable()  # Numba makes many objects and frees few, so collecting takes a fifth of it
        try:
            yield
        finally:
            del codegen._library_class, codegen.set_env
            if collects:
                gc.enable()


def optimized(function: Callable[..., Any], signature: Any, symbol: str, **options: Any) -> Any:
    """An LLVM module whose only public function is `function`, under this symbol and the C ABI."""
    with _writing_ir():
        compiled = numba.cfunc(signature, **options)(function)
        module = compiled._library._final_module.clone()
        for value in itertools.chain(module.functions, module.global_variables):
            if value.name == compiled.native_name:
                value.name = symbol
            elif not value.is_declaration:
                value.linkage = "internal"
        # A formula must be simple before it is inlined, or its loop over lanes may not vectorize.
        quick, full = _passes(1), _passes(3)
        for each in (each for each in module.functions if not each.is_declaration):
            quick.getFunctionPassManager().run(each, quick)
        full.getModulePassManager().run(module, full)
        return module


def _passes(level: int) -> Any:
    """LLVM unrolls loops of unknown length for cores with a loop buffer, which slows small steps by
    up to a fifth. So the optimizer gets the unit's instructions on a core with none.
    """
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    return llvm.create_pass_builder(target_machine("k8" if host.X86 else None), tuning)


@functools.cache
def target_machine(model: str | None = None, more: str = "") -> Any:
    """Its code runs on any processor that has the unit, and the features in `more`."""
    target, unit = llvm.Target.from_triple(host.TRIPLE), host.UNIT
    reloc = "static" if host.X86 else "default"
    return target.create_target_machine(
        model or unit.model, unit.features + more, 3, reloc, jit=True
    )


@compiling()
def assembled(module: Any) -> bytes:
    pairs = any("avx512bf16" in function.name for function in module.functions)
    return target_machine(None, ",+avx512bf16" * pairs).emit_object(module)


@compiling()
def loaded(code: bytes, symbol: str) -> int:
    """The address of a function in object code, which stays for the rest of the process."""
    engine = host.CODEGEN._engine._ee
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(symbol)
