"""A server's CPU time for a decision, and what Redis adds: the 200-tree bundle, with 50 rules."""

import shutil
import tempfile
import tomllib
from itertools import count
from pathlib import Path

import tomli_w

from benchmarks import workload
from benchmarks.measure import batches, rate, report, run, take_turns
from benchmarks.servers import Target
from laya_plugins import Runtime
from laya_plugins.cli.options import On
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from tests.redis_server import Redis

SECONDS = 4
WINDOW = [{"name": "event", "type": "id"}, {"name": "user", "type": "id"}]
WINDOW += [{"name": "orders", "type": "count", "by": "user", "id": "event"}]


def served(folder: Path, records: list[dict]) -> None:
    print("\nServer CPU for a decision, in us, and its ratio to a lone record's")
    for on in On:
        with launch(on.platform(), Plan.private(folder, threads=1)) as server:
            target, costs = Target(server, "table"), []
            for size in (1, 64, 1024):
                requests, before = target.requests(batches(records, size)), target.cpu_seconds()
                answered = len(target.closed_loop(requests, 16, SECONDS).latencies) * size
                costs.append(1e6 * (target.cpu_seconds() - before) / answered)
                print(f"  {on:7}{size:5} a request {costs[-1]:9.1f} {costs[-1] / costs[0]:8.3f}x")


def with_redis(folder: Path, records: list[dict], work: Path) -> None:
    def variant(name: str, rule: str = "", **keys: object) -> Path:
        copy = shutil.copytree(folder, work / name, dirs_exist_ok=True)
        (copy / "laya.toml").write_text(tomli_w.dumps(manifest | keys))
        (copy / "rules.laya").write_text((folder / "rules.laya").read_text() + rule)
        return copy

    manifest, events = tomllib.loads((folder / "laya.toml").read_text()), count()
    rule = "rule fast { when: orders[1h] > 99 if_missing: skip then: add flag fast }"
    windowed = variant("windowed", rule, features=manifest["features"] + WINDOW)
    shared = variant("shared", cache={"size": 1, "bypass": "never"})
    with tempfile.TemporaryDirectory() as scratch, Redis(scratch) as redis:
        runtimes = {
            "the model, and no window": Runtime.load(folder, threads=1),
            "a window in memory": Runtime.load(windowed, threads=1),
            "a window on Redis": Runtime.load(windowed, threads=1, **redis.settings),
            "a shared hit, in the model's place": Runtime.load(shared, threads=1, **redis.settings),
        }
        for size in (1, 64):

            def round_(runtime: Runtime, size: int = size):
                def timed() -> float:
                    own = [
                        r | {"event": (n := next(events)), "user": n % 999} for r in records[:1280]
                    ]
                    return rate(runtime.decide_many, batches(own, size), size)()

                return timed

            rounds = {name: round_(runtime) for name, runtime in runtimes.items()}
            report(f"In process, {size} record(s) a call", take_turns(rounds))
        for runtime in runtimes.values():
            runtime.close()


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    served(work / "table", records)
    with_redis(work / "table", records, work)


if __name__ == "__main__":
    run(main)
