"""Measures rung faults, reloads, a bad canary and overload, under steady load on each platform."""

import asyncio
import contextlib
import itertools
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import run
from laya_plugins import AsyncClient, LayaError
from laya_plugins.analysis.bench import load_generator
from laya_plugins.cli.options import PlatformName
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import Server, launch
from tests import bundles
from tests.platforms import faulty

RATE = 100
HEAVY_CAPACITY = 200
"""The records per second that the faulty model can score with the fault "heavy"."""


class Traffic:
    """Open-loop load with no retries, so that every lost request is counted."""

    def __init__(self, server: Server, model: str) -> None:
        self._client = AsyncClient(server.address, model, retries=0)
        self.answers, self.errors = [], []

    async def __aenter__(self) -> "Traffic":
        await self._client.decide({"amount": 1})
        self._calls, self._loop = [], asyncio.create_task(self._send())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._loop.cancel()
        await asyncio.gather(*self._calls)
        await self._client.close()

    async def until(self, condition) -> float:
        """Wait for a new answer that meets the condition, and return the seconds that it took."""
        start, seen = time.perf_counter(), len(self.answers)
        async with asyncio.timeout(120):
            while not any(condition(decision) for decision, _ in self.answers[seen:]):
                await asyncio.sleep(0.005)
        return time.perf_counter() - start

    async def _send(self) -> None:
        start = time.perf_counter()
        for number in itertools.count():
            await asyncio.sleep(max((due := start + number / RATE) - time.perf_counter(), 0))
            self._calls.append(asyncio.create_task(self._call(number, due)))

    async def _call(self, number: int, due: float) -> None:
        try:
            decision = await self._client.decide({"amount": number % 200})
            self.answers.append((decision, time.perf_counter() - due))
        except LayaError as error:
            self.errors.append(error)


def megabytes(server: Server) -> float:
    return sum(process.memory_info().rss for process in server.processes()) / 1e6


async def faults(server: Server, control: Path) -> None:
    async with Traffic(server, "faulty") as traffic:
        for fault in ("raise", "nan", "hang", "slow"):
            await asyncio.sleep(2)
            control.write_text(fault)
            failover_seconds = await traffic.until(lambda decision: decision.rung == "cpu")
            await asyncio.sleep(1)
            control.unlink()
            recovery_seconds = await traffic.until(lambda decision: decision.rung == "cuda")
            print(
                f"  {fault:6} fails over in {failover_seconds:.2f} s, "
                f"and returns in {recovery_seconds:.1f} s"
            )
    for rung in sorted({decision.rung for decision, _ in traffic.answers}):
        times = [1e3 * seconds for decision, seconds in traffic.answers if decision.rung == rung]
        p50, p99 = np.quantile(times, (0.5, 0.99))
        print(f"  {rung:6} {len(times):,} answers, p50 {p50:.1f} ms, p99 {p99:.0f} ms")
    print(f"  lost {len(traffic.errors)}", flush=True)


def write_version(folder: Path, number: int) -> None:
    """Write a bundle whose scores and flag both encode `number`, to detect mixed versions."""
    rules = f"rule r {{ when: amount >= 0 then: add flag v{number} }}"
    model = bundles.constant(1 - (number + 1) / 1000, (number + 1) / 1000)
    bundles.write(folder, name="changing", version=f"v{number}", onnx=model, rules=rules)


async def reloads(server: Server, folder: Path, candidate: Path) -> None:
    memory = []
    async with Traffic(server, "changing") as traffic:
        for number in range(1, 51):
            write_version(folder, number)
            await traffic.until(lambda decision, version=f"v{number}": decision.version == version)
            memory.append(megabytes(server))
        bundles.write(candidate, name="changing", version="bad", onnx=bundles.constant(0.1, 0.9))
        async with asyncio.timeout(60):
            while b"rolled back" not in server.log.path.read_bytes():
                await asyncio.sleep(0.2)
    decisions = [decision for decision, _ in traffic.answers]
    mixed = sum(
        len({d.version, *d.flags, f"v{round(1000 * d.probabilities['block']) - 1}"}) > 1
        for d in decisions
    )
    print(
        f"  50 reloads: {len(decisions):,} answers, {len(traffic.errors)} lost, {mixed} mixed; "
        f"{memory[4]:.0f} MB after 5, {memory[-1]:.0f} after 50\n"
        f"  a bad canary is rolled back after {sum(d.version == 'bad' for d in decisions)} answers",
        flush=True,
    )


async def overload(server: Server, control: Path) -> None:
    control.write_text("heavy")
    refusals, records = [], [{"amount": n} for n in range(4)]
    async with contextlib.AsyncExitStack() as stack:
        # Use several clients, since Ray's HAProxy allows only 100 concurrent calls per connection.
        new_clients = (AsyncClient(server.address, "faulty", retries=0) for _ in range(8))
        clients = [await stack.enter_async_context(client) for client in new_clients]

        async def send(number: int) -> None:
            start = time.perf_counter()
            try:
                await clients[number % len(clients)].decide_many(records)
            except LayaError:
                refusals.append(1e3 * (time.perf_counter() - start))
                raise

        for load, seconds in ((0.25, 3), (3, 8), (0.25, 3)):
            rate, random = load * HEAVY_CAPACITY / len(records), np.random.default_rng(0)
            summary = (
                await load_generator.run_open_loop_async(
                    send, load_generator.arrivals(rate, seconds, 1, random)
                )
            ).summary(4)
            print(
                f"  {load}x capacity: {summary['records_a_second']:.0f} records/s, p99 "
                f"{summary['p99_ms']:.0f} ms, {summary['errors_by_kind']}, "
                f"{megabytes(server):.0f} MB"
            )
    print(f"  refusals: p50 {np.median(refusals):.0f} ms, p99 {np.quantile(refusals, 0.99):.0f} ms")
    control.unlink()


def main(data: Path, work: Path) -> None:
    for platform in PlatformName:
        root = work / f"faults-{platform}-{time.time_ns()}"
        control, changing, candidate = root / "fault", root / "changing", root / "candidate"
        write_version(changing, 0)
        failing = bundles.write(root / "faulty", name="faulty", **faulty.parts(control))
        settings = {"model": f"{faulty.__name__}:load", "max_queue_rows": 200}
        rollouts = {"watch": True, "candidate": candidate, "rollout": "canary"}
        print(f"\n{platform}")
        with launch(
            platform.platform(), Plan.on_loopback(failing, changing, **settings, **rollouts)
        ) as server:
            asyncio.run(faults(server, control))
            asyncio.run(reloads(server, changing, candidate))
            asyncio.run(overload(server, control))


if __name__ == "__main__":
    run(main)
