"""`python -m fastnn` prints what fastnn runs on, and `python -m fastnn compile` fills its cache."""

import argparse
import functools
import os
import platform
import subprocess
import sys
from concurrent.futures import BrokenExecutor
from importlib import metadata

import numpy as np
from tqdm import tqdm

import fastnn
from fastnn import atomic, cache, devices
from fastnn.compiler.cpu import host, kernel
from fastnn.cpu import catalogue
from fastnn.cpu.runtime import compiling
from fastnn.formulas.losses import LOSSES
from fastnn.nn import rehearsal
from fastnn.plan.backend import DTYPES

_UNITS = {unit.name.lower(): unit for unit in (host.X86_UNITS if host.X86 else [host.UNIT])}
_FOR_GPUS = rehearsal.Request._fields[1:]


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


def _compile_for_gpu(request: rehearsal.Request) -> None:
    paths = rehearsal.wanted(request)
    folder = next(iter(paths)).parent
    missing = [path for path in paths if cache.read(path) is None]
    if missing:
        folder.mkdir(parents=True, exist_ok=True)
        atomic.check_writable(folder / "kernel")
    with tqdm(total=len(missing), desc=request.gpu, unit="kernel", disable=None) as bar:
        rehearsal.compile_all(request, missing, bar.update)
    if not all(path.exists() for path in paths):
        raise OSError(f"cannot write kernels to {folder}")
    print(f"{len(paths)} kernels for {request.gpu} are in {folder}")


def _rows(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 2, got {text!r}")
    return int(text)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m fastnn", description="Prints what fastnn runs on.")
    commands = parser.add_subparsers(dest="command")
    compiler = commands.add_parser("compile", help="compile kernels into the cache")
    compiler.add_argument(
        "--cpu",
        nargs="+",
        type=str.lower,
        choices=_UNITS,
        help="the vector units to compile for (default: this processor's, unless there is --gpu)",
    )
    group = compiler.add_argument_group("for GPUs", "These need no card and no driver.")
    add = functools.partial(group.add_argument, nargs="+", default=[])
    add("--gpu", type=str.lower, metavar="ARCH", help="such as sm_90, or sm_90:114 with 114 SMs")
    add("--precision", choices=DTYPES, help="of the usual models (default: float32)")
    add("--model", metavar="FILE", help="saved models, in place of the usual ones")
    add("--loss", choices=LOSSES, help="to train with (default for --model: it only predicts)")
    add("--optimizer", type=str.lower, choices=rehearsal.OPTIMIZERS, help="default: adam")
    add("--batch-size", type=_rows, metavar="ROWS", help="default for --model: 128")
    options = parser.parse_args()
    if options.command:
        if not options.gpu and any(getattr(options, name) for name in _FOR_GPUS):
            compiler.error("the options for GPUs need --gpu")
        if options.model and options.precision:
            compiler.error("a saved model has its own precision, so leave out --precision")
        if options.model and not options.loss and (options.optimizer or options.batch_size):
            compiler.error("to train a saved model, name its --loss")
    return options


def main() -> None:
    options = _parse()
    if not options.command:
        _describe()
        return
    given = {name: tuple(getattr(options, name)) for name in _FOR_GPUS}
    requests = [rehearsal.Request(gpu, **given) for gpu in options.gpu]
    try:
        for request in requests:  # a mistake shows before the long wait
            rehearsal.wanted(request)
        for name in options.cpu or ([] if requests else [host.UNIT.name.lower()]):
            _compile_for(_UNITS[name])
        for request in requests:
            _compile_for_gpu(request)
    except (OSError, ValueError, fastnn.DeviceError, subprocess.CalledProcessError) as error:
        sys.exit(f"fastnn: {error}")
    except BrokenExecutor:
        sys.exit("fastnn: a compiling process was killed; set NUMBA_NUM_THREADS to start fewer")


if __name__ == "__main__":
    main()
