"""The files of one trace writer. A failed write leaves them unchanged, so it can be retried."""

import contextlib
import logging
import os
import shutil
import time
from pathlib import Path

import msgspec

from shared_core.audit import chain

log = logging.getLogger("laya_plugins")

SECONDS_BETWEEN_SYNCS = 1.0


class TraceFiles:
    """Appends hash-chained lines to a file, and starts a new file once it reaches `max_bytes`."""

    def __init__(self, folder: Path, writer: str, key: str | None, max_bytes: int) -> None:
        self._folder, self._writer, self._max_bytes = folder, writer, max_bytes
        self._digest, self._keyed = chain.hasher(key), bool(key)
        self._file: int | None = None
        self._path = folder
        self._sequence = self._size = self._synced_size = 0
        self._last_hash = b""
        self._synced_at = time.monotonic()

    def append(self, documents: list[bytes]) -> None:
        """Write JSON objects as the next lines of the chain."""
        if self._file is not None and self._size >= self._max_bytes:
            self.seal(continues=True)
        self._write(self._open(), documents, self._last_hash)

    def sync(self, is_forced: bool) -> bool:
        """Flush new lines to the disk, and write the open file again if it has been deleted.

        Unless it is forced, it does so at most once every `SECONDS_BETWEEN_SYNCS`, and returns
        whether it did.
        """
        if not is_forced and time.monotonic() - self._synced_at < SECONDS_BETWEEN_SYNCS:
            return False
        self._synced_at = time.monotonic()
        if (file := self._restored_file()) is not None and self._size > self._synced_size:
            os.fsync(file)
            self._synced_size = self._size
        return True

    def move_to(self, folder: Path) -> None:
        """Write to another folder from now on, beginning with a copy of the open file."""
        self._folder = folder
        if self._file is not None:
            self._copy_open_file(self._file)

    def seal(self, continues: bool) -> None:
        """End the open file, if there is one, with a `Seal` line, and close it."""
        if (file := self._restored_file()) is not None:
            self._write(file, [msgspec.json.encode(chain.Seal(continues))], self._last_hash)
            self._file, self._sequence = None, self._sequence + 1
            try:
                os.fsync(file)
            finally:
                os.close(file)

    def _restored_file(self) -> int | None:
        """Return the open file, if any. A deleted one can still be read, and is copied back."""
        if self._file is not None and not os.fstat(self._file).st_nlink:
            self._copy_open_file(self._file)
            log.error("%s was deleted while it was open, and has been written again", self._path)
        return self._file

    def _copy_open_file(self, file: int) -> None:
        copy = self._create(path := self._folder / self._path.name)
        try:
            with os.fdopen(file, "rb", closefd=False) as source, path.open("wb") as target:
                source.seek(0)
                shutil.copyfileobj(source, target)
        except OSError:
            os.close(copy)
            path.unlink()
            raise
        os.close(file)
        self._file, self._path, self._synced_size = copy, path, 0

    def _create(self, path: Path) -> int:
        self._folder.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o640)

    def _open(self) -> int:
        if self._file is None:
            timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
            path = self._folder / f"trace-{timestamp}-{self._writer}-{self._sequence:04}.jsonl"
            position = self._writer, self._sequence, self._last_hash.decode()
            header = msgspec.json.encode(chain.Header(chain.FORMAT, *position, self._keyed))
            file = self._create(path)
            self._size = self._synced_size = 0
            try:
                self._write(file, [header], b"")
            except OSError:
                os.close(file)
                path.unlink()
                raise
            self._file, self._path = file, path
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
