"""`laya-plugins decide`."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Annotated, Literal

import typer

from laya_plugins.cli.options import (
    Bundle,
    DateOrder,
    Decimal,
    Delimiter,
    Encoding,
    File,
    Keep,
    check_report_path,
    progress,
    read_options,
)

ERRORS_SHOWN = 20
FORMATS = {".jsonl": "json", ".json": "json", ".csv": "csv", ".parquet": "parquet"}


def decide(
    bundle: Bundle,
    file: File,
    output: Annotated[
        Literal["json", "csv", "parquet"] | None,
        typer.Option("--format", help="The output's format.  [default: that of --out, or json]"),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The file to write.  [default: stdout]")] = None,
    keep: Keep = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
) -> None:
    """Print a decision for each record in a file.

    An invalid record is reported and the rest are still decided, but the exit status is then 1.
    With LAYA_PLUGINS_REDIS_URL set, the records are counted in the servers' windows.
    """
    from laya_plugins.io import outputs
    from laya_plugins.io.chunks import decide_file
    from laya_plugins.io.reader import parquet_types
    from shared_core.api.settings import ANY_TIME, ENV_PREFIX, Settings
    from shared_core.toolkit.bundles import Folder, read_manifest
    from shared_core.toolkit.pipelines import Runtime

    decided = failed = 0

    def write_and_count(chunk: outputs.Chunk) -> None:
        nonlocal decided, failed
        if chunk and not decided:
            outputs.warn_of_absent_columns(chunk[0][0].record, kept)
        write(chunk)
        decided += len(chunk)
        for error in (decision.error for _, decision in chunk if decision.error):
            if (failed := failed + 1) <= ERRORS_SHOWN:
                progress(error)

    check_report_path(out, file)
    if not (form := output or (FORMATS.get(out.suffix.lower()) if out else "json")):
        raise typer.BadParameter(
            f"end it with {', '.join(FORMATS)}, or give --format", param_hint="--out"
        )
    if form == "parquet" and not out:
        raise typer.BadParameter("Parquet is written to a file; name one with --out")
    options = read_options(encoding, delimiter, decimal, date_order)
    # Accept historical timestamps, unless the records would be counted in a live server's Redis.
    skew = None if (settings := Settings.resolve()).redis_url else ANY_TIME
    with ExitStack() as stack:
        snapshot_dir = None  # nor may they reach the windows that a server has saved
        if settings.snapshot_dir and read_manifest(Folder(bundle)).windowed_features:
            snapshot_dir = stack.enter_context(tempfile.TemporaryDirectory())
        runtime = Runtime.load(bundle, max_skew_seconds=skew, snapshot_dir=snapshot_dir)
        pipeline, target = stack.enter_context(runtime)._current(), _open_output(out, stack)
        if settings.redis_url and pipeline.windows:
            progress(
                "WARNING: these records are counted in the windows in Redis, as if they were "
                f"served, and old ones are refused. For a trial, unset {ENV_PREFIX}REDIS_URL."
            )
        model, kept = (
            pipeline.manifest.model,
            outputs.kept_columns(keep or (), pipeline.parser.fields),
        )
        keys = list(kept.values())
        if form == "json":
            writer = outputs.json_writer(target, kept)
        elif form == "csv":
            writer = outputs.csv_writer(target, kept, model)
        else:
            types = parquet_types(file, keys)
            writer = outputs.parquet_writer(target, kept, types, model)
        write = stack.enter_context(writer)
        decide_file(runtime, file, options, keys, write_and_count)
    if out:
        progress(f"Wrote {decided:,} decision(s) to {out}")
    if failed:
        progress(f"{failed:,} record(s) could not be decided; each has an `error` in the output")
        raise typer.Exit(1)


def _open_output(out: Path | None, stack: ExitStack) -> IO[bytes]:
    """Return stdout, or a draft that replaces `out` if the stack closes without an error."""
    if not out:
        return sys.stdout.buffer

    def finish(error_type: object, *_: object) -> None:
        if error_type:
            draft.unlink()
            progress(f"{out} was not written")
        else:
            draft.replace(out)

    file = (draft := out.with_name(f".{out.name}.part")).open("wb")
    stack.push(finish)
    return stack.enter_context(file)
