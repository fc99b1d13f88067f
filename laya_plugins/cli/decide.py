"""`laya-plugins decide`."""

import sys
from itertools import islice
from typing import Annotated

import typer

from laya_plugins.cli.options import Bundle, progress


def decide(
    bundle: Bundle,
    file: Annotated[
        typer.FileBinaryRead, typer.Argument(metavar="FILE", help="JSON Lines, or - for stdin.")
    ],
) -> None:
    """Decide each record of a file, and print one JSON decision a line."""
    import msgspec

    from shared_core.runtime import Runtime

    failed = 0
    lines = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
    with Runtime.load(bundle) as runtime:
        while chunk := list(islice(lines, 4096)):
            decisions = runtime.decide_many([line for _, line in chunk], errors="keep")
            for (number, _), decision in zip(chunk, decisions, strict=True):
                sys.stdout.buffer.write(msgspec.json.encode(decision) + b"\n")
                if decision.error:
                    failed += 1
                    progress(f"line {number}: {decision.error.partition(': ')[2]}")
    raise typer.Exit(1 if failed else 0)
