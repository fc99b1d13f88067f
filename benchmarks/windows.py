"""Windows on Redis, with the default settings: a burst from eight processes, and failovers."""

import contextlib
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measure import run
from laya_plugins import Runtime
from tests import bundles
from tests.redis_server import Redis, Sentinel

USERS = 1000
FEATURES = [bundles.AMOUNT, bundles.feature("event", "id"), bundles.feature("user", "id")]
FEATURES += [{"name": "orders", "type": "count", "by": "user", "id": "event"}]
RULES = "rule fast { when: orders[1h] > 3  if_missing: skip  then: force block }"


def send(folder: Path, url: str, caller: int, size: int, until: float) -> np.ndarray:
    """Decide batches until a time. Returns `[records, 3]`: the user, the total and the time."""
    random, events, rows = np.random.default_rng(caller), itertools.count(), []
    with Runtime.load(folder, redis_url=url, threads=1) as runtime:
        while time.time() < until:
            users = random.integers(USERS, size=size).tolist()
            records = [{"amount": 1, "user": u, "event": f"{caller}-{next(events)}"} for u in users]
            totals = runtime.decide_many(records)._batch.counts[:, 0]
            rows.append(np.column_stack([users, totals, np.full(size, time.time())]))
    return np.vstack(rows)


@contextlib.contextmanager
def callers(folder: Path, url: str, count: int, size: int, seconds: float) -> Iterator[list]:
    """Run `send` in several processes. The yielded list gets their results when the block ends."""
    until, results = time.time() + seconds, []
    with multiprocessing.get_context("fork").Pool(count) as pool:
        calls = pool.starmap_async(send, [(folder, url, n, size, until) for n in range(count)])
        yield results
        results += calls.get()


def stored_events(redis: Redis) -> int:
    keys = redis.client.keys("laya:window:*")
    return sum(redis.client.zlexcount(key, "[r", "(s") for key in keys if b":state" not in key)


def burst(folder: Path, scratch: Path) -> None:
    with Redis(scratch) as redis:
        with callers(folder, redis.url, 8, 256, 30) as results:
            pass
        users, totals, _ = np.vstack(results).T
        by_user = (np.sort(totals[users == user]) for user in range(USERS))
        inexact = sum(not np.array_equal(seen, np.arange(len(seen)) + 1) for seen in by_user)
        print(
            f"\n8 processes, batches of 256, 30 s: {len(totals):,} records, "
            f"{np.isnan(totals).sum()} missing, {stored_events(redis):,} in Redis; "
            f"{inexact} of {USERS} keys did not see each total from 1 up exactly once"
        )


def failover(folder: Path, scratch: Path, fault: str) -> None:
    with Sentinel(scratch) as redis, contextlib.ExitStack() as faults:
        with callers(folder, redis.url, 2, 16, 15) as results:
            time.sleep(5)
            failed_at = time.time()
            if fault == "killed":
                redis.primary.kill()
            elif fault == "frozen":
                faults.enter_context(redis.primary.paused())
            else:
                redis.sentinel.client.sentinel_failover("main")
        _, totals, times = np.vstack(results).T
        missing = np.isnan(totals)
        print(
            f"  {fault:8}{len(totals):9,} records; {missing.sum():7,} had no total; counting "
            f"resumed after {times[missing].max(initial=failed_at) - failed_at:.1f} s; "
            f"{len(totals) - stored_events(redis.replica)} events were lost",
            flush=True,
        )


def main(data: Path, work: Path) -> None:
    folder = bundles.write(work / "orders", features=FEATURES, rules=RULES)
    with tempfile.TemporaryDirectory() as scratch:
        burst(folder, Path(scratch))
        print("\nA Sentinel failover under 2 processes, batches of 16. The primary is:")
        for fault in ("killed", "frozen", "replaced"):
            failover(folder, Path(scratch), fault)


if __name__ == "__main__":
    run(main)
