"""`stream` with the 200-tree bundle, beside loops that only copy the messages, and one by hand.

All use librdkafka's mock cluster, the same client settings, and commit after delivery. The time is
from a consumer's first message to its last commit.
"""

import itertools
import json
import threading
import time
from pathlib import Path

import msgspec
from confluent_kafka import Consumer, Message, Producer

from benchmarks import workload
from benchmarks.glue import Glue
from benchmarks.measure import interleave, report, run
from laya_plugins import Runtime
from laya_plugins.stream import config
from laya_plugins.stream.kafka import TopicNames, Topics
from laya_plugins.stream.worker import StreamWorker, collect_garbage_rarely
from tests.kafka_cluster import Kafka

MESSAGES = 400_000
BATCH = 4096
_groups = (f"group-{number}" for number in itertools.count())


def copy_loop(properties: dict, send) -> float:
    consumer = Consumer(config.for_consumer(properties, next(_groups)))
    producer, count, started = Producer(config.for_producer(properties)), 0, None
    producer.list_topics("out")
    consumer.subscribe(["in"])
    while count < MESSAGES:
        if messages := consumer.consume(BATCH, 0) or consumer.consume(1, 0.1):
            started = started or time.perf_counter()
            send(producer, messages)
            producer.poll(0)
            count += len(messages)
            while len(producer) > 100_000 - BATCH:
                producer.poll(0.001)
    producer.flush()
    consumer.commit(asynchronous=False)
    seconds = time.perf_counter() - started
    consumer.close()
    return MESSAGES / seconds


def one_by_one(producer: Producer, messages: list[Message]) -> None:
    for message in messages:
        producer.produce("out", message.value(), message.key())


def in_batches(producer: Producer, messages: list[Message]) -> None:
    batch = [{"key": message.key(), "value": message.value()} for message in messages]
    assert producer.produce_batch("out", batch) == len(batch)


def after_decoding(folder: Path):
    """The least that any Python program must add to a copy, if it is to read the records."""
    fields = workload.Workload.read(folder)
    types = [(name, float) for name in fields.numbers] + [(name, str) for name in fields.categories]
    decode = msgspec.json.Decoder(msgspec.defstruct("Record", types, gc=False)).decode

    def send(producer: Producer, messages: list[Message]) -> None:
        list(map(decode, map(Message.value, messages)))
        in_batches(producer, messages)

    return send


def by_hand(folder: Path):
    glue = Glue(folder)

    def send(producer: Producer, messages: list[Message]) -> None:
        actions = glue.decide_many(list(map(msgspec.json.decode, map(Message.value, messages))))
        for message, action in zip(messages, actions, strict=True):
            producer.produce("out", msgspec.json.encode({"action": action}), message.key())

    return send


def stream(properties: dict, runtime: Runtime) -> float:
    stop, times = threading.Event(), []

    class Timed(Topics):
        def read(self, count: int) -> list[Message]:
            if worker.decided == MESSAGES:
                stop.set()
                return []
            if (messages := super().read(count)) and not times:
                times.append(time.perf_counter())
            return messages

    topics = Timed(TopicNames("in", "out", "dead"), properties, next(_groups))
    (worker := StreamWorker(runtime, topics, (), None)).run(stop, lambda _: None)
    seconds = time.perf_counter() - times[0]
    topics.close()
    return MESSAGES / seconds


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), folder := work / "kafka")
    values = itertools.cycle(json.dumps(r, separators=(",", ":")).encode() for r in records)
    with Kafka() as kafka, Runtime.load(folder) as runtime:
        messages = ({"key": b"%d" % n, "value": next(values)} for n in range(MESSAGES))
        kafka.send("in", messages, **{"linger.ms": 100})
        collect_garbage_rarely()  # as the command does; the copying loops gain from it too
        rounds = {
            "copy, with produce_batch": lambda: copy_loop(kafka.config, in_batches),
            "copy, with produce": lambda: copy_loop(kafka.config, one_by_one),
            "copy, and decode the JSON": lambda: copy_loop(kafka.config, after_decoding(folder)),
            "by hand, with ONNX Runtime": lambda: copy_loop(kafka.config, by_hand(folder)),
            "stream": lambda: stream(kafka.config, runtime),
        }
        report(f"{MESSAGES:,} messages through one consumer", interleave(rounds, count=5))


if __name__ == "__main__":
    run(main)
