"""Where compiled kernels are kept between processes."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import platformdirs

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """`functools.cache`, with the function's signature left for type checkers to see."""
    return cast(F, functools.cache(function))


def root() -> Path:
    """The folder for all compiled kernels. It may not exist, and may not be writable."""
    return Path(os.environ.get("FASTNN_CACHE_DIR") or platformdirs.user_cache_dir("fastnn"))


@functools.cache
def folder(backend: str, *toolchain: object) -> Path:
    """The folder for one back end's kernels, as built from today's sources by `toolchain`.

    A kernel inlines code from many files, so the name covers every source that it can reach.
    """
    package = Path(__file__).parent
    digest = hashlib.sha256(repr(toolchain).encode())
    for part in ("formulas", "plan", backend):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return root() / f"{backend}-{digest.hexdigest()[:16]}"
