"""Writes a file so that it is never seen in part."""

import contextlib
import glob
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_SUFFIX = ".lowbit-partial"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends without an error, and is removed otherwise.

    A process that is killed cannot remove it. So it is visible, and the next write to `path` removes it.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"{path}: this exists and is not a regular file.")
    stem = path.name.lstrip(".")[:50]  # a file's name has at most 255 bytes
    partial = path.with_name(f"{stem}.{uuid.uuid4().hex[:12]}{_SUFFIX}")
    try:
        for other in path.parent.glob(f"{glob.escape(stem)}.*{_SUFFIX}"):
            _remove_if_abandoned(other)
        with partial.open("xb") as file:
            _try_lock(file)
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # which cannot rename an open file
                file.close()
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _remove_if_abandoned(partial: Path) -> None:
    """Its writer holds a lock from before the first byte until it ends, however it ends."""
    with contextlib.suppress(OSError), partial.open("rb+") as file:
        if partial.stat().st_size and _try_lock(file):
            partial.unlink()


def _try_lock(file: BinaryIO) -> bool:
    """False if another has the lock, or the system has no such locks."""
    with contextlib.suppress(OSError, ImportError):
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
