"""The latency of hits and short texts that share a served MiniLM bundle with long texts."""

import asyncio
import time
from pathlib import Path

import numpy as np

from benchmarks import streams
from benchmarks.measure import run
from benchmarks.servers import Target
from laya_plugins.analysis.bench import load_generator
from laya_plugins.deploy.serve import bento, ray, triton
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch

SHARES = {"hit": 0.2, "short": 0.75, "long": 0.05}
QUESTIONS_IN_A_LONG_TEXT = 25
SECONDS = 20


def requests_of(target: Target, texts: list[str], kinds: np.ndarray, salt: str) -> list[bytes]:
    random = np.random.default_rng(0)
    sizes = {"short": 1, "long": QUESTIONS_IN_A_LONG_TEXT}
    chosen = (
        texts[0] if kind == "hit" else " ".join([*random.choice(texts, sizes[kind]), f"{salt}{n}"])
        for n, kind in enumerate(kinds)
    )
    return target.requests([[{"text": text}] for text in chosen])


async def latencies(target: Target, requests: list[bytes], times: np.ndarray) -> np.ndarray:
    result = np.zeros(len(times))

    async def send(number: int) -> None:
        await call(requests[number])
        result[number] = time.perf_counter() - start - times[number]

    async with target.connect() as call:
        await call(requests[0])
        start = time.perf_counter()
        await load_generator.run_open_loop_async(send, times)
    return result


def main(data: Path, work: Path) -> None:
    folder, frame, _ = streams.stream(data, work, "banking77")
    texts, random = frame["text"][:2000].tolist(), np.random.default_rng(0)
    for title, shares in (("with long texts", SHARES), ("short texts alone", {"short": 1.0})):
        kinds = random.choice(list(shares), 8000, p=list(shares.values()))
        for platform in (ray, bento, triton):
            with launch(platform.command, Plan.on_loopback(folder)) as server:
                target = Target(server, "banking77")
                tally = target.closed_loop(requests_of(target, texts, kinds, "a"), 16, 5)
                half = len(tally.latencies) / tally.seconds / 2
                times = load_generator.arrivals(half, SECONDS, 1, np.random.default_rng(0))
                requests = requests_of(target, texts, kinds, "b")
                taken = 1e3 * asyncio.run(latencies(target, requests, times))
            cells = (
                "{} {:.1f}, {:.1f}".format(
                    k, *np.quantile(taken[kinds[: len(taken)] == k], (0.5, 0.99))
                )
                for k in shares
            )
            name = platform.__name__.rpartition(".")[2]
            print(f"{name}, {title}, {half:.0f} /s; p50, p99 in ms: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    run(main)
