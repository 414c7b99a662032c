"""The errors that are particular to fastnn. Bad arguments raise `ValueError` or `TypeError`."""

import contextlib
from collections.abc import Iterator
from typing import Any


class DivergenceError(ArithmeticError):
    """Training reached NaN or infinity. The message says which finite state the model is in.

    From `fit`, it has the `History` so far as `history`.
    """

    history: Any = None


class DeviceError(RuntimeError):
    """A GPU is missing, unusable or out of memory. The message says what to do."""


@contextlib.contextmanager
def needing_extra(extra: str, packages: str) -> Iterator[None]:
    """Around imports: if one is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'this needs {packages}: pip install "fastnn-numba[{extra}]"'
        raise ModuleNotFoundError(f"{error}; {advice}", name=error.name) from None
