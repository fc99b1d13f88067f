"""Three replicas on BentoML and Triton go through two rollouts under load, with a real Redis.

The test checks what happens, and `benchmarks.fleet` prints how long each change took to spread.
"""

import contextlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from laya_plugins import Client, Unavailable
from laya_plugins.deploy.serve.plan import Plan
from shared_core.api.settings import Settings
from shared_core.toolkit.fleets import Operator, apply_command
from tests import bundles
from tests.bundles import AMOUNT, feature
from tests.commands import report
from tests.platforms.servers import serve
from tests.redis_server import Redis
from tests.waiting import until

PARTS = {
    "features": [AMOUNT, feature("card", "id")],
    "rules": "rule stolen { when: card in @stolen then: force block }",
    "live_lists": ["stolen"],
    "files": {"lists/stolen.txt": ""},
}
CARDS = range(100)
PAYMENTS = [{"amount": 1 + card % 50, "card": card} for card in CARDS]
LARGE_PAYMENTS = [payment | {"amount": 900} for payment in PAYMENTS]
KEY = "laya:rollout:1:payments"


class Fleet(contextlib.ExitStack):
    def __init__(self, folder, set_variable):
        super().__init__()
        self.redis, self.trace = self.enter_context(Redis(folder)), folder / "trace"
        set_variable("LAYA_PLUGINS_REDIS_URL", self.redis.url)
        self.served = bundles.write(folder / "v1", **PARTS)
        self.good = bundles.write(folder / "v2", version="v2", **PARTS)
        lenient = PARTS["rules"] + " rule oops { when: amount > 500 then: force allow }"
        self.bad = bundles.write(folder / "v3", version="v3", **PARTS | {"rules": lenient})
        self._link = folder / "candidate"
        settings = self.redis.settings | {"watch": True, "candidate": self._link}
        settings |= {"rollout": "canary", "canary_steps": [0.2, 0.5], "canary_hold_seconds": 1e6}
        settings |= {"trace_dir": self.trace, "max_candidate_slowdown": 1e9}
        self.servers = [
            self.enter_context(serve(platform, Plan.on_loopback(self.served, **settings)))
            for platform in ("bento", "triton", "triton")
        ]
        addresses = [server.address for server in self.servers]
        self._clients = [self.enter_context(Client(a, "payments", timeout=120)) for a in addresses]
        self.traffic, self.requests, self._stop = PAYMENTS, 0, threading.Event()
        self.spreads = {}
        """For each change: when the first and the last replica showed it, since its cause."""
        pool = self.enter_context(ThreadPoolExecutor(2))
        self.callback(self._stop.set)
        self._callers = [pool.submit(self._call, addresses) for _ in range(2)]

    def _call(self, addresses):
        with Client(addresses, "payments", timeout=120) as client:
            while not self._stop.wait(0.002):
                client.decide_many(self.traffic[self.requests % 10 :: 10])
                self.requests += 1

    def stop_load(self):
        """Raises if any request has failed."""
        self._stop.set()
        for caller in self._callers:
            caller.result()

    def cards(self, replica, **wanted):
        """Return the cards whose decisions have some field's value."""
        [(name, value)] = wanted.items()
        decisions = self._clients[replica].decide_many(PAYMENTS)
        return {card for card in CARDS if getattr(decisions[card], name) == value}

    def wait_for_all(self, change, is_shown, since=None):
        """Wait until `is_shown(replica)` is true of each, and note when it became so."""
        since, times = since or time.monotonic(), {}

        def all_show_it():
            for replica in {0, 1, 2} - times.keys():
                if is_shown(replica):
                    times[replica] = time.monotonic() - since
            return len(times) == 3

        until(all_show_it, 600)
        self.spreads[change] = min(times.values()), max(times.values())

    def offer(self, candidate):
        (link := self._link.with_name("next")).symlink_to(candidate)
        link.replace(self._link)

    def end_hold(self):
        """Move the step's start into the past, in place of waiting for `canary_hold_seconds`."""
        for field, value in self.redis.client.hgetall(KEY).items():
            if field.startswith(b"progress"):
                self.redis.client.hset(
                    KEY, field, json.dumps(json.loads(value) | {"step_began_at": 0})
                )

    def kill_and_restart(self, replica):
        for process in (server := self.servers[replica]).processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        server.stop()
        server.start()
        self._clients[replica] = self.enter_context(Client(server.address, "payments", timeout=120))
        until(partial(self._answers, replica))

    def _answers(self, replica):
        with contextlib.suppress(Unavailable):
            return self._clients[replica].decide(PAYMENTS[0])


def run_scenario(fleet):
    def same_on_all(**wanted):
        first, *others = (fleet.cards(replica, **wanted) for replica in range(3))
        assert others == [first] * 2
        return first

    def command(*arguments):
        return report(*arguments[:2], fleet.served, *arguments[2:])

    fleet.offer(fleet.bad)
    fleet.wait_for_all("first step of a bad candidate", lambda r: fleet.cards(r, version="v3"))
    fleet.traffic = LARGE_PAYMENTS
    fleet.wait_for_all("automatic rollback", lambda r: not fleet.cards(r, version="v3"))
    [rolled_back] = command("rollout", "status")["rolled_back"]
    assert rolled_back["reason"].startswith("disagreement")

    fleet.traffic = PAYMENTS
    fleet.offer(fleet.good)
    fleet.wait_for_all("first step of a good candidate", lambda r: fleet.cards(r, version="v2"))
    first_step = same_on_all(version="v2")
    fleet.kill_and_restart(0)
    assert same_on_all(version="v2") == first_step != set(CARDS)

    stolen = {min(first_step), min(set(CARDS) - first_step)}
    command("lists", "add", "stolen", *stolen)
    fleet.wait_for_all("a live entry", lambda r: fleet.cards(r, action="block") == stolen)
    command("lists", "add", "stolen", *stolen, "--expires-in", "1s")
    expiry = time.monotonic() + 1
    fleet.wait_for_all("its expiry", lambda r: not fleet.cards(r, action="block"), expiry)

    fleet.end_hold()
    fleet.wait_for_all("second step", lambda r: fleet.cards(r, version="v2") > first_step)
    assert same_on_all(version="v2") != set(CARDS)
    fleet.end_hold()
    fleet.wait_for_all("promotion", lambda r: not fleet.cards(r, version="v1"))
    with contextlib.closing(Operator(fleet.served, Settings.resolve())) as operator:
        apply_command(operator.fleet, "rollback")  # the command line would wait for the replicas
    fleet.wait_for_all("an operator's rollback", lambda r: not fleet.cards(r, version="v2"))
    fleet.stop_load()
