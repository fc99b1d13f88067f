"""The served bundle beside a no-op handler, and on Ray beside the batching tutorial's deployment.

One distinct record a request, 16 in flight, over gRPC on loopback, with the cache off.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import servers, workload
from benchmarks.measure import arguments, batches, report, take_turns

IN_FLIGHT = 16
REQUESTS = {"ray-default": 200, "ray": 500, "bento": 1200, "triton": 1200}
ROUNDS = 21  # many short ones, so that a neighbour's burst of work falls on few


def compare(platform: str, folder: Path, records: list[dict]) -> dict[str, list[float]]:
    singles = batches(records[: REQUESTS[platform]], 1)
    with servers.start(platform, folder) as targets:
        rounds = {
            name: partial(target.closed_loop, target.requests(singles), IN_FLIGHT)
            for name, target in targets.items()
        }
        rates = take_turns(rounds, ROUNDS)
        report(f"{platform}: requests", rates)
        for name, target in targets.items():
            before = target.cpu_seconds()
            rounds[name]()
            cpu = (target.cpu_seconds() - before) / len(singles)
            lone = 1e3 / target.closed_loop(target.requests(singles[:100]), 1)
            print(f"  {name}: server CPU {cpu * 1e6:,.0f} us a request; then alone, {lone:.2f} ms")
    return rates


def main(data: Path, platforms: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        records = workload.build(workload.bank_marketing(data), Path(folder))
        rates = {platform: compare(platform, Path(folder), records) for platform in platforms}
    if {"ray", "ray-default"} <= rates.keys():
        ours, peer = rates["ray"]["laya"], rates["ray-default"]["tutorial"]
        ratio = statistics.median(ours) / statistics.median(peer)
        print(f"\nray: {ratio:.2f}x the tutorial's deployment on default settings")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--on", nargs="+", choices=list(REQUESTS), default=list(REQUESTS))
    options = parser.parse_args()
    main(options.data, options.on)
