"""Running `bench` against a bundle in this process, or against a server."""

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
from shared_core.toolkit.wire import client_codec

if TYPE_CHECKING:
    from shared_core.toolkit.pipelines import Pipeline

STAGE_SECONDS = 0.5


class LoadPlan(NamedTuple):
    requests: Sequence[list[Any]]
    """The records of each request. Requests are sent in order, and repeat when they run out."""
    seconds: float
    warm_up: float
    concurrency: int
    times: Floats | None
    """For an open loop, each request's send time in seconds. `None` means a closed loop."""


def on_bundle(bundle: Path, load: LoadPlan) -> dict[str, Any]:
    """Load the bundle in this process, run the load against it, and return the report."""
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import Runtime

    with Runtime(bundle, Settings.resolve().offline()) as runtime:
        # The run continues after the warm-up's requests. Repeating those would hit the cache.
        requests = itertools.cycle(load.requests)
        sources: Counter[str] = Counter()

        def send(_: int) -> None:
            records = next(requests)
            if len(records) == 1:
                sources[runtime.decide(records[0]).source or ""] += 1
            else:
                sources.update(map(str, runtime.decide_many(records).sources))

        if load.times is None:
            load_generator.run_closed_loop(send, 1, load.warm_up)
            sources.clear()
            tally = load_generator.run_closed_loop(send, load.concurrency, load.seconds)
        else:
            if load.warm_up:
                load_generator.run_open_loop(
                    send, load.times[: 1 + load.times.searchsorted(load.warm_up)]
                )
            sources.clear()
            tally = load_generator.run_open_loop(send, load.times)
        rung = next(name for name, state in runtime.rungs.items() if state == "up")
        return tally.summary(len(load.requests[0])) | {
            "rung": rung,
            "sources": dict(sources),
            "microseconds_a_request_by_stage": _time_stages(runtime._current(), requests),
        }


def _time_stages(pipeline: "Pipeline", requests: Iterator[list[Any]]) -> dict[str, float]:
    """Measure the microseconds that a request spends in each stage, in a separate pass."""
    from shared_core.toolkit.pipelines import run_stages

    seconds: defaultdict[str, float] = defaultdict(float)
    count, end = 0, time.perf_counter() + STAGE_SECONDS
    while not count or time.perf_counter() < end:
        start = time.perf_counter()
        run_stages(pipeline, batch := pipeline.parser.many(next(requests)))
        for row in range(len(batch)):
            pipeline.reporter.decision(batch, row, "", row)
        parse_end, rules_end, scoring_end, arbiter_end = batch.timestamps
        seconds["parse"] += parse_end - start
        seconds["rules"] += rules_end - parse_end
        seconds["cache"] += scoring_end - rules_end - batch.model_seconds
        seconds["model"] += batch.model_seconds
        seconds["arbiter"] += arbiter_end - scoring_end
        seconds["decisions"] += time.perf_counter() - arbiter_end
        count += 1
    return {stage: 1e6 * total / count for stage, total in seconds.items()}


def on_server(client: AsyncClient, load: LoadPlan) -> dict[str, Any]:
    """Run the load against a server, and return the report.

    Requests are encoded in advance and ask only for `action`, so the client adds little overhead.
    """
    encoded = [
        client_codec.encode_request(client._model, records, ["action"]) for records in load.requests
    ]
    requests = itertools.cycle(encoded)

    async def send(_: int) -> None:
        await client._send(next(requests), None)

    async def run() -> load_generator.LoadResult:
        async with client:
            # Any other error would affect every request, so stop before the run.
            with contextlib.suppress(InvalidInput, RuleConflict):
                await send(0)
            if load.times is None:
                await load_generator.run_closed_loop_async(send, load.concurrency, load.warm_up)
                return await load_generator.run_closed_loop_async(
                    send, load.concurrency, load.seconds
                )
            await load_generator.run_open_loop_async(send, load.times[load.times < load.warm_up])
            return await load_generator.run_open_loop_async(send, load.times)

    return asyncio.run(run()).summary(len(load.requests[0]))
