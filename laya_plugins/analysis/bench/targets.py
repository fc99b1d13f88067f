"""A run of `bench`, on a bundle in this process or on a server."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from laya_plugins.analysis.bench import load_generator
from laya_plugins.client.clients import AsyncClient
from shared_core.api.errors import InvalidInput, RuleConflict
from shared_core.toolkit.batches import Floats
from shared_core.toolkit.wire import calls

if TYPE_CHECKING:
    from shared_core.toolkit.pipelines import Pipeline

STAGE_SECONDS = 0.5


class Load(NamedTuple):
    requests: Sequence[list[Any]]
    """Each one's records. They are sent in turn, and again from the first when they run out."""
    seconds: float
    warm_up: float
    concurrency: int
    times: Floats | None
    """For an open loop: when each is due."""


def on_bundle(bundle: Path, load: Load) -> dict[str, Any]:
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import Runtime

    with Runtime(bundle, Settings.resolve().offline()) as runtime:
        requests = itertools.cycle(load.requests)  # on from the warm-up's, or they would be cached
        sources: Counter[str] = Counter()

        def send(_: int) -> None:
            records = next(requests)
            if len(records) == 1:
                sources[runtime.decide(records[0]).source or ""] += 1
            else:
                sources.update(map(str, runtime.decide_many(records).sources))

        if load.times is None:
            load_generator.flat_out(send, 1, load.warm_up)
            sources.clear()
            tally = load_generator.flat_out(send, load.concurrency, load.seconds)
        else:
            if load.warm_up:
                load_generator.on_schedule(
                    send, load.times[: 1 + load.times.searchsorted(load.warm_up)]
                )
            sources.clear()
            tally = load_generator.on_schedule(send, load.times)
        rung = next(name for name, state in runtime.rungs.items() if state == "up")
        return tally.summary(len(load.requests[0])) | {
            "rung": rung,
            "sources": dict(sources),
            "microseconds_a_request_by_stage": _stages(runtime._current(), requests),
        }


def _stages(pipeline: "Pipeline", requests: Iterator[list[Any]]) -> dict[str, float]:
    """Microseconds a request by stage, measured in a separate pass after the run."""
    from shared_core.toolkit.pipelines import run_stages

    seconds: defaultdict[str, float] = defaultdict(float)
    count, end = 0, time.perf_counter() + STAGE_SECONDS
    while not count or time.perf_counter() < end:
        start = time.perf_counter()
        run_stages(pipeline, batch := pipeline.parser.many(next(requests)))
        for row in range(len(batch)):
            pipeline.reporter.decision(batch, row, "", row)
        parsed, ruled, scored, decided = batch.timestamps
        seconds["parse"] += parsed - start
        seconds["rules"] += ruled - parsed
        seconds["cache"] += scored - ruled - batch.model_seconds
        seconds["model"] += batch.model_seconds
        seconds["arbiter"] += decided - scored
        seconds["decisions"] += time.perf_counter() - decided
        count += 1
    return {stage: 1e6 * total / count for stage, total in seconds.items()}


def on_server(client: AsyncClient, load: Load) -> dict[str, Any]:
    """Requests are encoded beforehand, and ask only for `action`: the client should do little."""
    encoded = [calls.request(client._model, own, ["action"]) for own in load.requests]
    requests = itertools.cycle(encoded)

    async def send(_: int) -> None:
        await client._send(next(requests), None)

    async def run() -> load_generator.Tally:
        async with client:
            with contextlib.suppress(InvalidInput, RuleConflict):  # anything else would fail all
                await send(0)
            if load.times is None:
                await load_generator.flat_out_async(send, load.concurrency, load.warm_up)
                return await load_generator.flat_out_async(send, load.concurrency, load.seconds)
            await load_generator.on_schedule_async(send, load.times[load.times < load.warm_up])
            return await load_generator.on_schedule_async(send, load.times)

    return asyncio.run(run()).summary(len(load.requests[0]))
