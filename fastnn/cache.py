"""Where compiled kernels are kept between processes."""

import contextlib
import functools
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import platformdirs

from fastnn import atomic

F = TypeVar("F", bound=Callable[..., Any])


def memoized(function: F) -> F:
    """`functools.cache`, with the function's signature left for type checkers to see."""
    return cast(F, functools.cache(function))


if TYPE_CHECKING:
    lazy = functools.cached_property
else:

    class lazy(functools.cached_property):
        """Without Python 3.11's lock, which a forked child may inherit while it is held."""

        lock = property(lambda _: contextlib.nullcontext(), lambda *_: None)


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
    for part in ("formulas", "plan", "compiler", "export", backend):
        for source in sorted((package / part).rglob("*.py")):
            digest.update(source.read_bytes())
    return root() / f"{backend}-{digest.hexdigest()[:16]}"


def read(path: Path) -> bytes | None:
    """What `write` left at `path`, unless it is missing or damaged."""
    try:
        return zlib.decompress(path.read_bytes())  # zlib has a checksum
    except (OSError, zlib.error):
        return None


def write(path: Path, content: bytes) -> None:
    """Other processes see the whole entry or none. With nowhere to write, each compiles its own."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(path, zlib.compress(content))
