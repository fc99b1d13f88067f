"""Following a folder, and telling when it has changed and then been still for a moment."""

import os
from pathlib import Path

POLL_SECONDS = 0.25
STILL_POLLS = 4

Listing = frozenset[tuple[str, int, int, int]]


def listing(folder: Path) -> Listing:
    """Each file's name, inode, size and time. Hidden ones are editors' drafts, and do not count."""
    found = set()
    for root, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        for path in (Path(root, name) for name in files if not name.startswith(".")):
            try:
                status = path.stat()
            except OSError:  # it has just gone, or is a link to nothing
                continue
            found.add((str(path), status.st_ino, status.st_size, status.st_mtime_ns))
    return frozenset(found)


class FolderWatch:
    """Make it before the folder is first read, so that no change falls between the two."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._known = self._last = listing(folder)
        self._still = 0

    def has_news(self) -> bool:
        """One poll. It is true once for each change."""
        now = listing(self.folder)
        self._last, self._still = now, self._still + 1 if now == self._last else 0
        if now == self._known or self._still < STILL_POLLS:
            return False
        self._known = now
        return True

    def is_unchanged(self) -> bool:
        """Since its news. If not, what has been read since may be of two versions."""
        if listing(self.folder) != self._known:
            self.forget()  # so that it is reported even if it changes back
            return False
        return True

    def forget(self) -> None:
        """Report the folder as changed once it is still, whatever it holds."""
        self._known = frozenset({("", 0, 0, 0)})
