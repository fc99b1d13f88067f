"""Ten minutes of distinct records on BentoML, through a similarity cache that keeps evicting."""

import asyncio
from pathlib import Path

import numpy as np

from benchmarks import workload
from benchmarks.faults import megabytes
from benchmarks.measure import run
from laya_plugins import AsyncClient
from laya_plugins.analysis.bench import load_generator
from laya_plugins.deploy.serve import bento
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import Server, launch

RATE = 100
RECORDS = 8


async def soak(server: Server, records: list[dict]) -> None:
    random = np.random.default_rng(0)
    async with AsyncClient(server.address, "table", retries=0) as client:

        async def send(_: int) -> None:
            drawn = random.integers(len(records), size=RECORDS)
            await client.decide_many(
                [records[index] | {"age": random.uniform(18, 90)} for index in drawn]
            )

        for minute in range(1, 11):
            tally = await load_generator.run_open_loop_async(
                send, load_generator.arrivals(RATE, 60, 3, random)
            )
            print(
                f"  minute {minute:2}: {megabytes(server):.1f} MB, {tally.errors.total()} errors",
                flush=True,
            )


def main(data: Path, work: Path) -> None:
    folder = work / "soak"
    records = workload.build(workload.bank_marketing(data), folder, cache="similar")
    manifest = (folder / "laya.toml").read_text()
    keys = 'mode = "similar", size = 10000, bypass = "never"'
    (folder / "laya.toml").write_text(manifest.replace('mode = "similar"', keys))
    print("\nSoak")
    with launch(bento.command, Plan.on_loopback(folder, watch=True)) as server:
        asyncio.run(soak(server, records))


if __name__ == "__main__":
    run(main)
