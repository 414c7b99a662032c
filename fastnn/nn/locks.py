"""A model's locks. A forked child gets new ones, and a state that no thread was changing."""

import os
import sys
import threading
import weakref

_living: set["weakref.ref[Locks]"] = set()
_forking = threading.RLock()
_held: list[threading.RLock] = []


class Locks:
    """Take them in the order `training`, `turn`, `changing`.

    Attributes:
        training: held through each call that trains, so that those take turns.
        turn: held by a reader while it waits, so that a busy writer cannot keep it waiting.
        changing: held while the state is not whole, and by a reader that needs it to stay whole.
    """

    def __init__(self) -> None:
        self.renew()
        _living.add(weakref.ref(self, _living.discard))

    def renew(self) -> None:
        self.training, self.turn, self.changing = (threading.RLock() for _ in range(3))


def _all() -> list[Locks]:
    return [locks for reference in list(_living) if (locks := reference())]


def _before_fork() -> None:
    _forking.acquire()
    _held.append(_forking)
    for locks in _all():
        with locks.turn:
            locks.changing.acquire()
            _held.append(locks.changing)


def _in_parent() -> None:
    while _held:
        if (lock := _held.pop()) is _forking:
            lock.release()
            return  # whatever is in the list by now is the next fork's
        lock.release()


def _in_child() -> None:
    _in_parent()
    for locks in _all():
        locks.renew()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
