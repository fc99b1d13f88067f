"""What several verbs share."""

import enum
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from laya_plugins.errors import UsageError
from laya_plugins.io.options import Options
from shared_core.api.errors import printable

if TYPE_CHECKING:
    from laya_plugins.deploy.serve.server import Platform
    from shared_core.toolkit.batches import Batch
    from shared_core.toolkit.pipelines import Pipeline


class On(enum.StrEnum):
    RAY = "ray"
    BENTO = "bento"
    TRITON = "triton"

    def platform(self) -> "Platform":
        return importlib.import_module(f"laya_plugins.deploy.serve.{self}").command  # type: ignore[no-any-return]


Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")]
OnOption = Annotated[On, typer.Option(help="The serving platform.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
File = Annotated[
    Path, typer.Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines or Parquet; - for stdin.")
]
Encoding = Annotated[str | None, typer.Option(help="The file's, such as cp1252 or gbk.")]
Delimiter = Annotated[str | None, typer.Option(help="Between its cells: one character, or tab.")]
Decimal = Annotated[str | None, typer.Option(help="Its decimal mark: . or ,")]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None,
    typer.Option(help="For dates such as 03/04/2026: day first, or month first."),
]
Data = Annotated[Path | None, typer.Option(help="A file of records.  [default: made up]")]
Line = Annotated[int | None, typer.Option(help="The record's line in its file.  [default: first]")]
Force = Annotated[bool, typer.Option("--overwrite", help="Replace a bundle that is there.")]


def reading(
    encoding: str | None, delimiter: str | None, decimal: str | None, date_order: str | None = None
) -> Options:
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise typer.BadParameter("give one character, or tab", param_hint="--delimiter")
    if decimal not in (None, ".", ","):
        raise typer.BadParameter("give . or ,", param_hint="--decimal")
    return Options(encoding, delimiter, decimal, date_order)


def one_record(pipeline: "Pipeline", given: str, line: int | None, options: Options) -> "Batch":
    """From a JSON object or from a file, parsed, and valid."""
    from laya_plugins.io.chunks import records_of, rows_for

    if given.lstrip().startswith("{"):
        place, problem = "the record", None
        batch = pipeline.parser.records([os.fsencode(given)])
    else:
        rows = rows_for(pipeline, Path(given), options)
        if not (row := next((row for row in rows if line in (None, row.line)), None)):
            raise UsageError(f"{given}: no record{f' begins on line {line}' if line else ''}")
        place, problem = f"{given}: line {row.line}", row.problem
        batch = pipeline.parser.records(records_of([row]))
    if batch.problems:
        raise UsageError(f"{place}: {problem or batch.problems[0].text}")
    return batch


def check_report(report: Path | None, read: Path) -> None:
    """Before the work, that its page can be written, and not over its input."""
    if report and (
        report.is_dir() or not report.parent.is_dir() or report.resolve() == read.resolve()
    ):
        raise UsageError(f"cannot write {report}; name a new file in a folder that exists")


def progress(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
