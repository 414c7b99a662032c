"""Compiles every CPU kernel for AArch64, on any host, and prints a summary of each as JSON.

`python -m tests.cpu.every_kernel float32` needs a process of its own, since Numba has one target.
"""

import importlib
import inspect
import json
import os
import pkgutil
import re
import sys

import llvmlite.binding as llvm
import numpy as np

X86_ONLY = ["fastnn.cpu.kernels.gemm.bfloat16"]


def aim_at_arm():
    """Numba builds its target machine from these, and runs nothing that it compiles."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
    os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="+neon")


def variants():
    """The arguments of each function that makes kernels."""
    import fastnn
    from fastnn.cpu.kernels import copies, elementwise, losses, transfer, update
    from fastnn.cpu.kernels.inputs import lookups, scattering
    from fastnn.cpu.kernels.norms import channel_norm
    from fastnn.formulas.activations import ACTIVATIONS
    from fastnn.formulas.losses import ElementwiseLoss

    public = [getattr(fastnn, name) for name in fastnn.__all__]
    kinds = [k for k in public if isinstance(k, type) and issubclass(k, ElementwiseLoss)]
    optimizers = [fastnn.SGD(), fastnn.SGD(momentum=0.9), fastnn.Adam(), fastnn.AdamW()]
    sources = [(np.dtype(code),) for code in "?bHqfd"]
    return {
        elementwise.activate: [
            *((kind, "both") for kind in ACTIVATIONS.values()),
            *((fastnn.GELU, "chain"), (fastnn.Sine, "value"), (None, "value")),
        ],
        losses.elementwise: [(kind,) for kind in kinds if kind is not fastnn.Loss],
        losses.elementwise_with_lanes: [(fastnn.MSE,)],
        update.update: [(each.rule, outer) for each in optimizers for outer in (False, True)],
        channel_norm.passes: [(a, b) for a in (False, True) for b in (False, True)],
        lookups.gather: [(1, 0), (4, 2)],
        scattering.keep: [(1, 0), (4, 2)],
        scattering.scatter: [(1, 0), (4, 2)],
        scattering.learn: [(fastnn.Adam().rule, width) for width in (0, 2)],
        copies.convert: sources[-2:],
        transfer.gather: sources,
        transfer.scan: sources,
    }


def kernels():
    import fastnn.cpu
    from fastnn.compiler.cpu.kernel import Kernel

    arguments = variants()
    packages = fastnn.cpu, fastnn.compiler.cpu
    for module in (
        m for p in packages for m in pkgutil.walk_packages(p.__path__, f"{p.__name__}.")
    ):
        for value in vars(importlib.import_module(module.name)).values():
            if isinstance(value, Kernel) and value.function.__module__ not in X86_ONLY:
                yield value
            elif (
                hasattr(value, "cache_info")
                and inspect.signature(value).return_annotation is Kernel
            ):
                yield from (value(*each) for each in arguments[value])


def summary(library):
    assembly = library.get_asm_str()
    return {
        "x86": "llvm.x86" in library.get_llvm_str(),
        "vector fma": len(re.findall(r"\bfml[as]\s+v\d+\.(?:4s|2d)", assembly)),
        "system": sorted(set(re.findall(r"\b(isb|FPCR)\b", assembly))),
    }


if __name__ == "__main__":
    aim_at_arm()
    named = {kernel.name: kernel for kernel in kernels()}
    dtype = np.dtype(sys.argv[1])
    print(json.dumps({name: summary(kernel.compile(dtype)[1]) for name, kernel in named.items()}))
