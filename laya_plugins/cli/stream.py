"""`laya-plugins stream`."""

import contextlib
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Bundle, Json, Keep, progress
from laya_plugins.errors import UsageError

if TYPE_CHECKING:
    from shared_core.toolkit.pipelines import Service


def stream(
    bundle: Bundle,
    source: Annotated[
        str, typer.Option("--from", metavar="TOPIC", help="The topic of records, as JSON objects.")
    ],
    target: Annotated[str, typer.Option("--to", metavar="TOPIC", help="The topic for decisions.")],
    dead_letters: Annotated[
        str | None,
        typer.Option(
            metavar="TOPIC", help="For records with no decision.  [default: TO-dead-letters]"
        ),
    ] = None,
    brokers: Annotated[
        str | None, typer.Option(metavar="HOST:PORT,...", help="librdkafka's bootstrap.servers.")
    ] = None,
    group: Annotated[
        str | None, typer.Option(help="The consumer group.  [default: laya-plugins-TO]")
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(help="A file of librdkafka's properties, such as those for TLS and SASL."),
    ] = None,
    keep: Keep = None,
    timestamp_as: Annotated[
        str | None,
        typer.Option(metavar="FEATURE", help="A time feature to set to each message's timestamp."),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The Prometheus metrics port.  [default: none]"),
    ] = None,
    host: Annotated[str, typer.Option(help="The address of the metrics port.")] = "127.0.0.1",
    as_json: Json = False,
) -> None:
    """Decide the records of a Kafka topic, and write each decision under its record's key.

    It runs until it gets SIGINT or SIGTERM. Start it again, on any machine, to share the work.
    Other settings come from environment variables, as for `serve`.
    """
    from shared_core.api.extras import require

    require("kafka", "confluent_kafka", "prometheus_client")
    import msgspec

    from laya_plugins.stream.config import read_properties
    from laya_plugins.stream.kafka import TopicNames, Topics
    from laya_plugins.stream.worker import StreamWorker, collect_garbage_rarely, time_field
    from shared_core.api.settings import ENV_PREFIX, Settings
    from shared_core.toolkit.pipelines import Service

    names = TopicNames(source, target, dead_letters or f"{target}-dead-letters")
    if len(set(names)) < len(names):
        raise typer.BadParameter("--from, --to and --dead-letters must be three different topics")
    flags = {"bootstrap.servers": brokers, "group.id": group}
    properties = read_properties(config) if config else {}
    properties |= {name: value for name, value in flags.items() if value}
    if not properties.get("bootstrap.servers"):
        raise typer.BadParameter("give --brokers, or bootstrap.servers in --config")
    settings = Settings.resolve()
    settings = msgspec.structs.replace(settings, late_records=settings.late_records or "flag")

    with contextlib.ExitStack() as stack:
        service = stack.enter_context(contextlib.closing(Service.load([bundle], settings)))
        runtime = service.runtime(None)
        if runtime._current().windows and not settings.redis_url:
            raise UsageError(
                f"{runtime.name} has windowed features, whose counts must outlast a consumer and "
                f"follow a partition to another; set {ENV_PREFIX}REDIS_URL"
            )
        service.expect_peers()
        if timestamp_as:
            time_field(runtime, timestamp_as)
        report_lag = _publish_metrics(service, host, metrics_port)
        topics = Topics(names, properties, default_group=f"laya-plugins-{target}")
        stack.callback(topics.close)
        worker, stop = StreamWorker(runtime, topics, keep or (), timestamp_as), _stop_on_signal()
        progress(
            f"Deciding {source} into {target} with {runtime.name}, in the group {topics.group}"
        )
        collect_garbage_rarely()
        worker.run(stop, report_lag)
    tables.show({"decided": worker.decided, "dead_letters": worker.dead_letters}, as_json)


def _publish_metrics(service: "Service", host: str, port: int | None) -> Callable[[int], object]:
    """Serve the metrics, if there is a port. Returns the function that sets the lag."""
    import prometheus_client

    from shared_core.toolkit.pipelines import PrometheusSink

    sink = PrometheusSink(service.settings, registry := prometheus_client.CollectorRegistry())
    if port:
        try:
            prometheus_client.start_http_server(port, host, registry)
        except OSError as error:
            raise UsageError(
                f"cannot listen on {host}:{port} ({error.strerror}); change --metrics-port"
            ) from None
        service.publish(sink)
    return lambda lag: sink.set("laya_stream_lag_records", {"model": service.names[0]}, lag)


def _stop_on_signal() -> threading.Event:
    """Return an event that the first signal sets. A second signal interrupts at once."""
    stop = threading.Event()

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, handle)
    return stop
