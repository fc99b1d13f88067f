"""Temporary folders for files that are then renamed into place."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".draft-"


@contextlib.contextmanager
def draft_folder(parent: Path) -> Iterator[Path]:
    """Yield a new folder inside `parent`, and delete it afterwards."""
    remove_abandoned(parent)
    with _locked(parent, fcntl.LOCK_SH), tempfile.TemporaryDirectory("", _PREFIX, parent) as folder:
        yield Path(folder)


def remove_abandoned(parent: Path) -> None:
    """Delete the drafts of processes that were killed, unless a live process is writing one."""
    with contextlib.suppress(OSError), _locked(parent, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_locked:
        for folder in parent.glob(f"{_PREFIX}*") if is_locked else ():
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, operation: int) -> Iterator[bool]:
    """Try to lock a folder, and yield whether that worked. Some file systems have no such locks."""
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        is_locked = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, operation)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child has a copy
            is_locked = True
        yield is_locked
