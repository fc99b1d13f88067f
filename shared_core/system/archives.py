"""Snapshot files: NumPy archives that have a format version, and contain no pickles."""

import logging
import os
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from shared_core.system import drafts

log = logging.getLogger("laya_plugins")

UNREADABLE = (
    *(OSError, ValueError, KeyError, TypeError, EOFError, MemoryError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error),
)
"""What reading a damaged archive can raise."""


def write(path: Path, **arrays: Any) -> None:
    """Replace `path` with an archive, once all of it is on the disk. Raises `OSError`."""
    with drafts.draft_folder(path.parent) as scratch:
        with (draft := scratch / "archive").open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: Path, format_version: int) -> Any:
    """Open an archive, for use in a `with` block. Raises one of `UNREADABLE`."""
    if not zipfile.is_zipfile(path):
        raise ValueError("the file is truncated or is not a snapshot")
    archive = np.load(path, allow_pickle=False)
    if (found := archive["format"].item()) != format_version:
        archive.close()
        raise ValueError(f"its format is {found}, and this release reads {format_version}")
    return archive


def set_aside(path: Path) -> None:
    """Rename an archive that cannot be used, so that the next save does not replace it."""
    try:
        path.replace(path.with_name(f"{path.name}.set-aside"))
    except OSError as error:
        log.warning("%s could not be moved: %s", path, error.strerror)
