"""Retries and draining, against real gRPC servers in this process."""

import asyncio
import contextlib
import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from laya_plugins import AsyncClient, Client, InvalidInput, Overloaded, Unavailable
from laya_plugins.client import resolver, retries
from laya_plugins.deploy.serve.plan import Plan, free_port
from tests.platforms import faulty
from tests.platforms.servers import serve
from tests.waiting import until

RECORD = {"amount": 1}


def test_calls_are_balanced_across_servers_and_survive_one_stopping(bundle):
    async def versions(addresses):
        async with AsyncClient(addresses) as client:
            return {(await client.decide(RECORD)).version for _ in range(6)}

    with (
        serve("in-process", Plan.on_loopback(bundle(version="a"))) as first,
        contextlib.ExitStack() as stack,
    ):
        second = stack.enter_context(serve("in-process", Plan.on_loopback(bundle(version="b"))))
        addresses = [first.address, second.address]
        with Client(addresses, retries=1) as client:
            assert {client.decide(RECORD).version for _ in range(6)} == {"a", "b"}
            stack.close()
            assert {client.decide(RECORD).version for _ in range(6)} == {"a"}
        assert asyncio.run(versions(addresses)) == {"a"}


@pytest.mark.parametrize("client_type", [Client, AsyncClient])
def test_calls_follow_the_addresses_of_a_name(bundle, monkeypatch, client_type):
    def look_up(host, port, **options):
        assert host == "laya.test"
        return [entry for pod in pods for entry in real_look_up(pod, port, **options)]

    def versions():
        answers = (client.decide(RECORD) for _ in range(12))
        return {(a if client_type is Client else runner.run(a)).version for a in answers}

    pods, port, real_look_up = ["127.0.0.2", "127.0.0.3"], free_port(), socket.getaddrinfo
    with contextlib.ExitStack() as stack, asyncio.Runner() as runner:
        for last in "234":
            plan = Plan.on_loopback(bundle(version=last))
            settings = replace(plan.settings, grpc_host=f"127.0.0.{last}", grpc_port=port)
            stack.enter_context(serve("in-process", dataclasses.replace(plan, settings=settings)))
        monkeypatch.setattr(resolver, "REFRESH_SECONDS", 0.05)
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
        monkeypatch.setenv("no_proxy", "*")
        client = client_type(f"laya.test:{port}")
        client._resolvers[f"laya.test:{port}"]._look_up()  # or gRPC would ask the real DNS
        until(lambda: versions() == {"2", "3"})
        pods[0] = "127.0.0.4"
        until(lambda: versions() == {"3", "4"})
        if closing := client.close():
            runner.run(closing)


def test_invalid_input_is_not_retried_and_unavailable_backs_off_exponentially(bundle, monkeypatch):
    pauses = []
    monkeypatch.setattr("laya_plugins.client.clients.time", type("", (), {"sleep": pauses.append}))
    with (
        serve("in-process", Plan.on_loopback(bundle())) as server,
        Client(server.address) as client,
        pytest.raises(InvalidInput),
    ):
        client.decide({})
    assert pauses == []
    with Client(f"127.0.0.1:{free_port()}", retries=4) as client, pytest.raises(Unavailable):
        client.decide(RECORD)
    assert [0.02 * 2**n <= pause <= 0.04 * 2**n for n, pause in enumerate(pauses)] == [True] * 4


def test_a_backoff_past_the_deadline_raises_instead():
    retry = retries.RetryState(retries.ServerPool(["a"], 5), timeout=0.01)
    retry.next_attempt()
    with pytest.raises(Overloaded):
        retry.backoff_after(Overloaded("full"))


def test_shutdown_waits_for_calls_in_flight(bundle, tmp_path, monkeypatch):
    plan = Plan.on_loopback(
        bundle(**faulty.parts(tmp_path / "fault")), model=f"{faulty.__name__}:load"
    )
    with ThreadPoolExecutor(1) as pool:
        with serve("in-process", plan) as server:
            client, model_calls = Client(server.address, retries=0), []
            monkeypatch.setattr(faulty.Model, "fault", lambda _: model_calls.append(1) or "heavy")
            call = pool.submit(client.decide_many, [{"amount": n} for n in range(100)])
            until(lambda: model_calls)
        assert call.result().actions == ["allow"] * 100
    client.close()
