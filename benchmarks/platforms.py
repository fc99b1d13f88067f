"""The served bundle against a no-op handler, and on Ray against Ray's batching tutorial.

Requests carry distinct records over gRPC on loopback, with the cache off.
"""

import asyncio
import statistics
from functools import partial
from pathlib import Path

from tritonclient.grpc import service_pb2

from benchmarks import servers, workload
from benchmarks.measure import batches, interleave, report, run
from laya_plugins.analysis.bench.load_generator import LoadResult

PLATFORMS = ("ray-default", "ray", "bento", "triton")
IN_FLIGHT = 16
ROUNDS = 21  # many short rounds, so that a burst of other work on the machine affects only a few
OPEN_SECONDS = 6


def per_second(tally: LoadResult) -> float:
    return len(tally.latencies) / tally.seconds


def print_latency(title: str, tally: LoadResult) -> None:
    summary = tally.summary(1)
    print(
        f"  {title:44} {per_second(tally):7,.0f} /s  p50 {summary['p50_ms']:6.1f} ms  "
        f"p99 {summary['p99_ms']:6.1f} ms  errors {summary['errors']}",
        flush=True,
    )


def throughput(platform: str, targets: dict, records: list[dict]) -> dict[str, float]:
    singles = {
        name: target.requests(batches(records[:3000], 1)) for name, target in targets.items()
    }

    def run_round(name: str) -> float:
        return per_second(targets[name].closed_loop(singles[name], IN_FLIGHT, 0.4))

    rates = interleave({name: partial(run_round, name) for name in targets}, ROUNDS)
    report(f"{platform}: one record a request", rates)
    for name, target in targets.items():
        cpu_before = target.cpu_seconds()
        answered = len(target.closed_loop(singles[name], IN_FLIGHT, 2).latencies)
        cpu_per_request = (target.cpu_seconds() - cpu_before) / answered
        print(f"  {name}: server CPU {cpu_per_request * 1e6:,.0f} us a request")
    return {name: statistics.median(target_rates) for name, target_rates in rates.items()}


def latencies(targets: dict, capacity: float, records: list[dict]) -> None:
    for size, rate in ((1, capacity / 2), (64, 200)):
        for name in ("no-op", "laya"):
            requests = targets[name].requests(batches(records[:12_800], size))
            tally = targets[name].open_loop(requests, rate, OPEN_SECONDS)
            print_latency(f"{name}, {size} a request, open loop", tally)


def handle_calls(target: servers.Target, record: dict) -> None:
    async def measure(callee: str) -> float:
        async with target.connect() as call:
            answer = await call(target.requests([[record | {"whom": callee}]])[0])
        return float(service_pb2.ModelInferResponse.FromString(answer).raw_output_contents[0][4:])

    rounds = {name: lambda name=name: asyncio.run(measure(name)) for name in ("no_op", "laya")}
    report("ray: calls through a handle", interleave(rounds, 5))


def main(data: Path, work: Path) -> None:
    records = workload.build(workload.bank_marketing(data), work / "table")
    medians = {}
    for platform in PLATFORMS:
        with servers.start(platform, work / "table") as targets:
            handles = targets.pop("handles", None)
            medians[platform] = rates = throughput(platform, targets, records)
            if "laya" in rates:
                latencies(targets, rates["laya"], records)
            if handles:
                handle_calls(handles, records[0])
    ratio = medians["ray"]["laya"] / medians["ray-default"]["tutorial"]
    print(f"\nray: {ratio:.2f}x the tutorial's deployment on default settings")


if __name__ == "__main__":
    run(main)
