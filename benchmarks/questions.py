"""`/v1/systemone` against upstream's `laya-serve`, on one checkpoint with a MiniLM encoder."""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import aiohttp
import numpy as np

from benchmarks import streams
from benchmarks.measure import interleave, report, run
from laya_plugins import pack
from laya_plugins.cli.options import PlatformName
from laya_plugins.deploy.serve.plan import Command, Plan
from laya_plugins.deploy.serve.server import launch
from tests import checkpoints

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
REQUESTS = 256
ROUNDS = 4


def checkpoint(folder: Path) -> Path:
    """Write a checkpoint. Its head is untrained, which does not change how fast it runs."""
    import transformers

    if not folder.exists():
        parts = (
            loader.from_pretrained(ENCODER)
            for loader in (transformers.AutoModel, transformers.AutoTokenizer)
        )
        checkpoints.save(folder, *parts, head_layers=2)
    return folder


def upstream(source: Path, plan: Plan, _: Path) -> Command:
    environment = {
        "LAYA_HOST": "127.0.0.1",
        "LAYA_PORT": str(plan.http_port),
        "LAYA_EXTRA_MODELS": json.dumps({"minilm": str(source)}),
        "LAYA_MODELS": "minilm",
        "LAYA_DEFAULT_MODEL": "minilm",
        "LAYA_MAX_CONCURRENT": "128",  # the default rejects requests beyond 16
        "LAYA_LOG_LEVEL": "warning",
        "HF_HUB_OFFLINE": "1",
    }
    program = os.fspath(Path(sys.executable).with_name("laya-serve"))
    return Command([program], environment, partial(plan.responds_ok, "/health"))


def traffic(texts: Iterator[str], repeated: float, random: np.random.Generator) -> list[str]:
    """Return one round's texts, of which the share `repeated` repeat an earlier one."""
    repeats = set(1 + random.permutation(REQUESTS - 1)[: int(repeated * REQUESTS)])
    states: list[str] = []
    for number in range(REQUESTS):
        states.append(states[random.integers(number)] if number in repeats else next(texts))
    return states


async def send(url: str, states: list[str], callers: int, statuses: Counter) -> float:
    waiting, questions = iter(states), {"team": checkpoints.CHOICE}

    async def call() -> None:
        for state in waiting:
            body = {"model": "minilm", "state": state, "questions": questions}
            async with session.post(f"{url}/v1/systemone", json=body) as response:
                statuses[response.status] += 1
                await response.read()

    async with aiohttp.ClientSession() as session:
        start = time.perf_counter()
        await asyncio.gather(*(call() for _ in range(callers)))
        return len(states) / (time.perf_counter() - start)


def compare(urls: dict[str, str], texts: list[str]) -> None:
    """Each server gets the same requests."""
    sources = {name: (iter(texts), np.random.default_rng(0), Counter()) for name in urls}

    def run_round(name: str, callers: int, repeated: float) -> float:
        fresh, random, statuses = sources[name]
        return asyncio.run(send(urls[name], traffic(fresh, repeated, random), callers, statuses))

    for callers in (16, 64):
        for repeated in (0, 0.5):
            rounds = {name: partial(run_round, name, callers, repeated) for name in urls}
            report(f"{callers} callers, {repeated:.0%} repeated", interleave(rounds, ROUNDS))
    print("  statuses:", {name: dict(source[2]) for name, source in sources.items()})


def main(data: Path, work: Path) -> None:
    source = checkpoint(work / "minilm")
    folder = pack(source, question=checkpoints.CHOICE, out=work / "team", overwrite=True)
    texts = list(dict.fromkeys(streams.read(data, "banking77")["text"]))
    with (
        launch(partial(upstream, source), Plan.on_loopback()) as peer,
        launch(PlatformName.BENTO.platform(), Plan.on_loopback(folder)) as bento,
        launch(PlatformName.RAY.platform(), Plan.on_loopback(folder)) as ray,
    ):
        compare({"laya-serve": peer.url, "BentoML": bento.url, "Ray Serve": ray.url}, texts)


if __name__ == "__main__":
    run(main)
