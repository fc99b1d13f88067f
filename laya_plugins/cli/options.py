"""What several verbs share."""

import enum
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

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


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
