"""A process's trace: a bounded queue, and the thread that empties it into files."""

import logging
import secrets
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import msgspec

from shared_core.api.errors import BundleError, Overloaded, Unavailable
from shared_core.api.settings import Settings
from shared_core.audit import chain
from shared_core.audit.files import TraceFiles
from shared_core.stages.batch import Batch
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

log = logging.getLogger("laya_plugins")

IDLE_SECONDS = 0.05
RETRY_SECONDS = 0.5
STALL_SECONDS = 1.0
"""A request waits for room while the writer moves at least this often. Otherwise it is refused."""
STEP_ROWS = 512


class QueuedBatch(NamedTuple):
    encode: Callable[[Sequence["QueuedBatch"]], list[bytes]]
    batch: Batch
    batch_id: str
    time: float


class TraceWriter:
    def __init__(self, settings: Settings) -> None:
        self._settings, self.key = settings, settings.trace_key
        self.folder = Path(str(settings.trace_dir))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BundleError(
                f"setting trace_dir: cannot make {self.folder} ({error.strerror}); name another"
            ) from None
        self.users = 0
        self._task = PeriodicTask("laya-trace", self._poll, on_exit=self.close)
        self._closing = forks.work_lock()
        self._reset()
        forks.reset_in_child(self._reset)

    def _reset(self) -> None:
        """At first, and in a forked child, which must leave its parent's file alone."""
        own = self._settings
        self._files = TraceFiles(
            self.folder, secrets.token_hex(6), own.trace_key, own.trace_file_bytes
        )
        self._queue: deque[QueuedBatch] = deque()
        self._rows = self._dropped = 0
        self._changed = threading.Condition()
        self._is_closing = self._is_failing = False
        self._is_started = False

    def put(self, item: QueuedBatch) -> bool:
        """Whether it was taken. Raises instead, unless the settings say to drop."""
        rows, settings = len(item.batch), self._settings
        refuses = settings.trace_when_full == "refuse"
        with self._changed:
            while True:
                if self._is_closing or (refuses and self._is_failing):
                    raise Unavailable("the trace cannot be written; the server's log has the cause")
                if not self._queue or self._rows + rows <= settings.trace_queue_rows:
                    break
                if not refuses:
                    self._drop(rows)
                    return False
                if not self._changed.wait(STALL_SECONDS):
                    raise Overloaded("the trace's queue is full (trace_queue_rows); try again")
            self._queue.append(item)
            self._rows += rows
        if not self._is_started:
            self._is_started = True
            self._task.start()
        return True

    def close(self) -> None:
        """Write all that waits, and seal the file."""
        with self._changed:
            self._is_closing = True
        self._task.stop()
        with self._closing:
            try:
                while self._queue or self._dropped:
                    self._step()
            except Exception as error:
                self._note_failure(error)
                log.error("the trace ends unsealed, and %d decisions are lost", self._rows)
                return
            try:
                self._files.seal(continues=False)
            except OSError as error:
                log.error("the trace in %s cannot be sealed: %s", self.folder, error)

    def _drop(self, rows: int) -> None:
        if not self._dropped:
            log.error("the trace's queue is full, so decisions are being left out of it")
        self._dropped += rows

    def _poll(self) -> float:
        try:
            is_busy = self._step()
            self._files.sync()
        except Exception as error:
            self._note_failure(error)
            return RETRY_SECONDS
        return 0.0 if is_busy else IDLE_SECONDS

    def _note_failure(self, error: Exception) -> None:
        if not self._is_failing:
            log.error("the trace in %s cannot be written: %s", self.folder, error)
        with self._changed:
            self._is_failing = True
            self._changed.notify_all()

    def _step(self) -> bool:
        """Write the front of the queue, and only then let it go. Returns whether more waits."""
        items, rows, dropped = list[QueuedBatch](), 0, self._dropped
        while len(items) < len(self._queue) and rows < STEP_ROWS:
            items.append(self._queue[len(items)])
            rows += len(items[-1].batch)
        lines = [msgspec.json.encode(chain.Dropped(dropped))] if dropped else []
        for encode, group in groupby(items, lambda item: item.encode):
            lines += _encoded(encode, list(group))
        if lines:
            self._files.append(lines)
        with self._changed:
            for _ in items:
                self._queue.popleft()
            self._rows, self._dropped = self._rows - rows, self._dropped - dropped
            if self._is_failing:
                self._is_failing = False
                log.warning("the trace in %s is being written again", self.folder)
            self._changed.notify_all()
        return rows >= STEP_ROWS


def _encoded(
    encode: Callable[[Sequence[QueuedBatch]], list[bytes]], items: list[QueuedBatch]
) -> list[bytes]:
    """A batch that cannot be written as lines is noted as dropped, so that it holds up no other."""
    try:
        return encode(items)
    except Exception:
        if len(items) > 1:
            return [line for item in items for line in _encoded(encode, [item])]
        log.exception("batch %s is left out of the trace", items[0].batch_id)
        return [msgspec.json.encode(chain.Dropped(len(items[0].batch)))]


_writers: dict[object, TraceWriter] = {}
_sharing = forks.work_lock()


def acquire(settings: Settings) -> TraceWriter:
    """Runtimes whose trace settings are the same share one file."""
    key = tuple(getattr(settings, n) for n in settings.__struct_fields__ if n.startswith("trace_"))
    with _sharing:
        writer = _writers[key] = _writers.get(key) or TraceWriter(settings)
        writer.users += 1
        return writer


def release(writer: TraceWriter) -> None:
    with _sharing:
        writer.users -= 1
        if writer.users:
            return
        del _writers[next(key for key, own in _writers.items() if own is writer)]
    writer.close()
