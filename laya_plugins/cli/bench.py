"""`laya-plugins bench`."""

import itertools
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Data, Json, progress
from laya_plugins.errors import UsageError
from laya_plugins.io.options import ReadOptions

MAX_RECORDS = 50_000
MAX_SYNTHETIC_VALUES = 2_000_000


def bench(
    target: Annotated[
        str,
        typer.Argument(
            metavar="TARGET", help="A bundle's folder, or a server's gRPC address as HOST:PORT."
        ),
    ],
    rate: Annotated[
        float | None,
        typer.Option(min=0.01, max=1e6, help="Open-loop load: send this many requests a second."),
    ] = None,
    burst: Annotated[
        float,
        typer.Option(
            min=1,
            help="With --rate: make a tenth of each second this many times as busy as the rest.",
        ),
    ] = 1,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4096,
            help="Closed-loop load: this many callers, which each wait for an answer before "
            "sending again.  [default: 1]",
        ),
    ] = None,
    batch: Annotated[
        int, typer.Option(min=1, max=MAX_RECORDS, help="The number of records in each request.")
    ] = 1,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, help="How long to measure for.")
    ] = 10,
    warm_up: Annotated[
        float, typer.Option(min=0, max=3600, help="Seconds of load to send before measuring.")
    ] = 1,
    data: Data = None,
    bundle: Annotated[
        Path | None,
        typer.Option(help="For a server: the bundle that it serves, to generate records from."),
    ] = None,
    model: Annotated[
        str, typer.Option(help="For a server: the model to call.  [default: the name of --bundle]")
    ] = "",
    tls: Annotated[bool, typer.Option("--tls", help="For a server: connect with TLS.")] = False,
    as_json: Json = False,
) -> None:
    """Measure the latency and throughput of a bundle or a server."""
    import numpy as np

    from laya_plugins.analysis.bench import load_generator, targets
    from laya_plugins.client.clients import AsyncClient
    from shared_core.toolkit.bundles import Folder, read_manifest

    if (rate and concurrency) or (burst > 1 and not rate):
        raise typer.BadParameter(
            "--rate and --concurrency cannot be combined, and --burst needs --rate"
        )
    if rate and not rate * seconds <= 10_000_000:
        raise typer.BadParameter("that is over ten million requests; lower --rate or --seconds")
    is_server = not Path(target).exists() and bool(re.fullmatch(r"[^/]+:\d+", target))
    bundle = bundle if is_server else Path(target)
    records = records_for(bundle, data)
    records *= -(-batch // len(records))
    requests = [
        records[start : start + batch] for start in range(0, len(records) - batch + 1, batch)
    ]
    times = (
        load_generator.arrivals(rate, seconds, burst, np.random.default_rng(0)) if rate else None
    )
    load = targets.LoadPlan(requests, seconds, warm_up, concurrency or 1, times)
    progress(
        f"warming up for {warm_up:g} s and measuring for {seconds:g} s, "
        f"cycling through {len(records):,} records"
    )
    if is_server:
        name = model or (read_manifest(Folder(bundle)).name if bundle else "")
        report = targets.on_server(AsyncClient(target, name, retries=0, tls=tls), load)
    else:
        report = targets.on_bundle(Path(target), load)
    tables.show(report, as_json)
    if report["errors"] == report["requests"]:
        raise UsageError("no request was answered; `laya-plugins decide` shows why a record fails")


def records_for(
    bundle: Path | None,
    data: Path | None,
    options: ReadOptions | None = None,
    max_records: int = MAX_RECORDS,
) -> list[Any]:
    """Read up to `max_records` from `data`, or else generate synthetic records for `bundle`."""
    import numpy as np

    from laya_plugins.analysis.bench.records import fields_of, synthetic_records
    from laya_plugins.io import chunks, reader

    if data:
        options = options or ReadOptions()
        rows = reader.read_rows(
            data, chunks.with_schema(fields_of(bundle), options) if bundle else options
        )
        if records := chunks.records_of(itertools.islice(rows, max_records)):
            return records
        raise UsageError(f"{data} has no records; give a sample of what callers send")
    if not bundle:
        raise UsageError("for a server, give records with --data, or its bundle with --bundle")
    width = fields_of(bundle)[-1].slots.stop
    return synthetic_records(
        bundle, min(max_records, MAX_SYNTHETIC_VALUES // width + 1), np.random.default_rng(0)
    )
