"""Polls a folder, and reports a change once the folder has stopped changing."""

import os
from pathlib import Path

POLL_SECONDS = 0.25
STABLE_POLLS = 4

Listing = frozenset[tuple[str, int, int, int]]


def listing(folder: Path) -> Listing:
    """Return the path, inode, size and modification time of each file in a folder.

    Hidden files are left out, because editors keep their drafts in them.
    """
    entries = set()
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in (Path(root, name) for name in files if not name.startswith(".")):
            try:
                status = path.stat()
            except OSError:  # it has just been deleted, or is a broken link
                continue
            entries.add((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(entries)


class FolderWatch:
    """Detects changes to a folder. Create it before reading the folder, so that none is missed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._reported = self._previous = listing(folder)
        self._stable_polls = 0

    def poll_for_change(self) -> bool:
        """Poll once. Return True once for each change, when the folder has become stable."""
        current = listing(self.folder)
        self._previous, self._stable_polls = (
            current,
            self._stable_polls + 1 if current == self._previous else 0,
        )
        if current == self._reported or self._stable_polls < STABLE_POLLS:
            return False
        self._reported = current
        return True

    def is_unchanged(self) -> bool:
        """Return whether the folder is still as it was when its last change was reported.

        If it is not, the files that were read since then may be a mix of two versions.
        """
        if listing(self.folder) != self._reported:
            self.invalidate()  # so that it is reported even if it changes back
            return False
        return True

    def invalidate(self) -> None:
        """Make the folder count as changed once it is stable, whatever it holds."""
        self._reported = frozenset({("", 0, 0, 0)})
