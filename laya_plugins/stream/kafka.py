"""`Topics`: reads and writes Kafka's messages, and commits a record only once it has a result."""

import logging
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from laya_plugins.errors import UsageError
from laya_plugins.stream import config
from laya_plugins.stream.config import Config

log = logging.getLogger("laya_plugins")

CONNECT_SECONDS = 15.0
IDLE_SECONDS = 0.1
ERROR_HEADER = "laya-error"
SOURCE_HEADER = "laya-source"

_MISSING_TOPIC = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)


class TopicNames(NamedTuple):
    records: str
    decisions: str
    dead_letters: str


class _LibraryLog:
    """Takes librdkafka's log, except each client's warnings about the other's properties."""

    def log(self, level: int, text: str, *arguments: Any) -> None:
        if arguments[0] != "CONFWARN":
            log.log(level, text, *arguments)


class Topics:
    """One member of a consumer group, and its producer.

    Raises:
        UsageError: A property is invalid, no broker answers, or a topic cannot be used.
    """

    def __init__(self, names: TopicNames, properties: Config, default_group: str) -> None:
        self._names = names
        self._next_offsets: dict[int, int] = {}
        """For each partition, the end of the records whose results the producer has."""
        self._delivery_error: KafkaError | None = None
        self._client_error: KafkaError | None = None
        hooks = {"logger": _LibraryLog(), "error_cb": self._note_client_error}
        consumer_config = config.for_consumer(properties, default_group)
        self.group = consumer_config["group.id"]
        try:
            self._producer: Any = Producer(config.for_producer(properties) | hooks)
            for topic in names:
                self._check_topic(topic)
            self._consumer: Any = Consumer(consumer_config | hooks)
        except KafkaException as error:
            raise UsageError(f"--config: {error.args[0].str()}") from None
        self._consumer.subscribe([names.records], on_revoke=self._on_revoke, on_lost=self._on_lost)

    def read(self, count: int) -> list[Message]:
        """Return up to `count` messages. It waits briefly for the first, and not for more."""
        messages = self._consumer.consume(count, 0) or self._consumer.consume(1, IDLE_SECONDS)
        self._producer.poll(0)
        if any(map(Message.error, messages)):
            for error in filter(None, map(Message.error, messages)):
                self._note_read_error(error)
            messages = [message for message in messages if not message.error()]
        if self._client_error and self._client_error.fatal():
            raise UsageError(f"Kafka's client has failed: {self._client_error.str()}")
        return messages  # type: ignore[no-any-return]

    def write_decisions(self, keys: Sequence[bytes | None], values: Sequence[bytes]) -> list[int]:
        """Give decisions to the producer, and return the positions of any that are too large."""
        messages: list[dict[str, Any]] = [
            {"key": key, "value": value} for key, value in zip(keys, values, strict=True)
        ]
        topic, positions, too_large = self._names.decisions, list(range(len(messages))), []
        while self._producer.produce_batch(topic, messages, on_delivery=self._note_delivery) < len(
            messages
        ):
            waiting = {}
            for position, message in zip(positions, messages, strict=True):
                if not (error := message.pop("_error", None)):
                    continue
                if error.code() == KafkaError.MSG_SIZE_TOO_LARGE:
                    too_large.append(position)
                elif error.code() == KafkaError._QUEUE_FULL:
                    waiting[position] = message
                else:
                    raise UsageError(f"a decision cannot be written to {topic}: {error.str()}")
            positions, messages = list(waiting), list(waiting.values())
            self._flush()
        return too_large

    def write_dead_letter(self, message: Message, error: str) -> None:
        """Copy a message that has no decision, with headers that say why and where it was."""
        source = f"{self._names.records}:{message.partition()}:{message.offset()}"
        why = [(ERROR_HEADER, error.encode(errors="replace")), (SOURCE_HEADER, source.encode())]
        copy = {"key": message.key(), "value": message.value()}
        try:
            headers = message.headers() or ()
        except (SystemError, UnicodeError):  # the client cannot read a name that is not UTF-8
            headers = ()
        try:
            self._produce_dead_letter(headers=[*headers, *why], **copy)
        except KafkaException as refusal:
            if refusal.args[0].code() != KafkaError.MSG_SIZE_TOO_LARGE:
                raise UsageError(
                    f"{source} cannot be written as a dead letter: {refusal}"
                ) from None
            self._produce_dead_letter(headers=why)

    def mark_done(self, partitions: Sequence[int], offsets: Sequence[int]) -> None:
        """Let the next `commit` cover these messages, whose results have all been written."""
        last_offsets = dict(zip(partitions, offsets, strict=True))
        self._next_offsets |= {partition: last + 1 for partition, last in last_offsets.items()}

    def commit(self) -> None:
        """Wait until every result is delivered, and then commit the records that they are for.

        Raises:
            UsageError: A result was not delivered. Nothing is committed, now or later.
        """
        self._flush()
        done, self._next_offsets = self._next_offsets.items(), {}
        if offsets := [TopicPartition(self._names.records, *pair) for pair in done]:
            try:
                self._consumer.commit(offsets=offsets, asynchronous=False)
            except KafkaException as error:
                log.warning(
                    "a commit failed, so records may be decided twice: %s", error.args[0].str()
                )

    def lag(self) -> int:
        """Return how many records are unread in this member's partitions, as of the last fetch."""
        lag = 0
        for place in self._consumer.position(self._consumer.assignment()):
            if place.offset >= 0:  # it has none until a message has been read
                _, end = self._consumer.get_watermark_offsets(place, cached=True)
                lag += max(end - place.offset, 0)
        return lag

    def close(self) -> None:
        """Leave the group, without committing anything more."""
        self._next_offsets = {}
        self._producer.purge()
        self._consumer.close()

    def _flush(self) -> None:
        while self._producer.flush(IDLE_SECONDS):  # in short waits, so that a signal is handled
            continue
        if error := self._delivery_error:
            raise UsageError(
                f"a result was not delivered ({error.str()}). Its record is not committed, so "
                "the next start decides it again"
            )

    def _produce_dead_letter(self, **parts: Any) -> None:
        try:
            self._producer.produce(
                self._names.dead_letters, on_delivery=self._note_delivery, **parts
            )
        except BufferError:
            self._flush()
            self._produce_dead_letter(**parts)

    def _check_topic(self, topic: str) -> None:
        for is_last in (False, False, True):  # a broker may be creating it
            try:
                error = self._producer.list_topics(topic, CONNECT_SECONDS).topics[topic].error
            except KafkaException as failure:
                self._producer.poll(0)
                cause = (self._client_error or failure.args[0]).str()
                raise UsageError(
                    f"no broker answers ({cause}); check --brokers and --config"
                ) from None
            if not error or error.code() == KafkaError.LEADER_NOT_AVAILABLE:
                return
            if is_last or error.code() not in _MISSING_TOPIC:
                raise UsageError(
                    f"the topic {topic!r} cannot be used ({error.str()}); create it or name another"
                )
            time.sleep(1)

    def _on_revoke(self, *_: object) -> None:
        if self._next_offsets:
            self.commit()

    def _on_lost(self, *_: object) -> None:
        self._next_offsets = {}

    def _note_delivery(self, error: KafkaError | None, _: Message) -> None:
        self._delivery_error = self._delivery_error or error

    def _note_client_error(self, error: KafkaError) -> None:
        """librdkafka logs these errors itself, and recovers from all but a fatal one."""
        is_summary = error.code() == KafkaError._ALL_BROKERS_DOWN
        if not (self._client_error and (is_summary or self._client_error.fatal())):
            self._client_error = error

    def _note_read_error(self, error: KafkaError) -> None:
        is_denied = "AUTHORIZATION_FAILED" in error.name()
        if error.fatal() or is_denied or error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise UsageError(f"{self._names.records} cannot be read: {error.str()}")
        if error.code() != KafkaError._PARTITION_EOF:
            log.warning("reading %s: %s", self._names.records, error.str())
