"""Server CPU time per decision, and the cost of Redis, for the 200-tree bundle with 50 rules."""

import shutil
import tempfile
import tomllib
from itertools import count
from pathlib import Path

import tomli_w

from benchmarks import workload
from benchmarks.measure import batches, interleave, rate, report, run
from benchmarks.servers import Target
from laya_plugins import Runtime
from laya_plugins.cli.options import PlatformName
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from tests.redis_server import Redis

SECONDS = 4
WINDOW_FEATURES = [{"name": "event", "type": "id"}, {"name": "user", "type": "id"}]
WINDOW_FEATURES += [{"name": "orders", "type": "count", "by": "user", "id": "event"}]


def server_cpu(folder: Path, records: list[dict]) -> None:
    print("\nServer CPU for a decision, in us, and its ratio to a lone record's")
    for platform in PlatformName:
        with launch(platform.platform(), Plan.on_loopback(folder, threads=1)) as server:
            target, costs = Target(server, "table"), []
            for size in (1, 64, 1024):
                requests, cpu_before = target.requests(batches(records, size)), target.cpu_seconds()
                answered = len(target.closed_loop(requests, 16, SECONDS).latencies) * size
                costs.append(1e6 * (target.cpu_seconds() - cpu_before) / answered)
                print(
                    f"  {platform:7}{size:5} a request {costs[-1]:9.1f} "
                    f"{costs[-1] / costs[0]:8.3f}x"
                )


def with_redis(folder: Path, records: list[dict], work: Path) -> None:
    def variant(name: str, rule: str = "", **keys: object) -> Path:
        copy = shutil.copytree(folder, work / name, dirs_exist_ok=True)
        (copy / "laya.toml").write_text(tomli_w.dumps(manifest | keys))
        (copy / "rules.laya").write_text((folder / "rules.laya").read_text() + rule)
        return copy

    manifest, events = tomllib.loads((folder / "laya.toml").read_text()), count()
    rule = "rule fast { when: orders[1h] > 99 if_missing: skip then: add flag fast }"
    windowed = variant("windowed", rule, features=manifest["features"] + WINDOW_FEATURES)
    shared = variant("shared", cache={"size": 1, "bypass": "never"})
    with tempfile.TemporaryDirectory() as scratch, Redis(Path(scratch)) as redis:
        runtimes = {
            "the model, and no window": Runtime.load(folder, threads=1),
            "a window in memory": Runtime.load(windowed, threads=1),
            "a window on Redis": Runtime.load(windowed, threads=1, **redis.settings),
            "a shared hit, in the model's place": Runtime.load(shared, threads=1, **redis.settings),
        }
        for size in (1, 64):

            def make_round(runtime: Runtime, size: int = size):
                def timed() -> float:
                    event_records = [
                        r | {"event": (n := next(events)), "user": n % 999} for r in records[:1280]
                    ]
                    return rate(runtime.decide_many, batches(event_records, size), size)()

                return timed

            rounds = {name: make_round(runtime) for name, runtime in runtimes.items()}
            report(f"In process, {size} record(s) a call", interleave(rounds))
        for runtime in runtimes.values():
            runtime.close()


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    server_cpu(work / "table", records)
    with_redis(work / "table", records, work)


if __name__ == "__main__":
    run(main)
