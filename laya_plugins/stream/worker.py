"""`StreamWorker`: decides a topic's records in batches, until it is told to stop."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Sequence

import msgspec
from confluent_kafka import TIMESTAMP_NOT_AVAILABLE, Message

from laya_plugins.errors import UsageError
from laya_plugins.io.outputs import record_member, warn_of_absent_columns
from laya_plugins.stream.kafka import Topics
from shared_core.api.decision import Decisions
from shared_core.api.errors import LayaError, Overloaded, Unavailable, at_place, suggest
from shared_core.toolkit.pipelines import Runtime
from shared_core.toolkit.records import Field, documents

log = logging.getLogger("laya_plugins")

COMMIT_SECONDS = 1.0
BATCH_SECONDS = 1.0
"""Batches are halved while they take longer, so that a slow model stays in its group."""
FIRST_BATCH_ROWS = 64
RETRY_SECONDS = 1.0
MAX_TRIES = 60


class StreamWorker:
    """One consumer's loop.

    Args:
        runtime: Decides the records.
        topics: Where they come from, and where the results go.
        keep: The fields of a record that are copied into its decision.
        time_feature: The feature that is set to each message's timestamp, if any is.
    """

    def __init__(
        self, runtime: Runtime, topics: Topics, keep: Sequence[str], time_feature: str | None
    ) -> None:
        self._runtime, self._topics = runtime, topics
        self._keep, self._time_feature = {name: name for name in keep}, time_feature
        self._batch_rows = min(FIRST_BATCH_ROWS, runtime._settings.max_records)
        self._has_seen_record = False
        self.decided = self.dead_letters = 0

    def run(self, stop: threading.Event, report_lag: Callable[[int], object]) -> None:
        """Decide batches until `stop` is set, and then deliver and commit what has been decided."""
        commit_at = time.monotonic() + COMMIT_SECONDS
        while not stop.is_set():
            if messages := self._topics.read(self._batch_rows):
                self._process(messages, stop)
            if time.monotonic() >= commit_at:
                self._topics.commit()
                report_lag(self._topics.lag())
                commit_at = time.monotonic() + COMMIT_SECONDS
        self._topics.commit()

    def _process(self, messages: list[Message], stop: threading.Event) -> None:
        started, records = (
            time.monotonic(),
            [value or b"" for value in map(Message.value, messages)],
        )
        if name := self._time_feature:
            per_second = time_field(self._runtime, name).per_second
            member = msgspec.json.encode(name)
            records = [
                _with_time(r, m, member, per_second) for r, m in zip(records, messages, strict=True)
            ]
        if (decisions := self._decide(records, stop)) is None:
            return
        self._write(messages, records, decisions)
        if time.monotonic() - started > BATCH_SECONDS:
            self._batch_rows = max(len(messages) // 2, 1)
        elif len(messages) == self._batch_rows:
            self._batch_rows = min(2 * len(messages), self._runtime._settings.max_records)

    def _decide(self, records: list[bytes], stop: threading.Event) -> Decisions | None:
        """Decide a batch, and try again while the fault is not its records'. None means stopped."""
        for attempt in range(MAX_TRIES):
            is_outage = self._runtime._registry.outage_check()
            try:
                decisions = self._runtime.decide_many(records, "keep")
                errors = decisions._errors().values()
                fault = next((error for error in errors if isinstance(error, Unavailable)), None)
                if not (fault and is_outage()):
                    return decisions
                cause: LayaError = fault
            except (Overloaded, Unavailable) as error:
                cause = error
            if not attempt:
                log.error("a batch cannot be decided, and will be tried again: %s", cause)
            if stop.wait(RETRY_SECONDS):
                return None
        self._topics.commit()
        raise UsageError(
            f"a batch could not be decided in {MAX_TRIES} tries, and is not committed: {cause}"
        )

    def _write(self, messages: list[Message], records: list[bytes], decisions: Decisions) -> None:
        keys: list[bytes | None] = list(map(Message.key, messages))
        partitions: list[int] = list(map(Message.partition, messages))  # type: ignore[arg-type]
        offsets: list[int] = list(map(Message.offset, messages))  # type: ignore[arg-type]
        members = decisions._json_members()
        if self._keep:
            members = map(bytes.__add__, map(self._record_member, records), members)
        parts = zip(partitions, offsets, members, strict=True)
        values = list(map(b'{"partition":%d,"offset":%d,%b'.__mod__, parts))
        errors = {row: str(at_place(error, None)) for row, error in decisions._errors().items()}
        rows: Sequence[int] = range(len(messages))
        if errors:
            rows = [row for row in rows if row not in errors]
            keys, values = [keys[row] for row in rows], [values[row] for row in rows]
        for index in self._topics.write_decisions(keys, values):
            errors[rows[index]] = "its decision is larger than message.max.bytes; keep fewer fields"
        for row, error in errors.items():
            self._topics.write_dead_letter(messages[row], error)
        if errors and not self.dead_letters:  # the error may quote a sensitive value
            log.warning("a record went to the dead letters; later ones are only counted")
        self._topics.mark_done(partitions, offsets)
        self.decided += len(messages) - len(errors)
        self.dead_letters += len(errors)

    def _record_member(self, record: bytes) -> bytes:
        try:
            parsed = documents.load(record, self._runtime._settings.max_json_depth)
        except LayaError:  # it goes to the dead letters
            return b""
        if not self._has_seen_record:
            self._has_seen_record = True
            warn_of_absent_columns(parsed, self._keep)
        return record_member(parsed, self._keep)


def collect_garbage_rarely() -> None:
    """Tune the whole process. A batch's thousands of objects would start many full collections."""
    gc.freeze()
    gc.set_threshold(100_000)


def time_field(runtime: Runtime, name: str) -> Field:
    """Return the feature for `--timestamp-as`, or raise `UsageError`."""
    times = {field.name: field for field in runtime._current().fields if field.type == "time"}
    if name not in times:
        hint = suggest(name, times) if times else "the bundle has none"
        raise UsageError(f"--timestamp-as: {name!r} is not a feature of type time; {hint}")
    return times[name]


def _with_time(record: bytes, message: Message, name: bytes, per_second: float) -> bytes:
    """Add the timestamp as a JSON object's last member, which overrides an earlier one."""
    (kind, milliseconds), record = message.timestamp(), record.rstrip()
    if kind == TIMESTAMP_NOT_AVAILABLE or not record.endswith(b"}"):
        return record
    members = record[:-1].rstrip()
    comma = b"" if members.endswith(b"{") else b","
    return b"%s%s%s:%r}" % (members, comma, name, milliseconds * per_second / 1000)
