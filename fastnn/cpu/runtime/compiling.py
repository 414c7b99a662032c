"""Compiles kernels side by side. Numba compiles one at a time in a process, so others help.

A helper is `python -m fastnn.cpu.catalogue`, which knows the built-in kernels by name. Whatever the
helpers leave undone, for any reason, is compiled here when it is needed.
"""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from fastnn.compiler import jit
from fastnn.compiler.cpu import kernel, native
from fastnn.compiler.cpu.kernel import Job
from fastnn.cpu.runtime import team, walker

T = TypeVar("T")
Key = tuple[str, np.dtype]

_WORD = np.dtype(np.int64)
BASICS = [(each, _WORD) for each in (walker.walk, native.DESCRIBE, native.BIND, native.CALL)]
_PRODUCT_COST = 6  # in the time of any other kernel, as is the next
_START_COST = 4  # of a helper
_IDLE_SECONDS = 3  # for which a helper waits for more


def _cost(job: Job) -> int:
    return _PRODUCT_COST if ".gemm." in job[0].function.__module__ else 1


class _Helpers:
    """A queue of jobs, and a thread for each process that works on it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: dict[Key, Job] = {}
        self._taken: dict[Key, Future[bytes | None]] = {}
        self._processes: list[Any] = []

    def offer(self, jobs: Iterable[Job]) -> dict[Key, Job]:
        """Queues those that are not yet compiled, and returns them."""
        named = {(each.name, dtype): (each, dtype) for each, dtype in jobs if dtype not in each}
        missing = {key: job for key, job in named.items() if not job[0].cached(job[1])}
        with self._changed:
            self._queue |= {key: job for key, job in missing.items() if key not in self._taken}
            worth = sum(map(_cost, self._queue.values())) // _START_COST
            is_python = sys.executable and not getattr(sys, "frozen", False)
            wanted = min(team.process_threads() - 1, worth) if is_python else 0
            with contextlib.suppress(OSError):  # this process may not be allowed any
                while missing and len(self._processes) < wanted:
                    self._processes.append(process := _started())
                    threading.Thread(target=self._direct, args=[process], daemon=True).start()
            self._changed.notify_all()
        return missing

    def take(self, keys: Collection[Key]) -> Job | None:
        """The dearest of these that is still queued, so that all end at about the same time."""
        with self._changed:
            queued = [key for key in self._queue if key in keys]
            key = max(queued, key=lambda key: _cost(self._queue[key]), default=None)
            return self._queue.pop(key) if key else None

    def result(self, key: Key) -> bytes | None:
        """Waits for a job that a helper has taken. Any other is left to the caller."""
        with self._changed:
            self._queue.pop(key, None)
            future = self._taken.pop(key, None)
        return future.result() if future else None

    def _direct(self, process: Any) -> None:
        future: Future[bytes | None] = Future()
        try:
            with process, contextlib.suppress(EOFError, pickle.UnpicklingError):
                folder, keys = pickle.load(process.stdout)
                while folder == kernel.folder():  # it has the same sources and tools
                    with self._changed:
                        job = self._changed.wait_for(lambda: self.take(keys), _IDLE_SECONDS)
                        if not job:
                            break
                        future = self._taken[key := (job[0].name, job[1])] = Future()
                    send(process.stdin, key)
                    future.set_result(pickle.load(process.stdout))
        except OSError:
            pass
        finally:
            if not future.done():
                future.set_result(None)
            with self._changed:
                self._processes.remove(process)

    def stop(self) -> None:
        for process in list(self._processes):
            process.kill()


def _started() -> Any:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "fastnn.cpu.catalogue"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment | {"OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"},
    )


def send(pipe: Any, message: object) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


_helpers = _Helpers()


def expect(jobs: Iterable[Job]) -> None:
    """Lets helpers start on kernels that will be needed later."""
    _helpers.offer(jobs)


def compile_all(jobs: Iterable[Job], done: Callable[[], object] = int) -> None:
    """Compiles and loads those that the disk cache lacks, and calls `done` after each."""
    with jit.compiling():
        missing = _helpers.offer(jobs)
        while job := _helpers.take(missing):
            job[0].load(job[1], job[0].compile(job[1]))
            for key in [key for key, (each, dtype) in missing.items() if each.path(dtype).exists()]:
                del missing[key]
                done()
        for each, dtype in missing.values():
            _ = each[dtype]
            done()


def side_by_side(build: Callable[[], T], also: Iterable[Job] = ()) -> T:
    """What `build` gives, with the kernels that it lacks, and `also` these, compiled together."""
    with kernel.postponed() as wanted:
        built = build()
    if not wanted:
        return built
    compile_all([*wanted, *BASICS, *also])
    return build()


def _from_helpers(job: Job) -> bytes | None:
    expect(BASICS)  # with an empty cache, one starts now
    return _helpers.result((job[0].name, job[1]))


def _after_fork() -> None:
    global _helpers
    _helpers = _Helpers()


kernel.Kernel.elsewhere = staticmethod(_from_helpers)
atexit.register(lambda: _helpers.stop())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
