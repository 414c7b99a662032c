"""Kernels compile even under `NUMBA_DISABLE_JIT=1`, which users set to debug their own code."""

import contextlib
from collections.abc import Iterator

from numba import config
from numba.core.compiler_lock import global_compiler_lock


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Holds Numba's compiler, with that switch off: kernels have no meaning as Python."""
    with global_compiler_lock:
        disabled, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            yield
        finally:
            config.DISABLE_JIT = disabled
