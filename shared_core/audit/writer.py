"""The trace writer: a bounded queue, and a background task that writes the queue to files."""

import logging
import secrets
import tempfile
import threading
import weakref
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from shared_core.api.errors import BundleError, Overloaded, Unavailable, closed
from shared_core.api.settings import Settings
from shared_core.audit import chain
from shared_core.audit.files import TraceFiles
from shared_core.stages.batch import Problem
from shared_core.system import forks
from shared_core.system.tasks import PeriodicTask

if TYPE_CHECKING:
    from shared_core.audit.encryption import Encryptor

log = logging.getLogger("laya_plugins")

IDLE_SECONDS = 0.05
RETRY_SECONDS = 0.5
STALL_SECONDS = 1.0
"""A request that waits for room is refused if the writer makes no progress for this long."""
STEP_ROWS = 512


class Encoder(Protocol):
    def encode_lines(self, items: Sequence["QueuedBatch"]) -> list[bytes]:
        """Encode batches as JSON objects, one for each decision."""


class QueuedBatch(msgspec.Struct, gc=False):
    """A copy of a decided batch that waits to be written.

    It is made of few objects, because Python's garbage collector would visit each of them.
    """

    encoder: Encoder
    batch_id: str
    time: float
    rows: int
    memory: bytes
    cells: tuple[Any, ...]
    """The cells of all the rows, joined."""
    problems: dict[int, Problem] | None
    counted_at: float
    shadow_of: Sequence[str]
    """For a candidate's shadow decisions, the id of each record's served decision."""
    request_ids: Sequence[str | None]


class TraceWriter:
    """Writes queued batches to the trace in the background. Get one with `acquire`."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.key = settings, settings.trace_key
        self.folder = Path(str(settings.trace_dir))
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if settings.trace_when_full == "refuse":  # or the first answers would have no trace
                with tempfile.TemporaryFile(dir=self.folder, buffering=0) as probe:
                    probe.write(b"\n")
        except OSError as error:
            raise BundleError(
                f"setting trace_dir: cannot write to {self.folder} ({error.strerror}); "
                "name another folder"
            ) from None
        self.reference_count = 0
        self._sync_hooks: list[weakref.WeakMethod[Callable[[], None]]] = []
        self._task = PeriodicTask("laya-trace", self._poll, on_exit=self.close)
        self._close_lock = forks.work_lock()
        self._reset()
        forks.reset_in_child(self._reset)

    def _reset(self) -> None:
        """Start with an empty queue and new files. A forked child must not write its parent's."""
        settings = self._settings
        self._files = TraceFiles(
            self.folder, secrets.token_hex(6), settings.trace_key, settings.trace_file_bytes
        )
        self.encryptor: Encryptor | None = None
        if key := settings.trace_encryption_key:
            from shared_core.audit import encryption  # slow to load

            self.encryptor = encryption.Encryptor(self.folder, key)
        self._queue: deque[QueuedBatch] = deque()
        self._changes: list[bytes] = []
        self._rows = self._dropped = 0
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._is_closing = self._is_failing = False
        self._is_started = False

    def call_after_syncs(self, method: Callable[[], None]) -> None:
        """Call a bound method about once a second while tracing, while its object lives."""
        self._sync_hooks = [
            *(hook for hook in self._sync_hooks if hook()),
            weakref.WeakMethod(method),
        ]

    def put(self, item: QueuedBatch) -> bool:
        """Add a batch to the queue. If the queue is full, wait or drop, as `trace_when_full` says.

        Returns:
            True if the batch was queued, or False if it was dropped.

        Raises:
            Unavailable: The writer is closing, or writes are failing and the mode is "refuse".
            Overloaded: The queue is full, the writer has stalled, and the mode is "refuse".
        """
        rows, settings = item.rows, self._settings
        refuses = settings.trace_when_full == "refuse"
        with self._lock:
            while True:
                if self._is_closing:
                    raise closed()
                if refuses and self._is_failing:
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

    def put_changes(self, changes: Sequence[chain.ListChange]) -> None:
        """Queue changes to live lists. They are never dropped, and the caller never waits."""
        lines = list(map(msgspec.json.encode, changes))
        with self._lock:
            self._changes += lines
        self._task.start()

    @property
    def has_spare_room(self) -> bool:
        """Whether entries that no caller received may be queued, without displacing any other."""
        is_open = not (self._is_closing or self._is_failing)
        return is_open and self._rows < self._settings.trace_queue_rows // 2

    def close(self) -> None:
        """Write everything that is queued, and seal the file.

        Callers already have these decisions, so if the folder fails they go to a temporary one.
        """
        with self._changed:
            self._is_closing = True
        self._task.stop()
        with self._close_lock:
            try:
                self._finish()
            except Exception as error:
                self._record_failure(error)
                self._finish_in_temporary_folder()

    def _finish(self) -> None:
        while self._queue or self._dropped or self._changes:
            self._write_next()
        self._files.seal(continues=False)

    def _finish_in_temporary_folder(self) -> None:
        try:
            self._files.move_to(folder := Path(tempfile.mkdtemp(prefix="laya-trace-")))
            if self.encryptor:
                self.encryptor.folder = folder
            self._finish()
        except Exception:
            log.error("the trace ends unsealed, and %d decisions are lost", self._rows)
        else:
            log.error("the end of the trace is in %s; move it into %s", folder, self.folder)

    def _drop(self, rows: int) -> None:
        if not self._dropped:
            log.error("the trace's queue is full, so decisions are being left out of it")
        self._dropped += rows

    def _poll(self) -> float:
        try:
            is_busy = self._write_next()
            has_synced = self._files.sync(is_forced=self._is_failing)
        except Exception as error:
            self._record_failure(error)
            return RETRY_SECONDS
        if self._is_failing:
            self._is_failing = False
            log.warning("the trace in %s is being written again", self.folder)
        for hook in self._sync_hooks if has_synced else ():
            if method := hook():
                method()
        return 0.0 if is_busy else IDLE_SECONDS

    def _record_failure(self, error: Exception) -> None:
        if not self._is_failing:
            log.error("the trace in %s cannot be written: %s", self.folder, error)
        with self._changed:
            self._is_failing = True
            self._changed.notify_all()

    def _write_next(self) -> bool:
        """Write about `STEP_ROWS` rows from the queue, and return whether more may be waiting.

        Batches leave the queue only after they are written, so a failed write loses nothing.
        """
        with self._lock:
            waiting, dropped = list(islice(self._queue, STEP_ROWS)), self._dropped
            changes = list(self._changes)
        items = waiting[
            : bisect_left(list(accumulate(item.rows for item in waiting)), STEP_ROWS) + 1
        ]
        rows = sum(item.rows for item in items)
        lines = changes + ([msgspec.json.encode(chain.Dropped(dropped))] if dropped else [])
        for encoder, group in groupby(items, attrgetter("encoder")):
            lines += _encode_or_drop(encoder, list(group))
        if lines:
            self._files.append(lines)
        with self._changed:
            for _ in items:
                self._queue.popleft()
            del self._changes[: len(changes)]
            self._rows, self._dropped = self._rows - rows, self._dropped - dropped
            self._changed.notify_all()
        return rows >= STEP_ROWS


def _encode_or_drop(encoder: Encoder, items: list[QueuedBatch]) -> list[bytes]:
    """Encode batches. One that fails is recorded as dropped, so that it does not block the rest."""
    try:
        return encoder.encode_lines(items)
    except OSError:  # the salts cannot be written, which is retried like any failed write
        raise
    except Exception:
        if len(items) > 1:
            return [line for item in items for line in _encode_or_drop(encoder, [item])]
        log.exception("batch %s is left out of the trace", items[0].batch_id)
        return [msgspec.json.encode(chain.Dropped(items[0].rows))]


_writers: dict[object, TraceWriter] = {}
_writers_lock = forks.work_lock()


def acquire(settings: Settings) -> TraceWriter:
    """Return the writer for these settings. Runtimes with equal trace settings share one writer."""
    key = tuple(
        getattr(settings, name) for name in settings.__struct_fields__ if name.startswith("trace_")
    )
    with _writers_lock:
        writer = _writers[key] = _writers.get(key) or TraceWriter(settings)
        writer.reference_count += 1
        return writer


def release(writer: TraceWriter) -> None:
    """Give back a writer from `acquire`. The last user to release it closes it."""
    with _writers_lock:
        writer.reference_count -= 1
        if writer.reference_count:
            return
        del _writers[next(key for key, registered in _writers.items() if registered is writer)]
    writer.close()
