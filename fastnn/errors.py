"""The errors that are particular to fastnn. Bad arguments raise `ValueError` or `TypeError`."""

import contextlib
from collections.abc import Iterator


class DivergenceError(ArithmeticError):
    """Training reached NaN or infinity. The model is back at a recent finite state."""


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
