"""`python -m fastnn` prints what fastnn runs on, and `python -m fastnn compile` fills its cache."""

import argparse
import os
import platform
import subprocess
import sys
from importlib import metadata

import numpy as np
from tqdm import tqdm

import fastnn
from fastnn import atomic, cache, devices
from fastnn.compiler.cpu import host, kernel
from fastnn.cpu import catalogue
from fastnn.cpu.runtime import compiling

_UNITS = {unit.name.lower(): unit for unit in (host.X86_UNITS if host.X86 else [host.UNIT])}


def _gpu() -> str:
    try:
        return devices.backend_named("cuda").description
    except fastnn.DeviceError as error:
        return f"none ({' '.join(str(error).split())})"


def _describe() -> None:
    print(f"fastnn: {fastnn.__version__}")
    print(f"Python: {platform.python_version()}")
    print(f"Numba: {metadata.version('numba')}")
    print(f"NumPy: {np.__version__}")
    print(f"vector unit: {devices.CPU.description}")
    print(f"threads: {fastnn.get_num_threads()}")
    print(f"GPU: {_gpu()}")
    print(f"cache: {cache.root()}")


def _compile_for(unit: host.VectorUnit) -> None:
    if unit != host.UNIT:  # a process has one target
        target = {"NUMBA_CPU_NAME": unit.model, "NUMBA_CPU_FEATURES": unit.features}
        command = [sys.executable, "-m", "fastnn", "compile"]
        subprocess.run(command, env=os.environ | target, check=True)
        return
    kernel.folder().mkdir(parents=True, exist_ok=True)
    atomic.check_writable(kernel.folder() / "kernel")
    jobs = {each.path(dtype): (each, dtype) for each, dtype in catalogue.jobs()}.values()
    missing = [(each, dtype) for each, dtype in jobs if not each.cached(dtype)]
    with tqdm(total=len(missing), desc=unit.name, unit="kernel", disable=None) as bar:
        while missing:  # again for any that a helper has left
            compiling.compile_all(missing, done=bar.update)
            missing, before = [job for job in missing if not job[0].cached(job[1])], missing
            if len(missing) == len(before):
                raise OSError(f"cannot write kernels to {kernel.folder()}")
    print(f"{len(jobs)} kernels for {unit.name} are in {kernel.folder()}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m fastnn", description="Prints what fastnn runs on.")
    commands = parser.add_subparsers(dest="command")
    compiler = commands.add_parser("compile", help="compile every built-in kernel into the cache")
    compiler.add_argument(
        "--cpu",
        nargs="+",
        type=str.lower,
        choices=_UNITS,
        help="the vector units to compile for (default: this processor's)",
    )
    options = parser.parse_args()
    if not options.command:
        _describe()
        return
    try:
        for name in options.cpu or [host.UNIT.name.lower()]:
            _compile_for(_UNITS[name])
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"fastnn: {error}")


if __name__ == "__main__":
    main()
