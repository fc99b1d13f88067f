"""The file that takes a platform's output."""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO

from laya_plugins.errors import LaunchError

MAX_SHOWN_BYTES = 16 * 1024 * 1024
"""The file is emptied once this much of it has been shown, so that it does not fill the disk."""

_CAUSES = (r"\[BundleError\] (.+)", r"(?m)^(?:\S*\.)?(\w*(?:Error|Exception): .+)", r"(.*\S)")
"""Where to look for the cause of a failure. The last match of the first that matches is taken."""


class PlatformLog:
    """A platform appends to `file`. Its output is read back to show it, or to explain a failure."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.path = file, Path(file.name)
        self._shown_bytes = 0

    def unshown(self) -> bytes:
        """Return the output that has not been shown yet."""
        with self.path.open("rb") as reader:
            reader.seek(self._shown_bytes)
            return reader.read()

    def show(self) -> None:
        """Copy new output to stderr."""
        self._shown_bytes += len(output := self.unshown())
        if self._shown_bytes > MAX_SHOWN_BYTES:
            self._shown_bytes = self.file.truncate(0)
        sys.stderr.buffer.write(output)
        sys.stderr.flush()

    def failure(self, problem: str) -> LaunchError:
        """Keep a copy of the log, and return an error of one line with the cause and that file."""
        with tempfile.NamedTemporaryFile(prefix="laya-", suffix=".log", delete=False) as kept:
            shutil.copyfile(self.path, kept.name)
        text = re.sub(r"\x1b\[[0-9;]*m", "", self.unshown().decode(errors="replace"))
        causes = [found[-1] for pattern in _CAUSES if (found := re.findall(pattern, text))]
        cause = f": {causes[0].strip().rstrip('.')[:400]}" if causes else ""
        return LaunchError(f"{problem}{cause}. Its log is {kept.name}")
