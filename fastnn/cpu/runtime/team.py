"""The threads that help a caller through a job.

They are Python threads inside compiled code, without the GIL. Numba's `prange` cannot serve: it
does not promise that iterations run at once, and its pools break under fork or concurrent calls.
"""

import atexit
import contextlib
import contextvars
import ctypes
import functools
import os
import struct
import sys
import threading
from collections.abc import Iterator
from typing import Any

import joblib
import numpy as np

from fastnn import arguments
from fastnn.compiler.cpu import native
from fastnn.compiler.cpu.kernel import encoder
from fastnn.compiler.cpu.pointers import address, aligned_zeros
from fastnn.cpu.runtime import walker
from fastnn.cpu.runtime.walker import SCRATCH_BYTES, Job, Seat

_WORD = np.dtype(np.int64)
JOB = struct.Struct(f"{len(Job._fields)}q")
_threads: int | None = None
_shared = contextvars.ContextVar("threads of a process that shares its cores", default=0)
_own = contextvars.ContextVar("threads of a caller that has its own", default=0)


def get_num_threads() -> int:
    """The most threads that a CPU kernel uses. Small steps use fewer."""
    return _own.get() or process_threads()


def process_threads() -> int:
    """Those of the whole process, also where the caller has a share of its own."""
    return _threads or _shared.get() or _default_threads()


def set_num_threads(n: int) -> None:
    """Sets the most threads that a CPU kernel uses. Other libraries' threads are left alone."""
    global _threads
    if arguments.integer("n", n) > walker.MAX_THREADS:
        raise ValueError(f"n must be at most {walker.MAX_THREADS}, got {n}")
    _threads = int(n)


@contextlib.contextmanager
def share_of_cores(share: float) -> Iterator[None]:
    """For a while, the default is only this share of the cores that the process may use."""
    token = _shared.set(max(1, min(int(joblib.cpu_count() * share + 1e-6), _default_threads())))
    try:
        yield
    finally:
        _shared.reset(token)


@functools.cache
def _default_threads() -> int:
    """The cores that affinity and cgroup quotas allow, within `NUMBA_NUM_THREADS`."""
    limit = int(os.environ.get("NUMBA_NUM_THREADS") or walker.MAX_THREADS)
    return max(1, min(joblib.cpu_count(), limit, walker.MAX_THREADS))


@functools.cache
def _walk() -> Any:
    """The walker as a function of a job and a seat."""
    return native.without_gil(walker.walk[_WORD])


@functools.cache
def _yield_function() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _seat(board: np.ndarray | None, number: int, scratch: np.ndarray) -> bytes:
    return encoder(Seat)(Seat(address(board), number, address(scratch), _yield_function()))


def _scratch() -> np.ndarray:
    return aligned_zeros(SCRATCH_BYTES, np.dtype(np.uint8))


class _Caller(threading.local):
    """What a thread needs to run a job alone."""

    def __init__(self) -> None:
        self.scratch = _scratch()
        self.seat = _seat(None, 0, self.scratch)
        self.team: _Team | None = None


class _Team:
    def __init__(self) -> None:
        size = walker.OFFERS + walker.MAX_THREADS * walker.SPACING
        self.board = aligned_zeros(size, _WORD)
        self.board[walker.OFFERS :] = walker.TAKEN
        self.job = ctypes.create_string_buffer(JOB.size)
        self.scratch = _scratch()
        self.seat = _seat(self.board, 0, self.scratch)
        self.busy = threading.Lock()
        self.closed = False
        self.helpers: list[threading.Thread] = []
        self.alarms: list[threading.Lock] = []  # a helper sleeps until its alarm is released

    def run(self, job: bytes, parts: int) -> None:
        while len(self.helpers) < parts - 1 and not self.closed:
            self._hire()
        self.job.raw = job
        self._wake(parts - 1)
        _walk()(self.job, self.seat)

    def close(self) -> None:
        """Ends the helpers, so that none is inside compiled code while Python unloads it."""
        self.closed = True
        self._wake(len(self.alarms))
        for helper in self.helpers:
            helper.join(1)

    def _wake(self, count: int) -> None:
        for alarm in self.alarms[:count]:
            if alarm.locked():
                alarm.release()

    def _hire(self) -> None:
        alarm, number = threading.Lock(), len(self.helpers) + 1
        name = f"fastnn-{number}"
        helper = threading.Thread(None, self._help, name, (number, alarm, _walk()), daemon=True)
        helper.start()
        self.alarms.append(alarm)
        self.helpers.append(helper)

    def _help(self, number: int, alarm: threading.Lock, walk: Any) -> None:
        scratch = _scratch()
        seat = _seat(self.board, number, scratch)
        while alarm.acquire() and not self.closed:
            walk(self.job, seat)


_caller, _team = _Caller(), _Team()


def run(job: bytes, parts: int) -> None:
    """Runs a packed `Job`. While another caller has the team, this one does all the parts."""
    if parts == 1 or (team := _caller.team or _team).busy.locked():
        _walk()(job, _caller.seat)
    else:
        with team.busy:
            team.run(job, parts)


@contextlib.contextmanager
def at_most(threads: int) -> Iterator[None]:
    """For a while, the caller uses up to this many threads, whatever is set for the process."""
    token = _own.set(min(threads, walker.MAX_THREADS))
    try:
        yield
    finally:
        _own.reset(token)


@contextlib.contextmanager
def own_threads(threads: int) -> Iterator[None]:
    """`at_most`, with helpers that serve no other caller."""
    team = _caller.team = _Team() if threads > 1 else None
    try:
        with at_most(threads):
            yield
    finally:
        _caller.team = None
        if team:
            team.close()


def _after_fork() -> None:
    global _team
    _team, _caller.team = _Team(), None  # threads do not survive a fork
    _default_threads.cache_clear()


atexit.register(lambda: _team.close())
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
