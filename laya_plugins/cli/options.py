"""What several verbs share."""

import enum
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laya_plugins.files.options import Options

if TYPE_CHECKING:
    from laya_plugins.launch.server import Platform


class On(enum.StrEnum):
    RAY = "ray"
    BENTO = "bento"
    TRITON = "triton"

    def platform(self) -> "Platform":
        return importlib.import_module(f"laya_plugins.launch.{self}").command  # type: ignore[no-any-return]


Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder.")]
OnOption = Annotated[On, typer.Option(help="The serving platform.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
File = Annotated[
    Path, typer.Argument(metavar="FILE", help="CSV, TSV, JSON, JSON Lines or Parquet; - for stdin.")
]
Encoding = Annotated[str | None, typer.Option(help="The file's, such as cp1252 or gbk.")]
Delimiter = Annotated[str | None, typer.Option(help="Between its cells: one character, or tab.")]
Decimal = Annotated[str | None, typer.Option(help="Its decimal mark: . or ,")]
Data = Annotated[Path | None, typer.Option(help="A file of records.  [default: made up]")]
Force = Annotated[bool, typer.Option("--overwrite", help="Replace a bundle that is there.")]


def reading(encoding: str | None, delimiter: str | None, decimal: str | None) -> Options:
    delimiter = "\t" if delimiter in ("tab", "\\t") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n '):
        raise typer.BadParameter("give one character, or tab", param_hint="--delimiter")
    if decimal not in (None, ".", ","):
        raise typer.BadParameter("give . or ,", param_hint="--decimal")
    return Options(encoding, delimiter, decimal)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
