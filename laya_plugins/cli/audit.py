"""`laya-plugins audit`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json, progress
from laya_plugins.errors import UsageError

app = typer.Typer(
    help="Verify an audit trail (trace), or find a decision in it.", no_args_is_help=True
)

Trace = Annotated[
    Path,
    typer.Argument(
        metavar="TRACE", help="The trace's folder (the setting trace_dir), or one file in it."
    ),
]


@app.command()
def verify(
    trace: Trace,
    bundles: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[BUNDLE...]",
            help="Bundles that made decisions in the trace but are missing from its archive.",
        ),
    ] = None,
    sealed: Annotated[
        bool,
        typer.Option(
            "--sealed", help="Also fail if a file has no seal, which its writer adds on closing it."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Verify a trace's hash chain, and re-decide its records.

    The exit status is 1 if verification fails. If the trace was written with a key, set
    LAYA_PLUGINS_TRACE_KEY.
    """
    from laya_plugins.analysis.audit import chains, verification
    from laya_plugins.analysis.audit.bundles import TraceBundles
    from shared_core.api.settings import Settings

    settings = Settings.resolve()
    trace_chains = chains.ChainVerifier(chains.files_of(trace), settings.trace_key, trace.is_dir())
    report = verification.verify(trace_chains, TraceBundles(trace, bundles or [], settings))
    report["passed"] &= not (sealed and report["unsealed"])
    tables.show(report, as_json)
    if report["warning"]:
        progress(f"WARNING: {report['warning']}")
    raise typer.Exit(0 if report["passed"] else 1)


@app.command()
def find(
    trace: Trace,
    wanted: Annotated[
        str,
        typer.Argument(metavar="ID", help="A decision's id, or the value of a feature of type id."),
    ],
    explain: Annotated[
        bool,
        typer.Option(
            "--explain", help="Also explain each decision, using the bundle that made it."
        ),
    ] = False,
) -> None:
    """Print each decision that has this id, as a line of JSON."""
    import msgspec

    from laya_plugins.analysis.audit import chains, lookup
    from laya_plugins.analysis.audit.bundles import TraceBundles
    from laya_plugins.analysis.audit.verification import record_of, with_counts
    from shared_core.api.settings import Settings
    from shared_core.toolkit.pipelines import explainer

    settings, count = Settings.resolve(), 0
    bundles = TraceBundles(trace, [], settings)
    for place, entry in lookup.find(chains.files_of(trace), wanted, settings.trace_key):
        count += 1
        print(json.dumps({**msgspec.to_builtins(entry), "place": str(place)}))
        if not explain:
            continue
        if not (pipeline := bundles.get(entry.digest)):
            raise UsageError(bundles.problems[entry.digest])
        if entry.error and entry.error.startswith("[InvalidInput]"):
            progress("the record was invalid, so there is nothing to explain beyond its error")
        elif (record := record_of(pipeline, entry)) is None:
            progress("the decision cannot be explained: it may depend on a redacted value")
        else:
            if entry.source in ("similar", "fallback"):
                progress(
                    f"the decision's source was {entry.source}; this explains the model's answer"
                )
            batch = pipeline.parser.records([record])
            explanation = explainer.explain(with_counts(pipeline, [entry]), batch)
            inputs = explanation.inputs | dict.fromkeys(entry.redacted, "(redacted)")
            print(f"\n{msgspec.structs.replace(explanation, inputs=inputs, flags=entry.flags)}\n")
    if not count:
        hint = (
            ""
            if settings.trace_key
            else ", and searching a sensitive one needs LAYA_PLUGINS_TRACE_KEY"
        )
        raise UsageError(
            f"no decision in {trace} has the id {wanted!r}. A request that was refused is not "
            f"traced. Only features of type id are searched{hint}"
        )
