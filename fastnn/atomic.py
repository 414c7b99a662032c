"""Replaces a file in one step, so that a crash leaves the old content or the new, whole."""

import os
import shutil
import tempfile
from pathlib import Path

PathLike = str | os.PathLike[str]


def destination(path: PathLike) -> Path:
    """The file that writing to `path` would replace, once it is known that there can be one."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        error = IsADirectoryError if target.is_dir() else OSError
        raise error(f"cannot write {path}: it exists, and is not a regular file")
    return target


def write(path: PathLike, content: bytes) -> None:
    target = destination(path)
    # In a folder of its own the draft gets a new file's usual permissions, and not mkstemp's.
    with tempfile.TemporaryDirectory(prefix=".fastnn-", dir=target.parent) as folder:
        draft = Path(folder) / target.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
