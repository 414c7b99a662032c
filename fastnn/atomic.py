"""Replaces a file in one step, so that a crash leaves the old content or the new, whole."""

import contextlib
import os
import secrets
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]
_DRAFT = ".fastnn-{}.draft"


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
    """Through a draft beside the file, which so gets that folder's usual permissions."""
    target = destination(path)
    _remove_abandoned(target.parent)
    while not _replace(target, content):
        pass


def check_writable(path: PathLike) -> None:
    with _new_draft(destination(path)) as file:
        pass
    Path(file.name).unlink(missing_ok=True)


def _new_draft(target: Path) -> BinaryIO:
    try:
        return target.with_name(_DRAFT.format(secrets.token_hex(8))).open("xb")
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(target)) from None


def _replace(target: Path, content: bytes) -> bool:
    """It fails only if another writer took the draft for abandoned, just as it was not in use."""
    file = _new_draft(target)
    try:
        with file:
            with contextlib.suppress(OSError):  # some file systems have no locks
                _claim(file)
            if target.exists():
                shutil.copymode(target, file.name)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, target)
    except FileNotFoundError:
        return False
    finally:
        Path(file.name).unlink(missing_ok=True)
    return True


def _claim(file: BinaryIO) -> None:
    """Raises if another process is using the file. Windows itself refuses to remove such a one."""
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_abandoned(folder: Path) -> None:
    """Removes the drafts of writers that were killed."""
    for draft in folder.glob(_DRAFT.format("*")):
        with contextlib.suppress(OSError):
            with draft.open("r+b") as file:
                _claim(file)
            draft.unlink()
