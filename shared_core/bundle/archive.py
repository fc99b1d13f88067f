"""A bundle's folder as a zip archive."""

import os
import zipfile
from pathlib import Path
from typing import IO

from shared_core.bundle.folder import NOT_COPIED


def files_of(root: Path) -> list[Path]:
    """Return the sorted paths of the files under `root`, except those that `NOT_COPIED` matches."""
    paths = []
    for folder, folders, files in os.walk(root, followlinks=True):
        ignored = NOT_COPIED(folder, [*folders, *files])
        folders[:] = [name for name in folders if name not in ignored]
        paths += [Path(folder, name) for name in files if name not in ignored]
    return sorted(path for path in paths if path.is_file())


def write(root: Path, file: IO[bytes]) -> None:
    """Write the folder `root` to `file` as a zip archive. Equal files give equal bytes."""
    with zipfile.ZipFile(file, "w") as archive:
        for path in files_of(root):
            entry = zipfile.ZipInfo(path.relative_to(root).as_posix())
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED, compresslevel=1)
