"""Lets Ctrl-C wait for the end of a short piece of work."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Interrupts:
    """Within `installed`, a first Ctrl-C in `with interrupts:` takes effect as the block ends."""

    def __init__(self) -> None:
        self._handler: Callable[..., object] | None = None
        self._holding = False
        self._waiting: tuple[Any, ...] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            yield
            return
        self._handler = handler
        try:
            signal.signal(signal.SIGINT, self._receive)
            yield
        finally:
            if signal.getsignal(signal.SIGINT) == self._receive:  # or a callback has set its own
                signal.signal(signal.SIGINT, handler)

    def _receive(self, *arguments: Any) -> None:
        if self._holding and not self._waiting:
            self._waiting = arguments
        elif self._handler:
            self._waiting = None
            self._handler(*arguments)

    def __enter__(self) -> None:
        self._holding = True

    def __exit__(self, *_: object) -> None:
        self._holding = False
        if self._waiting:
            self._receive(*self._waiting)
