"""`laya-plugins rollout`."""

import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json, Reason, ServedBundle, progress

if TYPE_CHECKING:
    from shared_core.toolkit.fleets import Command

FOLLOW_SECONDS = 1.5
"""How long replicas get to follow a command and report, before their state is shown."""

app = typer.Typer(
    help="Show, pause, promote or roll back the rollout of every replica, through Redis.",
    no_args_is_help=True,
)


@app.command()
def status(bundle: ServedBundle, as_json: Json = False) -> None:
    """Show the replicas, the rollout's step, and what it is waiting for."""
    _run(bundle, None, as_json)


@app.command()
def pause(bundle: ServedBundle, as_json: Json = False) -> None:
    """Keep the canary at its step. It is still rolled back if it exceeds a limit."""
    _run(bundle, "pause", as_json)


@app.command()
def resume(bundle: ServedBundle, as_json: Json = False) -> None:
    """Let a paused canary take its next steps."""
    _run(bundle, "resume", as_json)


@app.command()
def promote(bundle: ServedBundle, reason: Reason = "", as_json: Json = False) -> None:
    """Give the candidate all the traffic, whatever its results."""
    _run(bundle, "promote", as_json, reason)


@app.command()
def rollback(bundle: ServedBundle, reason: Reason = "", as_json: Json = False) -> None:
    """Take all traffic from the candidate for good, even if it has been promoted."""
    _run(bundle, "rollback", as_json, reason)


def _run(bundle: Path, command: "Command | None", as_json: bool, reason: str = "") -> None:
    from shared_core.api.settings import Settings
    from shared_core.toolkit.fleets import Operator, apply_command, describe, reached

    with closing(Operator(bundle, Settings.resolve())) as operator:
        state = operator.state
        if command:
            apply_command(operator.fleet, command, reason)
            time.sleep(FOLLOW_SECONDS)
            state = reached(operator.fleet.read())
    report = describe(state)
    if as_json:
        tables.show(report, True)
    else:
        for rollout in report["rollouts"]:
            tables.show({key: value for key, value in rollout.items() if value is not None}, False)
            print()
        summary = {"name": operator.name} | ({} if report["rollouts"] else {"rollout": None})
        lists = {"replicas": report["replicas"] or None, "rolled_back": report["rolled_back"]}
        tables.show(summary | lists, False, 1000)
    if stranded := state.unable_to_roll_back():
        progress(
            f"WARNING: {', '.join(stranded)} cannot leave the version that was rolled back, as "
            "it is now in the served folder; put the old bundle there"
        )
        raise typer.Exit(command == "rollback")
