import asyncio
import threading

import pytest
from tritonclient.grpc.service_pb2 import ServerReadyResponse

from laya_plugins import InvalidInput, Overloaded, Unavailable
from shared_core.api.options import Caller, RequestOptions
from shared_core.protocol.endpoint import Endpoint
from shared_core.serving import spans
from shared_core.serving.dispatch import answer_all
from shared_core.serving.service import Service
from tests.bundles import spy
from tests.platforms import faulty


def decide_concurrently(runtime, requests, errors="raise"):
    """Send the requests concurrently through one batcher, and return each result or exception."""

    async def send():
        endpoint = Endpoint(Service([runtime]))
        calls = [endpoint.decide_many(records, None, errors) for records in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(send())


def request(start, rows=1):
    return [{"amount": amount} for amount in range(start, start + rows)]


def test_a_bad_request_fails_alone_and_is_not_scored(load):
    runtime = load()
    calls = spy(runtime)
    requests = [request(n) for n in range(31)]
    requests.insert(9, [{"amount": 500}, {"amount": "x"}])
    answers = decide_concurrently(runtime, requests)
    assert str(answers.pop(9)).startswith("[InvalidInput] row 1: field 'amount' is 'x'")
    assert [answer.actions for answer in answers] == [["allow"]] * 31
    assert calls == [31]


def test_rows_are_numbered_within_each_request(load):
    answers = decide_concurrently(load(), [request(0, 3), [{"amount": 1}, {}]], errors="keep")
    assert answers[1][1].error.startswith("[InvalidInput] row 1:")


def test_batch_limits_count_rows_and_not_requests(load):
    runtime = load({"batch_rows": 64})
    calls = spy(runtime)
    answers = decide_concurrently(
        runtime, [request(0, 50), request(50, 50), request(100, 4096), request(0, 4097)]
    )
    assert isinstance(answers.pop(), InvalidInput)
    assert [len(answer) for answer in answers] == [50, 50, 4096]
    assert calls == [64, 36] + [64] * 64


def test_a_full_queue_rejects_a_request_immediately(load):
    answers = decide_concurrently(
        load({"max_queue_rows": 10}), [request(0, 6), request(0, 6), request(0, 4)]
    )
    assert [isinstance(answer, Overloaded) for answer in answers] == [False, True, False]


def test_a_cancelled_request_is_dropped(load):
    runtime = load()
    calls = spy(runtime)

    async def send():
        endpoint = Endpoint(Service([runtime]))
        cancelled, remaining = (
            asyncio.create_task(endpoint.decide_many(request(n), None, "raise")) for n in (1, 2)
        )
        await asyncio.sleep(0)
        cancelled.cancel()
        return await remaining

    assert (asyncio.run(send()).actions, calls) == (["allow"], [1])


def test_an_unexpected_exception_fails_only_its_own_request(load):
    class Hostile(dict):
        def get(self, key):
            raise RuntimeError("/secret/path")

    good, bad = decide_concurrently(load(), [request(1), [Hostile(amount="1")]])
    assert good.actions == ["allow"]
    assert isinstance(bad, Unavailable)
    assert "secret" not in str(bad)


def test_a_report_that_raises_does_not_have_its_batch_decided_again(load):
    runtime = load(cache={"mode": "off"})
    calls, service = spy(runtime), Service([runtime])
    requests = [service.admit(None, request(n), {}, RequestOptions()) for n in (1, 2)]
    requests[1].report = lambda _: 1 / 0
    good, bad = answer_all(requests)
    assert (good.actions, type(bad), calls) == (["allow"], Unavailable, [2])


def test_a_span_processor_that_raises_costs_no_request_its_answer(load, monkeypatch, caplog):
    sdk = pytest.importorskip("opentelemetry.sdk.trace", reason="needs the extra otel")

    class Broken(sdk.SpanProcessor):
        def on_end(self, span):
            raise RuntimeError("the host's exporter is broken")

    provider = sdk.TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(Broken())
    monkeypatch.setattr(spans, "provider", lambda: provider)
    service = Service([load()])
    requests = [service.admit(None, request(n), {}, RequestOptions()) for n in (1, 2)]
    requests[0].caller = Caller.of("", {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"})
    assert [answer.actions for answer in answer_all(requests)] == [["allow"]] * 2
    assert "exporter is broken" in caplog.text


def test_explanations_are_off_by_default_and_limited_to_four_records(load):
    for options in (RequestOptions(explain=True), RequestOptions(reasons=4)):
        with pytest.raises(InvalidInput, match="allow_explain"):
            Service([load()]).admit(None, request(0), {}, options)
    with pytest.raises(InvalidInput, match="at most 4"):
        Service([load({"allow_explain": True})]).admit(
            None, request(0, 5), {}, RequestOptions(explain=True)
        )


def test_the_event_loop_runs_while_a_model_hangs(load, tmp_path, monkeypatch):
    runtime = load({"model": f"{faulty.__name__}:load"}, **faulty.parts(tmp_path / "fault"))
    is_called, may_return = threading.Event(), threading.Event()
    endpoint = Endpoint(Service([runtime]))

    async def send():
        for _ in range(50):  # until the batcher has learned that the model is fast
            await endpoint.decide_many(request(1), None, "raise")
        monkeypatch.setattr(faulty.Model, "fault", lambda _: is_called.set() or may_return.wait())
        call = asyncio.create_task(endpoint.decide_many(request(1), None, "raise"))
        await asyncio.to_thread(is_called.wait)
        ready = await endpoint.grpc("ServerReady", b"", None)
        assert ServerReadyResponse.FromString(ready).ready
        assert not call.done()
        may_return.set()
        return await call

    assert asyncio.run(send())[0].rung == "cuda"
