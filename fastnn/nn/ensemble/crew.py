"""Runs several trainings at once, each in a thread of its own, on a number of cores.

A training holds a core while it runs, and hands it on between two compiled calls. So all advance
together, and five trainings keep two cores busy until the end.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from fastnn.cpu.runtime import team

_TURN_SECONDS = 0.05  # long enough to pay for filling a core's cache again
_SHOW_SECONDS = 0.1


class Stopped(BaseException):
    """Ends a training, since another has failed or the user has pressed Ctrl-C."""


class Crew:
    """Up to `width` tasks run at a time, on `threads` threads each, and `open` have begun."""

    def __init__(self, width: int, threads: int, open: int) -> None:
        self._free, self._threads, self._open = width, threads, open
        self._lock = threading.Lock()
        self._queue: collections.deque[threading.Lock] = collections.deque()
        self._own = threading.local()
        self._errors: list[BaseException] = []

    def run(self, tasks: Sequence[Callable[[], object]], show: Callable[[], object]) -> None:
        """Calls `show` now and then. The first error stops all tasks, and is raised after them."""
        left, ended = collections.deque(tasks), []
        try:
            for number in range(min(self._open, len(tasks))):
                name, end = f"fastnn-member-{number}", threading.Event()
                threading.Thread(None, self._work, name, (left, end), daemon=True).start()
                ended.append(end)
            for end in ended:
                while not end.wait(_SHOW_SECONDS):
                    show()
        except BaseException as error:
            self._errors.insert(0, error)
            for end in ended:
                end.wait()
        if self._errors:
            raise self._errors[0]

    def pause(self) -> None:
        """A task calls this wherever it can wait or stop."""
        if self._queue and time.perf_counter() > self._own.deadline:
            self._give()
            self._take()
        if self._errors:
            raise Stopped

    def _work(self, left: collections.deque[Callable[[], object]], end: threading.Event) -> None:
        try:
            with team.own_threads(self._threads), self._core():
                while left and not self._errors:
                    with self._lock:
                        task = left.popleft() if left else None
                    if task:
                        task()
        except Stopped:
            pass
        except BaseException as error:
            self._errors.append(error)
        finally:
            end.set()

    @contextlib.contextmanager
    def _core(self) -> Iterator[None]:
        self._take()
        try:
            yield
        finally:
            self._give()

    def _take(self) -> None:
        alarm = threading.Lock()
        with self._lock:
            if self._free:
                self._free -= 1
            else:
                alarm.acquire()
                self._queue.append(alarm)
        alarm.acquire()
        self._own.deadline = time.perf_counter() + _TURN_SECONDS

    def _give(self) -> None:
        with self._lock:
            if self._queue:
                self._queue.popleft().release()
            else:
                self._free += 1
