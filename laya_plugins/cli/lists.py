"""`laya-plugins lists`."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json, Reason, ServedBundle, progress

if TYPE_CHECKING:
    from shared_core.toolkit.fleets import ListEditor

app = typer.Typer(
    help="Change or show the live lists of every replica, through Redis.", no_args_is_help=True
)

Name = Annotated[str, typer.Argument(metavar="LIST", help="A list in the manifest's live_lists.")]
Entries = Annotated[
    list[str], typer.Argument(metavar="ENTRY...", help="One or more, separated by spaces.")
]


@app.command()
def add(
    bundle: ServedBundle,
    name: Name,
    entries: Entries,
    expires_in: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Such as 90s, 15m, 24h or 30d.  [default: never]"),
    ] = None,
    reason: Reason = "",
    as_json: Json = False,
) -> None:
    """Add entries to a live list. They apply on every replica within a second."""
    from shared_core.toolkit.windows import DURATION, seconds_in

    if expires_in is not None and not re.fullmatch(DURATION, expires_in):
        raise typer.BadParameter("write it as 90s, 15m, 24h or 30d", param_hint="--expires-in")
    with _editing(bundle, name, as_json) as editor:
        editor.add(entries, seconds_in(expires_in) if expires_in else None, reason)
        progress(f"Added {_quoted(entries)}" + (f", for {expires_in}" if expires_in else ""))


@app.command()
def remove(
    bundle: ServedBundle, name: Name, entries: Entries, reason: Reason = "", as_json: Json = False
) -> None:
    """Remove entries that were added to a live list."""
    with _editing(bundle, name, as_json) as editor:
        editor.remove(entries, reason)
        progress(f"Removed {_quoted(entries)}")


@app.command()
def show(bundle: ServedBundle, name: Name, as_json: Json = False) -> None:
    """Show a live list's entries, without those of its file."""
    from shared_core.api.settings import Settings
    from shared_core.toolkit.fleets import Operator

    with closing(Operator(bundle, Settings.resolve())) as operator:
        entries = operator.list_editor(name).entries()
    tables.show({"live_entries": len(entries), "entries": entries}, as_json, 100)


def _quoted(entries: list[str]) -> str:
    return ", ".join(map(repr, entries[:5])) + f" and {len(entries) - 5:,} more" * (
        len(entries) > 5
    )


@contextmanager
def _editing(bundle: Path, name: str, as_json: bool) -> Iterator["ListEditor"]:
    """Yield the list's editor, and then report the list's size and who follows it."""
    from shared_core.api.settings import Settings
    from shared_core.toolkit.fleets import Operator

    with closing(Operator(bundle, Settings.resolve())) as operator:
        yield (editor := operator.list_editor(name))
        replicas = len(operator.state.replicas)
        tables.show({"live_entries": len(editor.entries()), "replicas": replicas}, as_json)
    if not replicas:
        progress(f"WARNING: it is stored, but no replica of {operator.name} is using this Redis")
