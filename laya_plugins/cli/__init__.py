"""The `laya-plugins` command line.

Each command imports its dependencies only when it runs, so that `--help` is fast.
"""

import io
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from laya_plugins.cli import (
    audit,
    backfill,
    bench,
    check,
    decide,
    demo,
    diff,
    doctor,
    drift,
    evaluate,
    explain,
    export,
    lists,
    pack,
    quantize,
    replay,
    rollout,
    rules,
    serve,
    status,
    stream,
    train,
    tune,
)
from shared_core.api.errors import LayaError, printable
from shared_core.api.extras import MissingExtraError
from shared_core.toolkit.logs import TextFormatter

SUMMARIES = {
    "Start": {"demo": "Serve an example", "doctor": "Check this machine"},
    "Build a bundle": {
        "pack": "From your model",
        "train": "From labelled data",
        "backfill": "Add windows to a history",
        "rules": "Write, test and draw rules",
        "quantize": "Shrink a network to INT8",
    },
    "Test it": {
        "check": "Find faults before serving",
        "evaluate": "Backtest on labelled data",
        "diff": "Compare two bundles",
        "replay": "Try cache settings",
        "bench": "Measure speed",
        "tune": "Fit settings to a machine",
    },
    "Decide": {
        "serve": "On Ray, BentoML or Triton",
        "stream": "Records from Kafka",
        "decide": "Records in a file or pipe",
        "export": "Write deployment files",
    },
    "Operate": {
        "status": "Show a server's state",
        "rollout": "Pause, promote, roll back",
        "lists": "Change live lists",
        "explain": "Explain one decision",
        "audit": "Verify or search a trace",
        "drift": "Compare data with training",
    },
}


class CompactHelpGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """List the commands in groups and in two columns, so that the help fits one screen."""
        self.format_usage(ctx, formatter)
        formatter.write(f"{self.help}\n\n")
        for group, summaries in SUMMARIES.items():
            cells = [f"  {command:<10}{summary:<27}" for command, summary in summaries.items()]
            rows = ("".join(cells[start : start + 2]) for start in range(0, len(cells), 2))
            formatter.write("".join(f"{line.rstrip()}\n" for line in (f"{group}:", *rows)))


app = typer.Typer(
    cls=CompactHelpGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("laya-plugins"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version)] = False,
) -> None:
    """Serve classifiers with rules, a cache and fallbacks. See COMMAND --help."""


app.command()(demo.demo)
app.command()(pack.pack)
app.command()(train.train)
app.command()(backfill.backfill)
app.command()(decide.decide)
app.command()(explain.explain)
app.command()(check.check)
app.command()(diff.diff)
app.command()(evaluate.evaluate)
app.command()(replay.replay)
app.command()(drift.drift)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(quantize.quantize)
app.command()(serve.serve)
app.command()(stream.stream)
app.command()(status.status)
app.command()(doctor.doctor)
app.add_typer(rules.app, name="rules")
app.add_typer(lists.app, name="lists")
app.add_typer(rollout.app, name="rollout")
app.add_typer(audit.app, name="audit")
app.add_typer(export.app, name="export")


def main() -> None:
    """Run the command line, and print expected errors as one message with no traceback."""
    (handler := logging.StreamHandler()).setFormatter(TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding == "ascii":
        sys.stdout.reconfigure(encoding="utf-8")  # no locale is set
    sys.path.append(os.getcwd())  # noqa: PTH109 (a Python model's module may be in this folder)
    try:
        app()
    except BrokenPipeError:  # the reader closed the pipe early, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (LayaError, MissingExtraError, OSError) as error:
        sys.exit(printable(str(error)))
