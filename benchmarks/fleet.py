"""How long a rollout's steps and a live entry take to reach three loaded replicas.

It also measures what a live list costs each record, beside the same entries in a file.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins import Runtime
from tests import bundles
from tests.platforms.fleet import PARTS, Fleet, run_scenario

ENTRIES = [f"card-{number}" for number in range(100_000)]


def spreads(folder: Path) -> None:
    with Fleet(folder, os.environ.__setitem__) as fleet:
        run_scenario(fleet)
    del os.environ["LAYA_PLUGINS_REDIS_URL"]
    print(f"\n{fleet.requests:,} requests, none of which failed. Seconds:")
    print(f"  {'':34}{'first to last':>14}{'cause to last':>16}")
    for change, (first, last) in fleet.spreads.items():
        print(f"  {change:34}{last - first:14.2f}{last:16.2f}")


def cost(folder: Path) -> None:
    in_file = PARTS | {"live_lists": [], "files": {"lists/stolen.txt": "\n".join(ENTRIES)}}
    records = [{"amount": number % 200, "card": f"card-{number * 99}"} for number in range(8192)]
    with (
        Runtime.load(bundles.write(folder / "file", **in_file)) as fixed,
        Runtime.load(bundles.write(folder / "live", **PARTS)) as live,
    ):
        live.add_to_list("stolen", ENTRIES)
        started = time.perf_counter()
        live.add_to_list("stolen", "one more")
        print(f"\nOne more entry among {len(ENTRIES):,}: {time.perf_counter() - started:.3f} s")
        for size in (1, 256):
            parts = batches(records, size)
            rounds = {"in the file": fixed, "live": live}
            report(
                f"{size} a call",
                interleave({name: rate(r.decide_many, parts, size) for name, r in rounds.items()}),
            )


def main(data: Path, work: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cost(Path(folder))
        spreads(Path(folder))


if __name__ == "__main__":
    run(main)
