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
    pack,
    quantize,
    replay,
    rules,
    serve,
    status,
    train,
    tune,
)
from shared_core.api.errors import LayaError, printable
from shared_core.api.extras import MissingExtraError
from shared_core.toolkit.logs import TextFormatter


class CompactHelpGroup(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Put the description right under the usage, and leave out the empty lines."""
        self.format_usage(ctx, formatter)
        formatter.write_text(self.help or "")
        formatter.write_paragraph = lambda: None
        self.format_options(ctx, formatter)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List only the commands, without `--help` and `--version`, so the help fits one screen."""
        self.format_commands(ctx, formatter)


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
app.command()(status.status)
app.command()(doctor.doctor)
app.add_typer(rules.app, name="rules")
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
