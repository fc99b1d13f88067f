"""librdkafka's mock cluster in a process of its own, and stock clients for it.

It speaks Kafka's protocol on loopback, with consumer groups. Each topic has four partitions, and
each of those keeps its last 5 MB.
"""

import contextlib
import subprocess
import sys

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

PARTITIONS = 4
_PROGRAM = """
import sys, confluent_kafka
owner = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
[broker] = owner.list_topics().brokers.values()
print(f"{broker.host}:{broker.port}", flush=True)
sys.stdin.read()
"""


class Kafka(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = self.enter_context(
            subprocess.Popen([sys.executable, "-c", _PROGRAM], **pipes)
        )
        self.callback(self.process.kill)
        self.address = self.process.stdout.readline().strip()
        self.config = {
            "bootstrap.servers": self.address,
            "log_level": 0,
            "enable.metrics.push": False,
        }
        self._readers = {}

    def send(self, topic, messages, **config):
        """Each message is a dict of `Producer.produce`'s arguments."""
        producer = Producer(
            self.config | {"compression.type": "zstd", "enable.idempotence": True} | config
        )
        for number, message in enumerate(messages):
            producer.produce(topic, **message)
            if number % 20_000 == 0:
                producer.flush()
        assert producer.flush(120) == 0

    def received(self, topic):
        """Return all the messages that have arrived so far."""
        if topic not in self._readers:
            Producer(self.config).list_topics(topic)
            self._readers[topic] = (consumer := self._consumer("reader")), []
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in range(PARTITIONS)])
        consumer, messages = self._readers[topic]
        while more := consumer.consume(10_000, 0.05):
            messages += more
        return messages

    def committed(self, group, topic):
        """Return how many of a topic's messages a group has committed."""
        if group not in self._readers:
            self._readers[group] = self._consumer(group), []
        partitions = [TopicPartition(topic, number) for number in range(PARTITIONS)]
        return sum(max(p.offset, 0) for p in self._readers[group][0].committed(partitions, 120))

    def _consumer(self, group):
        consumer = Consumer(
            self.config | {"group.id": group, "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        )
        self.callback(consumer.close)
        return consumer
