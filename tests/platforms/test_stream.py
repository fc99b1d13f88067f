"""`laya-plugins stream`, against librdkafka's mock cluster and a real Redis."""

import contextlib
import json
import os
import signal
import subprocess
import threading
import time

import httpx
import numpy as np
import pandas as pd
import pytest
import tomli_w

from laya_plugins import Runtime, backfill
from laya_plugins.deploy.serve.plan import free_port
from laya_plugins.errors import UsageError
from laya_plugins.stream import config, kafka, worker
from tests import bundles
from tests.bundles import AMOUNT, essence, feature
from tests.commands import report, run
from tests.kafka_cluster import PARTITIONS, Kafka
from tests.platforms.servers import PROGRAM
from tests.programs import running
from tests.waiting import until
from tests.windows import window

WINDOWS = [window("payments", seconds=60), window("spent", "sum", seconds=60)]
WINDOWED = {
    "features": [
        AMOUNT,
        *(feature(name, "id") for name in ("payment", "card")),
        feature("at", "time"),
        *(table | {"model": False} for table in WINDOWS),
    ],
    "rules": "rule busy { when: payments > 12 || spent > 1500 "
    "if_missing: skip then: force review }",
}
TOPICS = ("--from", "in", "--to", "out")
GROUP = "laya-plugins-out"


@pytest.fixture
def cluster():
    with Kafka() as cluster:
        yield cluster


@pytest.fixture
def start(cluster, tmp_path):
    """Starts the command. Keywords are settings."""
    properties = tmp_path / "kafka.properties"
    properties.write_text(
        f"\ufeff# The mock cluster waits this long for a dead member.\r\n"
        f"session.timeout.ms = 6000\r\nheartbeat.interval.ms=500\r\n"
        f"bootstrap.servers={cluster.address}"
    )

    def start(folder, *flags, **settings):
        variables = {f"LAYA_PLUGINS_{name.upper()}": str(value) for name, value in settings.items()}
        command = [PROGRAM, "stream", folder, *TOPICS, "--config", properties, "--json", *flags]
        options = {"env": os.environ | variables, "stdout": subprocess.PIPE, "stderr": None}
        return stack.enter_context(running(*command, **options))

    with contextlib.ExitStack() as stack:
        yield start


def stop(process):
    process.send_signal(signal.SIGTERM)
    counts = json.loads(process.communicate(timeout=180)[0])
    assert process.returncode == 0
    return counts


def as_message(record, **parts):
    return {"key": str(record.get("card", "")), "value": json.dumps(record), **parts}


def decisions(cluster):
    return [json.loads(message.value()) for message in cluster.received("out")]


def test_records_are_decided_and_bad_ones_go_to_the_dead_letters(cluster, start, bundle, tmp_path):
    folder, port = bundle(), free_port()
    good = [{"amount": 3 * n, "card": n, "order": {"id": f"o{n}"}} for n in range(70)]
    bad = [b'{"amount": "x"}', b"not JSON", b"\xff", b"[1]", b"", None, b"x" * 999_900]
    cluster.send("in", map(as_message, good))
    cluster.send("in", ({"key": "bad", "value": v, "headers": {"own": "kept"}} for v in bad))
    settings = {"watch": 1, "trace_dir": tmp_path / "trace"}
    process = start(folder, "--keep", "order.id", "--metrics-port", port, **settings)
    until(lambda: cluster.committed(GROUP, "in") == len(cluster.received("in")) == 77)

    expected = dict(zip(range(70), Runtime.load(folder).decide_many(good), strict=True))
    sources = {(m.partition(), m.offset()): m.key() for m in cluster.received("in")}
    until(lambda: len(cluster.received("out")) == 70)
    for message in cluster.received("out"):
        decision, card = json.loads(message.value()), int(message.key())
        assert sources[decision.pop("partition"), decision.pop("offset")] == message.key()
        assert decision.pop("record") == {"order.id": f"o{card}"}
        assert essence(decision) == essence(expected[card])
    until(lambda: len(cluster.received("out-dead-letters")) == len(bad))
    *copies, too_large = sorted(cluster.received("out-dead-letters"), key=lambda m: not m.key())
    assert [(m.key(), m.value()) for m in copies] == [(b"bad", value) for value in bad[:-1]]
    headers = dict(copies[0].headers())
    assert headers.pop("laya-error").startswith(b"[InvalidInput] field 'amount' is 'x'")
    partition, offset = map(int, headers.pop("laya-source").split(b":")[1:])
    assert (sources[partition, offset], headers) == (b"bad", {"own": b"kept"})
    assert (too_large.value(), too_large.headers()[1][0]) == (None, "laya-source")

    def metrics():
        return httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False, timeout=60).text

    until(lambda: 'laya_failed_records_total{error="InvalidInput",model="payments"} 7' in metrics())
    until(lambda: 'laya_stream_lag_records{model="payments"} 0' in metrics())
    bundles.write(folder, version="v2")
    until(lambda: 'laya_reloads_total{model="payments",result="done"} 1' in metrics())
    cluster.send("in", [as_message(good[0])])
    until(lambda: len(decisions(cluster)) == 71)
    assert (decisions(cluster)[-1]["version"], stop(process)) == (
        "v2",
        {"decided": 71, "dead_letters": 7},
    )
    assert cluster.committed(GROUP, "in") == 78
    assert report("audit", "verify", tmp_path / "trace", "--sealed")["decisions"] == 78


def test_100000_records_survive_a_killed_consumer(cluster, start, bundle, redis, tmp_path):
    random, count = np.random.default_rng(0), 100_000
    milliseconds = int(1000 * time.time()) - 400_000 + 4 * np.arange(count)
    history = pd.DataFrame({"payment": range(count), "card": random.integers(0, 1500, count)})
    history = history.assign(amount=random.integers(1, 200, count))
    records = history.to_dict("records")
    messages = [
        as_message(r, timestamp=t) for r, t in zip(records, milliseconds.tolist(), strict=True)
    ]
    folder, traces = bundle(**WINDOWED), [tmp_path / name for name in ("killed", "survivor")]
    settings = redis.settings | {"max_skew_seconds": 1e6}
    flags = ("--timestamp-as", "at", "--keep", "payment")
    killed, survivor = (start(folder, *flags, trace_dir=trace, **settings) for trace in traces)

    def has_work(trace):
        cluster.send("in", [{"partition": n, "value": "{}"} for n in range(PARTITIONS)])
        return any(trace.glob("trace-*"))

    until(lambda: all(map(has_work, traces)))
    cluster.send("in", messages[: count // 2])
    until(lambda: len(cluster.received("out")) > count // 10)
    killed.kill()
    cluster.send("in", messages[count // 2 :])
    until(lambda: cluster.committed(GROUP, "in") == len(cluster.received("in")) > count, 900)
    stop(survivor)

    (tmp_path / "windows.toml").write_text(tomli_w.dumps({"features": WINDOWS}))
    truth = backfill(history.assign(at=milliseconds / 1000), tmp_path / "windows.toml")
    is_busy = ((truth["payments"] > 12) | (truth["spent"] > 1500)).tolist()
    until(lambda: len({d["record"]["payment"] for d in decisions(cluster)}) == count)
    assert 0.1 < np.mean(is_busy) < 0.9
    for decision in decisions(cluster):
        assert (decision["action"] == "review", decision["flags"]) == (
            is_busy[decision["record"]["payment"]],
            [],
        )
    expected, traced = truth[["payments", "spent"]].to_dict("records"), set()
    for file in (file for trace in traces for file in trace.glob("trace-*")):
        for entry in map(json.loads, file.read_text().split("\n")[1:-1]):
            if entry.get("action"):
                traced.add(payment := int(entry["ids"]["payment"]))
                assert entry["counts"] == expected[payment]
    assert len(traced) >= count - 16_384 - 4096, "a killed process loses only its trace's queue"


def test_a_redelivered_record_counts_once_and_a_late_one_is_flagged(cluster, start, bundle, redis):
    day_ago = int(1000 * time.time()) - 86_400_000
    records = [{"amount": 1, "payment": n, "card": "c", "at": "overridden"} for n in range(13)]
    cluster.send("in", [as_message(r, timestamp=day_ago + r["payment"]) for r in records])
    for round_number, group in enumerate(("first", "second"), start=1):
        process = start(
            bundle(**WINDOWED), "--timestamp-as", "at", "--group", group, **redis.settings
        )
        until(lambda: len(decisions(cluster)) == 13 * round_number)  # noqa: B023
        stop(process)
    assert [d["action"] for d in decisions(cluster)] == (["allow"] * 12 + ["review"]) * 2
    assert {(*d["flags"],) for d in decisions(cluster)} == {
        ("incomplete:payments", "incomplete:spent")
    }


@contextlib.contextmanager
def topics_of(cluster, **properties):
    names = kafka.TopicNames("in", "out", "dead")
    with contextlib.closing(kafka.Topics(names, cluster.config | properties, GROUP)) as topics:
        yield topics


def test_nothing_is_committed_unless_it_was_delivered(cluster, load):
    cluster.send("in", [{"key": "k", "value": '{"amount": 1}'}] * 9)
    with topics_of(cluster, **{"message.timeout.ms": 500}) as topics:
        messages = []
        until(lambda: messages.extend(topics.read(1)) or messages)
        until(lambda: topics.lag() == 8)
        cluster.process.send_signal(signal.SIGSTOP)
        worker.StreamWorker(load(), topics, (), None)._process(messages, threading.Event())
        try:
            with pytest.raises(UsageError, match="was not delivered"):
                topics.commit()
        finally:
            cluster.process.send_signal(signal.SIGCONT)
    assert cluster.committed(GROUP, "in") == 0


def test_a_full_queue_loses_no_decision(cluster):
    with topics_of(cluster, **{"queue.buffering.max.messages": 7}) as topics:
        values = [b"%d" % n for n in range(50)]
        values.insert(30, b"x" * 2_000_000)
        assert topics.write_decisions([b"k"] * 51, values) == [30], "it is too large"
        assert topics.write_decisions([], []) == []
        topics.commit()
    until(lambda: len(cluster.received("out")) >= 50)
    assert [int(message.value()) for message in cluster.received("out")] == list(range(50))


@pytest.mark.parametrize("is_canary", [False, True])
def test_records_wait_while_a_model_is_down(cluster, load, bundle, monkeypatch, is_canary):
    monkeypatch.setattr(worker, "RETRY_SECONDS", 0)
    pipeline = (runtime := load({"rungs": ["cpu"]}))._current()
    if is_canary:
        runtime._registry._poll_task.stop()
        runtime.roll_out(bundle(version="v2"))
        runtime._registry.rollout.share, pipeline = 0.5, runtime._registry.rollout.candidate
    pipeline.ladder.breaker.rungs[0].score = lambda *_: 1 / 0
    cluster.send("in", [{"key": "k", "value": json.dumps({"amount": n})} for n in range(200)])
    with topics_of(cluster) as topics, pytest.raises(UsageError, match="is not committed"):
        worker.StreamWorker(runtime, topics, (), None).run(threading.Event(), print)
    assert (cluster.received("dead"), cluster.committed(GROUP, "in")) == ([], 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sasl.password hunter2", r"kafka.properties:2: write each setting as name=value$"),
        ("enable.auto.commit=true", "records could be lost"),
        ("acks=0", "records could be lost"),
        ("security.protocoll=ssl", "No such configuration property"),
        ("security.protocol=ssl", "no broker answers"),
    ],
)
def test_a_bad_property_is_named(cluster, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(kafka, "CONNECT_SECONDS", 0.5)
    (file := tmp_path / "kafka.properties").write_text(f"# TLS\n{line}\n")
    with (
        pytest.raises(UsageError, match=message),
        topics_of(cluster, **config.read_properties(file)),
    ):
        pass


def test_mistakes_are_refused_before_any_record_is_read(cluster, bundle):
    def error(folder, *flags):
        result = run("stream", folder, *TOPICS, "--brokers", cluster.address, *flags)
        return str(result.exception) + result.stderr

    assert "set LAYA_PLUGINS_REDIS_URL" in error(bundle(**WINDOWED))
    assert "not a feature of type time" in error(bundle(), "--timestamp-as", "amount")
    assert "three different topics" in error(bundle(), "--dead-letters", "in")
