"""Compiles the CPU's kernels for Apple's arm64, on any host, and prints a summary of each as JSON.

`python -m tests.cpu.every_kernel` needs a process of its own, since Numba has one target.
"""

import json
import os
import re

import llvmlite.binding as llvm


def aim_at_arm():
    """Numba builds its target machine from these, and runs nothing that it compiles."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: "arm64-apple-darwin"
    os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="+neon")


def chosen():
    """Every kernel, and every third variant of each. They take turns in their dtypes."""
    from fastnn.cpu import catalogue

    families = {}
    for kernel, dtype in catalogue.jobs():
        variants = families.setdefault(kernel.function.__code__, {})
        variants.setdefault(kernel.name, []).append((kernel, dtype))
    picked = [jobs for variants in families.values() for jobs in list(variants.values())[::3]]
    return [jobs[turn % len(jobs)] for turn, jobs in enumerate(picked)]


def summary(module):
    from fastnn.compiler.cpu import machine_code

    assembly = machine_code.target_machine().emit_assembly(module)
    return {
        "x86": "llvm.x86" in str(module),
        "vector fma": len(re.findall(r"\bfml[as]\S*\s+v\d+", assembly)),
        "system": sorted(set(re.findall(r"\b(isb|FPCR)\b", assembly))),
    }


if __name__ == "__main__":
    aim_at_arm()
    print(json.dumps({k.name: summary(k.optimized(dtype)) for k, dtype in chosen()}))
