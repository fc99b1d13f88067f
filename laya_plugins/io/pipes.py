"""Reading a pipe whose writer may pause, and wait for the answers to what it has written."""

import io
import os
import select
import stat
from collections.abc import Callable, Collection
from typing import IO, Any

from laya_plugins.io.options import normalize_column_name

FIRST_PAUSE_SECONDS = 0.2
"""A writer that is silent for less is still waited for, so that detection has more to go by."""


class OpenPipe(io.RawIOBase):
    def __init__(self, descriptor: int, before_waiting: Callable[[], None]) -> None:
        self._descriptor, self._before_waiting = descriptor, before_waiting
        self.has_paused = False
        """Whether a pause ended `read_head`."""

    @classmethod
    def of(cls, stream: IO[bytes], before_waiting: Callable[[], None]) -> "OpenPipe | None":
        """Return None unless the stream is a pipe, a socket or a terminal."""
        try:
            is_file = stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        except io.UnsupportedOperation:
            return None
        return None if is_file else cls(stream.fileno(), before_waiting)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._has_data(0):
            self._before_waiting()
        return os.readv(self._descriptor, [buffer])

    def read_head(self, size: int, columns: Collection[str]) -> bytes:
        """Read `size` bytes, or fewer if the writer pauses after a whole record."""
        head = b""
        while len(head) < size:
            self.has_paused = not self._has_data(FIRST_PAUSE_SECONDS) and _has_record(head, columns)
            if self.has_paused or not (more := os.read(self._descriptor, size - len(head))):
                break
            head += more
        return head

    def _has_data(self, seconds: float) -> bool:
        return bool(select.select([self._descriptor], [], [], seconds)[0])


def _has_record(head: bytes, columns: Collection[str]) -> bool:
    """Return whether there is a line of JSON, or else a row after one that names a column."""
    text = head.decode("utf-8-sig", "replace")
    lines = [normalize_column_name(line) for line in text.split("\n")[:-1] if line.strip()]
    names = list(map(normalize_column_name, columns))
    has_header = any(name in line for line in lines[:-1] for name in names)
    return has_header or any(line.startswith("{") for line in lines)
