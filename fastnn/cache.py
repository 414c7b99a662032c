"""Where compiled kernels are kept between processes."""

import contextlib
import functools
import hashlib
import itertools
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import platformdirs

from fastnn import atomic

F = TypeVar("F", bound=Callable[..., Any])

MOST_BYTES = 256 << 20
_LEAST_BYTES = 32 << 10  # that an entry counts as, which bounds their number too
_TRIM_EVERY = 256  # of a process's writes, starting with its first
_writes = itertools.count()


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


def on_a_terminal() -> bool:
    """Or in a notebook."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@functools.cache
def announce() -> None:
    """Explains the wait, once."""
    if on_a_terminal():
        print(f"fastnn is compiling kernels, which it keeps in {root()}", file=sys.stderr)


def read(path: Path) -> bytes | None:
    """What `write` left at `path`, unless it is missing or damaged."""
    try:
        content = zlib.decompress(path.read_bytes())  # zlib has a checksum
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(path)
    return content


def write(path: Path, content: bytes) -> None:
    """Other processes see the whole entry or none. With nowhere to write, each compiles its own."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(path, zlib.compress(content))
        if next(_writes) % _TRIM_EVERY == 0:
            trim()


def trim() -> None:
    """Removes the entries that were used longest ago, until the rest fit in `MOST_BYTES`."""
    folders = [
        each for each in root().iterdir() if re.fullmatch(r"c(pu|uda)-[0-9a-f]{16}", each.name)
    ]
    entries = [(path.stat(), path) for each in folders for path in each.iterdir()]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (total := total + max(status.st_size, _LEAST_BYTES)) > MOST_BYTES:
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # unless it was the last
                path.parent.rmdir()
