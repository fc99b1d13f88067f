"""The files of one trace writer. A failed write leaves them unchanged, so it can be retried."""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from shared_core.audit import chain

SECONDS_BETWEEN_SYNCS = 1.0


class TraceFiles:
    """Appends hash-chained lines to a file, and starts a new file once it reaches `max_bytes`."""

    def __init__(self, folder: Path, writer: str, key: str | None, max_bytes: int) -> None:
        self._folder, self._writer, self._max_bytes = folder, writer, max_bytes
        self._digest, self._keyed = chain.hasher(key), bool(key)
        self._file: int | None = None
        self._sequence = self._size = self._synced_size = 0
        self._last_hash = b""
        self._synced_at = time.monotonic()

    def append(self, documents: list[bytes]) -> None:
        """Write JSON objects as the next lines of the chain."""
        if self._file is not None and self._size >= self._max_bytes:
            self.seal(continues=True)
        self._write(self._open(), documents, self._last_hash)

    def sync(self) -> None:
        """Flush new lines to the disk, at most once every `SECONDS_BETWEEN_SYNCS`."""
        is_due = time.monotonic() - self._synced_at >= SECONDS_BETWEEN_SYNCS
        if is_due and self._file is not None and self._size > self._synced_size:
            self._synced_at, self._synced_size = time.monotonic(), self._size
            os.fsync(self._file)

    def seal(self, continues: bool) -> None:
        """End the open file, if there is one, with a `Seal` line, and close it."""
        if (file := self._file) is not None:
            self._write(file, [msgspec.json.encode(chain.Seal(continues))], self._last_hash)
            self._file, self._sequence = None, self._sequence + 1
            try:
                os.fsync(file)
            finally:
                os.close(file)

    def _open(self) -> int:
        if self._file is None:
            timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            path = self._folder / f"trace-{timestamp}-{self._writer}-{self._sequence:04}.jsonl"
            position = self._writer, self._sequence, self._last_hash.decode()
            header = msgspec.json.encode(chain.Header(chain.FORMAT, *position, self._keyed))
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o640)
            self._size = self._synced_size = 0
            try:
                self._write(file, [header], b"")
            except OSError:
                os.close(file)
                path.unlink()
                raise
            self._file = file
        return self._file

    def _write(self, file: int, documents: list[bytes], last_hash: bytes) -> None:
        lines, written = chain.chain_lines(documents, last_hash, self._digest), 0
        try:
            while written < len(lines):
                written += os.pwrite(file, memoryview(lines)[written:], self._size + written)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(file, self._size)
            raise
        self._size += written
        self._last_hash = chain.split(lines[-chain.TAIL_BYTES :])[1]
