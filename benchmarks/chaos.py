"""Ten minutes of load on each platform, with faults picked at random from a seed.

It fails unless every request is answered or cleanly refused, no answer breaks a rule, and the trace
holds every answer. A refusal is clean if it is a typed error and the records were not decided.
"""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import argument_parser
from laya_plugins import Client, DeadlineExceeded, Overloaded, Unavailable
from laya_plugins.cli.options import PlatformName
from laya_plugins.deploy.serve.plan import free_port
from tests import bundles
from tests.platforms import faulty
from tests.platforms.servers import PROGRAM, ROOT
from tests.redis_server import Redis
from tests.waiting import until

CALLERS = 4
MAX_ORDERS = 3
FEATURES = [bundles.AMOUNT, bundles.feature("event", "id"), bundles.feature("user", "id")]
FEATURES += [{"name": "orders", "type": "count", "by": "user", "id": "event"}]


class Deployment:
    """A `laya-plugins serve` process with its Redis, and the faults that can befall them."""

    def __init__(self, platform: str, root: Path, redis: Redis, rng: random.Random) -> None:
        self._root, self._redis, self._random = root, redis, rng
        self.address, self.trace = f"127.0.0.1:{(port := free_port())}", root / "trace"
        self._command = [PROGRAM, "serve", root / "bundle", "--on", platform]
        self._command += ["--grpc-port", str(port), "--http-port", str(free_port())]
        settings = {"model": f"{faulty.__name__}:load", "redis_url": redis.url, "watch": 1}
        self.environment = os.environ | {
            f"LAYA_PLUGINS_{name.upper()}": str(value)
            for name, value in (settings | {"trace_dir": self.trace}).items()
        }
        self.reload()

    def start(self) -> None:
        with (log := self._root / f"serve-{time.time_ns()}.log").open("w") as output:
            self._process = subprocess.Popen(
                self._command, env=self.environment, cwd=ROOT, stderr=output
            )
        until(lambda: ": gRPC at " in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def stop(self) -> None:
        self._process.terminate()
        assert self._process.wait() == 0

    def restart(self) -> None:
        self.stop()
        if (control := self._root / "fault").exists() and control.read_text() == "hang":
            control.unlink()  # a model's first calls have no deadline, so it would never load
        self.start()

    def reload(self) -> None:
        """Switch to a version whose name is the amount above which its rules forbid `allow`."""
        limit = self._random.randrange(20, 90)
        rules = f"rule dear {{ when: amount > {limit}  then: forbid allow }}\n"
        rules += (
            f"rule fast {{ when: orders[1d] > {MAX_ORDERS}  if_missing: match  then: force block }}"
        )
        folder = self._root / f"bundle-{time.time_ns()}"
        parts = faulty.parts(self._root / "fault")
        bundles.write(folder, version=str(limit), features=FEATURES, rules=rules, **parts)
        (link := self._root / "next").symlink_to(folder)
        link.replace(self._root / "bundle")

    def pause_redis(self) -> None:
        with self._redis.paused():
            time.sleep(self._random.uniform(0.2, 5))

    def toggle_a_rung_fault(self) -> None:
        """Break the first rung or mend it. A fault lasts through the other faults that follow."""
        if (control := self._root / "fault").exists():
            control.unlink()
        else:
            control.write_text(self._random.choice(["raise", "nan", "hang", "slow"]))


def call(address: str, caller: int, stop: threading.Event) -> list[tuple[list[dict], object]]:
    """Send requests with no retries. Each user belongs to one caller, so its order is known."""
    rng, events, calls = random.Random(caller), itertools.count(), []
    with Client(address, "payments", retries=0, timeout=60) as client:
        while not stop.wait(0.02):
            numbers = itertools.islice(events, rng.choice([1, 1, 1, 4, 16]))
            records = [
                {
                    "amount": rng.randrange(200),
                    "event": f"{caller}-{number}",
                    "user": f"{caller}-{number // 400}-{rng.randrange(100)}",
                }
                for number in numbers
            ]
            try:
                calls.append((records, client.decide_many(records)))
            except Exception as error:
                calls.append((records, error))
    return calls


def check(calls: list[tuple[list[dict], object]], trace: Path) -> tuple[Counter, Counter]:
    """Return what happened, and the violations, judged from the callers' records and the files."""
    lines = (line for file in trace.glob("trace-*") for line in file.read_bytes().splitlines())
    entries = [entry for entry in map(json.loads, lines) if entry["type"] == "decision"]
    traced = {entry["ids"]["event"]: entry for entry in entries}
    outcomes, violations, orders = Counter(), Counter(), Counter()
    for records, answer in calls:
        if isinstance(answer, Exception):
            outcomes[f"refused: {re.sub(r' [0-9.:]{9,}', '', str(answer))[:80]}"] += 1
            is_typed = isinstance(answer, Overloaded | Unavailable)
            violations["unclean refusal"] += not is_typed or isinstance(answer, DeadlineExceeded)
            violations["decided and not answered"] += records[0]["event"] in traced
            continue
        outcomes["answered requests"] += 1
        for record, decision in zip(records, answer, strict=True):
            orders[record["user"]] += 1
            count, entry = orders[record["user"]], traced.get(record["event"], {})
            outcomes[f"decisions by {decision.rung}"] += 1
            outcomes["decisions without their window"] += bool(decision.unknown_rules)
            is_dear = record["amount"] > int(decision.version)
            violations["forbidden action"] += is_dear and decision.action == "allow"
            violations["velocity rule missed"] += count > MAX_ORDERS and decision.action != "block"
            violations["not in the trace"] += entry.get("id") != decision.id
            total = entry.get("counts", {}).get("orders[1d]")
            violations["wrong total"] += total not in (None, count)
    return outcomes, violations


def run_on(platform: str, seconds: float, seed: int) -> bool:
    rng, stop, faults = random.Random(seed), threading.Event(), Counter()
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        deployment = Deployment(platform, root, stack.enter_context(Redis(root)), rng)
        choices = [deployment.reload, deployment.pause_redis, deployment.toggle_a_rung_fault] * 2
        with ThreadPoolExecutor(CALLERS) as pool, contextlib.ExitStack() as running:
            deployment.start()
            running.callback(deployment.stop), running.callback(stop.set)
            callers = [pool.submit(call, deployment.address, n, stop) for n in range(CALLERS)]
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                time.sleep(rng.uniform(1, 6))
                (fault := rng.choice([*choices, deployment.restart]))()
                faults[fault.__name__] += 1
        outcomes, violations = check([c for f in callers for c in f.result()], deployment.trace)
        (root / "fault").unlink(missing_ok=True)
        command = [PROGRAM, "audit", "verify", deployment.trace, "--sealed", "--json"]
        audit = subprocess.run(command, env=deployment.environment, cwd=ROOT, capture_output=True)
        violations["audit verify fails"] += audit.returncode
        if violations.total():
            kept = shutil.copytree(root, f"{root}-kept", symlinks=True)
            print(f"The logs and trace are in {kept}. The audit: {audit.stdout[:2000]}")
    print(f"\n{platform}, seed {seed}: {dict(faults)}")
    for name, count in [*sorted(outcomes.items()), *violations.items()]:
        print(f"  {count:9,}  {name}", flush=True)
    return not violations.total()


def main(data: Path, work: Path, platforms=tuple(PlatformName), seconds=600.0, seed=0) -> None:
    if not all([run_on(platform, seconds, seed) for platform in platforms]):  # noqa: C419
        sys.exit("a guarantee was broken")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--on", nargs="+", choices=list(PlatformName), default=list(PlatformName))
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    main(arguments.data, arguments.work, arguments.on, arguments.seconds, arguments.seed)
