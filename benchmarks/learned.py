"""The learned cache on the public texts: its hits and its budget, and what it costs and saves."""

import asyncio
import shutil
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks import streams
from benchmarks.measure import batches, interleave, rate, report, run
from benchmarks.reuse import SEEDS, WINDOW, Replay
from benchmarks.servers import Target
from laya_plugins import Runtime
from laya_plugins.analysis.bench import load_generator
from laya_plugins.build.teach import teach
from laya_plugins.deploy.serve import bento
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from laya_plugins.io.options import ReadOptions

BUDGET = 0.005
SEGMENT_RECORDS = 704
"""The servers take turns on parts of the stream of this size."""


def summary(runs: list[tuple[np.ndarray, np.ndarray]]) -> str:
    hits, changed = np.array([[part.mean() for part in run] for run in runs]).T
    burst = max(np.convolve(run[1], np.ones(WINDOW), "valid").max() for run in runs)
    return (
        f"{np.median(hits):6.1%} (lowest {hits.min():.1%}) at {np.median(changed):.2%}, worst "
        f"{changed.max():.2%}, kept in {sum(changed <= BUDGET)} of {len(runs)}; "
        f"at most {burst:.0f} changed in {WINDOW:,}"
    )


def hit_rates(data: Path, work: Path, name: str) -> None:
    folder, frame, scores, is_training = streams.scored(data, work, name)
    training, traffic = np.flatnonzero(is_training), np.flatnonzero(~is_training)
    labels = streams.read(data, name)["label"]

    def replay(rows: np.ndarray, taught: np.ndarray | None, seed: int) -> tuple:
        examples = None if taught is None else (frame.iloc[taught], scores[taught])
        return Replay(folder, frame.iloc[rows], scores[rows], examples)(
            mode="learned", max_disagreement=BUDGET, seed=seed
        )

    def shifted(is_taught: bool, seed: int) -> tuple:
        """Half of the intents, chosen by the seed, are withheld until the others have ended."""
        intents = np.random.default_rng(seed).permutation(labels.unique())
        is_new = labels.isin(intents[: len(intents) // 2]).to_numpy()
        rows = traffic[np.argsort(is_new[traffic], kind="stable")]
        return replay(rows, training[~is_new[training]] if is_taught else None, seed)

    print(f"\n{name}")
    for title, taught in (("from empty", None), ("taught", training)):
        print(f"  {title:22}{summary([replay(traffic, taught, seed) for seed in SEEDS])}")
        runs = [shifted(taught is not None, seed) for seed in SEEDS]
        print(f"  {title + ', shifted':22}{summary(runs)}", flush=True)


def variants(folder: Path, training: pd.DataFrame) -> dict[str, Path]:
    """Copy the bundle with its cache off, with an empty student, and with a taught one."""
    found = {name: folder.with_name(f"{folder.name}-{name}") for name in ("off", "empty", "taught")}
    for name, copy in found.items():
        shutil.copytree(folder, copy, dirs_exist_ok=True)
        keys = 'mode = "off"' if name == "off" else f'max_disagreement = {BUDGET}\nmode = "learned"'
        manifest = copy / "laya.toml"
        manifest.write_text(manifest.read_text().replace('mode = "exact"', keys))
    teach(found["taught"], training, ReadOptions())
    return found


def in_process(folders: dict[str, Path], records: list[dict]) -> None:
    """Time a hit, with the student as full as this stream makes it, and the learner's share."""
    with Runtime.load(folders["off"]) as model, Runtime.load(folders["taught"]) as cached:
        start, learned_before = time.process_time(), cached.stats()["cache"]["learning_seconds"]
        sources = [source for b in batches(records, 16) for source in cached.decide_many(b).sources]
        stats = cached.stats()["cache"]
        share = (stats["learning_seconds"] - learned_before) / (time.process_time() - start)
        print(f"\nlearning took {share:.2%} of the CPU time; {stats['examples']:,} examples")
        hits = [
            record for record, source in zip(records, sources, strict=False) if source == "learned"
        ]

        def hit_round() -> float:
            """Audits and refusals go to the model, so only the calls that hit are timed."""
            seconds = []
            for _ in range(300):
                record, start = hits.pop(), time.perf_counter()
                if cached.decide(record).source == "learned":
                    seconds.append(time.perf_counter() - start)
            return 1 / np.mean(seconds)

        rounds = {"MiniLM": rate(model.decide, hits[:300]), "a learned hit": hit_round}
        report("one record through decide", interleave(rounds))


def served(folders: dict[str, Path], records: list[dict], size: int, in_flight: int) -> None:
    """Send the stream once to a new BentoML replica of each bundle, `size` texts a request."""
    with (
        launch(bento.command, Plan.on_loopback(folders["off"])) as off,
        launch(bento.command, Plan.on_loopback(folders["empty"])) as empty,
        launch(bento.command, Plan.on_loopback(folders["taught"])) as taught,
    ):
        servers = {"off": off, "empty": empty, "taught": taught}
        targets = {name: Target(server, "banking77") for name, server in servers.items()}
        tallies = {name: load_generator.LoadResult() for name in targets}
        for segment in batches(records, SEGMENT_RECORDS):
            for name, target in targets.items():
                time.sleep(0.2)
                requests = target.requests(batches(segment, size))
                asyncio.run(send_all(target, requests, in_flight, tallies[name]))
        print(f"\nserved on BentoML, {size} a request, {in_flight} in flight")
        for name, tally in tallies.items():
            figures, processes = tally.summary(size), servers[name].processes()
            memory = sum(psutil.Process(p.pid).memory_full_info().uss for p in processes)
            print(
                f"  {name:8}{figures['records_a_second']:6.0f} /s  "
                f"{tallies['off'].seconds / tally.seconds:.2f}x  p50 {figures['p50_ms']:.0f} ms  "
                f"p99 {figures['p99_ms']:.0f} ms  {memory / 1e6:.0f} MB"
            )


async def send_all(
    target: Target, requests: list[bytes], callers: int, tally: load_generator.LoadResult
) -> None:
    async def caller() -> None:
        for request in remaining:
            sent = time.perf_counter()
            await call(request)
            tally.latencies.append(time.perf_counter() - sent)

    async with target.connect() as call:
        remaining, start = iter(requests), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(callers)))
        tally.seconds += time.perf_counter() - start


def main(data: Path, work: Path) -> None:
    for name in streams.TEXTS:
        hit_rates(data, work, name)
    folder, frame, _, is_training = streams.scored(data, work, "banking77")
    folders, records = variants(folder, frame[is_training]), frame[~is_training].to_dict("records")
    in_process(folders, records)
    served(folders, records, 32, 2)
    served(folders, records, 1, 16)


if __name__ == "__main__":
    run(main)
