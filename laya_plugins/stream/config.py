"""The settings of the Kafka consumer and producer."""

from pathlib import Path
from typing import Any

from laya_plugins.errors import UsageError

Config = dict[str, Any]

_DEFAULTS = {"client.id": "laya-plugins", "enable.metrics.push": False}
_CONSUMER_DEFAULTS = {
    "auto.offset.reset": "earliest",
    "fetch.queue.backoff.ms": 10,  # with the default, a consumer that is behind idles for a second
}
_PRODUCER_DEFAULTS = {
    "enable.idempotence": True,  # retries keep each key's order
    "compression.type": "lz4",
    "partitioner": "murmur2_random",  # as Java's producer, so that topics can be joined by key
}
_FIXED = ("enable.auto.commit", "transactional.id", "delivery.report.only.error")


def read_properties(path: Path) -> Config:
    """Read a file of librdkafka's properties. An error quotes no value, which may be a secret."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8; save it as UTF-8") from None
    properties = {}
    for number, line in enumerate(map(str.strip, lines), start=1):
        name, equals, value = (part.strip() for part in line.partition("="))
        if not line or line.startswith("#"):
            continue
        if not (name and equals):
            raise UsageError(f"{path}:{number}: write each setting as name=value")
        if name in _FIXED or (name, value) in (("acks", "0"), ("request.required.acks", "0")):
            raise UsageError(f"{path}:{number}: with {name}, records could be lost; remove it")
        properties[name] = value
    return properties


def for_consumer(properties: Config, default_group: str) -> Config:
    defaults = _DEFAULTS | _CONSUMER_DEFAULTS | {"group.id": default_group}
    return defaults | properties | {"enable.auto.commit": False}


def for_producer(properties: Config) -> Config:
    return _DEFAULTS | _PRODUCER_DEFAULTS | properties | {"delivery.report.only.error": True}
