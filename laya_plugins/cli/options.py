"""Arguments, options and helpers that several commands share."""

import enum
import importlib
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from laya_plugins.errors import UsageError
from laya_plugins.io.options import ReadOptions
from shared_core.api.errors import printable

if TYPE_CHECKING:
    from laya_plugins.deploy.serve.server import Platform
    from laya_plugins.io.outcomes import Outcomes
    from shared_core.toolkit.batches import Batch
    from shared_core.toolkit.pipelines import Pipeline


class PlatformName(enum.StrEnum):
    """The serving platforms that `--on` accepts."""

    RAY = "ray"
    BENTO = "bento"
    TRITON = "triton"

    def platform(self) -> "Platform":
        """Import the platform's module, and return the function that builds its launch command."""
        return importlib.import_module(f"laya_plugins.deploy.serve.{self}").command  # type: ignore[no-any-return]


Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle's folder.")]
ServedBundle = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="The folder of the served bundle, or of a copy.")
]
Reason = Annotated[str, typer.Option(help="Why, for the record.", show_default=False)]
Keep = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN", help="An input column to copy to the output. Repeat it for more."
    ),
]
PlatformOption = Annotated[PlatformName, typer.Option(help="The serving platform.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
File = Annotated[
    Path,
    typer.Argument(
        metavar="FILE",
        help="A file of records: CSV, TSV, JSON, JSON Lines or Parquet. Use - for stdin.",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(help="The file's text encoding, such as cp1252 or gbk.  [default: detected]"),
]
Delimiter = Annotated[
    str | None,
    typer.Option(help="The CSV delimiter: one character, or the word tab.  [default: detected]"),
]
Decimal = Annotated[
    str | None,
    typer.Option(help="The decimal mark in CSV numbers: '.' or ','.  [default: detected]"),
]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None,
    typer.Option(help="How to read a date such as 03/04/2026: day first, or month first."),
]
Data = Annotated[
    Path | None, typer.Option(help="A file of records to use.  [default: synthetic records]")
]
Line = Annotated[
    int | None,
    typer.Option(
        help="The line of the file on which the record starts.  [default: the first record]"
    ),
]
TextColumns = Annotated[
    list[str] | None,
    typer.Option(
        metavar="COLUMN",
        help="The column of text that the transformer reads. subject+body joins two. Give the "
        "option twice for a pair, as for a cross-encoder.",
    ),
]
Prefix = Annotated[
    str | None,
    typer.Option(
        help='What to put before each text, such as "query: ".  [default: the encoder\'s prompt]'
    ),
]
OutOfScope = Annotated[
    Path | None,
    typer.Option(help="A file of requests that belong to no class, and should go to a person."),
]
Teach = Annotated[
    Path | None,
    typer.Option(
        help='A file of unlabelled records. The cache gets mode = "learned", and its student '
        "starts from the model's answers to them."
    ),
]
Windows = Annotated[
    Path | None,
    typer.Option(help="The TOML file of windowed features with which `backfill` made the data."),
]
OutcomesFile = Annotated[
    Path | None,
    typer.Option("--outcomes", help="A file that has the --label of some records, by --id."),
]
DefaultLabel = Annotated[str | None, typer.Option(help="The label of the records that have none.")]
IdColumn = Annotated[
    str | None,
    typer.Option(
        "--id",
        metavar="COLUMN",
        help="The column that names a record, in the data and in --outcomes.",
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an existing bundle at --out.")
]


def read_options(
    encoding: str | None, delimiter: str | None, decimal: str | None, date_order: str | None = None
) -> ReadOptions:
    """Validate the file-format options, and return them as the reader's `ReadOptions`."""
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise typer.BadParameter("give one character, or tab", param_hint="--delimiter")
    if decimal not in (None, ".", ","):
        raise typer.BadParameter("give . or ,", param_hint="--decimal")
    return ReadOptions(encoding, delimiter, decimal, date_order)


def parse_one_record(
    pipeline: "Pipeline", source: str, line: int | None, options: ReadOptions
) -> "Batch":
    """Parse one record into a batch. `source` is a JSON object, or the path of a file.

    Raises `UsageError` if the record is invalid, or if none starts on `line`.
    """
    from laya_plugins.io.chunks import records_of, rows_for

    if source.lstrip().startswith("{"):
        place, problem = "the record", None
        batch = pipeline.parser.records([os.fsencode(source)])
    else:
        rows = rows_for(pipeline, Path(source), options, by_time=False)
        if not (row := next((row for row in rows if line in (None, row.line)), None)):
            raise UsageError(f"{source}: no record{f' begins on line {line}' if line else ''}")
        place, problem = f"{source}: line {row.line}", row.problem
        batch = pipeline.parser.records(records_of([row]))
    if batch.problems:
        raise UsageError(f"{place}: {problem or batch.problems[0].text}")
    return batch


def check_report_path(report: Path | None, input_file: Path) -> None:
    """Fail early if the report's folder is missing, or its path is a folder or the input file."""
    if report and (
        report.is_dir() or not report.parent.is_dir() or report.resolve() == input_file.resolve()
    ):
        raise UsageError(f"cannot write {report}; name a new file in a folder that exists")


def open_outcomes(
    path: Path | None, id_column: str | None, label: tuple[str, str], options: ReadOptions
) -> "Outcomes | None":
    """Index the file of `--outcomes`, if there is one. `label` is a column's name and type."""
    from laya_plugins.io.outcomes import Outcomes
    from shared_core.api.settings import Settings

    if bool(path) != bool(id_column):
        raise typer.BadParameter("--outcomes and --id need each other; give both")
    if not (path and id_column):
        return None
    return Outcomes(path, id_column, label, options, Settings.resolve().trace_key)


def progress(text: str) -> None:
    """Print a message to stderr, with control characters escaped."""
    print(printable(text), file=sys.stderr, flush=True)
