"""`laya-plugins audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json, progress
from laya_plugins.errors import UsageError

app = typer.Typer(help="Verify a trace, or find a decision in it.", no_args_is_help=True)

Trace = Annotated[Path, typer.Argument(metavar="TRACE", help="A trace_dir, or a file in one.")]


@app.command()
def verify(
    trace: Trace,
    bundles: Annotated[
        list[Path] | None, typer.Argument(metavar="[BUNDLE...]", help="Any that are not archived.")
    ] = None,
    sealed: Annotated[bool, typer.Option("--sealed", help="Fail if a file is not.")] = False,
    as_json: Json = False,
) -> None:
    """Check the hash chain, and decide each record again. The exit status is 1 if it fails.

    A key comes from LAYA_PLUGINS_TRACE_KEY.
    """
    from laya_plugins.analysis.audit import chains, verification
    from laya_plugins.analysis.audit.bundles import Bundles
    from shared_core.api.settings import Settings

    settings = Settings.resolve()
    trace_chains = chains.Chains(chains.files_of(trace), settings.trace_key, trace.is_dir())
    report = verification.verify(trace_chains, Bundles(trace, bundles or [], settings))
    report["passed"] &= not (sealed and report["unsealed"])
    tables.show(report, as_json)
    raise typer.Exit(0 if report["passed"] else 1)


@app.command()
def find(
    trace: Trace,
    wanted: Annotated[str, typer.Argument(metavar="ID", help="A decision's, or an id feature's.")],
    explain: Annotated[
        bool, typer.Option("--explain", help="Explain it, with the bundle that decided it.")
    ] = False,
) -> None:
    """Print each decision with that id, as a line of JSON."""
    import msgspec

    from laya_plugins.analysis.audit import chains, lookup
    from laya_plugins.analysis.audit.bundles import Bundles
    from laya_plugins.analysis.audit.verification import record_of, with_counts
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import explainer

    settings, count = Settings.resolve(), 0
    bundles = Bundles(trace, [], settings)
    for place, entry in lookup.find(chains.files_of(trace), wanted, settings.trace_key):
        count += 1
        print(json.dumps({**msgspec.to_builtins(entry), "place": str(place)}))
        if not explain:
            continue
        if not (pipeline := bundles.get(entry.digest)):
            raise UsageError(bundles.problems[entry.digest])
        if entry.error and entry.error.startswith("[InvalidInput]"):
            progress("it was invalid, so its error is all that there is to say")
        elif (record := record_of(pipeline, entry)) is None:
            progress("it cannot be explained: a value that bears on it is redacted")
        else:
            if entry.source in ("similar", "fallback"):
                progress(f"its source was {entry.source}; this is what the model makes of it")
            batch = pipeline.parser.records([record])
            told = explainer.explain(with_counts(pipeline, [entry]), batch)
            inputs = told.inputs | dict.fromkeys(entry.redacted, "(redacted)")
            print(f"\n{msgspec.structs.replace(told, inputs=inputs, flags=entry.flags)}\n")
    if not count:
        hint = "" if settings.trace_key else ", and a sensitive one needs LAYA_PLUGINS_TRACE_KEY"
        raise UsageError(
            f"no decision in {trace} has the id {wanted!r}. A request that was refused is not "
            f"traced. Only features of type id are searched{hint}"
        )
