"""Compiles kernels side by side. Numba compiles one at a time in a process, so others help.

A helper is `python -m fastnn.cpu.catalogue`, which knows the built-in kernels by name. Whatever the
helpers leave undone, for any reason, is compiled here when it is needed.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from fastnn.compiler import jit
from fastnn.compiler.cpu import kernel, native
from fastnn.compiler.cpu.kernel import Job
from fastnn.cpu.runtime import team, walker

T = TypeVar("T")

_WORD = np.dtype(np.int64)
BASICS: list[Job] = [
    (each, _WORD) for each in (walker.walk, native.CALL, native.DESCRIBE, native.BIND)
]
_PRODUCT_COST = 6  # in the time of any other kernel, as is the next
_START_COST = 5  # of a helper


def side_by_side(build: Callable[[], T], also: Iterable[Job] = ()) -> T:
    """What `build` gives, with the kernels that it lacks, and `also` these, compiled together."""
    with kernel.postponed() as wanted:
        built = build()
    if not wanted:
        return built
    compile_all([*wanted, *BASICS, *also])
    return build()


def _cost(job: Job) -> int:
    return _PRODUCT_COST if ".gemm." in job[0].function.__module__ else 1


def compile_all(jobs: Iterable[Job], loads: bool = True, done: Callable[[], Any] = int) -> None:
    """Brings those that it lacks into the disk cache, and if it `loads`, into this process."""
    with jit.compiling():
        named = {(each.name, dtype): (each, dtype) for each, dtype in jobs if dtype not in each}
        queue = sorted((job for job in named.values() if not job[0].cached(job[1])), key=_cost)
        count = min(team.get_num_threads(), sum(map(_cost, queue)) // _START_COST) - 1
        found: list[tuple[Job, bytes]] = []
        with _helpers(0 if getattr(sys, "frozen", False) else count, queue, found, done):
            for job in _taken(queue, lambda job: True):
                found.append((job, job[0].compile(job[1])))
                done()
        for (each, dtype), code in found if loads else ():
            each.load(dtype, code)


_taking = threading.Lock()


def _taken(queue: list[Job], suits: Callable[[Job], bool]) -> Iterator[Job]:
    """The dearest first, so that all end at about the same time."""
    while True:
        with _taking:
            place = next((i for i in reversed(range(len(queue))) if suits(queue[i])), None)
            if place is None:
                return
            job = queue.pop(place)
        yield job


@contextlib.contextmanager
def _helpers(count: int, queue: list[Job], found: list[Any], done: Any) -> Iterator[None]:
    """Processes that work on the queue. At the end, it waits for those that have taken a job."""
    working: list[threading.Thread] = []

    def direct(helper: Any) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            folder, names = pickle.load(helper.stdout)
            working.append(threading.current_thread())
            same = folder == kernel.folder()  # it has the same sources and tools
            for job in _taken(queue, lambda job: same and job[0].name in names):
                send(helper.stdin, (job[0].name, job[1]))
                found.append((job, pickle.load(helper.stdout)))
                done()

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # this process may not be allowed any
            for _ in range(count):
                helper = stack.enter_context(_started())
                stack.callback(helper.kill)
                threading.Thread(target=direct, args=[helper], daemon=True).start()
        yield
        for thread in working:
            thread.join()


def _started() -> Any:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "fastnn.cpu.catalogue"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment | {"OPENBLAS_NUM_THREADS": "1"},
    )


def send(pipe: Any, message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()
