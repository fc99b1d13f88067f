"""`laya-plugins bench`."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Data, Json, progress
from laya_plugins.errors import UsageError
from laya_plugins.io.options import Options

MOST_RECORDS = 50_000
MOST_VALUES = 2_000_000


def bench(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A bundle, or HOST:PORT.")],
    rate: Annotated[
        float | None, typer.Option(min=0.01, max=1e6, help="Requests a second, in an open loop.")
    ] = None,
    burst: Annotated[
        float, typer.Option(min=1, help="A tenth of each second is this much busier.")
    ] = 1,
    concurrency: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Callers, in a closed loop.  [default: 1]")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, max=MOST_RECORDS, help="Records a request.")] = 1,
    seconds: Annotated[float, typer.Option(min=0.01, max=3600)] = 10,
    warm_up: Annotated[float, typer.Option(min=0, max=3600, help="Seconds, not counted.")] = 1,
    data: Data = None,
    bundle: Annotated[
        Path | None, typer.Option(help="What a server serves, to make records up from.")
    ] = None,
    model: Annotated[str, typer.Option(help="Its name there.  [default: the bundle's]")] = "",
    tls: Annotated[bool, typer.Option("--tls")] = False,
    as_json: Json = False,
) -> None:
    """Measure the latency and throughput of a bundle or a server."""
    import numpy as np

    from laya_plugins.analysis.bench import load_generator, targets
    from laya_plugins.client.clients import AsyncClient
    from shared_core.toolkit.bundles import Folder, read_manifest

    if (rate and concurrency) or (burst > 1 and not rate):
        raise typer.BadParameter("give --rate, with any --burst; or else --concurrency")
    if rate and not rate * seconds <= 10_000_000:
        raise typer.BadParameter("that is over ten million requests; lower --rate or --seconds")
    is_server = not Path(target).exists() and bool(re.fullmatch(r"[^/]+:\d+", target))
    bundle = bundle if is_server else Path(target)
    records = records_for(bundle, data)
    records *= -(-batch // len(records))
    requests = [records[at : at + batch] for at in range(0, len(records) - batch + 1, batch)]
    times = (
        load_generator.arrivals(rate, seconds, burst, np.random.default_rng(0)) if rate else None
    )
    load = targets.Load(requests, seconds, warm_up, concurrency or 1, times)
    progress(f"{warm_up:g} + {seconds:g} s, on {len(records):,} records that then repeat")
    if is_server:
        name = model or (read_manifest(Folder(bundle)).name if bundle else "")
        report = targets.on_server(AsyncClient(target, name, retries=0, tls=tls), load)
    else:
        report = targets.on_bundle(Path(target), load)
    tables.show(report, as_json)
    if report["errors"] == report["requests"]:
        raise UsageError("no request was answered; `laya-plugins decide` shows why a record fails")


def records_for(
    bundle: Path | None, data: Path | None, options: Options | None = None, most: int = MOST_RECORDS
) -> list[Any]:
    import numpy as np

    from laya_plugins.analysis.bench.records import fields_of, made_up
    from laya_plugins.io import chunks, reader

    if data:
        options = options or Options()
        rows = reader.read_rows(
            data, chunks.typed(fields_of(bundle), options) if bundle else options
        )
        if records := chunks.records_of(itertools.islice(rows, most)):
            return records
        raise UsageError(f"{data} has no records; give a sample of what callers send")
    if not bundle:
        raise UsageError("for a server, give records with --data, or its bundle with --bundle")
    width = fields_of(bundle)[-1].slots.stop
    return made_up(bundle, min(most, MOST_VALUES // width + 1), np.random.default_rng(0))
